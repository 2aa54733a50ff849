"""Some of their steps in a row, as ours. Their way from pixels to a normalized tensor becomes one step."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from batchwell.augment.conversion.kinds import Kind, as_kind
from batchwell.augment.conversion.names import library_name
from batchwell.augment.conversion.pixel_rules import equal_of
from batchwell.augment.cpu.execution import result_of
from batchwell.augment.erasing import RandomErasing
from batchwell.augment.geometry import CenterCrop, Resize
from batchwell.augment.normalize import Normalize
from batchwell.augment.plan import Output, Plan
from batchwell.augment.step import Ending, Step

_LEVELS = Output((1.0,) * 3, (0.0,) * 3, torch.uint8, channels_last=False)
_UNIT_RANGE = Normalize(mean=0, std=1)
_TENSORS = Kind.TENSOR, Kind.TV_IMAGE
_ON_FLOATS = "it gets floats, and batchwell works on 8 bits. Put it before the step that makes them"


@dataclass(frozen=True)
class Stretch:
    """Begins with an 8-bit RGB picture."""

    kind: Kind
    """Of its result."""
    steps: tuple[Step, ...] = ()
    length: int = 0
    """How many of theirs it stands for."""
    obstacle: str = ""
    """Why the next of theirs is not part of it."""

    @classmethod
    def longest(cls, theirs: Sequence[Any], kind: Kind) -> Stretch:
        """For as many of the first of `theirs` as have an equal, given a picture of this kind."""
        stretch = cls(kind)
        for step in theirs:
            rule = _RULES.get(library_name(step), _on_pixels)
            try:
                stretch = replace(rule(stretch, step), length=stretch.length + 1)
            except ValueError as error:  # also from our constructors, for an argument that they do not take
                return replace(stretch, obstacle=str(error))
        return stretch

    @property
    def gives_floats(self) -> bool:
        """Otherwise it gives 8 bits."""
        return any(isinstance(step, Normalize) for step in self.steps)

    @property
    def gives_tensor(self) -> bool:
        """Otherwise it gives a PIL image."""
        return self.kind in _TENSORS

    def extended(self, plan: Plan) -> Plan:
        """With the operations of our steps."""
        for step in self.steps:
            plan = step._extend(plan)
        return plan

    def result(self, plan: Plan, ending: Ending) -> Any:
        """An extended plan's picture, as their steps would give it. `ending` makes a tensor."""
        if not self.gives_tensor:
            return as_kind(result_of(plan), self.kind)
        return as_kind(ending(plan.ending_in(plan.output or _LEVELS)), self.kind)

    def adding(self, *steps: Step) -> Stretch:
        """With these at its end."""
        return replace(self, steps=(*self.steps, *steps))


def _on_pixels(stretch: Stretch, theirs: Any) -> Stretch:
    ours = equal_of(theirs, stretch.kind)
    if stretch.gives_floats:
        raise ValueError(_ON_FLOATS)
    return stretch.adding(ours)


def _require(stretch: Stretch, *kinds: Kind) -> None:
    if stretch.kind not in kinds:
        raise ValueError(f"it gets {stretch.kind.value}")


def _to_tensor(stretch: Stretch, theirs: Any) -> Stretch:
    _require(stretch, Kind.PIL, Kind.ARRAY)
    return _scaled(replace(stretch, kind=Kind.TENSOR), torch.get_default_dtype())


def _pil_to_tensor(stretch: Stretch, theirs: Any) -> Stretch:
    _require(stretch, Kind.PIL)
    return replace(stretch, kind=Kind.TENSOR)


def _to_pure_tensor(stretch: Stretch, theirs: Any) -> Stretch:
    _require(stretch, *_TENSORS)
    return replace(stretch, kind=Kind.TENSOR)


def _to_pil_image(stretch: Stretch, theirs: Any) -> Stretch:
    _require(stretch, Kind.ARRAY, *_TENSORS)
    if stretch.gives_floats:
        raise ValueError("it gets floats")
    if theirs.mode not in (None, "RGB"):
        raise ValueError(f"its mode is {theirs.mode}")
    return replace(stretch, kind=Kind.PIL)


def _to_dtype(stretch: Stretch, theirs: Any) -> Stretch:
    _require(stretch, *_TENSORS)
    if not isinstance(theirs.dtype, torch.dtype):
        raise ValueError("it has a type for each class of input")
    if theirs.dtype is (torch.float32 if stretch.gives_floats else torch.uint8):
        return stretch
    if stretch.gives_floats or not getattr(theirs, "scale", True):  # `ConvertImageDtype` always scales
        raise ValueError("it does not scale 8 bits to 0..1")
    return _scaled(stretch, theirs.dtype)


def _scaled(stretch: Stretch, dtype: Any) -> Stretch:
    if dtype is not torch.float32:
        raise ValueError("it gives another type than float32")
    return stretch.adding(_UNIT_RANGE)


def _normalize(stretch: Stretch, theirs: Any) -> Stretch:
    if not stretch.steps or stretch.steps[-1] is not _UNIT_RANGE:
        raise ValueError("it does not directly follow a converted step that scales to 0..1")
    return replace(stretch, steps=stretch.steps[:-1]).adding(Normalize(theirs.mean, theirs.std))


def _erasing(stretch: Stretch, theirs: Any) -> Stretch:
    value = theirs.value
    if value is None:  # as v2 keeps it
        value = "random"
    return _erased(stretch, RandomErasing(theirs.p, theirs.scale, theirs.ratio, value))


def _timm_erasing(stretch: Stretch, theirs: Any) -> Stretch:
    scale, ratio = (theirs.min_area, theirs.max_area), [math.exp(each) for each in theirs.log_aspect_ratio]
    count = theirs.min_count, theirs.max_count
    return _erased(stretch, RandomErasing(theirs.probability, scale, ratio, mode=theirs.mode, count=count))


def _erased(stretch: Stretch, erasing: RandomErasing) -> Stretch:
    if not stretch.gives_floats:
        raise ValueError("it does not follow a converted step that makes floats")
    return stretch.adding(erasing)


def _preset(stretch: Stretch, theirs: Any) -> Stretch:
    """The `transforms()` of torchvision's pretrained classifiers."""
    _require(stretch, Kind.PIL)
    resize = Resize(theirs.resize_size, theirs.interpolation)
    stretch = stretch.adding(resize, CenterCrop(theirs.crop_size), Normalize(theirs.mean, theirs.std))
    return replace(stretch, kind=Kind.TENSOR)


_Rule = Callable[[Stretch, Any], Stretch]


def _unless_tensor(rule: _Rule) -> _Rule:
    return lambda stretch, theirs: stretch if stretch.gives_tensor else rule(stretch, theirs)


_RULES: dict[str | None, _Rule] = {
    "torchvision.ConvertImageDtype": _to_dtype,
    "torchvision.ImageClassification": _preset,
    "torchvision.Normalize": _normalize,
    "torchvision.PILToTensor": _pil_to_tensor,
    "torchvision.RandomErasing": _erasing,
    "torchvision.ToDtype": _to_dtype,
    "torchvision.ToImage": lambda stretch, theirs: replace(stretch, kind=Kind.TV_IMAGE),
    "torchvision.ToPILImage": _to_pil_image,
    "torchvision.ToPureTensor": _to_pure_tensor,
    "torchvision.ToTensor": _to_tensor,
    "timm.MaybePILToTensor": _unless_tensor(_pil_to_tensor),
    "timm.MaybeToTensor": _unless_tensor(_to_tensor),
    "timm.RandomErasing": _timm_erasing,
}
