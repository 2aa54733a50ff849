"""Bringing a copy of a stream to a bookmark, by the cheapest way that proves to be exact."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import NamedTuple

from tqdm import tqdm

from batchwell.libraries import hugging_face_streams
from batchwell.libraries.generators import GeneratorStates
from batchwell.order import own_state
from batchwell.order.bookmark import Bookmark, Seeds, Snapshot, Start
from batchwell.order.own_state import OwnState
from batchwell.workers.streams.cursor import Cursor

_SECONDS_BEFORE_BAR = 2
_MOST_FRUITLESS_READS = 100  # in a row; by then the stream would never get further


class Shortfall(NamedTuple):
    """Why a bookmark was not reached exactly."""

    reason: str
    has_own_state: bool
    """Then the stream goes on from that. Otherwise it has to begin again."""


def rewind(cursor: Cursor, seeds: Seeds, bookmark: Bookmark) -> Shortfall | None:
    """Afterwards the cursor's next batch is the one that followed `bookmark`, unless this says otherwise."""
    snapshots = [each for each in bookmark.snapshots if each.own.holder or each.own.iterator]
    if bookmark.fingerprint is None or cursor.rules.trust_stream_state:
        return _go_unchecked(cursor, seeds, bookmark, snapshots)
    older = [each for each in snapshots if each.samples < bookmark.samples][-2:]
    may_be_complete = not hugging_face_streams.has_shuffle_buffer(cursor.copy.dataset)
    if older and may_be_complete and _repeats_from(cursor, seeds, older[0], bookmark):
        _count_pass(cursor, bookmark)
        return None
    most = cursor.rules.max_replay
    if most is not None and bookmark.samples > max(most, bookmark.batch_size_at(0)):
        reason = f"it would have to read {bookmark.samples:,} samples again, and max_replay is {most:,}"
    elif bookmark.start is not None and _replay(cursor, bookmark.start, bookmark):
        return None
    else:
        reason = "it gave other batches when it was read again"
    if snapshots:
        _go_unchecked(cursor, seeds, bookmark, snapshots)
    return Shortfall(reason, bool(snapshots))


def relive(cursor: Cursor, earlier: Bookmark) -> Shortfall | None:
    """Leave a copy that missed the last pass as that pass left its own, ready for the next `begin`."""
    if earlier.start is None:
        return None  # that pass was resumed from version 1 state
    if hugging_face_streams.is_bare(cursor.copy.dataset):
        cursor.load(earlier.start.snapshot)
        return None
    newest = earlier.snapshots[-1] if earlier.snapshots else None
    if not cursor.copy.is_stateful:
        return _relive_without_state(cursor, earlier.start, newest)
    if newest is not None and (earlier.ended or cursor.rules.trust_stream_state):
        cursor.load(newest)
        _count_pass(cursor, earlier)
        return None
    return _relive_unfinished(cursor, earlier.start, earlier)


def _relive_unfinished(cursor: Cursor, start: Start, earlier: Bookmark) -> Shortfall | None:
    """Its last batches are read again. A loaded state alone would make the next pass go on with that one."""
    older = [each for each in earlier.snapshots if each.samples < earlier.samples]
    if older:
        cursor.jump_to(start.seeds, older[0])
        _read_up_to(cursor, earlier, {})
    elif (shortfall := rewind(cursor, start.seeds, earlier)) is not None:
        return shortfall
    for _ in range(cursor.rules.batches_ahead):
        cursor.read(earlier.batch_size_at(earlier.samples))
    _count_pass(cursor, earlier)
    return None


def _relive_without_state(cursor: Cursor, start: Start, end: Snapshot | None) -> Shortfall | None:
    has_missed_passes = cursor.copy.passes <= start.earlier_passes
    is_repeated = True
    if has_missed_passes and not cursor.rules.trust_stream_state and _may_count_passes(cursor):
        before = GeneratorStates.capture().to_plain()
        first_batch = Bookmark(start.first_samples, fingerprint=start.first_fingerprint)
        is_repeated = _replay(cursor, start, first_batch._replace(batch_sizes=((0, start.first_size),)))
        if not cursor.owns_generators and GeneratorStates.capture().to_plain() != before:
            is_repeated = True  # it draws from the trainer's generators, which decide its next epoch too
    if end is not None:
        cursor.load_generators(end)
        cursor.copy.load_counters(dict(set(end.counters) - set(start.snapshot.counters)))
    cursor.copy.passes = start.earlier_passes + 1
    return None if is_repeated else Shortfall("it gave other batches when it was read again", False)


