"""The base of every transform. It makes the draws, and then has the CPU or a GPU carry them out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from batchwell.augment.arguments import checked_probability
from batchwell.augment.cpu.batch_arrays import BatchArrays
from batchwell.augment.cpu.execution import result_of
from batchwell.augment.gpu.array_placeholder import unwrapped
from batchwell.augment.gpu.deferral import GpuDeferral, running_deferral
from batchwell.augment.gpu.misuse import misuse
from batchwell.augment.gpu.placeholder import Placeholder
from batchwell.augment.picture import bytes_held, private_pixels
from batchwell.augment.plan import Operation, Plan, Shared, different_shapes
from batchwell.augment.targets.sample import Sample, with_targets
from batchwell.base.scope import rng, running_scope, transforming
from batchwell.base.source import BatchRequest

Ending = Callable[[Plan], Any]
"""What becomes of a complete plan: pixels, a tensor or a placeholder."""
_GROUP_BYTES = 4 << 20  # of files and pixels, in the samples that are planned and not yet carried out


class Step:
    """Called with encoded bytes, a uint8 array (height x width x channels) or a PIL image.

    Given any of `mask`, `masks`, `boxes`, `labels` and `keypoints` too, it moves them with the image, and
    returns a dict of the same keys. `drawn_on` says how they lie on an image with an EXIF orientation.
    """

    def __call__(self, image: Any, *others: Any, **targets: Any) -> Any:
        if others:
            raise TypeError("a step takes one image; give its targets by name, as in steps(image, mask=mask)")
        deferral = self._checked_deferral()
        ending: Ending = result_of
        if deferral is not None:
            ending = deferral.ending
        image = unwrapped(image)
        if isinstance(image, Placeholder):  # of an earlier call, which has counted it
            return finished(self._apply(with_targets(image.continued(), targets), ending), ending)
        return self._result(with_targets(image, targets), ending)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({settings})"

    @property
    def takes_encoded(self) -> bool:
        """Tells sources to hand over bytes."""
        return True

    @property
    def runs_user_code(self) -> bool:
        """Whether this step, or any within it, is not batchwell's own."""
        return not is_ours(self) or any(True for _ in self._foreign_steps())

    def fill_batch(self, request: BatchRequest, read: Callable[[int], Any]) -> Any | None:
        """The collated results for `read(index)`, each written straight into the batch. None declines."""
        if not is_ours(self) or not len(request.indices):
            return None
        deferral = self._checked_deferral()
        if deferral is not None and not self.runs_user_code:
            placeholders = self._each(request, read, lambda row: deferral.placeholder_for)
            _require_one_size(placeholders, request, read)
            return default_collate(placeholders)
        if deferral is not None or not self._ends_in_tensors():
            return None
        arrays = BatchArrays(request)
        if self.runs_user_code:  # which may reuse the array that a waiting plan would begin with
            samples = self._each(request, read, arrays.ending_in)
        else:
            samples = self._each_in_groups(request, read, arrays.ending_in)
        _require_one_size(samples, request, read)
        return arrays.collated(samples)

    def _extend(self, plan: Plan) -> Plan:
        """`plan` with this step's operations added. All draws are made here, from `rng()`."""
        raise NotImplementedError

    def _apply(self, image: Any, ending: Ending) -> Any:
        """A plan that the next step can extend. Steps that hold others may give finished results instead."""
        return self._extend(Plan.of(image))

    def _ends_in_tensors(self) -> bool:
        """Whether every result is that of a `Normalize`."""
        return False

    def _keeps_tensors(self) -> bool:
        """Whether it may follow `Normalize`, and then leaves the tensor's shape and type as they are."""
        return False

    def _foreign_steps(self) -> Iterator[Any]:
        """Those within this one that are not batchwell's."""
        return iter(())

    def _result_count(self) -> int:
        """How many pictures one call gives."""
        return 1

    def _each(
        self, request: BatchRequest, read: Callable[[int], Any], ending_in: Callable[[int], Ending]
    ) -> list[Any]:
        """The result for each sample. `ending_in(row)` is the ending for that row of the batch."""
        return [self._result(read(index), ending_in(row)) for row, index in request.samples()]

    def _each_in_groups(
        self, request: BatchRequest, read: Callable[[int], Any], ending_in: Callable[[int], Ending]
    ) -> list[Any]:
        """As `_each`, but several samples are planned before any is carried out.

        A picture's pixels push the interpreter out of the processor's caches, so planning is several times
        slower right after one.
        """
        results: list[Any] = []
        while len(results) < len(request.indices):
            plans = self._next_group(request, read, len(results))
            for row, _ in request.samples(len(results), len(results) + len(plans)):
                with transforming():
                    results.append(_carried_out(plans.popleft(), ending_in(row)))
        return results

    def _next_group(self, request: BatchRequest, read: Callable[[int], Any], start: int) -> deque[Any]:
        """The plans of the rows from `start` on, until their files and pixels fill `_GROUP_BYTES`."""
        plans: deque[Any] = deque()
        held = 0
        for _, index in request.samples(start):
            plans.append(self._result(read(index), lambda plan: plan))
            held += _bytes_held(plans[-1])
            if held >= _GROUP_BYTES:
                break
        return plans

    def _result(self, image: Any, ending: Ending) -> Any:
        """One sample's finished result, counted among the batch's pictures."""
        scope = running_scope()
        counted = 0 if scope is None else scope.pictures
        with transforming():
            result = finished(self._apply(image, ending), ending)
        if scope is not None:
            scope.pictures = counted + self._result_count()  # not what a foreign step has called on the way
        return result

    def _checked_deferral(self) -> GpuDeferral | None:
        """The running deferral. Raises if it requires the GPU and a step has no form for that."""
        deferral = running_deferral()
        if deferral is not None and deferral.is_required:
            for step in self._foreign_steps():
                raise misuse(
                    f"The step {step!r} has no GPU form. Leave it out, move it into batch_transform=, or "
                    'pass transform_on="auto", which runs it and the steps before it on the CPU.'
                )
        return deferral


