"""The test of `batchwell check` that tries `threads=` on a dataset whose samples wait."""

from __future__ import annotations

import itertools
import warnings

import batchwell
from batchwell.cli.check.batches import are_equal
from batchwell.cli.check.probes import Finding, headline
from batchwell.cli.check.subject import Subject
from batchwell.order.own_state import is_stateful

_THREADS = 16
_COMPARED_BATCHES = 8
_WORTH_TRYING = 0.25  # of the samples' time, spent waiting
_SHORTEST_WAIT = 0.0005  # seconds for each sample
_WORTH_TELLING = 1.3  # times the rate of one thread


def threads(subject: Subject) -> list[Finding]:
    """Whether threads make it faster, and give the same samples."""
    if subject.is_stream or is_stateful(subject.dataset):
        return []
    single = subject.loader(1, persistent_workers=True)
    single_rate, stats = subject.rate_of(single, _COMPARED_BATCHES), single.stats()
    work = stats.read_seconds + stats.transform_seconds
    if stats.blocked_seconds < max(_WORTH_TRYING * work, _SHORTEST_WAIT * stats.samples):
        return []
    if obstacle := _obstacle(subject):
        message = f"Samples spend their time waiting, but threads={_THREADS} cannot be used. {obstacle}"
        return [Finding("advice", "threads", message, "Mend that, or use more workers than there are cores.")]
    threaded = subject.loader(1, persistent_workers=True, threads=_THREADS)
    gain = subject.rate_of(threaded, _COMPARED_BATCHES) / single_rate
    if gain < _WORTH_TELLING:
        return []
    message = f"Samples spend their time waiting: {_THREADS} threads make a worker {gain:.1f} times as fast."
    return [Finding("advice", "threads", message, f"Pass threads={_THREADS}, or more.")]


def _obstacle(subject: Subject) -> str | None:
    """Why threads would not give the batches of one thread."""
    subject = subject.with_fixed_order(_COMPARED_BATCHES)
    expected = list(itertools.islice(subject.loader(1), _COMPARED_BATCHES))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", batchwell.BatchwellWarning)
        try:
            given = list(itertools.islice(subject.loader(1, threads=_THREADS), _COMPARED_BATCHES))
        except Exception as error:
            return headline(error)
    if len(given) == len(expected) and all(map(are_equal, expected, given)):
        return None
    reasons = [str(each.message) for each in caught if each.category is batchwell.BatchwellWarning]
    return " ".join(["The samples then differ from those of one thread.", *reasons[:1]])
