"""Default collation that stacks straight into the memory in which the batch will travel."""

from __future__ import annotations

import array
import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from batchwell.libraries import torch_private
from batchwell.libraries.dtypes import TORCH_DTYPES

Allocate = Callable[[tuple[int, ...], Any], Any]
"""Called like `np.empty`."""

_WORTH_CHECKING = 1 << 20  # below this, one more copy costs less than looking at every sample
_FEW = 16  # samples, for which torch's own way is as quick


def collate_into(allocate: Allocate | None, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
    """`collate_fn(samples)`, with what `default_collate` stacks placed by `allocate(shape, dtype)`."""
    outer, _target.allocate = _target.allocate, allocate
    try:
        if collate_fn is default_collate:
            return torch_private.collate(samples, collate_fn_map=_with_ours(torch_private.collate_table))
        return collate_fn(samples)
    finally:
        _target.allocate = outer


def take_over_default_collate() -> None:
    """In a worker: make a user's own calls of `default_collate` stack into the slot as well."""
    torch_private.collate_table[torch.Tensor] = _with_ours(torch_private.collate_table)[torch.Tensor]


def _with_ours(table: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Entries that the user has replaced stay theirs."""
    table = dict(table)
    if table[int] is torch_private.stock_collate_ints:
        table[int] = _stack_ints
    if table[torch.Tensor] in (torch_private.stock_collate_tensors, _stack_tensors):
        table[torch.Tensor] = _stack_tensors
        if table[np.ndarray] is torch_private.stock_collate_arrays:
            table[np.ndarray] = _stack_arrays
    return table


def _stack_tensors(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if first.is_nested or first.layout is not torch.strided:
        return torch_private.stock_collate_tensors(batch, collate_fn_map=collate_fn_map)
    if getattr(first, "stacks_channels_last", False):  # as `augment.Normalize` marks its results
        return _stack_tensors([picture.permute(1, 2, 0) for picture in batch]).permute(0, 3, 1, 2)
    allocate = _target.allocate
    size = first.numel() * first.element_size() * len(batch)
    if allocate is None or size < _WORTH_CHECKING or not _can_stack_in_place(batch):
        return torch.stack(tuple(batch))
    memory = torch.from_numpy(allocate((size,), np.uint8))
    out = memory.view(first.dtype).view(len(batch), *first.shape)
    return torch.stack(tuple(batch), out=out)


def _can_stack_in_place(batch: Sequence[torch.Tensor]) -> bool:
    """Whether `torch.stack` gives the same with `out=` as without."""
    first = batch[0]
    kind, dtype = type(first), first.dtype
    if not first.is_cpu or first.is_quantized or not torch_private.is_plain_subclass(kind):
        return False
    return all(type(each) is kind and each.dtype is dtype and not each.requires_grad for each in batch)


def _stack_ints(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    if len(batch) > _FEW:
        with contextlib.suppress(TypeError, OverflowError):  # not all are ints of 64 bits
            packed = array.array("q", batch)  # far faster than torch.tensor
            return torch.frombuffer(packed, dtype=torch.int64)
    return torch_private.stock_collate_ints(batch, collate_fn_map=collate_fn_map)


def _stack_arrays(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    shape, dtype = batch[0].shape, batch[0].dtype
    has_rows = shape != () and 0 not in shape
    if has_rows and dtype in TORCH_DTYPES and set(map(type, batch)) == {np.ndarray}:
        with contextlib.suppress(TypeError, ValueError):  # the dtypes or the later axes differ
            if set(map(len, batch)) == {shape[0]}:
                return _concatenated(batch, (len(batch), *shape), dtype)
    return torch_private.stock_collate_arrays(batch, collate_fn_map=collate_fn_map)


def _concatenated(batch: Sequence[Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
    """Arrays of one length, stacked in one call and without a tensor for each."""
    if _target.allocate is None:
        stacked = torch.empty(shape, dtype=getattr(torch, dtype.name), device="cpu")
        out = stacked.detach().numpy()
    else:
        out = _target.allocate(shape, dtype)
        stacked = torch.from_numpy(out)
    np.concatenate(batch, out=out.reshape(-1, *shape[2:]), casting="no")
    return stacked


class _Target(threading.local):
    """Where this thread's collation stacks, which torch's functions have no argument for."""

    allocate: Allocate | None = None


_target = _Target()
