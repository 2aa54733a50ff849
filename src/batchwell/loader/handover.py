"""From a finished job to the batch that the loop gets: opened, pinned or moved, and transformed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import torch

from batchwell.base import generators, torch_private
from batchwell.base.scope import WHOLE_BATCH, BatchScope, derive_seed
from batchwell.device.cuda_stage import SlotCopy
from batchwell.transport.nesting import move_batch
from batchwell.transport.unpacker import Lease
from batchwell.workers.jobs import Job


class Handover:
    def __init__(
        self, device: Any, pin_memory: bool, transform: Callable[[Any], Any] | None, seeded: bool
    ) -> None:
        self._device = None if device is None else torch.device(device)
        self._pins = pin_memory and device is None and torch_private.can_pin()
        self._transform = transform
        self._seeded = seeded
        self._stream: Any = None
        self._pinner: futures.ThreadPoolExecutor | None = None
        self.works_ahead = self._pins or self._device is not None

    def stage(self, job: Job, reuse: bool) -> None:
        """Begin the copy of a batch, which can then run while the loop trains on the one before."""
        if job.staged is not None or job.result is None or not job.result.has_batch:
            return
        batch = job.result.take_batch()
        from_worker = isinstance(batch, Lease)
        if self._device is not None and self._device.type == "cuda" and from_worker:
            self._stream = self._stream or torch.cuda.Stream(self._device)
            copy = SlotCopy(batch, self._stream, pin=reuse)
            job.staged = lambda: copy.finish(reuse)
        elif self._pins and from_worker:
            job.staged = self._pinning_thread().submit(torch_private.pin, batch.open(reuse=reuse)).result
        else:
            job.staged = lambda: self._moved(batch.open(reuse=reuse) if from_worker else batch)

    def finish(self, job: Job, reuse: bool, key: tuple[int, ...], positions: Sequence[int]) -> Any:
        self.stage(job, reuse)
        batch, job.staged = job.staged(), None
        if self._transform is None:
            return batch
        key = (*key, derive_seed("batch_transform"))
        with contextlib.ExitStack() as scopes:
            if self._seeded:
                scopes.enter_context(generators.generators_put_back())
                generators.seed_generators(derive_seed(*key, *positions[:1]))
            scopes.enter_context(BatchScope(key, positions, [WHOLE_BATCH]))
            return self._transform(batch)

    def _moved(self, batch: Any) -> Any:
        if (device := self._device) is not None:
            return move_batch(batch, device, lambda tensor: tensor.to(device))
        return torch_private.pin(batch) if self._pins else batch

    def _pinning_thread(self) -> futures.ThreadPoolExecutor:
        if self._pinner is None:
            index = torch.cuda.current_device() if torch.cuda.is_available() else -1
            self._pinner = futures.ThreadPoolExecutor(1, "batchwell-pin", _prepare_thread, (index,))
        return self._pinner


def _prepare_thread(device_index: int) -> None:
    if device_index >= 0:
        torch.cuda.set_device(device_index)  # or pinning would open a context on device 0
