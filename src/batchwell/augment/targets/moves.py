"""The operations that move pixels, as targets need to know them."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwell.augment.plan import (
    Blur,
    Crop,
    Erase,
    Mirror,
    Operation,
    Pad,
    Recolour,
    Scale,
    Size,
    UpsideDown,
    Warp,
)

Moving = Crop | Pad | Scale | Mirror | UpsideDown | Warp
KeypointPairs = tuple[tuple[int, int], ...]


class Rules(NamedTuple):
    """What a `Compose` says of the targets that pass through it."""

    mask_fill: float = 0
    keypoint_pairs: KeypointPairs = ()

    def overruled(self, mask_fill: float | None, keypoint_pairs: KeypointPairs | None) -> Rules:
        """With those that are not None."""
        rules = self
        if mask_fill is not None:
            rules = rules._replace(mask_fill=mask_fill)
        if keypoint_pairs is not None:
            rules = rules._replace(keypoint_pairs=keypoint_pairs)
        return rules


class Move(NamedTuple):
    """One operation, with the picture's size before and after it."""

    operation: Moving
    size: Size
    new_size: Size
    rules: Rules


def moves_of(operations: Sequence[Operation], size: Size, rules: Rules) -> tuple[Move, ...]:
    """Those of `operations` that move pixels, for a picture that begins at `size`."""
    moves = []
    for operation in operations:
        if isinstance(operation, Recolour | Blur | Erase):
            continue
        new_size = _size_after(operation, size)
        moves.append(Move(operation, size, new_size, _rules_for(operation, rules)))
        size = new_size
    return tuple(moves)


def for_objects(moves: Sequence[Move]) -> list[Move]:
    """No object lies outside the picture, so its own mask is filled with 0 whatever `mask_fill` is."""
    return [move._replace(rules=move.rules._replace(mask_fill=0)) for move in moves]


def checked_mask_fill(mask_fill: Any) -> float | None:
    """As `Compose` takes it."""
    if mask_fill is None:
        return None
    if not isinstance(mask_fill, numbers.Real):
        raise TypeError(f"mask_fill must be one number, not {mask_fill!r}")
    number: float = np.asarray(mask_fill).item()
    return number


def checked_pairs(keypoint_pairs: Iterable[Sequence[int]] | None) -> KeypointPairs | None:
    """As `Compose` takes them."""
    if keypoint_pairs is None:
        return None
    pairs = np.array(list(keypoint_pairs))
    if not pairs.size:
        return ()
    are_pairs = pairs.shape[1:] == (2,) and pairs.dtype.kind in "iu"
    if not are_pairs or pairs.min() < 0 or len(np.unique(pairs)) < pairs.size:
        raise ValueError(f"keypoint_pairs must be pairs of positions, each named once, not {pairs.tolist()}")
    return tuple((one, other) for one, other in pairs.tolist())


def _size_after(operation: Moving, size: Size) -> Size:
    if isinstance(operation, Crop):
        return operation.box.height, operation.box.width
    if isinstance(operation, Pad | Scale):
        return operation.size
    return size


def _rules_for(operation: Moving, rules: Rules) -> Rules:
    """A step's own fill for masks goes before its pipeline's."""
    if isinstance(operation, Pad | Warp) and operation.mask_fill is not None:
        return rules._replace(mask_fill=operation.mask_fill)
    return rules
