"""Noticing what threads would get wrong: draws from the global generators, and a shared file offset."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from batchwell.libraries.generators import GeneratorStates
from batchwell.workers.holdings.offsets import SharedOffset, shared_offset
from batchwell.workers.processes.status import clock
from batchwell.workers.task import Recipe

_NAMES = {"random": "random", "numpy": "numpy.random", "torch": "torch's global generator"}
_SQLITES_OBJECTION = "SQLite objects created in a thread can only be used in that same thread"
_ONE_FOR_EACH = "Keep one for each thread in a threading.local()"
_BATCHES_ALWAYS_SURVEYED = 4  # datasets often open their files at the first sample
_PAUSE_PER_SURVEY = 50  # later ones pause so many times their own length, and so cost 2% at most


class DrawWatch:
    """Looks for draws over the stretches in which nothing but samples can have made them."""

    def __init__(self, recipe: Recipe) -> None:
        self._remedy = _without_threads(recipe)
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
            f"batchwell.rng(), or {self._remedy}."
        )


class OffsetWatch:
    """Looks through the dataset for a file handle whose offset the threads share."""

    def __init__(self, recipe: Recipe) -> None:
        self._dataset = recipe.dataset if recipe.threads > 1 else None
        self._remedy = _without_threads(recipe)
        self._surveys = 0
        self._next_survey = 0.0
        self._found: SharedOffset | None = None
        self._has_told = False

    def refusal(self, errors: Iterable[BaseException | None]) -> str | None:
        """Why no batch may be given, or None. `errors` are those of its samples."""
        if any(error is not None and _SQLITES_OBJECTION in str(error.args[:1]) for error in errors):
            return f"The threads share one sqlite3 connection. {_ONE_FOR_EACH}, or {self._remedy}."
        if self._found is None or self._found.lock is not None:
            self._survey_if_due()
        if self._found is None or self._found.lock is not None:
            return None
        return (
            f"{self._found.place} is an open {self._found.kind} with one position, which threads would move "
            f"under each other's reads. {_ONE_FOR_EACH}, open it within __getitem__, hold a threading.Lock() "
            f"beside it while reading, read it by offset with os.pread, or {self._remedy}."
        )

    def take_notice(self) -> str | None:
        """A warning, if a handle was accepted only for the lock beside it. It is given once."""
        if self._has_told or self._found is None:
            return None
        self._has_told = True
        return (
            f"The threads share {self._found.place}, an open {self._found.kind} with one position. They get "
            f"wrong data unless {self._found.lock} is held from each seek to the end of its read."
        )

    def _survey_if_due(self) -> None:
        start = clock()
        if self._surveys < _BATCHES_ALWAYS_SURVEYED or start >= self._next_survey:
            self._found = shared_offset(self._dataset)
            self._surveys += 1
            self._next_survey = clock() + _PAUSE_PER_SURVEY * (clock() - start)


def _without_threads(recipe: Recipe) -> str:
    return "use worker processes" if recipe.are_workers_threads else "pass threads=1"
