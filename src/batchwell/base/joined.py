"""Several sources laid end to end, so that the parts of a `ConcatDataset` still give whole batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from batchwell.base.scope import Cursor
from batchwell.base.source import BatchRequest
from batchwell.base.wrappers import Leaves, Share

_FEWEST_ROWS = 3  # of each source, on average; fewer are quicker to read singly


class Joined:
    """Has each source read its own rows, and puts them together. `Source.joined` may know a quicker way."""

    def __init__(self, leaves: Leaves) -> None:
        self.leaves = leaves

    def read_batch(self, request: BatchRequest) -> Any | None:
        """As `Source.read_batch`, where the indices are `Leaves.places`."""
        shares = self.leaves.shares(request.indices)
        if len(shares) == 1:
            return shares[0].leaf.read_batch(BatchRequest(shares[0].indices, request.empty, request.cursor))
        if len(request.indices) < _FEWEST_ROWS * len(shares):
            return None
        if any(share.leaf.transform is not None or share.leaf.runs_user_code for share in shares):
            return None  # draws from the global generators would come in another order
        batches = []
        for share in shares:
            cursor = None if request.cursor is None else _ShareCursor(request.cursor, share.rows)
            batches.append(share.leaf.read_batch(BatchRequest(share.indices, np.empty, cursor)))
            if batches[-1] is None:
                return None
        if not _are_alike(batches):
            return None  # default_collate knows whether to promote, or what to raise
        return _interleaved(batches, shares, request)


@dataclass(frozen=True, slots=True)
class _ShareCursor:
    """Turns a share's rows into those of the batch."""

    cursor: Cursor
    rows: npt.NDArray[np.int64]

    def __getitem__(self, index: int) -> int:
        return self.cursor[index]

    def __setitem__(self, index: int, row: int) -> None:
        self.cursor[index] = row if row < 0 else int(self.rows[row])


def _are_alike(batches: Sequence[Any]) -> bool:
    """Whether they differ in nothing but their lengths and values."""
    first = batches[0]
    if any(type(batch) is not type(first) for batch in batches):
        return False
    if type(first) is torch.Tensor:
        return len({(batch.dtype, batch.shape[1:]) for batch in batches}) == 1
    if type(first) is dict:
        has_same_keys = all(batch.keys() == first.keys() for batch in batches)
        return has_same_keys and all(_are_alike([batch[key] for batch in batches]) for key in first)
    if type(first) not in (list, tuple):
        return False
    if all(map(_is_text, batches)):
        return True
    has_same_fields = all(len(batch) == len(first) for batch in batches)
    return has_same_fields and all(map(_are_alike, zip(*batches, strict=True)))


def _interleaved(batches: Sequence[Any], shares: list[Share], request: BatchRequest) -> Any:
    """One batch, with the rows of each share in their places."""
    first = batches[0]
    if type(first) is torch.Tensor:
        out = request.empty((len(request.indices), *first.shape[1:]), first.numpy().dtype)
        for share, batch in zip(shares, batches, strict=True):
            out[share.rows] = batch.numpy()
        return torch.from_numpy(out)
    if type(first) is dict:
        return {key: _interleaved([batch[key] for batch in batches], shares, request) for key in first}
    if _is_text(first):
        texts = np.empty(len(request.indices), object)
        for share, batch in zip(shares, batches, strict=True):
            texts[share.rows] = np.array(batch, object)
        return type(first)(texts)
    return [_interleaved(field, shares, request) for field in zip(*batches, strict=True)]


def _is_text(collated: Sequence[Any]) -> bool:
    return all(type(each) in (str, bytes) for each in collated)
