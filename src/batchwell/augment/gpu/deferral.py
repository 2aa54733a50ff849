"""The worker's part: who decodes each picture, and a batch's placeholders gathered into one program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from batchwell.augment.cpu.execution import picture_after, result_of
from batchwell.augment.gpu.array_placeholder import ArrayPlaceholder, unwrapped
from batchwell.augment.gpu.form import Form
from batchwell.augment.gpu.misuse import batch_deferral, out_of_reach, rejects_placeholder, used_as_picture
from batchwell.augment.gpu.placeholder import Placeholder, is_placeholder
from batchwell.augment.gpu.program import Program
from batchwell.augment.gpu.strays import strays_in
from batchwell.augment.gpu.translation import Empty, translate
from batchwell.augment.picture import JpegPart, private_pixels
from batchwell.augment.plan import Crop, Plan, Scale, Shared
from batchwell.base.offload import PictureCounts, Refusal
from batchwell.images.baseline import is_whole_baseline
from batchwell.images.jpeg import Jpeg
from batchwell.images.orientation import UPRIGHT
from batchwell.transport.nested_batches import replace_within

ENGINE_SIDES = range(64, 4097)
"""Of the pictures that the engines are given. Smaller and larger ones have not been tried on them."""
_MOST_SHRINKING = 16
"""A crop with more than so many times the output's pixels is cheaper to resize than to send."""


@dataclass(frozen=True, slots=True)
class Hole:
    """Where in a batch one of the program's tensors belongs."""

    number: int


@dataclass(frozen=True, slots=True)
class SealedBatch:
    """A batch with a `Hole` for each tensor that `program` makes."""

    batch: Any
    program: Program


class GpuDeferral:
    """Makes one batch's placeholders, and then its program. It is a `base.offload.Deferral`."""

    def __init__(self, is_required: bool, has_engines: bool, refusal: Refusal | None) -> None:
        self.is_required = is_required
        self.misuse: Exception | None = None
        self._has_engines = has_engines
        self._refusal = refusal
        self._last_accepted: Jpeg | None = None  # views ask about the same file one after another
        self._has_given_arrays = False

    def ending(self, plan: Plan) -> Any:
        """For a result that the user's code gets to see."""
        if plan.output is not None:
            return self.placeholder_for(plan)
        if not self.is_required:
            return result_of(plan)  # it expects an array, and only a tensor can put off its values
        self._has_given_arrays = True
        return ArrayPlaceholder(self.placeholder_for(plan))

    def placeholder_for(self, plan: Plan) -> Placeholder:
        """Whatever a worker decodes, it decodes now: an error then belongs to the running sample."""
        if not self._is_for_engines(plan):
            plan = _begun_on_cpu(plan)
        return Placeholder.of([plan], Form.of(plan), self.is_required)

    def examine(self, error: Exception) -> None:
        """As `base.offload.Deferral.examine`."""
        if self.misuse is not None or not rejects_placeholder(error, self._has_given_arrays):
            return
        if self.is_required:
            self.misuse = used_as_picture(f"{type(error).__name__}: {str(error).strip()}")
            self.misuse.__cause__ = error
        else:
            self.misuse = error  # which has the batch made again on the CPU, unless it is a stream's

    def seal(self, batch: Any, empty: Empty) -> tuple[Any, PictureCounts]:
        """A `SealedBatch`, or the batch itself if nothing in it is left for the GPU."""
        forms: list[Form] = []
        plans: list[list[Plan]] = []

        def hole_for(item: Placeholder | ArrayPlaceholder) -> Any:
            placeholder = unwrapped(item)
            if placeholder.cpu_result is not None:
                return placeholder.cpu_result
            forms.append(placeholder.form)
            plans.append([self._final(plan) for plan in placeholder.plans])
            return Hole(len(forms) - 1)

        batch = replace_within(batch, lambda item: is_placeholder(unwrapped(item)), hole_for)
        for stray in strays_in(batch):
            if stray.is_required:
                raise out_of_reach()
            stray.become_tensor()
        if not forms:
            return batch, PictureCounts()
        program = translate(forms, plans, empty)
        undecoded = [isinstance(plan.source, JpegPart) for column in plans for plan in column]
        return SealedBatch(batch, program), PictureCounts(undecoded.count(True), undecoded.count(False))

    def _final(self, plan: Plan) -> Plan:
        # A dataset may have kept the placeholder from before its file was refused.
        if self._refusal is not None and not self._is_for_engines(plan):
            return _begun_on_cpu(plan)
        return plan.unshared()

    def _is_for_engines(self, plan: Plan) -> bool:
        """It depends on the file and the machine alone."""
        source = plan.source
        while isinstance(source, Shared):
            source = source.plan.source
        if not self._has_engines or not isinstance(source, JpegPart):
            return False
        jpeg = source.jpeg
        if jpeg is self._last_accepted:
            return True
        if not _suits_engines(jpeg):
            return False
        if self._refusal is not None and self._refusal.covers(jpeg.data):
            return False
        self._last_accepted = jpeg
        return True


def running_deferral() -> GpuDeferral | None:
    """That of the batch that is being made, if its pictures are finished on the GPU."""
    deferral = batch_deferral()
    if isinstance(deferral, GpuDeferral):
        return deferral
    return None


def _suits_engines(jpeg: Jpeg) -> bool:
    height, width = jpeg.size
    if height not in ENGINE_SIDES or width not in ENGINE_SIDES:
        return False
    return jpeg.orientation == UPRIGHT and is_whole_baseline(jpeg.data)


def _begun_on_cpu(plan: Plan) -> Plan:
    """Decoded and cropped into pixels of its own, and resized too if that shrinks it a great deal."""
    operations = plan.operations
    done = 0
    while done < len(operations) and isinstance(operations[done], Crop):
        done += 1
    if done < len(operations) and isinstance(scale := operations[done], Scale):
        height, width = picture_after(plan, done).shape[:2]
        if height * width > _MOST_SHRINKING * scale.size[0] * scale.size[1]:
            done += 1
    return Plan(private_pixels(picture_after(plan, done)), plan.shape, operations[done:], plan.output)
