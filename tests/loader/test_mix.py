import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from batchwell import BatchwellWarning, DataLoader, Mix
from tests.support import Counter, Noise, assert_same


def loaders(**options):
    return {
        "a": DataLoader(Noise(10), 2, True, seed=1, **options),
        "b": DataLoader(Noise(7), 3, True, seed=2, **options),
    }


def test_names_follow_the_weights_and_each_loader_rolls_through_its_epochs():
    steps = list(itertools.islice(Mix(loaders(), {"a": 5, "b": 1}), 1200))
    assert sum(name == "a" for name, _ in steps) == pytest.approx(1000, abs=50)
    for name, loader in loaders().items():
        own = [batch for each, batch in steps if each == name]
        assert_same(
            own, list(itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), len(own)))
        )


def test_all_ranks_pick_the_same_name_and_hold_it():
    first, second = (
        [name for name, _ in Mix(loaders(shard=(rank, 2)), repeat=4, steps=80)] for rank in range(2)
    )
    assert first == second == [name for name in first[::4] for _ in range(4)]
    assert set(first) == {"a", "b"}


@settings(max_examples=15)
@given(stop=st.integers(0, 30), repeat=st.integers(1, 3), workers=st.sampled_from([0, 0, 0, 1]))
def test_one_state_resumes_everything(stop, repeat, workers):
    def make():
        stream = DataLoader(Counter(5), 2, seed=1, num_workers=workers)
        split = DataLoader(range(8), 2, sampler=DistributedSampler(range(8), 2, 0), seed=1)
        return Mix(
            {**loaders(num_workers=workers), "stream": stream, "split": split},
            seed=4,
            repeat=repeat,
            steps=20,
        )

    def take(mix, count):
        return list(itertools.islice(itertools.chain.from_iterable(itertools.repeat(mix)), count))

    with make() as mix, make() as resumed:
        take(mix, stop)
        resumed.load_state_dict(mix.state_dict())
        assert_same(take(resumed, 15), take(mix, 15))


def test_closing_keeps_the_place():
    mix = Mix(loaders(), steps=7)
    seen = list(mix)
    mix.close()
    assert_same(seen + list(mix), list(Mix(loaders(), steps=14)))


@pytest.mark.parametrize(
    "weights",
    [{"a": 1}, {"a": -1, "b": 2}, {"a": 0, "b": 0}, {"a": float("nan"), "b": 1}, {"a": "1", "b": 1}],
)
def test_a_bad_weight_is_an_error(weights):
    with pytest.raises(ValueError, match="weight"):
        Mix(loaders(), weights)


@pytest.mark.parametrize("dataset", [[], Counter(0)])
def test_an_empty_loader_is_an_error_and_not_a_spin(dataset):
    with pytest.raises(ValueError, match="'nothing'"):
        next(iter(Mix({"nothing": DataLoader(dataset)})))


def test_identical_streams_get_a_warning():
    dataset = Noise(9)
    with pytest.warns(BatchwellWarning, match="'a' and 'b' give the same samples"):
        Mix({name: DataLoader(dataset, 2, True, seed=1) for name in "ab"})
