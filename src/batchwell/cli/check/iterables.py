"""`batchwell check` on an iterable of batches whose dataset is out of reach."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils import data

from batchwell.cli.check.batches import nans_in
from batchwell.cli.check.probes import Finding, headline

READING = "reading batches"


def gives_batches(made: Any) -> bool:
    """Whether it is an iterable, but neither a dataset nor a DataLoader."""
    is_map_style = hasattr(made, "__getitem__") and hasattr(made, "__len__")
    if is_map_style or isinstance(made, data.DataLoader | data.IterableDataset):
        return False
    return isinstance(made, Iterable)


class Survey:
    """Reads one pass, or as much of it as fits into `seconds` after its first batch."""

    def __init__(self, batches: Iterable[Any], seconds: float) -> None:
        self.findings: list[Finding] = []
        self.rate: float | None = None
        """Batches per second after the first, if there were more."""
        self._seconds = seconds
        self._waits = self._read(batches)

    def begin(self) -> None:
        """Read the first batch."""
        if next(self._waits, None) is None and not self.findings:
            fix = "Check the paths and filters."
            self.findings.append(Finding("fault", "batches", "There are no batches.", fix))

    def go_on(self) -> None:
        """Read the others."""
        deadline, total = time.monotonic() + self._seconds, 0.0
        for count, waited in enumerate(self._waits, 1):
            total += waited
            self.rate = count / max(total, 1e-9)
            if time.monotonic() > deadline:
                return

    def _read(self, batches: Iterable[Any]) -> Iterator[float]:
        """Looks at each batch, and gives the seconds that it took to come."""
        step, asked = 0, time.perf_counter()
        try:
            for batch in batches:
                waited = time.perf_counter() - asked
                self._look_at(batch, step)
                yield waited
                step, asked = step + 1, time.perf_counter()
        except Exception as error:
            fix = "Check the dataset behind it, to have the sample named."
            self.findings.append(Finding("fault", "batches", f"Batch {step} raised {headline(error)}", fix))

    def _look_at(self, batch: Any, step: int) -> None:
        if not self.findings and (found := next(nans_in(batch), None)):
            message = f"{found[0]} holds NaN, in batch {step}."
            self.findings.append(Finding("fault", "nan", message, "Repair or drop such samples."))
