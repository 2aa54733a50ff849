"""Pickling a user's object for a report, which gives up as soon as the pickle would be large."""

from __future__ import annotations

import base64
import io
import re
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np
import torch

from batchwell.memory.containers import SharedList
from batchwell.storage.url import OptionsText, Url
from batchwell.workers.processes.code_pickles import reduce_code
from batchwell.workers.processes.handles import reduce_handle

MOST_PICKLED_BYTES = 512 << 10

# For URLs and options in the user's own objects: a query, a password, or the name of a usual secret.
_SECRET = re.compile(
    rb"https?://[!-~]{1,2000}?\?[!-~]|://[!-.0-~]{1,400}@"
    rb'|secret_access_key|session_token|service_account_key|account_key|sas_key|sas_token|client_secret|_headers"'
    rb'|"(secret|token|bearer_token|access_key|sse_customer_key_base64|headers)":',
    re.IGNORECASE,
)
_HOLDS_SECRET = "it holds credentials or a signed URL, which a report must not keep"


def small_pickle(item: Any) -> str:
    """In base64. Raises ValueError for one that is too large, or that seems to hold a secret."""
    stream = _BoundedStream()
    _BoundedPickler(stream, 5).dump(item)
    if _SECRET.search(stream.getvalue()):
        raise ValueError(_HOLDS_SECRET)
    return base64.b64encode(stream.getvalue()).decode()


class _BoundedStream(io.BytesIO):
    def write(self, data: Any) -> int:
        _require_small(self.tell() + memoryview(data).nbytes)
        return super().write(data)


class _BoundedPickler(cloudpickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CodeType):
            return reduce_code(item)
        if isinstance(item, Url | OptionsText) and item.may_hold_secret:
            raise ValueError(_HOLDS_SECRET)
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
