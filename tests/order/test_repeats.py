"""`repeats=`: repeated augmentation."""

import collections
import itertools
import pickle

import pytest
import torch
from torch.utils import data

from batchwell import BatchwellWarning, DataLoader
from batchwell.order.ranks import InBlocks
from tests.order.test_blocks import flat
from tests.support import Noise, indices_of

KINDS = {
    "shuffled": lambda: {"shuffle": True},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1, 5] * 50, 100)},
    "a list": lambda: {"sampler": list(range(99, -1, -1))},
}


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("repeats", [2, 3])
def test_each_rank_gets_what_deits_sampler_gives_it_from_the_same_shuffle(ranks, repeats):
    """timm ships DeiT's sampler. torchvision's differs from it only in how it seeds the shuffle."""
    samplers = pytest.importorskip("timm.data.distributed_sampler")
    shuffled = flat(DataLoader(range(512), 8, True, seed=7))
    for rank in range(ranks):
        theirs = samplers.RepeatAugSampler(shuffled, ranks, rank, shuffle=False, num_repeats=repeats)
        ours = DataLoader(range(512), 8, True, seed=7, shard=(rank, ranks), repeats=repeats)
        assert len(ours.sampler) == len(theirs)
        assert flat(ours) == [shuffled[place] for place in theirs]


@pytest.mark.parametrize("kind", KINDS)
def test_the_epoch_keeps_its_length_and_repeats_the_first_indices_of_the_plain_one(kind):
    plain = DataLoader(range(100), 8, seed=0, **KINDS[kind]())
    loader = DataLoader(range(100), 8, repeats=3, **KINDS[kind]())
    for _ in range(2):
        assert len(loader) == 13
        assert flat(loader) == [index for index in flat(plain) for _ in range(3)][:100]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_repeat_has_draws_of_its_own_and_they_are_repeatable(workers):
    first, second = (
        torch.cat([draws for _, draws in DataLoader(Noise(30), 6, True, repeats=3, num_workers=count)])
        for count in (0, workers)
    )
    assert torch.equal(first, second)
    assert len(first.unique()) == first.numel()


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_within_a_samples_repeats_goes_on_exactly_on_other_ranks(kind):
    def make(size, shard):
        return DataLoader(Noise(100), size, repeats=3, shard=shard, **KINDS[kind]())

    def rows(batches):
        return list(
            zip(indices_of(batches), torch.cat([each[1][:, 3] for each in batches]).tolist(), strict=True)
        )

    whole, loader = rows(list(make(4, False))), make(5, (0, 2))
    next(iter(loader))
    for rank in range(3):
        resumed = make(2, (rank, 3))
        resumed.load_state_dict(loader.state_dict())
        assert rows(list(resumed)) == whole[10 + rank :: 3]


@pytest.mark.parametrize("kind", ["shuffled", "a list"])
@pytest.mark.parametrize("shard", [tuple, InBlocks])
def test_no_rank_gets_a_sample_twice_if_there_are_enough_ranks(kind, shard):
    loaders = [
        DataLoader(range(100), 5, repeats=3, shard=shard((rank, 4)), **KINDS[kind]()) for rank in range(4)
    ]
    by_rank = list(map(flat, loaders))
    assert [len(set(each)) for each in by_rank] == [25] * 4
    assert sorted(collections.Counter(itertools.chain(*by_rank)).values()) == [1] + [3] * 33


@pytest.mark.parametrize("kind", KINDS)
def test_copies_repeat_once_and_other_repeats_do_not_take_the_state(kind):
    def make(**options):
        return DataLoader(dataset, 4, seed=0, **KINDS[kind](), **options)

    dataset = range(100)
    expected, loader = flat(make(repeats=3)), make(repeats=3)
    assert flat(pickle.loads(pickle.dumps(loader))) == flat(loader.with_options(retries=1)) == expected
    for options in ({}, {"seed": 0}, {"repeats": 3}):
        assert flat(DataLoader(dataset, 4, sampler=loader.sampler, **options)) == expected
    assert flat(make().with_options(repeats=3)) == expected
    implied = DataLoader(dataset, 4, repeats=3, **KINDS[kind]())
    assert flat(loader.with_options(repeats=1)) == flat(implied.with_options(repeats=1)) == flat(make())
    with pytest.raises(ValueError, match=r"Cannot resume.*each sample 3 times"):
        make().load_state_dict(loader.state_dict())


def test_lightning_and_accelerate_shard_it():
    lightning, accelerate = pytest.importorskip("lightning"), pytest.importorskip("accelerate")
    accelerate.PartialState(cpu=True)
    dataset = range(96)
    loader = DataLoader(dataset, 4, True, repeats=3)
    expected = flat(loader.with_options(shard=(1, 4)))
    stage, sampler = (
        lightning.pytorch.trainer.states.RunningStage("train"),
        data.DistributedSampler(dataset, 4, 1),
    )
    rebuilt = lightning.pytorch.trainer.connectors.data_connector._update_dataloader(loader, sampler, stage)
    assert flat(rebuilt) == expected
    assert (
        flat(accelerate.data_loader.prepare_data_loader(loader, num_processes=4, process_index=1)) == expected
    )


class Stateful(list):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"repeats": bad}, "repeats must be an int from 1 up") for bad in (0, 1.5, True, None)),
        ({"dataset": data.ChainDataset([])}, "repeats needs a map-style dataset"),
        ({"shuffle": "blocks"}, "a block goes to one"),
        ({"sizes": [1] * 9, "batch_budget": 3}, "cannot go with batch_budget"),
        ({"batch_sampler": [[0, 1]]}, "cannot go with a batch sampler"),
        ({"sampler": data.DistributedSampler(range(9), 2, 0)}, "shard=True"),
        ({"sampler": iter(range(9))}, "needs a __len__"),
        ({"sampler": Stateful(range(9))}, "state_dict"),
    ],
)
def test_what_cannot_be_repeated_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        DataLoader(**{"dataset": range(9), "repeats": 3, **options})


def test_repeats_without_a_shuffle_get_a_warning():
    with pytest.warns(BatchwellWarning, match="only the first 1/3 of the data"):
        assert flat(DataLoader(range(7), 2, repeats=3)) == [0, 0, 0, 1, 1, 1, 2]
