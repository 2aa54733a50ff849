"""How much memory and how many cores this process may use, containers included."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

_ASSUMED_MEMORY = 8 << 30  # where the system does not tell (Windows)


def memory_limit(root: Path = Path("/")) -> int:
    """Bytes: the machine's memory or the tightest cgroup limit."""
    limits = [_machines_memory()]
    for folder in _cgroup_folders("memory", root):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores in this process's affinity mask, or its cgroup quota if that is less."""
    cores = _allowed_cores()
    for folder in _cgroup_folders("cpu", root):
        words = _words(folder / "cpu.max")
        if not words:  # cgroups v1
            words = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return max(cores, 1)


def local_ranks() -> int:
    """How many training processes the launcher started on this machine."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        if (value := os.environ.get(name, "")).isdigit():
            return max(int(value), 1)
    return 1


def oom_kills(root: Path = Path("/")) -> int | None:
    """How many processes of this cgroup the kernel has killed for memory; None where it does not say."""
    for folder in _cgroup_folders("memory", root):
        words = _words(folder / "memory.events") + _words(folder / "memory.oom_control")
        if "oom_kill" in words:
            return int(words[words.index("oom_kill") + 1])
    return None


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
