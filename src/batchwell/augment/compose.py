"""Steps one after another, and several views of one image."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from batchwell.augment.picture import as_picture, is_encoded, pixels_of
from batchwell.augment.step import Empty, Step, finished, is_ours
from batchwell.images.pillow_formats import Image

Transform = Callable[[Any], Any]


class Compose(Step):
    """Runs `steps` in order. Given bytes, it chooses the crop from the header and decodes for that crop.

    Any callable can be a step. It gets its own uint8 array, or whatever the step before it returned;
    torchvision's transforms get a PIL image, since they would pass an array through untouched.
    """

    def __init__(self, steps: Iterable[Transform]) -> None:
        self.steps = _callables(steps)

    @property
    def runs_user_code(self) -> bool:
        return not is_ours(self) or _any_user_code(self.steps)

    def _apply(self, image: Any, empty: Empty) -> Any:
        if not self.steps or not is_ours(self.steps[0]):
            image = _opened(image)
        for step in self.steps[:-1]:
            image = _run(step, image, np.empty)
        return _run(self.steps[-1], image, empty) if self.steps else image

    def _ends_in_tensors(self) -> bool:
        return bool(self.steps) and _all_end_in_tensors(self.steps[-1:])


class Views(Step):
    """A tuple of results from one decoding: `Views(transform, 2)`, or `Views([big, big, small])`."""

    def __init__(self, transforms: Transform | Iterable[Transform], count: int | None = None) -> None:
        if callable(transforms):
            if count is None:
                raise TypeError("say how many views to make: Views(transform, 2)")
            transforms = [transforms] * count
        elif count is not None:
            raise TypeError("Views takes one transform and a count, or a list of transforms")
        self.transforms = _callables(transforms)
        if not self.transforms:
            raise ValueError("Views needs at least one view")

    @property
    def runs_user_code(self) -> bool:
        return not is_ours(self) or _any_user_code(self.transforms)

    def _apply(self, image: Any, empty: Empty) -> tuple[Any, ...]:
        pixels = pixels_of(as_picture(image))
        return tuple(finished(_run(transform, pixels, empty)) for transform in self.transforms)

    def _ends_in_tensors(self) -> bool:
        return _all_end_in_tensors(self.transforms)


def _run(step: Any, image: Any, empty: Empty) -> Any:
    if is_ours(step):
        return step._apply(image, empty)
    image = finished(image)
    if not _wants_pil(step) or not isinstance(image, np.ndarray) or image.dtype != np.uint8:
        return step(image)
    result = step(Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image))
    return np.array(result) if isinstance(result, Image.Image) else result


def _wants_pil(step: Any) -> bool:
    first = getattr(step, "transforms", None) if type(step).__name__ == "Compose" else None
    if isinstance(first, list | tuple) and first and type(first[0]).__name__ == "ToPILImage":
        return False
    is_torchvision = any(kind.__module__.startswith("torchvision.") for kind in type(step).__mro__)
    return is_torchvision and type(step).__name__ != "ToPILImage"


def _opened(image: Any) -> Any:
    return as_picture(image) if is_encoded(image) or isinstance(image, Image.Image) else image


def _callables(steps: Iterable[Transform]) -> list[Transform]:
    steps = list(steps)
    for step in steps:
        if not callable(step) or isinstance(step, type):
            raise TypeError(f"{step!r} is not a transform: expected a function or an instance")
    return steps


def _any_user_code(steps: list[Any]) -> bool:
    return any(not is_ours(step) or step.runs_user_code for step in steps)


def _all_end_in_tensors(steps: list[Any]) -> bool:
    return all(is_ours(step) and step._ends_in_tensors() for step in steps)