def _go_unchecked(
    cursor: Cursor, seeds: Seeds, bookmark: Bookmark, snapshots: list[Snapshot]
) -> Shortfall | None:
    if snapshots:
        cursor.jump_to(seeds, snapshots[-1])
    elif bookmark.start is not None:
        _begin_from(cursor, bookmark.start, bookmark.start.snapshot.own)
    else:
        return Shortfall("it has no state_dict(), and version 1 state cannot be replayed", False)
    _read_up_to(cursor, bookmark, {})
    cursor.fingerprint = bookmark.fingerprint
    _count_pass(cursor, bookmark)
    return None


def _repeats_from(cursor: Cursor, seeds: Seeds, snapshot: Snapshot, bookmark: Bookmark) -> bool:
    try:
        cursor.jump_to(seeds, snapshot)
        return _repeats(cursor, bookmark)
    except Exception:  # some fail on their own state; any other error comes again in the replay
        return False


def _replay(cursor: Cursor, start: Start, bookmark: Bookmark) -> bool:
    for own, spends_a_pass in _ways_to_begin(cursor, start):
        _begin_from(cursor, start, own, spends_a_pass)
        if _repeats(cursor, bookmark):
            cursor.copy.passes = start.earlier_passes + 1
            return True
    return False


def _ways_to_begin(cursor: Cursor, start: Start) -> Iterator[tuple[OwnState, bool]]:
    """The state from before a pass may be that of an unfinished one, which streams take in three ways."""
    own = start.snapshot.own
    yield own, False
    untouched = cursor.copy.untouched
    if own.holder is not None and not own_state.is_same(own.holder, untouched):
        yield own, True
        yield own._replace(holder=untouched), False


def _begin_from(cursor: Cursor, start: Start, own: OwnState, spends_a_pass: bool = False) -> None:
    copy = cursor.copy
    if not copy.is_stateful and _may_count_passes(cursor):
        while copy.passes < start.earlier_passes:
            cursor.touch()
    copy.load_for_new_pass(own)
    if spends_a_pass:
        cursor.touch()
    cursor.load_generators(start.snapshot)
    cursor.begin(start.seeds, after_load=True)


def _may_count_passes(cursor: Cursor) -> bool:
    """As WebDataset's shuffles do. A stream that is told its epoch has no need to."""
    return not callable(getattr(cursor.copy.dataset, "set_epoch", None))


def _count_pass(cursor: Cursor, bookmark: Bookmark) -> None:
    cursor.copy.passes = 1 if bookmark.start is None else bookmark.start.earlier_passes + 1


def _repeats(cursor: Cursor, bookmark: Bookmark) -> bool:
    is_faithful = _read_up_to(cursor, bookmark, bookmark.known_fingerprints())
    return is_faithful and cursor.samples == bookmark.samples


def _read_up_to(cursor: Cursor, bookmark: Bookmark, fingerprints: dict[int, int | None]) -> bool:
    """Read batches and drop them. Stops with False at the first one that has not its known fingerprint.

    An error is passed over, since the training loop may have caught it too. It is raised if the bookmark is
    then not reached, as it is the likely cause.
    """
    error, is_faithful, fruitless_reads = None, True, 0
    with _progress_bar(bookmark.samples - cursor.samples) as bar:
        while is_faithful and cursor.samples < bookmark.samples and not cursor.ended:
            before = cursor.samples
            result = cursor.read(bookmark.batch_size_at(before))
            error = next((each.error for each in result.failures if not each.is_tolerated), error)
            fruitless_reads = fruitless_reads + 1 if cursor.samples == before else 0
            if fruitless_reads > _MOST_FRUITLESS_READS:
                break
            if result.has_batch or cursor.samples >= bookmark.samples:
                is_faithful = fingerprints.get(cursor.samples, cursor.fingerprint) == cursor.fingerprint
            bar.update(cursor.samples - before)
    if error is not None and not (is_faithful and cursor.samples == bookmark.samples):
        raise error
    return is_faithful


def _progress_bar(samples: int) -> _Bar:
    return _Bar(
        desc="batchwell: replaying a stream", total=samples, unit=" samples", delay=_SECONDS_BEFORE_BAR
    )


class _Bar(tqdm):
    """With no thread, and no lock that a killed worker could leave held."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())
