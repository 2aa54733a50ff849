"""Steps on whole batches, for the loader's `batch_transform`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchwell.augment.compose import Compose, Views
from batchwell.augment.cpu.execution import result_of
from batchwell.augment.gpu import execution
from batchwell.augment.gpu.form import Form
from batchwell.augment.gpu.translation import translate_tensor
from batchwell.augment.plan import Plan, different_shapes
from batchwell.augment.step import Step, is_ours
from batchwell.augment.targets.batch_layout import BatchLayout
from batchwell.augment.targets.batch_paths import Key, replaced
from batchwell.augment.targets.batch_targets import with_moved_targets
from batchwell.augment.targets.sample import Sample
from batchwell.augment.targets.targets import Targets
from batchwell.base.scope import one_generator


class Batched:
    """Runs `steps` on a uint8 batch on whichever device holds it, with the kernels of `transform_on`.

    Each image gets its own draws. The batch may be a tensor, or lists, tuples and dicts around tensors:
    every uint8 tensor with four axes is taken for images, or only those under `field`, a key or a position.
    Images are images x height x width x channels, as collated arrays are, unless `channels_first`.

    Targets move with their images. Masks are found by their shape, and the others by the keys "boxes",
    "labels" and "keypoints". The arguments of those names give other keys or positions, or [] for none.
    """

    _named: Any = MappingProxyType({})  # for those that were pickled before targets could be named

    def __init__(
        self,
        steps: Iterable[Any] | Any,
        field: Key | None = None,
        *,
        channels_first: bool = False,
        mask: Key | list[Key] | None = None,
        boxes: Key | list[Key] | None = None,
        labels: Key | list[Key] | None = None,
        keypoints: Key | list[Key] | None = None,
    ) -> None:
        if callable(steps):
            steps = [steps]
        self.steps = _flattened(steps)
        self.field = field
        self.channels_first = channels_first
        named = {"mask": mask, "boxes": boxes, "labels": labels, "keypoints": keypoints}
        self._named = {kind: _keys(kind, keys) for kind, keys in named.items() if keys is not None}
        _require_normalize_last(list(_leaves(self.steps)))

    def __call__(self, batch: Any) -> Any:
        layout = BatchLayout(batch, self.field, self._named, self.channels_first)
        if not layout.images:
            raise TypeError(
                "Batched found no uint8 tensor with four axes; leave Normalize out of the dataset"
            )
        if self.field is None and len(set(map(layout.channels_of, layout.images.values()))) > 1:
            raise ValueError(
                "the batch holds several kinds of image; name masks with mask=, or images with field="
            )
        with one_generator():
            drawn = {path: self._drawn(images, layout) for path, images in layout.images.items()}
        has_moves = any(sample.moves for samples in drawn.values() for sample in samples)
        belongings = layout.belongings() if has_moves else {}
        for path, images in layout.images.items():
            samples = drawn[path]
            batch = replaced(batch, path, self._run(images, samples, layout))
            if belongings.get(path):
                journeys, new_size = [sample.moves for sample in samples], samples[0].size
                batch = with_moved_targets(
                    batch, belongings[path], journeys, layout.size_of(images), new_size
                )
        return batch

    def __repr__(self) -> str:
        return f"Batched({self.steps!r})"

    def _drawn(self, images: Tensor, layout: BatchLayout) -> list[Sample]:
        """On the CPU and image by image: the draws are those of the per-sample forms, on every device."""
        if layout.channels_of(images) > 4:
            shape = tuple(images.shape)
            raise ValueError(f"a batch of shape {shape} needs channels_first={not self.channels_first}")
        start = _blank(images, layout)
        pipeline, no_targets = Compose(self.steps), Targets.none(start.size)
        if not layout.may_hold_targets:  # noting the moves would cost the training process half as much again
            return [Sample(pipeline._extend(start), no_targets) for _ in range(len(images))]
        carried = Sample(start, no_targets).carried()
        samples = []
        for _ in range(len(images)):
            sample = Sample.of(pipeline._apply(carried, result_of))
            assert sample is not None  # only Views and foreign steps give anything else
            samples.append(sample)
        return samples

    def _run(self, images: Tensor, samples: list[Sample], layout: BatchLayout) -> Tensor:
        plans: list[Plan] = [sample.image for sample in samples]
        # An empty batch has the form of a full one.
        first = plans[0] if plans else Compose(self.steps)._extend(_blank(images, layout))
        if len({plan.output and plan.output.dtype for plan in plans}) > 1:
            raise ValueError("the draws give some images another type than others; Normalize all or none")
        for row, plan in enumerate(plans):
            if plan.shape != first.shape:
                raise different_shapes("image 0", first.shape, f"image {row}", plan.shape)
        program = translate_tensor(self._form(first, len(plans)), plans, images, self.channels_first)
        return execution.run_without_engines(program, images.device, execution.kernels_for(images.device))[0]

    def _form(self, plan: Plan, count: int) -> Form:
        if plan.output is not None or not self.channels_first:
            return Form.of(plan)._replace(batch_shape=(count,))
        shape = plan.channels, *plan.size
        return Form((count,), shape, torch.uint8, channels_first=True, is_interleaved=False)


def _blank(images: Tensor, layout: BatchLayout) -> Plan:
    """Draws depend on the shape alone. It is shared, so that a first crop stays an operation."""
    pixels = np.broadcast_to(np.uint8(0), (*layout.size_of(images), layout.channels_of(images)))
    return Plan(pixels, pixels.shape).shared()


def _flattened(steps: Iterable[Any]) -> list[Step]:
    flat: list[Step] = []
    for step in steps:
        if isinstance(step, Compose) and is_ours(step) and not step.has_rules:
            flat += _flattened(step.steps)
        else:
            flat.append(step)
    for step in _leaves(flat):
        if not is_ours(step) or step.runs_user_code or isinstance(step, Views) or step._result_count() > 1:
            raise TypeError(f"{step!r} has no batched form; all of batchwell's own steps do, except Views")
    return flat


def _leaves(steps: Iterable[Any]) -> Iterator[Any]:
    """With the steps of each `Compose` in its place."""
    for step in steps:
        if isinstance(step, Compose) and is_ours(step):
            yield from _leaves(step.steps)
        else:
            yield step


def _require_normalize_last(steps: list[Step]) -> None:
    on_uint8 = [step for step in steps if not step._keeps_tensors()]
    if any(step._ends_in_tensors() for step in on_uint8[:-1]):
        raise ValueError("Normalize must be the last step, but for RandomErasing: the others work on uint8")


def _keys(kind: str, keys: Key | list[Key]) -> list[Key]:
    if not isinstance(keys, list | tuple):
        return [keys]
    if kind != "mask" and len(keys) > 1:
        raise ValueError(f"{kind} must be one key or position, or [] for none, not {keys!r}")
    return list(keys)
