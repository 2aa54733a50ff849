import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwell.events import VoxelGrid, numpy_kernels, voxel_grid


@pytest.fixture(params=["numba", "numpy"], autouse=True, scope="module")
def _each_implementation(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "numpy":
            patch.setattr(voxel_grid, "loops", lambda: numpy_kernels)
        else:
            pytest.importorskip("numba")
        yield


def events_of(*rows):
    return dict(zip("xypt", map(np.array, zip(*rows, strict=True) if rows else [()] * 4), strict=True))


def naive(rows, shape, truncate):
    grid, first, last = np.zeros(shape), rows[0][3], rows[-1][3]
    for x, y, p, t in rows:
        point = ((shape[0] - 1) * (t - first) / (last - first) if last > first else 0, y, x)
        lower = [math.trunc(at) if truncate else math.floor(at) for at in point]
        for cell in itertools.product(*[(low, low + 1) for low in lower]):
            if all(0 <= at < extent for at, extent in zip(cell, shape, strict=True)):
                grid[cell] += (1 if p > 0 else -1) * np.prod(1 - np.abs(np.subtract(cell, point)))
    return grid


COORDINATE = st.floats(-3, 8, width=32) | st.integers(-2, 7).map(float)
EVENT = st.tuples(COORDINATE, COORDINATE, st.integers(-1, 1), st.integers(10**12, 10**12 + 50))


@settings(max_examples=80)
@given(st.lists(EVENT, min_size=1, max_size=20), st.tuples(*[st.integers(1, 6)] * 3), st.booleans())
def test_polarity_is_spread_as_by_a_naive_loop(rows, shape, truncate):
    rows.sort(key=lambda row: row[3])
    grid = np.full(shape, np.nan, np.float32)
    VoxelGrid(*shape, normalize=False, truncate=truncate).fill(grid, events_of(*rows))
    np.testing.assert_allclose(grid, naive(rows, shape, truncate), atol=1e-5)


def test_truncation_keeps_negative_weights_left_of_the_grid():
    event = events_of((-0.25, 0, 1, 0))
    assert VoxelGrid(1, 1, 2, normalize=False)(event).tolist() == [[[0.75, 0]]]
    assert VoxelGrid(1, 1, 2, normalize=False, truncate=True)(event).tolist() == [[[0.75, -0.25]]]


def test_normalize_standardises_the_non_zero_cells():
    random = np.random.default_rng(0)
    events = {"x": random.random(200) * 30, "y": random.random(200) * 20, "p": random.integers(0, 2, 200)}
    events["t"] = np.arange(200)
    expected = VoxelGrid(4, 20, 30, normalize=False)(events)
    values = expected[used := expected != 0]
    expected[used] = (values - values.mean()) / values.std(unbiased=True)
    torch.testing.assert_close(VoxelGrid(4, 20, 30)(events), expected)


@pytest.mark.parametrize(
    "rows",
    [
        [],
        [(1, 1, 1, 5)],
        [(1, 1, 1, 5), (2, 2, 1, 5)],
        [(1, 1, 1, 5), (1, 1, 0, 5)],
        [(np.nan, 1, 1, 5), (np.inf, -1e30, 1, 6)],
    ],
)
def test_degenerate_windows_give_zeros_and_no_nan(rows):
    assert torch.equal(VoxelGrid(3, 4, 4)(events_of(*rows)), torch.zeros(3, 4, 4))


def test_bad_sizes_are_refused():
    with pytest.raises(ValueError, match="positive integers"):
        VoxelGrid(0, 4, 4)
    with pytest.raises(ValueError, match="columns of one length"):
        VoxelGrid(3, 4, 4)({"x": [1], "y": [1, 2], "p": [1], "t": [0]})


@pytest.mark.parametrize("is_sorted", [True, False])
def test_many_events_in_any_order_give_numpys_grid(is_sorted):
    rng = np.random.default_rng(0)
    times = np.sort(rng.integers(0, 999, 5000))
    if not is_sorted:
        rng.shuffle(times[1:-1])
    x, y = rng.uniform(-3, 14, (2, 5000)).astype(np.float32)
    positive, expected = rng.random(5000) > 0.5, np.empty((5, 9, 11), np.float32)
    numpy_kernels.spread(expected, x, y, positive, times, 4.0, float(times[-1] - times[0]), False)
    grid = VoxelGrid(5, 9, 11, normalize=False)({"x": x, "y": y, "p": positive, "t": times})
    np.testing.assert_array_equal(grid, expected)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "i8", "u8"])
def test_rectifying_looks_pixels_up_and_refuses_those_outside(dtype):
    table = np.random.default_rng(0).random((9, 200, 2), np.float32)
    x, y, new = np.array([0, 199, 3], dtype), np.array([8, 0, 5], dtype), np.empty((2, 3), np.float32)
    assert voxel_grid.loops().rectify(table, x, y, *new)
    np.testing.assert_array_equal(new.T, table[y, x])
    for outside in np.array([200, -1]).astype(dtype):
        x[1] = outside
        assert not voxel_grid.loops().rectify(table, x, y, *new)
