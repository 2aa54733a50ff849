"""How much memory and how many cores this process may use, and this rank's share of them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from batchwell.memory.local_ranks import local_ranks, number_in, slurm_tasks_here

_ASSUMED_MEMORY = 8 << 30  # where the system does not tell (Windows)


def memory_limit(root: Path = Path("/")) -> int:
    """Bytes: the machine's memory or the tightest cgroup limit."""
    return min([_machines_memory(), *(limit for _, limit in _memory_limits(root))])


def memory_of_rank(root: Path = Path("/")) -> int:
    """Bytes: this rank's share of each limit that it has in common with others."""
    shares = [limit // _ranks_within(folder) for folder, limit in _memory_limits(root)]
    return min([_machines_memory() // local_ranks(), *shares])


def usable_cores(root: Path = Path("/")) -> int:
    """The cores in this process's affinity mask, or its cgroup quota if that is less."""
    return max(min([_allowed_cores(), *(quota for _, quota in _core_quotas(root))]), 1)


def cores_of_rank(root: Path = Path("/")) -> int:
    """This rank's share of the usable cores, and at least 1."""
    shares = [quota // _ranks_within(folder) for folder, quota in _core_quotas(root)]
    return max(min([_share_of_mask(), *shares]), 1)


def oom_kills(root: Path = Path("/")) -> int | None:
    """How many processes of this cgroup the kernel has killed for memory; None where it does not say."""
    for folder in _cgroup_folders("memory", root):
        words = _words(folder / "memory.events") + _words(folder / "memory.oom_control")
        if "oom_kill" in words:
            return int(words[words.index("oom_kill") + 1])
    return None


def _share_of_mask() -> int:
    """A launcher may have given each task a mask of its own, which must not be divided again."""
    mask, ranks = _allowed_cores(), local_ranks()
    tasks = slurm_tasks_here() or number_in("SLURM_NTASKS_PER_NODE")
    allotted = number_in("SLURM_CPUS_ON_NODE") or tasks * number_in("SLURM_CPUS_PER_TASK")
    if tasks and allotted:
        return min(mask // max(ranks // tasks, 1), allotted // ranks)
    if number_in("OMPI_MCA_orte_bound_at_launch"):
        return min(mask, (os.cpu_count() or 1) // ranks)
    return mask // ranks


def _ranks_within(cgroup: Path) -> int:
    """SLURM gives each task a cgroup, below that of its step. All others hold every local rank."""
    tasks = slurm_tasks_here()
    if tasks and any(re.fullmatch(r"task_\d+", name) for name in cgroup.parts):
        return max(local_ranks() // tasks, 1)
    return local_ranks()


def _memory_limits(root: Path) -> Iterator[tuple[Path, int]]:
    for folder in _cgroup_folders("memory", root):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        yield from ((folder, int(word)) for word in words if word.isdigit())


def _core_quotas(root: Path) -> Iterator[tuple[Path, int]]:
    for folder in _cgroup_folders("cpu", root):
        words = _words(folder / "cpu.max")
        if not words:  # cgroups v1
            words = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            yield folder, math.ceil(int(words[0]) / int(words[1]))


def _machines_memory() -> int:
    if not hasattr(os, "sysconf"):
        return _ASSUMED_MEMORY
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, innermost first, for cgroups v1 and v2."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")  # v2 names no controllers
        inner = Path(path.lstrip("/"))
        yield from (mount / folder for folder in (inner, *inner.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []  # most of these files exist on one cgroup version only
