"""Pickling a user's object for a report, which gives up as soon as the pickle would be large."""

from __future__ import annotations

import base64
import io
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np
import torch

from batchwell.memory.containers import SharedList
from batchwell.workers.processes.code_pickles import reduce_code
from batchwell.workers.processes.handles import reduce_handle

MOST_PICKLED_BYTES = 512 << 10


def small_pickle(item: Any) -> str:
    """In base64. Raises ValueError for one that is too large."""
    stream = _BoundedStream()
    _BoundedPickler(stream, 5).dump(item)
    return base64.b64encode(stream.getvalue()).decode()


class _BoundedStream(io.BytesIO):
    def write(self, data: Any) -> int:
        _require_small(self.tell() + memoryview(data).nbytes)
        return super().write(data)


class _BoundedPickler(cloudpickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CodeType):
            return reduce_code(item)
        # These would be copied whole before the first byte is written.
        if isinstance(item, torch.Tensor):
            _require_small(item.untyped_storage().nbytes())
        elif isinstance(item, np.ndarray | SharedList):
            _require_small(item.nbytes)
        reduced = reduce_handle(item)
        if reduced is NotImplemented:
            return super().reducer_override(item)
        return reduced


def _require_small(size: int) -> None:
    if size > MOST_PICKLED_BYTES:
        raise ValueError(f"larger than {MOST_PICKLED_BYTES >> 10} KiB")
