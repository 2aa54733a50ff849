"""Noticing what threads would get wrong: draws from the global generators, and a shared file offset."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from batchwell.libraries.generators import GeneratorStates
from batchwell.workers.holdings.offsets import shared_offset
from batchwell.workers.processes.status import clock

_NAMES = {"random": "random", "numpy": "numpy.random", "torch": "torch's global generator"}
_BATCHES_ALWAYS_SURVEYED = 4  # datasets often open their files at the first sample
_PAUSE_PER_SURVEY = 50  # later ones pause so many times their own length, and so cost 2% at most


class DrawWatch:
    """Looks for draws over the stretches in which nothing but samples can have made them."""

    def __init__(self) -> None:
        self._states: GeneratorStates | None = None
        self._drawn: list[str] = []
        self._has_told = False

    def begin_stretch(self) -> None:
        """It goes on if one has begun already."""
        if self._states is None and not self._drawn:
            self._states = GeneratorStates.capture()

    def drop_stretch(self) -> None:
        """Other code may draw from here on."""
        self._states = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Ends the stretch, and begins the next one afterwards."""
        before, self._states = self._states, None
        if before is not None:
            self._drawn = GeneratorStates.capture().differing_from(before)
        yield
        self.begin_stretch()

    def take_notice(self) -> str | None:
        """A warning, if there were draws. It is given once."""
        if self._has_told or not self._drawn:
            return None
        self._has_told = True
        names = " and ".join(_NAMES[name] for name in self._drawn)
        return (
            f"Samples draw from {names}, which all threads share. These draws depend on timing, so they will "
            "not repeat with the same seed, after a resume or after a worker's death. Draw from "
            "batchwell.rng(), or pass threads=1."
        )


class OffsetWatch:
    """Looks through the dataset for a file handle whose offset the threads share."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._surveys = 0
        self._next_survey = 0.0
        self._refusal: str | None = None

    def refusal(self) -> str | None:
        """Why no batch may be given, or None."""
        start = clock()
        is_due = self._surveys < _BATCHES_ALWAYS_SURVEYED or start >= self._next_survey
        if is_due and self._refusal is None:
            self._refusal = shared_offset(self._dataset)
            self._surveys += 1
            self._next_survey = clock() + _PAUSE_PER_SURVEY * (clock() - start)
        return self._refusal
