"""Steps one after another, and several views of one image."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from batchwell.augment.cpu.execution import result_of
from batchwell.augment.foreign import Transform, checked, run_foreign
from batchwell.augment.plan import Plan
from batchwell.augment.step import Ending, Step, finished, is_ours
from batchwell.augment.targets.foreign_steps import through_foreign
from batchwell.augment.targets.moves import KeypointPairs, checked_mask_fill, checked_pairs
from batchwell.augment.targets.pair_batches import ReadPair, filled_pairs
from batchwell.augment.targets.sample import Sample
from batchwell.base.source import BatchRequest
from batchwell.images.decoding import is_encoded
from batchwell.images.pillow_formats import Image


class Compose(Step):
    """Runs `steps` in order. Given bytes, it chooses the crop from the header and decodes for that crop.

    Any callable can be a step. It gets its own uint8 array, or whatever the step before it returned;
    those of torchvision and timm, and any within `OnPIL`, get a PIL image.

    `mask_fill` is what a mask gets where a step uncovers ground; by default 0. `keypoint_pairs` are the
    positions of keypoints that change places in a flip, such as those of the left and the right eye.
    """

    # For those that were pickled before these options existed. None leaves it to an enclosing Compose.
    mask_fill: float | None = None
    keypoint_pairs: KeypointPairs | None = None

    def __init__(
        self,
        steps: Iterable[Transform],
        *,
        mask_fill: float | None = None,
        keypoint_pairs: Iterable[Sequence[int]] | None = None,
    ) -> None:
        self.steps = _callables(steps)
        if mask_fill is not None:
            self.mask_fill = checked_mask_fill(mask_fill)
        if keypoint_pairs is not None:
            self.keypoint_pairs = checked_pairs(keypoint_pairs)

    @property
    def has_rules(self) -> bool:
        """Whether it says anything of targets."""
        return self.mask_fill is not None or self.keypoint_pairs is not None

    def fill_pairs(self, request: BatchRequest, read: ReadPair) -> Any | None:
        """As `fill_batch`, for images with masks."""
        is_on_cpu = self._checked_deferral() is None
        if not (is_ours(self) and is_on_cpu and self._ends_in_tensors() and len(request.indices)):
            return None
        return filled_pairs(self, request, read)

    def _apply(self, image: Any, ending: Ending) -> Any:
        sample = Sample.of(image) if self.has_rules else None
        if sample is None:
            return self._through_steps(image, ending)
        rules = sample.rules.overruled(self.mask_fill, self.keypoint_pairs)
        result = self._through_steps(sample.under(rules).carried(), ending)
        after = Sample.of(result)
        if after is None:  # finished views
            return result
        return after.under(sample.rules).carried()

    def _through_steps(self, image: Any, ending: Ending) -> Any:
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
            if plan.output is not None and not step._keeps_tensors():
                plan = Plan.of(plan)  # which says why it cannot follow Normalize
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
        start = _shared(image)
        return tuple(finished(_run(transform, start, ending), ending) for transform in self.transforms)

    def _ends_in_tensors(self) -> bool:
        return _all_end_in_tensors(self.transforms)

    def _foreign_steps(self) -> Iterator[Any]:
        return _foreign_among(self.transforms)

    def _result_count(self) -> int:
        return _results_of(self.transforms)


def _run(step: Any, image: Any, ending: Ending) -> Any:
    if isinstance(image, Sample) and is_ours(step) and not step.runs_user_code:
        # The image is a tensor, which none of our steps that move pixels takes.
        return image._replace(image=step._apply(image.image, ending))
    if is_ours(step):
        return step._apply(image, ending)
    sample = Sample.of(image)
    if sample is None:
        return run_foreign(step, finished(image, result_of))
    return through_foreign(step, sample._replace(image=finished(sample.image, result_of))).carried()


def _shared(image: Any) -> Any:
    """What each of several views begins with."""
    sample = Sample.of(image)
    if sample is None:
        return Plan.of(image).shared()
    return sample._replace(image=Plan.of(sample.image).shared()).carried()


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
    return is_ours(step) and bool(step._keeps_tensors())


def _all_end_in_tensors(steps: list[Any]) -> bool:
    return all(is_ours(step) and step._ends_in_tensors() for step in steps)
