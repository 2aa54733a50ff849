"""Makes forks of pytest cheap. The tests fork their workers from a process that holds every framework."""

import ctypes
import gc
import sys
from pathlib import Path

import threadpoolctl
import torch

MADV_COLLAPSE = 25


def prepare_for_forks():
    """To be called again now and then, since tests import more, and their writes split the huge pages."""
    gc.collect()
    gc.freeze()  # or each collection would visit the frameworks' millions of objects

    # A worker would start BLAS's threads only to stop them. This also fills threadpoolctl's cache of paths.
    threadpoolctl.threadpool_limits(1, "blas")

    # Seeding a device that is absent formats the whole of pytest's deep stack, in every worker.
    for device in (torch.xpu, torch.mtia):
        if not device.is_available():
            device.manual_seed_all = lambda seed: None

    if sys.platform == "linux":
        _move_into_huge_pages()


def _move_into_huge_pages():
    """A fork copies one entry for each page. Linux before 6.1 refuses, and forks are then merely slower."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, rights, _offset, _device, _inode, *name = line.split()
        if rights == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in addresses.split("-"))
            madvise(start, end - start, MADV_COLLAPSE)
