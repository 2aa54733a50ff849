"""Our equal for each of their steps that takes 8-bit pixels and gives them back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchwell.augment.affine import RandomAffine
from batchwell.augment.arguments import interpolation_name
from batchwell.augment.branches import RandomApply, RandomChoice
from batchwell.augment.colour import ColorJitter, GaussianBlur, RandomGrayscale, RandomSolarize
from batchwell.augment.compose import Compose
from batchwell.augment.conversion.kinds import Kind
from batchwell.augment.conversion.names import flattened, library_name, shown_name
from batchwell.augment.geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from batchwell.augment.rand_augment import RandAugment, TrivialAugmentWide
from batchwell.augment.step import Step
from batchwell.augment.timm_augment import TimmOperation, TimmRandAugment

_Rule = Callable[[Any, Kind], Step]


def equal_of(theirs: Any, kind: Kind) -> Step:
    """Our step that does the same to a picture of this kind. If there is none, a ValueError says why."""
    name = library_name(theirs)
    if name not in _RULES:
        raise ValueError("batchwell has no such step")
    if kind is Kind.ARRAY or (name.startswith("timm.") and kind is not Kind.PIL):
        raise ValueError(f"it gets {kind.value}")
    return _RULES[name](theirs, kind)


def _like(ours: Callable[..., Step], *names: str) -> _Rule:
    """For a step whose attributes of these names are our arguments."""

    def rule(theirs: Any, kind: Kind) -> Step:
        return ours(**{name: _argument(theirs, name, kind) for name in names})

    return rule


def _argument(theirs: Any, name: str, kind: Kind) -> Any:
    value = getattr(theirs, name)
    if name == "antialias":
        return kind is Kind.PIL or bool(value)  # Pillow always does
    if name == "interpolation":
        return _interpolation(value)
    is_v2 = ".v2." in type(theirs).__module__
    if name == "padding" and is_v2 and value is not None:
        left, right, top, bottom = value  # as v2 keeps them
        return left, top, right, bottom
    if name == "fill" and is_v2:
        return _fills(value, kind)
    return value


def _fills(fill: Any, kind: Kind) -> dict[str, Any]:
    """v2 takes a fill for each class of input, or one for all, masks included."""
    if not isinstance(fill, Mapping):
        fill = {"others": fill}
    by_class = {f"{key.__module__}.{key.__name__}": fill[key] for key in fill if key != "others"}
    for_mask = by_class.get("torchvision.tv_tensors._mask.Mask", fill.get("others"))
    for_mask = _index_in(for_mask)
    # 0 is also our default, and must not overrule the `mask_fill` of a Compose around it.
    return {"image": by_class.get(_CLASS_OF[kind], fill.get("others")), "mask": for_mask or None}


def _index_in(fill: Any) -> int | None:
    """A fill as a mask's index. None for no fill, and for a colour, with which v2 takes no mask."""
    if fill is None or len(set(np.ravel(fill).tolist())) > 1:
        return None
    index = np.ravel(fill)[0]
    if not float(index).is_integer():
        raise ValueError(f"its fill {fill!r} is not a whole number")
    return int(index)


def _interpolation(value: Any) -> Any:
    """timm keeps a tuple to choose from."""
    if not isinstance(value, tuple | list):
        return value
    names = sorted(map(interpolation_name, value))
    if names != ["bicubic", "bilinear"]:
        raise ValueError(f"it chooses among {', '.join(names)}")
    return "random"


def _resizing(rule: _Rule) -> _Rule:
    def checked_rule(theirs: Any, kind: Kind) -> Step:
        is_nearest = getattr(theirs.interpolation, "value", theirs.interpolation) == "nearest"
        if is_nearest and kind is not Kind.PIL:
            raise ValueError('on tensors, "nearest" picks other pixels than "nearest-exact"')
        return rule(theirs, kind)

    return checked_rule


def _warping(rule: _Rule) -> _Rule:
    def checked_rule(theirs: Any, kind: Kind) -> Step:
        if kind is not Kind.PIL and interpolation_name(theirs.interpolation) != "nearest":
            raise ValueError("on tensors, it blends the picture's edge into the fill")
        return rule(theirs, kind)

    return checked_rule


def _rand_augment(theirs: Any, kind: Kind) -> Step:
    ours = RandAugment(**{name: _argument(theirs, name, kind) for name in ("num_ops", "magnitude", *_POLICY)})
    ours._bilinear = "bilinear_as_pillow"  # its own default blends the picture's edge into the fill
    return ours


def _rotation(theirs: Any, kind: Kind) -> Step:
    if theirs.expand:
        raise ValueError("expand=True changes the size")
    options = {name: _argument(theirs, name, kind) for name in ("interpolation", "fill", "center")}
    lowest, highest = theirs.degrees
    return RandomAffine((-highest, -lowest), **options)  # which turns the other way


