"""The seeded shuffle is a permutation, is statistically sound, and never changes."""

import collections
import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwell import DataLoader, Mix
from batchwell.order.permutation import Permutation


def shuffled(length, *key):
    return Permutation(length, *key)[np.arange(length)]


def assert_even(counts):
    """Pearson's chi-square, within five standard deviations of its mean."""
    counts = np.ravel(counts)
    statistic, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), len(counts) - 1
    assert abs(statistic - freedom) < 5 * math.sqrt(2 * freedom)


@given(
    st.integers(0, 300) | st.integers(65_530, 65_540) | st.integers(131_070, 131_075),
    st.integers(),
    st.integers(0, 9),
)
def test_every_index_comes_once(length, seed, epoch):
    assert np.array_equal(np.sort(shuffled(length, seed, epoch)), np.arange(length))


@pytest.mark.parametrize("length", [2, 3, 4])
def test_all_orders_of_a_few_samples_are_equally_likely(length):
    counts = collections.Counter(tuple(shuffled(length, 0, epoch)) for epoch in range(2400))
    assert len(counts) == math.factorial(length)
    assert_even(list(counts.values()))


@pytest.mark.parametrize("length", [50_000, 65_537, 1_000_003, 10**10])
def test_neighbours_epochs_and_seeds_are_independent(length):
    positions = np.arange(50_000)
    order = Permutation(length, 1, 0)[positions]
    others = [
        np.roll(order, 1),
        np.roll(order, 256),
        Permutation(length, 1, 1)[positions],
        Permutation(length, 2, 0)[positions],
    ]
    for other in others:
        assert_even(np.bincount(order * 20 // length * 20 + other * 20 // length, minlength=400))
        assert_even(np.bincount(order % 16 * 16 + other % 16, minlength=256))


def seeded_orders():
    def first(count, length, batch_size, **options):
        loader = DataLoader(range(length), batch_size, True, seed=11, collate_fn=list, **options)
        loader.set_epoch(2)
        return [batch for _, batch in zip(range(count), loader, strict=False)]

    sizes = [1 + n * 7919 % 40 for n in range(300)]
    loaders = {name: DataLoader(range(length)) for name, length in (("a", 3), ("b", 4))}
    return {
        "small": first(3, 10, 4),
        "large": first(2, 1_000_003, 4),
        "huge": first(2, 10**10, 4, shard=(5, 4096)),
        "padded": first(2, 10, 2, shard=(2, 3)),
        "summed budget": first(6, 300, 1, sizes=sizes, batch_budget=90),
        "padded budget": first(6, 300, 1, sizes=sizes, batch_budget=90, budget_measure="padded"),
        "equal epochs": first(200, 300, 1, sizes=sizes, batch_budget=90, equal_epochs=True)[::9],
        "mix": "".join(name for name, _ in Mix(loaders, {"a": 2, "b": 1}, seed=11, steps=40)),
    }


def test_the_seeded_orders_are_those_of_the_first_release():
    assert seeded_orders() == json.loads(
        Path(__file__).parents[1].joinpath("formats/order-v1.json").read_text()
    )


def test_ten_billion_samples_start_and_resume_in_little_memory():
    def make():
        return DataLoader(range(10**10), 256, True, seed=0, shard=(3, 8))

    tracemalloc.start()
    state = make().state_dict() | {"done": [[0, 9_999_990_000]], "step": 4_882_807}
    resumed = make()
    resumed.load_state_dict(state)
    count = sum(map(len, resumed)) + len(next(iter(make())))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 3e6) == (10_000 // 8 + 256, True)
