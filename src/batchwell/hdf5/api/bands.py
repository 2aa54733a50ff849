"""Which rows of a file are stored together. The rules here are part of a stored format."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from batchwell.hdf5.reading.reader import Reader

_MOST_WASTE = 1.1  # bytes in the chunks that a block touches, for each byte of its own
_MULTIPLES = (1, 2, 4, 8, 16)  # sixteen of the longest band never waste that much


class Band(NamedTuple):
    """Rows that share their chunks. Without chunks it is one row."""

    rows: int
    row_bytes: float
    """With the padding of chunks that reach past the dataset's edge, which takes room in the cache too."""

    @staticmethod
    def of(reader: Reader, axis: int) -> Band:
        """That of one dataset, whose rows run along `axis`."""
        sides = reader.layout.chunks or (1,) * len(reader.shape)
        extents = [-(-extent // side) * side for extent, side in zip(reader.shape, sides, strict=True)]
        del extents[axis]
        return Band(sides[axis], math.prod(extents) * reader.dtype.itemsize)


def common_band(bands: Sequence[Band]) -> Band:
    """The shortest that suits several fields, whose chunks may end at different rows."""
    own_bytes = sum(band.row_bytes for band in bands)
    for rows in sorted({band.rows * multiple for band in bands for multiple in _MULTIPLES}):
        # On average, a block reaches this many rows further into the chunks at its two ends.
        shared_bytes = sum((band.rows - math.gcd(band.rows, rows)) * band.row_bytes for band in bands)
        row_bytes = own_bytes + shared_bytes / rows
        if row_bytes <= _MOST_WASTE * own_bytes:
            break
    return Band(rows, row_bytes)
