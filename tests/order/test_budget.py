"""Batches stay within their budget, and are full, shuffled and resumable."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from batchwell import BatchwellWarning, DataLoader
from batchwell.integrations.trainers import make_epochs_equal
from batchwell.order.budget import Budget
from batchwell.order.budgeted_walk import SizeIndex
from tests.support import Noise, indices_of

COST = {"sum": sum, "padded": lambda sizes: len(sizes) * max(sizes)}
SIZES = np.random.default_rng(0).integers(1, 100, 300)


def budgeted(sizes, budget, batch_size=1, shuffle=True, **options):
    length = len(sizes["points"] if isinstance(sizes, dict) else sizes)
    return DataLoader(
        range(length), batch_size, shuffle, collate_fn=list, sizes=sizes, batch_budget=budget, **options
    )


@settings(max_examples=150)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 50), st.integers(1, 5)), min_size=1, max_size=60),
    budget=st.integers(50, 200),
    measure=st.sampled_from(list(COST)),
    cap=st.sampled_from([1, 3]),
    shuffle=st.booleans(),
    worlds=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    stop=st.integers(0, 5),
    later_budget=st.integers(50, 200),
)
def test_budgets_hold_on_all_ranks_and_across_a_resume(
    sizes, budget, measure, cap, shuffle, worlds, stop, later_budget
):
    named = dict(zip(["points", "captions"], zip(*sizes, strict=True), strict=True))
    seen, state = [], None
    for world_size, most, limit in zip(worlds, (budget, later_budget), (stop, None), strict=True):
        counts = set()
        for rank in range(world_size):
            options = {"budget_measure": {"points": measure}, "shard": (rank, world_size)}
            loader = budgeted(named, {"points": most, "captions": 12}, cap, shuffle, **options)
            promised, count = len(loader), 0
            if limit is None:
                loader.load_state_dict(state)
            for batch in itertools.islice(loader, limit if loader.next_epoch == 0 else 0):
                assert COST[measure]([named["points"][index] for index in batch]) <= most
                assert sum(named["captions"][index] for index in batch) <= 12
                assert cap == 1 or len(batch) <= cap
                seen += [] if any(loader.last_batch.padding) else batch
                count += 1
            assert limit is None or count == min(promised, limit)
            counts.add(count)
        assert len(counts) == 1
        state = loader.state_dict()
    assert sorted(seen) == list(range(len(sizes)))


@pytest.mark.parametrize(
    ("measure", "budget"), [("sum", 100), ("sum", 250), ("sum", 4000), ("padded", 400), ("padded", 4000)]
)
def test_batches_are_full_and_differ_between_epochs(measure, budget):
    sizes = np.random.default_rng(0).integers(1, 101, 3000)
    loader = budgeted(sizes, budget, budget_measure=measure)
    epochs = []
    for _ in range(2):
        promised = len(loader)
        epochs.append(list(loader))
        assert len(epochs[-1]) == promised
    assert sizes.sum() / (len(epochs[0]) * budget) >= 0.85
    largest = [sizes[batch].max() for batch in epochs[0]]
    assert abs(np.corrcoef(largest, range(len(largest)))[0, 1]) < 0.5
    first, second = ({frozenset(batch) for batch in epoch if len(batch) > 1} for epoch in epochs)
    assert len(first & second) < 0.1 * len(first)
    worst = COST[measure](sizes[loader.largest_batch()])
    assert max(COST[measure](sizes[batch]) for batch in epochs[0]) <= worst <= budget


def test_cutting_later_epochs_to_the_first_ones_length_gets_a_warning():
    sizes = np.random.default_rng(0).integers(1, 101, 300)
    seed = min(range(10), key=lambda seed: len(budgeted(sizes, 150, seed=seed)))
    loader = budgeted(sizes, 150, seed=seed)
    length = len(loader)
    with pytest.warns(BatchwellWarning, match="equal_epochs"):
        for epoch in range(30):
            loader.set_epoch(epoch)
            list(itertools.islice(loader, length))


def test_an_unshuffled_budget_keeps_the_order():
    assert list(budgeted([3, 3, 5, 1, 1, 6], 6, shuffle=False)) == [[0, 1], [2, 3], [4], [5]]


def test_a_weighted_sampler_can_be_budgeted():
    batches = list(budgeted([2, 3, 9], 9, shuffle=False, sampler=WeightedRandomSampler([1, 1, 0], 50)))
    assert sorted({*itertools.chain(*batches)}) == [0, 1]
    assert sum(map(len, batches)) == 50


def test_a_sample_over_the_budget_is_named_at_once():
    with pytest.raises(
        ValueError, match=r"sample 2 \(noise/2.bin\) is over batch_budget=10 by itself: it has size 11"
    ):
        DataLoader(Noise(3), sizes=[1, 2, 11], batch_budget=10)


@pytest.mark.parametrize(
    "sizes", [[1, 2], [1, 2, float("nan")], [1, 2, -1], [[1], [2], [3]], {"a": [1, 2, 3]}]
)
def test_bad_sizes_are_refused(sizes):
    with pytest.raises(ValueError, match="sizes"):
        DataLoader(range(3), sizes=sizes, batch_budget=10)


@pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
def test_a_replacement_fits_the_budget():
    sizes = np.arange(100) + 1
    loader = DataLoader(
        Noise(100, range(5, 100, 5), "raise"), 1, True, sizes=sizes, batch_budget=150, on_error="replace"
    )
    batches = list(loader)
    assert max(sizes[batch[0].numpy()].sum() for batch in batches) <= 150
    assert len(indices_of(batches)) == 100


@pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
@pytest.mark.parametrize("measure", COST)
@pytest.mark.parametrize("bad", [[7], [7, 8, 9, 150]])
def test_the_smallest_samples_can_be_bad(measure, bad):
    sizes = 100 + np.arange(200) % 50
    sizes[bad] = 0
    options = {"sizes": sizes, "batch_budget": 1000, "budget_measure": measure, "on_error": "replace"}
    batches = list(DataLoader(Noise(200, bad, "raise"), 1, True, **options))
    assert max(COST[measure](sizes[batch[0].numpy()]) for batch in batches) <= 1000
    assert set(indices_of(batches)) == set(range(200)) - set(bad)


@pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
def test_a_rank_keeps_its_step_when_its_only_sample_is_the_smallest_and_bad():
    options = {"sizes": [5, 5, 5, 5, 5, 1], "batch_budget": 10, "on_error": "skip"}
    ranks = [list(DataLoader(Noise(6, [5], "raise"), shard=(rank, 2), **options)) for rank in (0, 1)]
    assert len(ranks[0]) == len(ranks[1])
    assert 5 not in indices_of(ranks[1])


@given(kinds=st.integers(1, 2), count=st.integers(1, 90), seed=st.integers(0, 999))
def test_substitutes_are_chosen_among_all_of_the_epochs_samples_that_are_no_larger(kinds, count, seed):
    rng = np.random.default_rng(seed)
    sizes, epoch = rng.integers(0, 9, (kinds, count)), rng.integers(0, count, count)
    index = SizeIndex(Budget(dict(enumerate(sizes)), dict.fromkeys(range(kinds), 9), "sum", None), epoch)
    expected = [each for each in sorted(set(epoch)) if (sizes[:, each] <= sizes[:, epoch[0]]).all()]
    found = index.no_larger(0, epoch[0])
    assert [found[number] for number in range(len(found))] == expected


@pytest.mark.parametrize("measure", COST)
@pytest.mark.parametrize("weighted", [False, True])
def test_equal_epochs_have_one_length_and_the_same_samples(measure, weighted):
    order = {"sampler": WeightedRandomSampler([1] * 300, 300), "shuffle": None} if weighted else {}
    free, equal = (
        budgeted(SIZES, 160, budget_measure=measure, equal_epochs=each, **order) for each in (False, True)
    )
    length, free_lengths = len(equal), set()
    for _ in range(12):
        batches, expected = list(equal), list(free)
        free_lengths.add(len(expected))
        assert len(batches) == length == len(equal)
        assert list(itertools.chain(*batches)) == list(itertools.chain(*expected))
        assert all(COST[measure](SIZES[batch]) <= 160 for batch in batches)
    assert len(free_lengths) > 1


@pytest.mark.parametrize("resumed_equal", [True, False])
def test_an_equal_epoch_resumes_with_its_own_batches(resumed_equal):
    loader, resumed = (budgeted(SIZES, 160, equal_epochs=each) for each in (True, resumed_equal))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert len(resumed) == len(loader)
    assert list(resumed) == list(batches)


def test_equal_epochs_do_not_use_up_a_sampler():
    loader = budgeted(SIZES, 160, shuffle=None, sampler=iter(range(300)), equal_epochs=True)
    assert list(itertools.chain(*loader)) == list(range(300))


def test_the_equal_length_does_not_depend_on_where_a_sampler_stands():
    class ByEpoch:
        def __init__(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(np.random.default_rng(self.epoch).permutation(300).tolist())

    samplers = list(map(ByEpoch, range(6)))
    assert (
        len({len(budgeted(SIZES, 160, shuffle=None, sampler=each, equal_epochs=True)) for each in samplers})
        == 1
    )
    assert [each.epoch for each in samplers] == list(range(6))


def test_a_trainer_that_changes_a_length_already_read_gives_a_warning():
    loader = budgeted(SIZES, 160)
    with pytest.warns(BatchwellWarning, match=rf"len\(loader\) was {len(loader)}, .* equal_epochs=True"):
        make_epochs_equal(loader)


def test_a_budget_over_a_distributed_sampler_gives_a_warning():
    with pytest.warns(BatchwellWarning, match="shard=True"):
        budgeted(SIZES, 160, shuffle=None, sampler=DistributedSampler(range(300), 2, 0))
