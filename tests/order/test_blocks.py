"""`shuffle="blocks"`: the order, its ranks and its saved state."""

import collections
import copy
import itertools
import json
import pickle
import random
import time
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils import data

from batchwell import BatchwellWarning, Blocks, DataLoader, Indexed
from batchwell.base.scope import derive_seed
from batchwell.order import moving_window
from batchwell.order.permutation import Permutation, hashed, shuffled_within
from batchwell.order.ranks import InBlocks
from tests.loader.test_resume import FORMATS, as_lists, check_runs_or_refuses, damage
from tests.support import Noise, indices_of

SAMPLE = 1 << 20  # bytes: so large that no blocks are joined
pytestmark = pytest.mark.filterwarnings(
    "ignore:shuffle_window is", "ignore:The data has only", "ignore:Replaced sample"
)


class Stored(data.Dataset):
    """Each sample is its index. `counts` are the samples of each block."""

    def __init__(self, counts, bad=()):
        self.counts, self.bad = list(counts), bad

    def __len__(self):
        return sum(self.counts)

    def __getitem__(self, index):
        if index in self.bad:
            raise ValueError("bad sample")
        return index

    def stored_blocks(self):
        return Blocks(self.counts, self.counts, SAMPLE)

    def block_of(self, index):
        return int(np.searchsorted(np.cumsum(self.counts), index, "right"))


def loader_of(dataset, batch_size, window, **options):
    """`window` is in samples."""
    return DataLoader(
        dataset, batch_size=batch_size, shuffle="blocks", shuffle_window=window * SAMPLE, **options
    )


def flat(batches):
    return [index for batch in as_lists(batches) for index in batch]


def most_open(blocks, size_of):
    """The most that is ever held, if a block is held from its first use to its last."""
    last = {block: at for at, block in enumerate(blocks)}
    held, most = set(), 0
    for at, block in enumerate(blocks):
        held.add(block)
        most = max(most, sum(map(size_of, held)))
        if last[block] == at:
            held.remove(block)
    return most


