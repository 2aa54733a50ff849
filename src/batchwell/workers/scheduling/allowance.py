"""How many batches may be in flight, given the memory that they take."""

from __future__ import annotations

from batchwell.memory.limits import memory_of_rank
from batchwell.workers.processes.pool import live_pools

_SHARE_OF_LIMIT = 0.25  # for all loaders of all ranks on the machine together
_FORGETTING = 0.98  # per batch, so that one huge batch does not hold prefetching down for good


class Allowance:
    """One loader's. It outlives passes, so that only the first has to find out how large batches are."""

    def __init__(self, max_memory: int | None) -> None:
        self._given = max_memory
        self._for_process = 0.0 if max_memory else _SHARE_OF_LIMIT * memory_of_rank()
        self._batch_bytes = 0.0

    def observe(self, size: int) -> None:
        """Note the bytes of a batch that has arrived."""
        self._batch_bytes = max(size, _FORGETTING * self._batch_bytes)

    @property
    def batch_bytes(self) -> float:
        """Of the largest recent batch, or 0 before the first."""
        return self._batch_bytes

    def fits(self, batches: int) -> bool:
        """Whether there is memory for so many."""
        return batches * self._batch_bytes <= self._bytes

    def most_in_flight(self, window: int) -> int:
        """At least one."""
        if not self._batch_bytes:
            return 1 if self._given else window
        return max(int(self._bytes // self._batch_bytes), 1)

    def guard(self, window: int) -> int:
        """For tasks sent before any batch was seen: the batch size above which a worker should decline."""
        return 0 if self._batch_bytes else int(self._bytes // window) + 1

    @property
    def _bytes(self) -> float:
        return self._given or self._for_process / max(len(live_pools), 1)
