"""`retry_on=`: a passing error is tried again with the same draws."""

import itertools
import time

import h5py
import numpy as np
import pytest

import batchwell
from batchwell import BatchwellWarning, DataLoader, hdf5
from tests.support import Noise, assert_same, first_time


def fail_at_first(folder, name, times):
    if any(first_time(folder, f"{name}-{attempt}") for attempt in range(times)):
        raise ConnectionResetError(f"no answer for {name}")


class Flaky(Noise):
    """Draws from every generator, and then fails as often as `failures` says for its index."""

    def __init__(self, length, failures, folder):
        super().__init__(length)
        self.failures, self.folder = failures, folder

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        fail_at_first(self.folder, index, self.failures.get(index, 0))
        return sample


class BatchedFlaky(Flaky):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.filterwarnings("ignore:Samples draw")
@pytest.mark.parametrize("kind", [Flaky, BatchedFlaky])
@pytest.mark.parametrize(("workers", "threads"), [(0, 1), (2, 1), (0, 4), (2, 4)])
def test_a_passing_error_changes_no_draw_and_is_counted(tmp_path, kind, workers, threads):
    options = {"seed": 1, "num_workers": workers, "threads": threads, "retry_on": OSError}
    loader = DataLoader(kind(12, {1: 1, 10: 2}, tmp_path), 4, **options)
    repeatable = slice(None) if threads == 1 else slice(3, None)  # with threads, the draws of rng() alone
    for ours, calm in zip(loader, DataLoader(kind(12, {}, tmp_path), 4, seed=1), strict=True):
        assert_same([ours[0], ours[1][:, repeatable]], [calm[0], calm[1][:, repeatable]])
    assert (loader.stats().retries, loader.stats().errors) == (3, [])


def test_only_the_last_failure_goes_to_on_error(tmp_path):
    loader = DataLoader(Flaky(4, {1: 1, 2: 9}, tmp_path), 4, retry_on=(OSError,), retries=1, on_error="skip")
    with pytest.warns(BatchwellWarning, match="Skipped sample 2"):
        assert next(iter(loader))[0].tolist() == [0, 1, 3]
    assert sorted(path.name for path in tmp_path.glob("[12]-*")) == ["1-0", "2-0", "2-1"]
    assert loader.stats().retries == 2


def test_other_errors_are_not_tried_again(tmp_path):
    loader = DataLoader(Flaky(4, {1: 1}, tmp_path), 4, retry_on=TimeoutError)
    with pytest.raises(ConnectionResetError):
        list(loader)
    assert loader.stats().retries == 0


def test_pauses_grow_and_are_no_hang(tmp_path):
    class Timed(Flaky):
        def __getitem__(self, index):
            self.times = [*getattr(self, "times", []), time.monotonic()]
            super().__getitem__(index)
            return self.times

    options = {"retry_on": OSError, "retries": 5, "sample_timeout": 1, "num_workers": 1}
    loader = DataLoader(Timed(1, {0: 5}, tmp_path), None, **options)
    (times,) = loader
    pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert all(pause >= 0.07 * 2**n for n, pause in enumerate(pauses))
    assert (len(pauses), loader.stats().restarts) == (5, 0)


@pytest.mark.parametrize("failures", [2, 3])
def test_a_source_that_fills_whole_batches_gets_the_same_attempts(tmp_path, failures):
    def transform(row):
        draw = batchwell.rng().random()
        fail_at_first(tmp_path, int(row[0]), failures * (row[0] == 5))
        return row + draw

    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["x"] = np.arange(8.0)[:, None]
    loader = DataLoader(
        hdf5.Rows(tmp_path / "rows.h5", "x", transform=transform), 4, seed=0, retry_on=OSError
    )
    if failures == 3:
        with pytest.raises(ConnectionResetError, match="sample 5"):
            list(loader)
        loader.set_epoch(0)
    first = list(loader)
    loader.set_epoch(0)
    assert_same(first, list(loader))
    assert loader.stats().retries == 2


@pytest.mark.parametrize("value", ["OSError", OSError(), (OSError, 3), KeyboardInterrupt])
def test_what_is_no_exception_type_is_refused(value):
    with pytest.raises(ValueError, match="retry_on must be"):
        DataLoader(range(4), retry_on=value)
