"""Batches onto a CUDA device, on streams of our own, so that `next()` never waits for a training step."""

from __future__ import annotations

import queue
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from batchwell.base.offload import Finisher, Offload, Refusal
from batchwell.device import cuda, pinned_slots
from batchwell.device.helper_threads import HelperThreads
from batchwell.device.stage import is_movable, moved, outcome_of, start_helpers
from batchwell.libraries import torch_private
from batchwell.transport.nested_batches import replace_within
from batchwell.transport.unpacker import Lease

_DECODING_LANES = 2  # so that the JPEG engines have work while the host prepares the next batch
_OWN_THREADS_STREAM = -1  # its number; the lanes' count up from 0


class CudaStage:
    """Each batch runs through a lane: on a thread if a worker made it, and otherwise within `start`."""

    def __init__(self, device: torch.device, offload: Offload | None, has_workers: bool) -> None:
        self._device = device
        self._offload = offload
        self._lane_count = 1
        if has_workers and offload is not None:
            self._lane_count = _DECODING_LANES
        self.ahead = self._lane_count if has_workers else 0
        self._idle_lanes: queue.SimpleQueue[_Lane] | None = None
        self._threads: HelperThreads | None = None
        self._pins_slots = True

    def start(self, batch: Any, reuse: bool) -> Future[_Transfer]:
        """Send the batch into a lane."""
        if self._idle_lanes is None:
            self._open()  # only now, so that this does not start CUDA before workers are forked
        if self._threads is None:
            return outcome_of(lambda: self._through_lane(_Transfer(batch)))
        opened = outcome_of(lambda: _Transfer(batch.open(reuse)))  # here, as an unpacker serves one thread
        return self._threads.submit(lambda: self._from_slot(opened.result(), batch, reuse))

    def finish(self, ticket: Future[_Transfer]) -> Any:
        """Wait for its lane, and move what only the training loop's thread may move."""
        transfer = ticket.result()
        for tensor in transfer.new_tensors:
            cuda.hand_over(tensor)
        if not transfer.has_leftovers or isinstance(transfer.batch, Refusal):
            return transfer.batch
        with _CopiesAside(cuda.side_stream(self._device, _OWN_THREADS_STREAM)):
            return moved(transfer.batch, self._device)

    def close(self) -> None:
        """End the threads, and drop the lanes with their buffers."""
        if self._threads is not None:
            self._threads.close()
        self._threads = self._idle_lanes = None

    def _open(self) -> None:
        self._device = cuda.with_index(self._device)
        lanes: queue.SimpleQueue[_Lane] = queue.SimpleQueue()
        for number in range(self._lane_count):
            lanes.put(_Lane(cuda.side_stream(self._device, number), self._offload))
        if self.ahead:
            self._threads = start_helpers(self._lane_count, self._device)
        self._idle_lanes = lanes

    def _from_slot(self, transfer: _Transfer, lease: Lease, reuse: bool) -> _Transfer:
        """Holds the lease until the GPU has read the slot, so that no worker can write into it meanwhile."""
        slot = lease.slot
        if slot is None or not lease.has_views:
            return self._through_lane(transfer)
        if not self._pins_slots or not reuse:
            pinned_slots.unpin(slot)
        elif not pinned_slots.pin(slot, lease.size, self._device):
            self._pins_slots = False
        try:
            return self._through_lane(transfer)
        finally:
            if lease.has_views:
                # The loop gets part of the slot: an array, or a tensor in an object that moves itself. From
                # pinned memory, a non_blocking copy of that could still run when a worker reuses the slot.
                self._pins_slots = False
                pinned_slots.unpin(slot)

    def _through_lane(self, transfer: _Transfer) -> _Transfer:
        assert self._idle_lanes is not None
        lane = self._idle_lanes.get()
        try:
            lane.run(transfer)
        finally:
            self._idle_lanes.put(lane)
        return transfer


@dataclass(slots=True)
class _Transfer:
    """One batch on its way. Nothing else refers to it, so its host tensors die when it is replaced."""

    batch: Any
    new_tensors: list[torch.Tensor] = field(default_factory=list)
    has_leftovers: bool = False
    """Whether it holds something that has to be moved on the training loop's own thread."""


class _Lane:
    """A stream, and what finishes pictures on it. One thread uses it at a time."""

    def __init__(self, stream: cuda.SideStream, offload: Offload | None) -> None:
        self._stream = stream
        self._finisher: Finisher | None = None
        if offload is not None:
            self._finisher = offload.finisher(stream)

    def run(self, transfer: _Transfer) -> None:
        """Puts the batch on the device, or a `Refusal`, into `transfer`. The GPU's work has ended by then."""

        def on_device(item: Any) -> Any:
            if not _is_plain_host_tensor(item):
                transfer.has_leftovers = True
                return item
            transfer.new_tensors.append(self._stream.copy(item))
            return transfer.new_tensors[-1]

        try:
            with self._stream.current():
                batch = replace_within(transfer.batch, is_movable, on_device)
                finished = self._with_pictures(batch)
        finally:
            self._stream.wait()
        if isinstance(finished, Refusal):
            transfer.batch = finished
        else:
            transfer.batch, pictures = finished
            transfer.new_tensors += pictures

    def _with_pictures(self, batch: Any) -> tuple[Any, list[torch.Tensor]] | Refusal:
        if self._finisher is None:
            return batch, []
        return self._finisher.finish(batch)


class _CopiesAside(TorchFunctionMode):
    """Within it, an object's own `to` copies its tensors on `stream`, not behind the training step."""

    def __init__(self, stream: cuda.SideStream) -> None:
        self._stream = stream

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_copy = function in (torch.Tensor.to, torch.Tensor.cuda) and _is_plain_host_tensor(args[0])
        if not is_copy:
            return function(*args, **(kwargs or {}))
        with self._stream.current():
            result = function(*args, **(kwargs or {}))
        self._stream.wait()
        cuda.hand_over(result)
        return result


def _is_plain_host_tensor(item: Any) -> bool:
    """Whether a side stream may copy it.

    Other tensors are made of parts that `hand_over` cannot reach, or were made on the training stream.
    """
    if not isinstance(item, torch.Tensor) or not torch_private.is_plain_subclass(type(item)):
        return False
    return item.is_cpu and item.layout is torch.strided and not item.is_nested and not item.is_quantized