class Model:
    """The order with lists and loops. A sample is a (block, turn) pair."""

    def __init__(self, counts, window, key):
        self.counts, self.window, self.key = counts, window * SAMPLE, key
        self.salt = np.uint64(derive_seed("blocks", *key, "window") >> 64)
        blocks = Permutation(len(counts), *key, "blocks")[np.arange(len(counts))].tolist()
        self.left = [[(block, turn) for turn in range(counts[block])] for block in blocks]

    def run(self, ranks, run, most_samples):
        """Each rank's indices among the next `most_samples` of all ranks."""
        labelled = [(piece, sample) for piece, samples in enumerate(self.left) for sample in samples]
        owners = [at // run % ranks for at in range(len(labelled))]
        given, self.left = [], []
        for rank in range(ranks):
            own, labelled = labelled[: owners.count(rank)], labelled[owners.count(rank) :]
            pieces = [[sample for _, sample in group] for _, group in itertools.groupby(own, lambda x: x[0])]
            taken = self.mixed(pieces)[: owners[:most_samples].count(rank)]
            given.append([self.index_of(*sample) for sample in taken])
            self.left += filter(None, ([each for each in piece if each not in taken] for piece in pieces))
        return given

    def mixed(self, pieces):
        sizes = [self.counts[piece[0][0]] * SAMPLE for piece in pieces]
        total, timed = sum(sizes), []
        reach = min(self.window - self.window // 8, total)
        scale = 2 ** (60 - (total + reach).bit_length())
        for number, piece in enumerate(pieces):
            start, end = sum(sizes[:number]), sum(sizes[: number + 1])
            opens = 0 if end <= reach else end
            closes = total + reach if start >= total - reach else start + reach
            gap = max((closes - opens) * scale // len(piece), 1)
            for at, (block, turn) in enumerate(piece):
                chance = int(hashed(np.array([turn]), hashed(np.array([block]), self.salt))[0]) // 2
                timed.append((opens * scale + at * gap + chance % gap, number, block, turn))
        return [(block, turn) for _, _, block, turn in sorted(timed)]

    def index_of(self, block, turn):
        key = hashed(np.array([block]), ~self.salt)
        within = shuffled_within(np.array([turn]), np.array([self.counts[block]]), key)
        return sum(self.counts[:block]) + int(within[0])


def real_samples(loader, steps):
    """Of at most `steps` batches: the indices that are not padding, and how many batches there were."""
    real, taken = [], 0
    for batch in itertools.islice(loader, steps):
        real += [
            index for index, pad in zip(batch.tolist(), loader.last_batch.padding, strict=True) if not pad
        ]
        taken += 1
    return real, taken


@pytest.mark.parametrize("seed", range(15))
def test_ranks_that_change_again_and_again_give_each_sample_once_as_the_model_does(seed, monkeypatch):
    choices = random.Random(seed)
    monkeypatch.setattr(moving_window, "_SAMPLES_AT_ONCE", choices.choice([1, 7, 1000]))
    monkeypatch.setattr(moving_window, "_SAMPLES_FOR_A_LOOK", choices.choice([1, 7, 1000]))
    counts = [choices.choice([1, 2, 5, 9, 30]) for _ in range(choices.choice([1, 2, 6, 15]))]
    window, tail = choices.choice([1, 12, 40, 70, 999]), choices.choice(["pad", "exact"])
    model, state, seen = Model(counts, window, (seed, 2)), None, []
    while len(seen) < sum(counts):
        ranks, size, steps = choices.randint(1, 5), choices.randint(1, 4), choices.randint(1, 6)
        kind = choices.choice([tuple, InBlocks])
        dealing = ranks, (size if kind is InBlocks and ranks > 1 else 1)
        if state is None or dealing != tuple(state["streams"][0]["legs"][-1][1:]):
            leg_start, in_leg, so_far = copy.deepcopy(model), 0, [[] for _ in range(ranks)]
        in_leg += steps * size * ranks
        model = copy.deepcopy(leg_start)
        expected = model.run(*dealing, in_leg)
        loaders = [
            loader_of(Stored(counts), size, window, seed=seed, shard=kind((rank, ranks)), tail=tail)
            for rank in range(ranks)
        ]
        steps_taken = set()
        for loader, own in zip(loaders, so_far, strict=True):
            loader.set_epoch(2)
            if state is not None:
                loader.load_state_dict(state)
            real, taken = real_samples(loader, steps)
            own += real
            seen += real
            steps_taken.add(taken)
        assert so_far == expected
        assert len(steps_taken) == 1 or tail == "exact"
        state = json.loads(json.dumps(loaders[0].state_dict()))
        assert len(seen) == sum(counts) or loaders[-1].state_dict() == loaders[0].state_dict()
    assert sorted(seen) == list(range(sum(counts)))


@pytest.mark.parametrize("seed", range(5))
def test_a_rank_never_holds_more_than_its_window_and_few_blocks_go_to_two(seed):
    dataset = Stored(random.Random(seed).choices([1, 4, 10, 25], k=100))
    touched = 0
    for rank in range(3):
        blocks = [
            dataset.block_of(each) for each in flat(loader_of(dataset, 8, 100, seed=seed, shard=(rank, 3)))
        ]
        assert 50 < most_open(blocks, dataset.counts.__getitem__) <= 100
        touched += len(set(blocks))
    assert touched <= 102


def test_every_batch_is_mixed_from_the_first_to_the_last_and_epochs_differ():
    loader = loader_of(Stored([50] * 60), 30, 600)
    first, second = as_lists(loader), as_lists(loader)
    assert min(len({index // 50 for index in batch}) for batch in first + second) >= 7
    assert {index // 50 for index in first[0]} != {index // 50 for index in second[0]}
    assert first == as_lists(loader_of(Stored([50] * 60), 30, 600, seed=0, num_workers=2, in_order=False))


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_all_orders_of_a_short_block_are_about_equally_likely(length):
    keys = np.repeat(hashed(np.arange(24_000), np.uint64(1)), length)
    orders = shuffled_within(np.tile(np.arange(length), 24_000), np.full(len(keys), length), keys)
    counts = collections.Counter(map(tuple, orders.reshape(-1, length).tolist()))
    assert set(counts) == set(itertools.permutations(range(length)))
    assert max(counts.values()) < 1.6 * min(counts.values())


@pytest.mark.parametrize("options", [{}, {"tail": "exact"}, {"drop_last": True}])
@pytest.mark.parametrize("counts", [[2], [40, 1], [3, 17, 1, 9]])
def test_steps_and_padding_are_those_of_a_full_shuffle(counts, options):
    for rank in range(4):
        ours = loader_of(Stored(counts), 3, 20, shard=(rank, 4), **options)
        full = DataLoader(Stored(counts), 3, True, shard=(rank, 4), **options)
        assert len(ours) == len(full) and len(ours.sampler) == len(list(ours.sampler))
        assert [ours.last_batch.padding for _ in ours] == [full.last_batch.padding for _ in full]


def test_a_resume_with_other_workers_and_batch_size_goes_on_with_the_same_samples_and_draws():
    def make(batch_size, **options):
        return DataLoader(Noise(700), batch_size, "blocks", shuffle_window="4M", shard=(1, 2), **options)

    loader, resumed = make(8), make(5, num_workers=2)
    batches = iter(loader)
    list(itertools.islice(batches, 11))
    resumed.load_state_dict(loader.state_dict())
    ours, theirs = list(resumed), list(batches)
    assert indices_of(ours) == indices_of(theirs)
    assert torch.equal(*(torch.cat([draws[:, 3] for _, draws in each]) for each in (ours, theirs)))


@pytest.mark.parametrize("options", [{"threads": 4}, {"prefetch_epochs": True}])
def test_threads_early_epochs_and_stragglers_change_no_batch_also_across_a_resume(options):
    class Straggling(Stored):
        def __getitem__(self, index):
            time.sleep(0.1 * (index == 7))
            return index

    def make(**more):
        return loader_of(Straggling([10] * 20), 4, 50, shard=(1, 2), **more)

    calm = make()
    expected = [flat(calm) for _ in range(3)]
    with make(num_workers=2, persistent_workers=True, **options) as loader:
        assert flat(loader) == expected[0]
        batches = iter(loader)
        assert flat(itertools.islice(batches, 23)) == expected[1][:92]
        loader.load_state_dict(loader.state_dict())
        assert [flat(loader), flat(loader)] == [expected[1][92:], expected[2]]


def test_substitutes_come_from_the_window_even_if_a_whole_block_is_bad():
    good = flat(loader_of(Stored([10] * 40), 4, 60))
    bad_block = good[200] // 10
    bad = range(10 * bad_block, 10 * bad_block + 10)
    given = flat(loader_of(Stored([10] * 40, bad), 4, 60, on_error="replace"))
    assert [ours for ours, theirs in zip(given, good, strict=True) if theirs not in bad] == [
        each for each in good if each not in bad
    ]
    assert not set(given) & set(bad)
    assert most_open([index // 10 for index in given], lambda block: 10) <= 60
    assert len(flat(loader_of(Stored([10] * 3, range(10)), 4, 1, on_error="replace"))) == 30


WRAPPED = {
    "split": lambda a, b: data.random_split(a, [0.7, 0.3], torch.Generator().manual_seed(0))[0],
    "slice": lambda a, b: data.Subset(a, range(15, 288)),
    "repeats and negatives": lambda a, b: data.Subset(a, torch.tensor([*range(-300, 100), 7, 7])),
    "concatenation": lambda a, b: a + b,
    "nested": lambda a, b: data.Subset(data.Subset(a, range(299, 0, -2)) + b, np.arange(440)[::-1]),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_blocks_are_found_through_wrappers(name):
    class Later(Stored):
        def __getitem__(self, index):
            return 300 + index

    class Wrapping(Stored):
        def __getitem__(self, index):
            return index % 300

    dataset = Indexed(WRAPPED[name](Wrapping([10] * 30), Later([10] * 30)))
    values, indices = (torch.cat(each).tolist() for each in zip(*loader_of(dataset, 7, 60), strict=True))
    assert sorted(indices) == list(range(len(dataset)))
    assert 3 <= most_open([value // 10 for value in values], lambda block: 1) <= 6


def test_any_other_dataset_has_blocks_of_64_samples_that_count_as_a_mebibyte():
    order = flat(DataLoader(range(2000), 50, "blocks", shuffle_window="8M"))
    assert sorted(order) == list(range(2000))
    assert 6 <= most_open([index // 64 for index in order], lambda block: 1) <= 8


def test_a_billion_samples_start_and_resume_in_little_memory():
    def make(ranks):
        return DataLoader(range(10**9), 4, "blocks", shard=(0, ranks))

    tracemalloc.start()
    try:
        loader, resumed = make(4), make(3)
        next(iter(loader))
        resumed.load_state_dict({**loader.state_dict(), "done": [[0, 600_000_000]]})
        assert len(set(next(iter(resumed)).tolist())) == 4
        assert tracemalloc.get_traced_memory()[1] < 250e6
    finally:
        tracemalloc.stop()


def test_copies_keep_the_order_and_another_window_begins_the_epoch_anew():
    dataset = Stored([10] * 20)
    expected, loader = flat(loader_of(dataset, 4, 50, seed=3)), loader_of(dataset, 4, 50, seed=3)
    assert flat(pickle.loads(pickle.dumps(loader))) == flat(loader.with_options(retries=1)) == expected
    assert flat(DataLoader(dataset, 4, sampler=loader.sampler)) == expected
    assert flat(loader.with_options(shard=(1, 2))) == flat(loader_of(dataset, 4, 50, seed=3, shard=(1, 2)))
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert flat(pickle.loads(pickle.dumps(loader))) == flat(loader.with_options(retries=1)) == expected[4:]
    assert flat(loader.with_options(shuffle_window="90M")) == flat(loader_of(dataset, 4, 90, seed=3))


def test_a_walk_is_not_disturbed_by_the_next_epochs_and_a_grown_dataset_is_seen():
    loader = loader_of(Stored([10] * 20), 4, 50)
    expected = flat(loader_of(loader.dataset, 4, 50))
    batches = iter(loader)
    first = next(batches)
    loader.dataset.counts.append(5)
    assert sorted(flat(loader)) == list(range(205))
    assert flat([first, *batches]) == expected


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: loader_of(Stored([10] * 4), 4, 21), "shuffle_window 20971520"),
        (lambda: loader_of(Stored([8] * 5), 4, 20), "the state has blocks"),
        (lambda: DataLoader(Stored([10] * 4), 4, True, seed=0), "shuffled in blocks"),
    ],
)
def test_state_of_another_window_layout_or_order_is_refused(other, message):
    with pytest.raises(ValueError, match=f"Cannot resume.*{message}"):
        other().load_state_dict(loader_of(Stored([10] * 4), 4, 20).state_dict())


def stating(blocks):
    return type("Mine", (Stored,), {"stored_blocks": lambda self: blocks})([10])


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(9), {"sizes": [1] * 9, "batch_budget": 3}, "cannot go with batch_budget"),
        (range(9), {"sampler": range(9)}, "mutually exclusive"),
        (range(9), {"shuffle": "block"}, "shuffle must be"),
        (range(9), {"shuffle": True, "shuffle_window": "1G"}, 'needs shuffle="blocks"'),
        *((range(9), {"shuffle_window": bad}, "shuffle_window must be") for bad in (0, -1, "much", True)),
        (data.ChainDataset([]), {}, "needs a map-style dataset"),
        (stating(Blocks(9, 3, 1)), {}, "Mine has 10 samples, but its blocks hold 9"),
        (stating(Blocks(10, 0, 1)), {}, r"Mine.stored_blocks\(\): per_block"),
        (stating(Blocks(10, 1, 1, offsets=[1, 0])), {}, "2 offsets for 10 samples"),
        (stating(Blocks(10, 1, 1e20)), {}, "takes up to"),
        (stating([5, 5]), {}, "must return batchwell.Blocks"),
    ],
)
def test_what_cannot_work_is_refused_by_name(dataset, options, message):
    with pytest.raises(ValueError, match=message):
        DataLoader(dataset, **{"shuffle": "blocks", **options})


def test_a_block_larger_than_the_window_gets_a_warning():
    with pytest.warns(BatchwellWarning, match="a block has 31,457,280"):
        loader_of(Stored([30, 5]), 4, 20)


def test_few_blocks_for_each_rank_get_a_warning():
    with pytest.warns(BatchwellWarning, match="only 8 blocks for 8 ranks"):
        iter(DataLoader(range(500), 64, "blocks", shard=(0, 8)))


class Uneven(Stored):
    """Small blocks, which are joined, in parts that are stored backwards."""

    def stored_blocks(self):
        return Blocks(self.counts, [1, 7, 3], [10, 0.5, 3000], offsets=-np.arange(len(self)))


def fixed_loaders():
    return {
        "uneven": loader_of(Stored([9, 1, 4, 12, 7, 7, 2, 8]), 2, 30, seed=5, shard=(1, 5)),
        "joined": DataLoader(Uneven([5000, 800, 90]), 40, "blocks", shuffle_window="64K"),
        "subset": DataLoader(data.Subset(range(900), range(899, 0, -3)), 40, "blocks", shuffle_window="5M"),
        "huge": DataLoader(range(10**10), 40, "blocks", seed=1, shard=(2, 3)),
    }


STORED = json.loads((FORMATS / "blocks-v1.json").read_text())


def test_the_order_and_its_state_are_stored_formats():
    loaders = fixed_loaders()
    for name, loader in loaders.items():
        assert loader.state_dict()["identity"] == STORED[name]["identity"]
        assert as_lists(itertools.islice(loader, 2)) == STORED[name]["first"]
    loaders["uneven"].load_state_dict(STORED["after 4 and 3 ranks"]["state"])
    assert as_lists(loaders["uneven"]) == STORED["after 4 and 3 ranks"]["rest"]


def test_damaged_state_gives_only_clear_errors():
    choices, state = random.Random(0), STORED["after 4 and 3 ranks"]["state"]
    (additions,) = state["streams"]
    for _ in range(100):
        loader = loader_of(Stored([9, 1, 4, 12, 7, 7, 2, 8]), 2, 30, seed=5, shard=(1, 5))
        legs, done = damage(additions["legs"], choices), damage(state["done"], choices)
        check_runs_or_refuses(loader, {**state, "streams": [{**additions, "legs": legs}]})
        check_runs_or_refuses(loader, {**state, "done": done})
