"""Workers' slots, registered with CUDA so that the GPU can read them directly."""

from __future__ import annotations

import logging
import math
import os
import weakref
from typing import Any, NamedTuple

import torch

from batchwell.device import cuda
from batchwell.memory.mapping import PAGE, Mapping
from batchwell.transport.unpacker import Slot

_log = logging.getLogger("batchwell")


def pin(slot: Slot, size: int, device: torch.device) -> bool:
    """Pin the first `size` bytes, unless they are already. After False, none of the slot is pinned."""
    if slot in _pins and size <= _pins[slot].size:
        return True
    unpin(slot)
    # Not the whole slot, as pinning makes every page resident; but a later batch may be a little larger.
    pages = math.ceil(1.25 * size / PAGE)
    size = min(pages * PAGE, slot.memory.size)
    if not cuda.register(device, slot.memory.address, size):
        _log.info("Shared memory cannot be pinned here, so batches reach the GPU by a slower copy.")
        return False
    release = weakref.finalize(slot, _unregister, slot.memory, device, os.getpid())
    release.atexit = False
    _pins[slot] = _Pin(size, release)
    return True


def unpin(slot: Slot) -> None:
    """If it is pinned. No copy from it may still run."""
    if slot in _pins:
        _pins.pop(slot).release()


class _Pin(NamedTuple):
    """How many bytes of a slot are pinned, and what unpins them."""

    size: int
    release: weakref.finalize[Any, Slot]


def _unregister(memory: Mapping, device: torch.device, pid: int) -> None:
    if pid == os.getpid():  # a forked child must not call CUDA
        cuda.unregister(device, memory.address)


_pins: weakref.WeakKeyDictionary[Slot, _Pin] = weakref.WeakKeyDictionary()