def _grayscale(theirs: Any, kind: Kind) -> Step:
    if theirs.num_output_channels != 3:
        raise ValueError("it gives one channel")
    return RandomGrayscale(p=1)


def _as_timm_operation(name: str) -> _Rule:
    """For one that has no amount, and that both libraries take from Pillow."""
    return lambda theirs, kind: TimmOperation(name, theirs.p)


def _within(steps: Any, kind: Kind) -> list[Step]:
    """Each of `steps` as one of ours. A container is converted whole or not at all."""
    converted: list[Step] = []
    for step in steps:
        parts = []
        for part in flattened(step):
            try:
                parts.append(equal_of(part, kind))
            except ValueError as error:
                raise ValueError(f"it holds {shown_name(part)}: {error}") from None
        converted.append(Compose(parts))
    return converted


def _timm_operation(theirs: Any, kind: Kind) -> TimmOperation:
    if library_name(theirs) != "timm.AugmentOp":
        raise ValueError(f"it holds {shown_name(theirs)}, which is not timm's own")
    limits = {
        key: theirs.hparams[key] for key in ("translate_pct", "translate_const") if key in theirs.hparams
    }
    return TimmOperation(
        theirs.name,
        min(theirs.prob, 1),
        theirs.magnitude,
        magnitude_std=theirs.magnitude_std,
        magnitude_max=theirs.magnitude_max,
        fill=_pillows_colour(theirs.kwargs["fillcolor"]),
        interpolation=_interpolation(theirs.kwargs["resample"]),
        **limits,
    )


def _pillows_colour(fill: Any) -> Any:
    if not isinstance(fill, tuple) or len(fill) != 3:  # to Pillow, one number is not grey but a packed colour
        raise ValueError(f"its fill {fill!r} is not three levels")
    return fill


def _timm_rand_augment(theirs: Any, kind: Kind) -> Step:
    operations = [_timm_operation(each, kind) for each in theirs.ops]
    return TimmRandAugment(operations, theirs.num_layers, theirs.choice_weights)


def _timm_auto_augment(theirs: Any, kind: Kind) -> Step:
    return RandomChoice([Compose(_within(each, kind)) for each in theirs.policy])


_CLASS_OF = {
    Kind.PIL: "PIL.Image.Image",
    Kind.TENSOR: "torch.Tensor",
    Kind.TV_IMAGE: "torchvision.tv_tensors._image.Image",
}
_CROP = "size", "scale", "ratio", "interpolation"
_POLICY = "num_magnitude_bins", "interpolation", "fill"
_RULES: dict[str, _Rule] = {
    "torchvision.CenterCrop": _like(CenterCrop, "size"),
    "torchvision.ColorJitter": _like(ColorJitter, "brightness", "contrast", "saturation", "hue"),
    "torchvision.GaussianBlur": _like(GaussianBlur, "kernel_size", "sigma"),
    "torchvision.Grayscale": _grayscale,
    "torchvision.RandAugment": _warping(_rand_augment),
    "torchvision.RandomAffine": _warping(
        _like(RandomAffine, "degrees", "translate", "scale", "shear", "interpolation", "fill", "center")
    ),
    "torchvision.RandomApply": lambda theirs, kind: RandomApply(_within(theirs.transforms, kind), theirs.p),
    "torchvision.RandomAutocontrast": _as_timm_operation("AutoContrast"),
    "torchvision.RandomChoice": lambda theirs, kind: RandomChoice(_within(theirs.transforms, kind), theirs.p),
    "torchvision.RandomCrop": _like(RandomCrop, "size", "padding", "pad_if_needed", "fill", "padding_mode"),
    "torchvision.RandomEqualize": _as_timm_operation("Equalize"),
    "torchvision.RandomGrayscale": _like(RandomGrayscale, "p"),
    "torchvision.RandomHorizontalFlip": _like(RandomHorizontalFlip, "p"),
    "torchvision.RandomInvert": _as_timm_operation("Invert"),
    "torchvision.RandomResizedCrop": _resizing(_like(RandomResizedCrop, *_CROP, "antialias")),
    "torchvision.RandomRotation": _warping(_rotation),
    "torchvision.RandomSolarize": _like(RandomSolarize, "threshold", "p"),
    "torchvision.RandomVerticalFlip": _like(RandomVerticalFlip, "p"),
    "torchvision.Resize": _resizing(_like(Resize, "size", "interpolation", "max_size", "antialias")),
    "torchvision.RGB": lambda theirs, kind: Compose([]),
    "torchvision.TrivialAugmentWide": _warping(_like(TrivialAugmentWide, *_POLICY)),
    "timm.AugmentOp": _timm_operation,
    "timm.AutoAugment": _timm_auto_augment,
    "timm.RandAugment": _timm_rand_augment,
    "timm.RandomResizedCropAndInterpolation": _like(RandomResizedCrop, *_CROP),
}
