"""How many training processes share this machine, as each kind of launcher tells it."""

from __future__ import annotations

import os
import re

import torch

_DECLARED = "BATCHWELL_TRAINER_DEVICES"  # in the environment, so that spawned workers know it too
_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", _DECLARED)
_THIS_MACHINE = re.compile(r"localhost|127(\.\d+){3}|::1")
_LAST_ORDINARY_STEP = 0xFFFFFFF0  # SLURM numbers a batch script and an interactive shell above it


def local_ranks() -> int:
    """At least 1. Launchers nest, as torchrun does within srun, and then the innermost counts the most."""
    if chosen := number_in("BATCHWELL_LOCAL_RANKS"):
        return chosen
    launched = next(filter(None, map(number_in, _COUNTS)), 0) or _world_if_all_here()
    return max(launched, slurm_tasks_here()) or number_in("SLURM_NTASKS_PER_NODE") or 1


def declare_local_ranks(count: int) -> None:
    """For a framework that starts its ranks without saying how many each machine has."""
    os.environ[_DECLARED] = str(count)


def slurm_tasks_here() -> int:
    """How many tasks srun has started on this node. 0 outside a step, where the job's counts mean nothing."""
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID", "")
    if step.isdigit() and int(step) > _LAST_ORDINARY_STEP:
        return 0
    by_node = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    if step.isdigit():
        by_node = (
            by_node or os.environ.get("SLURM_TASKS_PER_NODE") or os.environ.get("SLURM_NTASKS_PER_NODE", "")
        )
    node = number_in("SLURM_NODEID")
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", by_node):  # as in "4(x2),3"
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return 0


def number_in(variable: str) -> int:
    """0 if that environment variable holds none."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def _world_if_all_here() -> int:
    """Ranks that meet at this machine's own address are all on it, as under Fabric and `mp.spawn`."""
    if not _THIS_MACHINE.fullmatch(os.environ.get("MASTER_ADDR", "")):
        return 0
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return number_in("WORLD_SIZE")
