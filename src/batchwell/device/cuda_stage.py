"""One transfer of a whole slot to a CUDA device, on a side stream, straight from pinned shared memory."""

from __future__ import annotations

import os
import weakref
from typing import Any

import numpy as np
import torch

from batchwell.base.mapping import PAGE, Mapping, Span
from batchwell.transport.nesting import move_batch
from batchwell.transport.unpacker import Lease, Slot


class SlotCopy:
    """Holds the lease until the copy has ended, so that no worker can write into the slot meanwhile."""

    _finished: Any = None

    def __init__(self, lease: Lease, stream: Any, pin: bool) -> None:
        self._lease = lease
        self._pid = os.getpid()
        self._places: dict[int, tuple[torch.Tensor, int, int]] = {}
        with torch.cuda.stream(stream):
            if pin and lease.slot is not None:
                _pin(lease.slot, lease.size)
            host = torch.from_numpy(np.asarray(Span(lease, lease.address, lease.size)))
            self._copy = host.to(stream.device, non_blocking=True)
            self._finished = stream.record_event()

    def finish(self, reuse: bool) -> Any:
        """The batch, whose tensors are views of the copy."""
        self._finished.synchronize()  # it began a step ago, and does not wait for the training stream
        device = self._copy.device
        self._copy.record_stream(torch.cuda.current_stream(device))
        try:
            return move_batch(self._lease.open(self, reuse), device, self._on_device)
        finally:
            self._places.clear()

    def tensor(self, offset: int, size: int, dtype: torch.dtype, shape: Any, strides: Any) -> Any:
        tensor = self._lease.tensor(offset, size, dtype, shape, strides)
        self._places[id(tensor)] = tensor, offset, size
        return tensor

    def array(self, offset: int, size: int, dtype: Any, shape: Any) -> Any:
        return self._lease.array(offset, size, dtype, shape)

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        _, offset, size = self._places.get(id(tensor), (None, 0, 0))
        if not size or tensor.requires_grad or tensor.__dict__:
            return tensor.to(self._copy.device)
        flat = self._copy[offset : offset + size].view(tensor.dtype)
        flat = flat.clone() if 16 * size < self._copy.numel() else flat  # a kept label must not keep it all
        return flat.as_strided(tensor.shape, tensor.stride()).detach()

    def __del__(self) -> None:
        if self._finished is not None and self._pid == os.getpid():
            self._finished.synchronize()


def _pin(slot: Slot, size: int) -> None:
    """Only the part in use, as pinning makes every page resident."""
    pinned, unpin = _pinned.get(slot, (0, None))
    if size > pinned:
        if unpin is not None:
            unpin()
        size = min(-(-(size + size // 8 * bool(pinned)) // PAGE) * PAGE, slot.memory.size)
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(slot.memory.address, size, 0))
        unpin = weakref.finalize(slot, _unpin, slot.memory, os.getpid())
        unpin.atexit = False
        _pinned[slot] = size, unpin


def _unpin(memory: Mapping, pid: int) -> None:
    if pid == os.getpid():
        torch.cuda.cudart().cudaHostUnregister(memory.address)


_pinned: weakref.WeakKeyDictionary[Slot, tuple[int, Any]] = weakref.WeakKeyDictionary()
