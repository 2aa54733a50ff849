"""Steps one after another, and several views of one image."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from batchwell.augment.cpu.execution import result_of
from batchwell.augment.foreign import Transform, checked, run_foreign
from batchwell.augment.plan import Plan
from batchwell.augment.step import Ending, Step, finished, is_ours
from batchwell.images.decoding import is_encoded
from batchwell.images.pillow_formats import Image


class Compose(Step):
    """Runs `steps` in order. Given bytes, it chooses the crop from the header and decodes for that crop.

    Any callable can be a step. It gets its own uint8 array, or whatever the step before it returned;
    those of torchvision and timm, and any within `OnPIL`, get a PIL image.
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

    def _extend(self, plan: Plan) -> Plan:
        for step in self.steps:
            assert isinstance(step, Step)
            plan = step._extend(plan)
        return plan

    def _ends_in_tensors(self) -> bool:
        deciding = [step for step in self.steps if not _keeps_tensors(step)]
        return bool(deciding) and _all_end_in_tensors(deciding[-1:])

    def _keeps_tensors(self) -> bool:
        return all(map(_keeps_tensors, self.steps))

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
    return run_foreign(step, finished(image, result_of))


def _opened(image: Any) -> Any:
    """For a foreign first step: bytes and PIL images reach it as pixels, and all else as it is."""
    if is_encoded(image) or isinstance(image, Image.Image):
        return Plan.of(image)
    return image


def _callables(steps: Iterable[Transform]) -> list[Transform]:
    return [checked(step) for step in steps]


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


def _keeps_tensors(step: Any) -> bool:
    return is_ours(step) and hasattr(step, "_keeps_tensors") and bool(step._keeps_tensors())


def _all_end_in_tensors(steps: list[Any]) -> bool:
    return all(is_ours(step) and step._ends_in_tensors() for step in steps)
