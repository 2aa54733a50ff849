"""Finding this process's rank."""

from __future__ import annotations

import operator
import os
from typing import Any

import torch.distributed as dist

_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)

ShardOption = bool | tuple[int, int]


class InBlocks(tuple[int, int]):
    """As `shard=`: each rank takes a block of the global batch, so that gathering puts it back in order."""


def group_ranks() -> tuple[int, int]:
    """(rank, world size) in the default process group, or (0, 1) without one."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def resolve_shard(shard: Any) -> tuple[int, int]:
    """(rank, world size) for a loader's `shard=`."""
    if shard is False or shard is None:
        return 0, 1
    if shard is True:
        if dist.is_available() and dist.is_initialized():
            return group_ranks()
        pairs = ((os.environ.get(rank), os.environ.get(size)) for rank, size in _LAUNCHER_VARIABLES)
        shard = next(((int(rank), int(size)) for rank, size in pairs if rank and size), (0, 1))
    try:
        rank, world_size = map(operator.index, shard)
    except (TypeError, ValueError):
        raise ValueError(f"shard must be True, False or (rank, world_size), not {shard!r}") from None
    if not 0 <= rank < world_size:
        raise ValueError(f"shard needs 0 <= rank < world_size, but has rank {rank} of {world_size}")
    return rank, world_size
