"""What a dataset can offer the loader beyond `__getitem__`: names for its samples, and whole batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
from torch.utils.data import Dataset

from batchwell.base.scope import WHOLE_BATCH, Cursor, transforming

if TYPE_CHECKING:
    from batchwell.base.joined import Joined
    from batchwell.base.wrappers import Leaves


@dataclass(frozen=True, slots=True)
class BatchRequest:
    """The samples that a source should read, and the memory to read them into."""

    indices: npt.NDArray[np.int64]
    """Each within `range(len(source))`; in any order, and repeats are possible."""

    empty: Callable[[tuple[int, ...], Any], npt.NDArray[Any]] = np.empty
    """Like `np.empty(shape, dtype)`. In a worker the array lies in the batch's shared slot, so it must
    not be kept after `read_batch` returns."""

    cursor: Cursor | None = None
    """Where the loader sees which sample is running."""

    def samples(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
        """(row, index) pairs of all rows, or of those from `start` to before `stop`.

        Each is the running sample (for `rng()`, timeouts, crashes) in turn.
        """
        cursor = [WHOLE_BATCH] if self.cursor is None else self.cursor
        for row, index in enumerate(self.indices[start:stop].tolist(), start):
            cursor[0] = row
            yield row, index
        cursor[0] = WHOLE_BATCH


class Source(Dataset[Any]):
    """The base of batchwell's own datasets."""

    transform: Callable[[Any], Any] | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def sample_name(self, index: int) -> str | None:
        """The path or key of a sample, for error messages. It must not read the sample."""
        return None

    def read_batch(self, request: BatchRequest) -> Any | None:
        """Exactly `default_collate([self[i] for i in request.indices])`, or None to be read sample by sample.

        The loader calls this only with default collation and where no subclass overrides `__getitem__`.
        If it raises, the loader reads the samples one by one to name the bad one.
        """
        return None

    def joined(self, leaves: Leaves) -> Joined | None:
        """What reads batches across these sources, of which this is the first, quicker than one by one."""
        return None

    def expect_shuffle(self, window: int | None) -> None:
        """A loader is going to shuffle it: all of it, or blocks within a window of so many bytes.

        A source says what its blocks are with a method `stored_blocks()`, which returns `Blocks`.
        """

    def expect(self, indices: npt.NDArray[np.int64]) -> Iterable[Any]:
        """What reading these samples will read, so that the loader can have it fetched ahead.

        Each item is a `storage.read_ahead.Ranges`, or the path of a file that is read whole. An answer that
        is wrong or incomplete costs only time.
        """
        return ()

    @property
    def is_remote(self) -> bool:
        """Whether it reads from a URL. If not, `expect` is asked only while reads wait for a device."""
        return False

    @property
    def runs_user_code(self) -> bool:
        """False lets the loader skip seeding the global generators, which only user code draws from.

        Any transform counts: on a grey array, even a converted pipeline runs the original steps.
        """
        return self.transform is not None

    def _transformed(self, sample: Any) -> Any:
        if self.transform is None:
            return sample
        with transforming():
            return self.transform(sample)
