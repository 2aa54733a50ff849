"""How a dataset says which of its samples are stored together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

LONE_SAMPLE_BYTES = 1 << 20
"""Up to this size, neighbouring blocks may be joined. A sample that counts as this much stays alone."""


@dataclass(frozen=True, slots=True, eq=False)
class Blocks:
    """What a dataset's `stored_blocks()` returns, for `shuffle="blocks"`.

    The samples are a row of *parts*, such as files, and each part is cut into blocks. Each of the first three
    arguments is one number for all parts, or a sequence with a number for each.

    Args:
        samples: how many samples a part has.
        per_block: how many samples a block has. A part's last block may have fewer.
        sample_bytes: the size of one sample, as it is kept in memory while its block is in use.
        offsets: where each sample lies, if they are not stored in the order of their indices. The parts then
            follow each other by rising offset.
    """

    __module__ = "batchwell"

    samples: npt.ArrayLike
    per_block: npt.ArrayLike
    sample_bytes: npt.ArrayLike
    offsets: npt.ArrayLike | None = None

    @staticmethod
    def of_records(sizes: npt.NDArray[np.integer[Any]], offsets: npt.NDArray[np.int64]) -> Blocks:
        """For samples that are stored one by one, each with its own size and place in a file."""
        return Blocks(1, 1, sizes[np.argsort(offsets, kind="stable")], offsets)

    @staticmethod
    def apart(samples: int) -> Blocks:
        """For samples that gain nothing from being read together, so that their shuffle stays a full one."""
        return Blocks(samples, 1, LONE_SAMPLE_BYTES)
