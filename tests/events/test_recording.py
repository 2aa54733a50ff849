import os
import pickle

import h5py
import numpy as np
import pytest

import batchwell
from batchwell import BatchwellWarning, DataError, events
from testdata import events as recordings
from tests.hdf5.same import assert_batch_is_collated_samples, assert_same

OFFSET = 5 * 10**10
EVENTS = recordings.random_events(6000, 3000, 12, 16)
EVENTS["t"][3000:] += 7000  # a quiet stretch, between runs with many equal times
END = OFFSET + int(EVENTS["t"][-1]) + 1


def naive(start, end, columns=EVENTS):
    times = columns["t"].astype(np.int64) + OFFSET
    inside = (start <= times) & (times < end)
    return {**{name: columns[name][inside] for name in "xyp"}, "t": times[inside]}


@pytest.fixture
def path(tmp_path):
    return recordings.write_recording(
        tmp_path / "e.h5", EVENTS, OFFSET, chunks=(256,), **recordings.BLOSC_ZSTD
    )


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("options", [{}, {"chunks": (7,), "compression": "gzip"}])
def test_between_is_exact_at_both_edges(tmp_path, indexed, options):
    path = recordings.write_recording(tmp_path / "e.h5", EVENTS, OFFSET, indexed, **options)
    recording = pickle.loads(pickle.dumps(events.Recording(path)))
    assert (recording.start_us, recording.end_us, len(recording)) == (OFFSET, END, 6000)
    edges = [0, 1, 999, 1000, 1001, 1400, 4000, 5000, 8600, 9000, END - OFFSET - 1, END - OFFSET]
    for start in edges:
        for end in edges[edges.index(start) :]:
            assert_same(recording.between(OFFSET + start, OFFSET + end), naive(OFFSET + start, OFFSET + end))


def test_times_at_the_top_of_uint32_do_not_wrap(tmp_path):
    columns = {**{name: EVENTS[name][:3] for name in "xyp"}, "t": np.array([5, 2**32 - 2, 2**32 - 1], "u4")}
    recording = events.Recording(recordings.write_recording(tmp_path / "e.h5", columns, OFFSET, False))
    assert recording.between(OFFSET + 6, recording.end_us)["t"].tolist() == [
        OFFSET + 2**32 - n for n in (2, 1)
    ]


@pytest.mark.parametrize(("start", "end"), [(OFFSET - 1, END), (OFFSET, END + 1), (0, 100), (END, OFFSET)])
def test_a_window_outside_the_recording_raises(path, start, end):
    with pytest.raises(ValueError, match=f"e.h5: the window .* runs from {OFFSET} to {END}"):
        events.Recording(path).between(start, end)


def test_a_recording_without_events_or_offset(tmp_path):
    path = recordings.write_recording(
        tmp_path / "e.h5", {name: column[:0] for name, column in EVENTS.items()}
    )
    assert_same(events.Recording(path).between(0, 0), naive(0, 0))
    assert len(events.Windows(path, 10)) == 0


@pytest.mark.parametrize("shift", [-500, 500, 10**9])
def test_a_wrong_index_does_not_give_wrong_events(path, shift):
    with h5py.File(path, "r+") as file:
        file["ms_to_idx"][...] = np.maximum(file["ms_to_idx"][...].astype(np.int64) + shift, 0)
    with pytest.warns(BatchwellWarning, match="ms_to_idx does not match"):
        assert_same(
            events.Recording(path).between(OFFSET + 1000, OFFSET + 9000), naive(OFFSET + 1000, OFFSET + 9000)
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"p": EVENTS["p"][:-1]}, "differ in length"),
        ({"t": EVENTS["t"] / 1e6}, "not whole microseconds"),
        ({"t": EVENTS["t"][::-1]}, "never fall"),
        ({"t": np.where(np.arange(6000) == 77, 0, EVENTS["t"])}, "backwards at event 77"),
        ({"x": None}, "no dataset 'events/x'"),
    ],
)
def test_a_file_that_breaks_the_layout_is_refused(tmp_path, change, message):
    columns = {name: column for name, column in {**EVENTS, **change}.items() if column is not None}
    with pytest.raises(DataError, match=f"e.h5: .*{message}"):
        events.Recording(recordings.write_recording(tmp_path / "e.h5", columns, indexed=False)).between(
            0, 1000
        )


def test_a_pickle_does_not_give_another_files_events_the_old_offset(path, tmp_path):
    stored = pickle.dumps(events.Windows(path, 1000))
    os.replace(recordings.write_recording(tmp_path / "new.h5", EVENTS, OFFSET + 500), path)
    with pytest.raises(DataError, match=r"e.h5: .*it was replaced"):
        pickle.loads(stored)[0]


def test_windows_follow_each_other_by_default(path):
    whole, clipped = events.Windows(path, 3000), events.Windows(path, 3000, clip=True)
    expected = [naive(OFFSET + start, OFFSET + start + 3000) for start in (0, 3000, 6000, 9000)]
    assert_same(list(whole), expected[:3])
    assert_same(list(clipped), expected)


def test_a_window_outside_the_recording_is_never_dropped(path):
    ends = np.array([OFFSET + 1200, OFFSET + 500, END + 400, END + 5000], np.float64)
    with pytest.raises(ValueError, match=r"window 1 is outside the recording.* 2 others.*clip=True"):
        events.Windows(path, 1000, ends)
    assert_same(list(events.Windows(path, 1000, ends, clip=True)), [naive(end - 1000, end) for end in ends])
    with pytest.raises(ValueError, match="whole microseconds"):
        events.Windows(path, 0.05)


def test_events_are_rectified_by_an_array_or_a_file(path, tmp_path):
    table, raw = recordings.lens_map(12, 16), naive(OFFSET, OFFSET + 1000)
    expected = {**raw, "x": table[raw["y"], raw["x"], 0], "y": table[raw["y"], raw["x"], 1]}
    for given in (table.astype("f8"), recordings.write_rectify_map(tmp_path / "map.h5", table)):
        assert_same(events.Windows(path, 1000, rectify_map=given)[0], expected)
    with pytest.raises(DataError, match="outside the rectify map of height 16 and width 12"):
        events.Windows(path, 1000, rectify_map=table.transpose(1, 0, 2))[0]
    with pytest.raises(DataError, match="no dataset 'rectify_map'"):
        events.Windows(path, 1000, rectify_map=path)


def test_grids_are_the_same_by_batch_by_sample_and_in_workers(path):
    windows = events.Windows(path, 1000, None, recordings.lens_map(12, 16), events.VoxelGrid(3, 12, 16))
    assert_batch_is_collated_samples(windows, [8, 0, 4, 0])
    assert_same(
        [grid for batch in batchwell.DataLoader(windows, 2, num_workers=2) for grid in batch], list(windows)
    )