class Sometimes(Step):
    """The base of the steps that do one fixed operation with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = checked_probability(p)

    def _perhaps(self, plan: Plan, operation: Operation) -> Plan:
        if rng().random() < self.p:
            return plan.then(operation)
        return plan


def is_ours(step: Any) -> bool:
    """False for any other callable, and for a user's subclass that does its own thing when called."""
    if not isinstance(step, Step):
        return False
    return str(getattr(type(step).__call__, "__module__", "")).startswith("batchwell.augment.")


def finished(result: Any, ending: Ending) -> Any:
    """Pixels from a foreign step are copied, as it may have given a view of the caller's image."""
    sample = Sample.of(result)
    if sample is not None:
        return sample.caught_up().result(finished(sample.image, ending))
    if isinstance(result, Plan):
        return ending(result)
    is_pixels = isinstance(result, np.ndarray) and result.ndim in (2, 3) and result.size
    if is_pixels:
        return private_pixels(result)
    return result


def _carried_out(planned: Any, ending: Ending) -> Any:
    """For a plan, for views, or for a tensor that a converted pipeline had to make by itself."""
    if isinstance(planned, tuple) and not isinstance(planned, Plan):
        return tuple(_carried_out(view, ending) for view in planned)
    return finished(planned, ending)


def _bytes_held(planned: Any) -> int:
    """By the picture that a plan begins with."""
    if isinstance(planned, Plan):
        if isinstance(planned.source, Shared):
            return _bytes_held(planned.source.plan)
        return bytes_held(planned.source)
    if isinstance(planned, tuple):
        return max(map(_bytes_held, planned))  # views share their picture
    return 0


def _require_one_size(results: list[Any], request: BatchRequest, read: Callable[[int], Any]) -> None:
    """Called when no sample is running: each is sound, so `on_error` must not drop any for its size."""

    def name_of_row(row: int) -> str:
        return getattr(read(int(request.indices[row])), "name", f"row {row} of the batch")

    first_shapes = _shapes_in(results[0])
    for row, result in enumerate(results):
        for first_shape, shape in zip(first_shapes, _shapes_in(result), strict=True):
            if shape != first_shape:
                raise different_shapes(name_of_row(0), first_shape, name_of_row(row), shape)


def _shapes_in(result: Any) -> list[tuple[int, ...]]:
    if isinstance(result, tuple):
        return [shape for view in result for shape in _shapes_in(view)]
    if isinstance(result, Placeholder):
        return [result.form.shape]
    return [tuple(result.shape)]
