"""How far one worker has come in a stream, with what is needed to get there again."""

from __future__ import annotations

from typing import Any, NamedTuple

from batchwell.order.own_state import OwnState

_SNAPSHOTS_KEPT = 3  # the newest, and one from which two batches can be made again


class Seeds(NamedTuple):
    """What one pass over a stream draws from."""

    key: tuple[int, ...]
    base_seed: int
    shared_seed: int | None
    """For a DataPipe, which shuffles alike in all workers."""


class Snapshot(NamedTuple):
    """A stream's own state, and the global generators', after so many samples."""

    samples: int
    fingerprint: int | None
    own: OwnState
    generators: dict[str, Any] | None
    """None where they are the trainer's."""
    counters: tuple[tuple[str, int], ...] = ()
    """Attributes in which a stream without state may count its passes."""


class Start(NamedTuple):
    """How a pass began."""

    seeds: Seeds
    earlier_passes: int
    """Over the same copy of the dataset. Some streams shuffle by that count."""
    snapshot: Snapshot
    first_size: int = 1
    first_samples: int = 0
    first_fingerprint: int | None = 0
    """Of the first batch, which soon shows a replay that goes astray."""


class Mark(NamedTuple):
    """What a worker reports with each batch."""

    samples: int
    ended: bool
    fingerprint: int | None
    batch_size: int
    snapshot: Snapshot | None
    start: Start | None
    """Only with a pass's first batch."""


class Bookmark(NamedTuple):
    """The sum of one worker's marks."""

    samples: int = 0
    ended: bool = False
    fingerprint: int | None = 0
    """A running hash of all batches. None in an epoch that was resumed from version 1 state."""
    start: Start | None = None
    snapshots: tuple[Snapshot, ...] = ()
    """The last few, oldest first."""
    batch_sizes: tuple[tuple[int, int], ...] = ()
    """(first sample, size), as the size may change at a resume."""
    earlier: Bookmark | None = None
    """Until this pass begins: where the same copy of the dataset stopped in the last one."""

    @property
    def has_begun(self) -> bool:
        return self.samples > 0 or self.ended or self.start is not None

    def after(self, mark: Mark) -> Bookmark:
        """With a worker's next mark added."""
        base = self if mark.start is None else Bookmark(start=mark.start)
        snapshots, sizes = base.snapshots, base.batch_sizes
        if mark.snapshot is not None:
            snapshots = (*snapshots, mark.snapshot)[-_SNAPSHOTS_KEPT:]
        if not sizes or sizes[-1][1] != mark.batch_size:
            sizes = (*sizes, (base.samples, mark.batch_size))
        return Bookmark(mark.samples, mark.ended, mark.fingerprint, base.start, snapshots, sizes)

    def for_next_pass(self) -> Bookmark:
        """An empty one, which remembers where this pass stopped."""
        return Bookmark(earlier=self) if self.has_begun else self

    def batch_size_at(self, samples: int) -> int:
        """The size of the batch that began after so many samples."""
        return next((size for first, size in reversed(self.batch_sizes) if first <= samples), 1)

    def known_fingerprints(self) -> dict[int, int | None]:
        """By the count of samples."""
        known = {snapshot.samples: snapshot.fingerprint for snapshot in self.snapshots}
        if self.start is not None:
            known[self.start.first_samples] = self.start.first_fingerprint
        return {**known, self.samples: self.fingerprint}
