"""The sample that is running on this thread: its random generator and its time in transforms."""

from __future__ import annotations

import contextlib
import hashlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch

from batchwell.base.offload import Deferral

WHOLE_BATCH = -1  # the cursor's value while code runs for a batch and not for one sample


class Cursor(Protocol):
    """One number, `cursor[0]`: the row that is running, or negative. A worker's lies in shared memory."""

    def __getitem__(self, index: int, /) -> int: ...
    def __setitem__(self, index: int, row: int, /) -> None: ...


def rng() -> np.random.Generator:
    """The random generator of the sample that is being read.

    Under batchwell's loader it depends on the seed, the epoch and the sample's position in the epoch
    alone, and calls within one sample return the same advancing generator. Anywhere else each call
    returns a new one, seeded from torch's global generator.
    """
    scope = _running.scope
    if scope is None:
        return np.random.default_rng(torch.empty(2, dtype=torch.int64, device="cpu").random_().tolist())
    return scope.generator()


@contextlib.contextmanager
def one_generator() -> Iterator[None]:
    """Within it, every call of `rng()` returns the same generator, also outside batchwell's loader."""
    if _running.scope is not None:
        yield
        return
    scope = BatchScope((), (), [WHOLE_BATCH])
    scope._generators[WHOLE_BATCH] = rng()
    with scope:
        yield


def running_scope() -> BatchScope | None:
    """That of the batch which this thread is making."""
    return _running.scope


def derive_seed(*parts: int | str) -> int:
    """128 well-mixed bits from `parts`, the same on every platform. Stored orders depend on this."""
    return int.from_bytes(_digest(parts), "little")


def _digest(parts: Sequence[int | str]) -> bytes:
    return hashlib.blake2b(",".join(map(str, parts)).encode(), digest_size=16).digest()


class BatchScope:
    """Entered while one batch is made. `key` and each row's place in `positions` seed its generator."""

    __slots__ = (
        "_generators",
        "_outer",
        "_retried_rows",
        "cursor",
        "deferral",
        "in_transform",
        "key",
        "pictures",
        "positions",
        "transform_seconds",
    )

    def __init__(
        self, key: tuple[int, ...], positions: Sequence[int], cursor: Cursor, deferral: Deferral | None = None
    ) -> None:
        self.key = key
        self.positions = positions
        self.cursor = cursor
        self.deferral = deferral
        self.pictures = 0
        """How many results `augment`'s pipelines have given."""
        self.in_transform = False
        self.transform_seconds = 0.0
        self._generators: dict[int, np.random.Generator] = {}
        self._retried_rows: list[int] = []

    def __enter__(self) -> BatchScope:
        self._outer = _running.scope
        _running.scope = self
        return self

    def __exit__(self, *exception: object) -> None:
        _running.scope = self._outer

    def generator(self) -> np.random.Generator:
        """That of the running row, or of the batch as a whole."""
        row = max(self.cursor[0], WHOLE_BATCH)
        if row not in self._generators:
            # As `default_rng(derive_seed(...))`, which would spend a fifth of its time splitting the number.
            words = np.frombuffer(_digest(self._seed_parts(row)), "<u4")
            self._generators[row] = np.random.Generator(np.random.PCG64(words))
        return self._generators[row]

    def rewind(self) -> None:
        """Start every generator afresh, so that reading a sample again repeats its draws."""
        self._generators.clear()
        self.pictures = 0

    @property
    def retries(self) -> int:
        """How often a row has been read again after a passing error."""
        return len(self._retried_rows)

    @property
    def retries_of_running_row(self) -> int:
        """The same for the running row alone."""
        return self._retried_rows.count(self.cursor[0])

    def begin_retry(self) -> None:
        """The running row is about to be read again, with the same draws."""
        self._retried_rows.append(self.cursor[0])
        self._generators.pop(max(self.cursor[0], WHOLE_BATCH), None)

    def _seed_parts(self, row: int) -> tuple[int | str, ...]:
        if row == WHOLE_BATCH:
            return (*self.key, "batch", *self.positions[:1])
        return (*self.key, "sample", self.positions[row])


class transforming:
    """`with transforming():` books the time inside as transforming in `loader.stats()`. It may nest."""

    __slots__ = ("_scope", "_start")

    def __enter__(self) -> None:
        self._scope = None  # stays None outside a batch, and within another `transforming`
        scope = _running.scope
        if scope is not None and not scope.in_transform:
            self._scope = scope
            scope.in_transform = True
            self._start = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        if self._scope is not None:
            self._scope.in_transform = False
            self._scope.transform_seconds += time.perf_counter() - self._start


class _Running(threading.local):
    scope: BatchScope | None = None


_running = _Running()
