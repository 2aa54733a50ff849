"""Ranks share an epoch without overlap, and in step."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from batchwell import BatchwellWarning, DataLoader
from tests.support import Noise, assert_same


def epoch_of(loader):
    return [(batch, loader.last_batch.padding) for batch in loader]


def real(steps):
    return [index for batch, padding in steps for index, pad in zip(batch, padding, strict=True) if not pad]


@settings(max_examples=200)
@given(
    length=st.integers(1, 40),
    batch_size=st.integers(1, 6),
    world_size=st.integers(1, 7),
    ending=st.sampled_from([{"tail": "pad"}, {"tail": "exact"}, {"drop_last": True}]),
    order=st.sampled_from(["shuffled", "sequential", "weighted"]),
)
def test_ranks_take_strided_shares_of_one_order(length, batch_size, world_size, ending, order):
    def make(**options):
        sampler = data.WeightedRandomSampler(range(1, length + 1), length) if order == "weighted" else None
        torch.manual_seed(options.get("shard", (0,))[0])  # ranks that seed torch differently still agree
        return DataLoader(
            range(length), batch_size, order == "shuffled", sampler, collate_fn=list, seed=3, **options
        )

    whole = list(itertools.chain(*make()))
    if "drop_last" in ending:
        whole = whole[: length - length % (batch_size * world_size)]
    loaders = [make(shard=(rank, world_size), **ending) for rank in range(world_size)]
    promised = [(len(loader), len(loader.sampler), list(loader.sampler)) for loader in loaders]
    ranks = [epoch_of(loader) for loader in loaders]
    for rank, steps in enumerate(ranks):
        delivered = [index for batch, _ in steps for index in batch]
        assert real(steps) == whole[rank::world_size]
        assert promised[rank] == (len(steps), len(delivered), delivered)
        if ending.get("tail") == "exact":
            assert delivered == real(steps)
        else:
            assert [len(batch) for batch, _ in steps] == [len(batch) for batch, _ in ranks[0]]


@given(st.integers(1, 12), st.integers(1, 5), st.sampled_from(["pad", "exact"]))
def test_a_batch_samplers_batches_are_dealt_out_in_turn(count, world_size, tail):
    batches = [list(range(n, 2 * n + 1)) for n in range(count)]
    for rank in range(world_size):
        loader = DataLoader(
            range(99), batch_sampler=batches, collate_fn=list, shard=(rank, world_size), tail=tail
        )
        steps = epoch_of(loader)
        assert [batch for batch, padding in steps if not any(padding)] == batches[rank::world_size]
        assert (
            len(steps)
            == len(loader)
            == (-(-count // world_size) if tail == "pad" else len(batches[rank::world_size]))
        )


def test_4096_ranks_see_each_sample_once():
    ranks = [
        epoch_of(DataLoader(range(10_000), 2, True, collate_fn=list, shard=(rank, 4096)))
        for rank in range(4096)
    ]
    assert {len(steps) for steps in ranks} == {2}
    assert sorted(index for steps in ranks for index in real(steps)) == list(range(10_000))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_every_draw_is_the_same_for_any_number_of_workers(method):
    def epochs(**options):
        loader = DataLoader(Noise(30), 4, True, seed=5, **options)
        return [list(loader) for _ in range(2)]

    before = torch.get_rng_state()
    alone = epochs()
    assert_same(epochs(num_workers=2, persistent_workers=True, multiprocessing_context=method), alone)
    assert_same(epochs(num_workers=1, worker_init_fn=torch.manual_seed), alone)
    assert torch.equal(torch.get_rng_state(), before)
    draws = torch.cat([batch[1] for epoch in alone for batch in epoch]).flatten()
    assert len(draws.unique()) == len(draws)


def test_rng_survives_a_change_of_batch_size_and_world_size():
    def draws(batch_size, world_size):
        loaders = (
            DataLoader(Noise(24), batch_size, True, seed=1, shard=(rank, world_size))
            for rank in range(world_size)
        )
        return {
            int(i): float(row[3])
            for batch in itertools.chain(*loaders)
            for i, row in zip(*batch, strict=True)
        }

    assert draws(4, 1) == draws(3, 4)


def test_without_a_seed_a_generator_that_worker_init_fn_seeds_is_left_alone():
    def run(loader_class):
        torch.manual_seed(0)
        init = lambda worker: (np.random.seed(worker), random.random())  # noqa: E731
        return torch.cat(
            [draws for _, draws in loader_class(Noise(12), 2, num_workers=2, worker_init_fn=init)]
        )

    ours, theirs = run(DataLoader), run(data.DataLoader)
    assert (ours == theirs).all(0).tolist() == [False, True, False, False]


def test_ranks_that_torch_shards_draw_differently():
    samplers = (data.DistributedSampler(range(8), 2, rank) for rank in range(2))
    first, second = (next(iter(DataLoader(Noise(8), 4, sampler=sampler, seed=0)))[1] for sampler in samplers)
    assert not (first == second).any()


@pytest.mark.parametrize("workers", [0, 2])
def test_epochs_advance_by_themselves_and_can_be_set_after_iter(workers):
    reference = DataLoader(range(30), 4, True, seed=1)
    epochs = [list(reference) for _ in range(6)]
    loader = DataLoader(range(30), 4, True, seed=1, num_workers=workers)
    iter(loader)
    assert_same(next(iter(loader)), epochs[0][0])
    assert_same(list(loader), epochs[1])
    batches = iter(loader)
    loader.sampler.set_epoch(4)
    assert_same(list(batches), epochs[4])
    assert_same(list(loader), epochs[5])
    assert (loader.last_batch.epoch, loader.last_batch.step, loader.last_batch.indices) == (
        5,
        7,
        epochs[5][7].tolist(),
    )


def test_a_peek_warns_when_sharded_unless_the_epoch_is_set():
    loader = DataLoader(range(32), 4, True, shard=(0, 2))
    next(iter(loader))
    with pytest.warns(BatchwellWarning, match="stopped early"):
        next(iter(loader))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loader.set_epoch(0)
        list(itertools.islice(loader, len(loader)))
        list(loader)


def test_the_launchers_variables_give_the_rank(monkeypatch):
    loader = DataLoader(range(9), 9, shard=True)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert [batch.tolist() for batch in loader] == [[1, 4, 7]]


def test_sharding_twice_is_an_error():
    with pytest.raises(ValueError, match="DistributedSampler"):
        DataLoader(range(8), sampler=data.DistributedSampler(range(8), 2, 0), shard=(0, 2))
