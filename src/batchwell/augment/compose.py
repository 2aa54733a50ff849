"""Steps one after another, and several views of one image."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from batchwell.augment.cpu.execution import result_of
from batchwell.augment.plan import Plan
from batchwell.augment.step import Ending, Step, finished, is_ours
from batchwell.images.decoding import is_encoded
from batchwell.images.pillow_formats import Image
from batchwell.images.pixels import Pixels

Transform = Callable[[Any], Any]


class Compose(Step):
    """Runs `steps` in order. Given bytes, it chooses the crop from the header and decodes for that crop.

    Any callable can be a step. It gets its own uint8 array, or whatever the step before it returned;
    torchvision's transforms get a PIL image, since they would pass an array through untouched.
    """

    def __init__(self, steps: Iterable[Transform]) -> None:
        self.steps = _callables(steps)

    def _apply(self, image: Any, ending: Ending) -> Any:
        if not self.steps:
            return _opened(image)
        if not is_ours(self.steps[0]):
            image = _opened(image)
        for step in self.steps[:-1]:
            image = _run(step, image, result_of)
        return _run(self.steps[-1], image, ending)

    def _ends_in_tensors(self) -> bool:
        return bool(self.steps) and _all_end_in_tensors(self.steps[-1:])

    def _foreign_steps(self) -> Iterator[Any]:
        return _foreign_among(self.steps)

    def _result_count(self) -> int:
        return _results_of(self.steps[-1:]) or 1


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

    def _apply(self, image: Any, ending: Ending) -> tuple[Any, ...]:
        start = Plan.of(image).shared()
        return tuple(finished(_run(transform, start, ending), ending) for transform in self.transforms)

    def _ends_in_tensors(self) -> bool:
        return _all_end_in_tensors(self.transforms)

    def _foreign_steps(self) -> Iterator[Any]:
        return _foreign_among(self.transforms)

    def _result_count(self) -> int:
        return _results_of(self.transforms)


def _run(step: Any, image: Any, ending: Ending) -> Any:
    if is_ours(step):
        return step._apply(image, ending)
    image = finished(image, result_of)
    is_pixels = isinstance(image, np.ndarray) and image.dtype == np.uint8
    if is_pixels and _wants_pil(step):
        return _run_on_pil(step, image)
    return step(image)


def _run_on_pil(step: Transform, pixels: Pixels) -> Any:
    if pixels.shape[2:] == (1,):  # Pillow takes grey only with two axes
        pixels = pixels[..., 0]
    result = step(Image.fromarray(pixels))
    if isinstance(result, Image.Image):
        return np.array(result)
    return result


def _wants_pil(step: Any) -> bool:
    """torchvision's steps do, unless they begin by making the PIL image themselves."""
    is_torchvision = any(kind.__module__.startswith("torchvision.") for kind in type(step).__mro__)
    return is_torchvision and type(_first_within(step)).__name__ != "ToPILImage"


def _first_within(step: Any) -> Any:
    """The first step of torchvision's `Compose`, or else `step` itself."""
    if type(step).__name__ != "Compose":
        return step
    inner = getattr(step, "transforms", None)
    if isinstance(inner, list | tuple) and inner:
        return inner[0]
    return step


def _opened(image: Any) -> Any:
    """For a foreign first step: bytes and PIL images reach it as pixels, and all else as it is."""
    if is_encoded(image) or isinstance(image, Image.Image):
        return Plan.of(image)
    return image


def _callables(steps: Iterable[Transform]) -> list[Transform]:
    steps = list(steps)
    for step in steps:
        if not callable(step) or isinstance(step, type):
            raise TypeError(f"{step!r} is not a transform: expected a function or an instance")
    return steps


def _foreign_among(steps: list[Any]) -> Iterator[Any]:
    for step in steps:
        if is_ours(step):
            yield from step._foreign_steps()
        else:
            yield step


def _results_of(steps: list[Any]) -> int:
    count = 0
    for step in steps:
        if is_ours(step):
            count += step._result_count()
        else:
            count += 1
    return count


def _all_end_in_tensors(steps: list[Any]) -> bool:
    return all(is_ours(step) and step._ends_in_tensors() for step in steps)
