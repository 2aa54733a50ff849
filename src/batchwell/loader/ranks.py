"""Finding this process's rank, and noticing ranks that disagree on the order."""

from __future__ import annotations

import operator
import os
import sys
from collections import Counter
from typing import Any

import torch.distributed as dist

from batchwell.libraries import torch_private

_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_made_at: Counter[str] = Counter()


class InBlocks(tuple[int, int]):
    """As `shard=`: each rank takes a block of the global batch, so that gathering puts it back in order."""


def group_ranks() -> tuple[int, int]:
    """(rank, world size) in the default process group, or (0, 1) without one."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def resolve_shard(shard: Any) -> tuple[int, int]:
    """Asked anew for each pass, since frameworks start their ranks after the loader is made."""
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


def name_for_all_ranks() -> str:
    """The user's line that makes a loader, and how often it has. Other loaders do not shift this."""
    frame: Any = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("batchwell."):
        frame = frame.f_back
    place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    _made_at[place] += 1
    return f"{place}#{_made_at[place]}"


def check_agreement(loader_name: str, ranks: tuple[int, int], facts: str) -> None:
    """The first rank to get here leaves its facts in the group's store. Nobody waits for anybody."""
    if ranks[1] == 1 or ranks != group_ranks():
        return
    key = f"batchwell/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{loader_name}"
    first = torch_private.process_group_store().compare_set(key, "", f"{ranks[0]}|{facts}").decode()
    other, _, their_facts = first.partition("|")
    if their_facts != facts:
        raise ValueError(
            f"The ranks disagree on a sharded loader: rank {other} has {their_facts}, but rank {ranks[0]} "
            f"has {facts}. Give all ranks the same dataset and the same seed; do not add the rank to it."
        )
