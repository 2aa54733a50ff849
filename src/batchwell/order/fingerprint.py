"""A quick hash of a batch that is the same in every process. Part of the stored state."""

from __future__ import annotations

import dataclasses
import types
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from batchwell.libraries import torch_private

_MOST_VALUES = 4096  # of one array or list; those of a longer one are evenly spaced
_MOST_OBJECTS = 256  # of one list, so that the search gets down to their values
_MOST_PARTS = 4096  # which also ends the search of an object that holds itself
_COMMON_DTYPES = frozenset({torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool})
_SCALARS = frozenset({int, float, bool, str, type(None)})


def fingerprint_of(batch: Any, earlier: int = 0) -> int:
    """A running hash: `earlier` is that of all batches before this one."""
    fingerprint, waiting = earlier, deque([batch])
    for _ in range(_MOST_PARTS):
        if not waiting:
            break
        content, parts = _split(waiting.popleft())
        fingerprint = zlib.crc32(content + b";", fingerprint)
        waiting += parts
    return fingerprint


def _split(item: Any) -> tuple[bytes, Sequence[Any]]:
    """The bytes that `item` holds itself, and the objects within it."""
    if isinstance(item, torch.Tensor):
        return _split_tensor(item)
    if type(item) in _SCALARS:
        return ascii(item).encode(), ()
    if isinstance(item, bytes | bytearray):
        return bytes(_spaced(item)), ()
    if isinstance(item, list | tuple):
        values = _spaced(item)
        if _SCALARS.issuperset(map(type, values)):
            return ascii(list(values)).encode(), ()
        return b"", _spaced(item, _MOST_OBJECTS)
    if isinstance(item, Mapping):
        return b"", [list(item.keys()), *item.values()]  # a TensorDict iterates over its rows, not its keys
    if isinstance(item, set | frozenset):  # their order differs from process to process
        return b"", [sorted(map(fingerprint_of, item))]
    if hasattr(type(item), "__array_interface__"):  # NumPy's arrays and numbers, and Pillow's pictures
        values = _spaced(np.asarray(item).reshape(-1))
        return (b"", values.tolist()) if values.dtype.hasobject else (values.tobytes(), ())
    if isinstance(item, type | types.ModuleType):
        return b"", ()
    if dataclasses.is_dataclass(item):
        return b"", [getattr(item, each.name, None) for each in dataclasses.fields(item)]
    return b"", list(getattr(item, "__dict__", {}).values()) or _as_pickle_sees(item)


def _as_pickle_sees(item: Any) -> list[Any]:
    """The parts of an object that has slots or is compiled, such as a path or an Arrow table."""
    try:
        _, *parts = item.__reduce_ex__(4)
    except Exception:  # it cannot be pickled, so there is no way to look into it
        return []
    arguments_and_state, iterators = parts[:2], parts[2:4]
    return [*arguments_and_state, *(list(each) for each in iterators if each is not None)]


def _split_tensor(tensor: torch.Tensor) -> tuple[bytes, Sequence[Any]]:
    if type(tensor) is not torch.Tensor and not torch_private.is_plain_subclass(type(tensor)):
        return b"", ()  # such as a picture that the GPU has yet to make
    if _is_as_numpy_has_it(tensor):  # the same bytes as below, five times sooner
        return _spaced(tensor.numpy().reshape(-1)).tobytes(), ()
    if tensor.is_sparse:
        merged = tensor.detach().coalesce()
        return b"", [merged.indices(), merged.values()]
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return b"", ()
    values = _spaced(tensor.detach().as_subclass(torch.Tensor).reshape(-1))
    packed = torch.empty(len(values), dtype=values.dtype, device="cpu").copy_(values)
    return packed.view(torch.uint8).numpy().tobytes(), ()


def _is_as_numpy_has_it(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    is_lazy = tensor.requires_grad or tensor.is_neg()
    return is_plain and tensor.is_cpu and tensor.dtype in _COMMON_DTYPES and not is_lazy


def _spaced(values: Any, most: int = _MOST_VALUES) -> Any:
    if len(values) <= most:
        return values
    return values[:: (len(values) // most + 1) | 1]  # odd, or it might meet one column only
