"""Saved state gives exactly the batches that would have come."""

import copy
import itertools
import json
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from batchwell import BatchwellWarning, DataLoader, Mix
from tests.resumable import stored
from tests.support import Counter, Noise, assert_same, indices_of, torchrun, write_script

FORMATS = Path(__file__).parents[1] / "formats"


class Bucketed:
    """A batch sampler with no length that draws from three generators."""

    def __init__(self, length):
        self.length, self.rng = length, np.random.default_rng(1)

    def __iter__(self):
        order = self.rng.permutation(self.length)[np.random.permutation(self.length)].tolist()
        random.shuffle(order)
        return iter([order[start : start + 3] for start in range(0, self.length, 3)])


ORDERS = {
    "shuffled": lambda n, size: {"batch_size": size, "shuffle": True},
    "dropping": lambda n, size: {"batch_size": min(size, n), "shuffle": True, "drop_last": True},
    "unbatched": lambda n, size: {"batch_size": None, "shuffle": True},
    "generator": lambda n, size: {
        "batch_size": size,
        "shuffle": True,
        "generator": torch.Generator().manual_seed(1),
    },
    "weighted": lambda n, size: {"batch_size": size, "sampler": data.WeightedRandomSampler([1] * n, n)},
    "distributed": lambda n, size: {"batch_size": size, "sampler": data.DistributedSampler(range(n), 2, 1)},
    "buckets": lambda n, size: {"batch_sampler": Bucketed(n)},
}


def epochs_from(loader, last_epoch):
    while loader.next_epoch <= last_epoch:
        loader.set_epoch(loader.next_epoch)
        for batch in loader:
            if loader.last_batch.epoch <= last_epoch:
                yield batch, loader.last_batch


@settings(max_examples=30)
@given(
    length=st.integers(1, 20),
    size=st.integers(1, 5),
    order=st.sampled_from(list(ORDERS)),
    stops=st.lists(st.integers(0, 12), min_size=1, max_size=2),
    workers=st.lists(st.sampled_from([0, 0, 0, 1, 2]), min_size=3, max_size=3),
)
def test_with_a_seed_any_stop_resumes_exactly(length, size, order, stops, workers):
    def make(count):
        return DataLoader(Noise(length), seed=9, num_workers=count, **ORDERS[order](length, size))

    seen, state = [], None
    for stop, count in zip([*stops, None], workers, strict=False):
        loader = make(count)
        if state is not None:
            loader.load_state_dict(state)
        seen += itertools.islice(epochs_from(loader, 2), stop)
        state = stored(loader.state_dict())
    assert_same(seen, list(epochs_from(make(0), 2)))


@settings(max_examples=15)
@given(
    order=st.sampled_from(list(ORDERS)),
    epoch=st.integers(0, 1),
    stop=st.integers(1, 2),
    persistent=st.booleans(),
)
def test_without_a_seed_the_epoch_resumes_exactly(order, epoch, stop, persistent):
    def make():
        return DataLoader(Noise(20), num_workers=1, persistent_workers=persistent, **ORDERS[order](20, 3))

    torch.manual_seed(0)
    loader, resumed = make(), make()
    list(epochs_from(loader, epoch - 1))
    batches = epochs_from(loader, epoch + (order not in ("generator", "buckets")))
    list(itertools.islice(batches, stop))
    state, generator = stored(loader.state_dict()), torch.get_rng_state()
    rest = list(batches)
    torch.set_rng_state(generator)
    resumed.load_state_dict(state)
    assert_same(list(epochs_from(resumed, rest[-1][1].epoch)), rest)


@pytest.mark.parametrize("steps", [0, 2])
def test_without_a_seed_or_workers_the_order_resumes(steps):
    loader, resumed = DataLoader(range(30), 4, True), DataLoader(range(30), 4, True)
    batches = iter(loader)
    list(itertools.islice(batches, steps))
    resumed.load_state_dict(stored(loader.state_dict()))
    assert_same(list(batches), list(resumed))


@given(
    length=st.integers(1, 60),
    sizes=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    worlds=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    stop=st.integers(1, 6),
    weighted=st.booleans(),
)
def test_world_size_and_batch_size_may_change(length, sizes, worlds, stop, weighted):
    def make(size, rank, world_size):
        sampler = data.WeightedRandomSampler([1] * length, length, False) if weighted else None
        return DataLoader(
            range(length), size, not weighted, sampler, collate_fn=list, shard=(rank, world_size)
        )

    def real(loader, limit):
        steps = [(batch, loader.last_batch) for batch in itertools.islice(loader, limit)]
        return [
            i
            for batch, info in steps
            for i, pad in zip(batch, info.padding, strict=True)
            if not pad and not info.epoch
        ]

    before = [make(sizes[0], rank, worlds[0]) for rank in range(worlds[0])]
    seen = [index for loader in before for index in real(loader, stop)]
    assert all(loader.state_dict() == before[0].state_dict() for loader in before)
    for rank in range(worlds[1]):
        loader = make(sizes[1], rank, worlds[1])
        loader.load_state_dict(before[0].state_dict())
        seen += real(loader, None)
    assert sorted(seen) == list(range(length))


class Gated(Noise):
    def __getitem__(self, index):
        while index in self.bad and not self.once.exists():
            pass
        return (index,)


def test_out_of_order_delivery_resumes_with_the_batches_that_were_passed(tmp_path):
    options = {"batch_size": 2, "num_workers": 2, "in_order": False, "seed": 0}
    loader = DataLoader(Gated(40, [2], once=tmp_path / "open"), **options)
    batches = iter(loader)
    seen = indices_of(itertools.islice(batches, 8))
    state = stored(loader.state_dict())
    (tmp_path / "open").touch()
    resumed = DataLoader(Noise(40, seen, "raise"), 3, seed=0)  # it would raise if it read one again
    resumed.load_state_dict(state)
    assert 2 not in seen
    assert sorted(seen + indices_of(resumed)) == list(range(40))


def test_loaded_state_waits_for_its_epoch():
    loader = DataLoader(range(20), 4, True, seed=1)
    epochs = [list(loader) for _ in range(3)]
    loader.set_epoch(1)
    list(itertools.islice(loader, 2))
    state = loader.state_dict()
    for epoch, expected in [(1, epochs[1][2:]), (2, epochs[2]), (0, epochs[0])]:
        loader.load_state_dict(state)
        iter(loader)
        batches = iter(loader)
        loader.set_epoch(epoch)
        assert_same(list(batches), expected)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dataset": range(21)}, "dataset length 20"),
        ({"shuffle": False}, "order 'shuffled'"),
        ({"seed": 2}, "seed 1"),
    ],
)
def test_state_of_another_loader_is_refused_with_the_reason(change, reason):
    options = {"dataset": range(20), "shuffle": True, "seed": 1}
    with pytest.raises(ValueError, match=reason):
        DataLoader(**options | change).load_state_dict(DataLoader(**options).state_dict())


def test_state_that_does_not_fit_restarts_the_epoch_when_there_is_no_seed():
    loader = DataLoader(range(20), 4, True)
    list(loader), next(iter(loader))
    grown = DataLoader(range(24), 4, True)
    for state, reason in [
        (loader.state_dict(), "length"),
        (grown.state_dict() | {"version": 3, "epoch": 1}, "newer"),
    ]:
        with pytest.warns(BatchwellWarning, match=f"Epoch 1 starts again.*{reason}"):
            grown.load_state_dict(state)
        assert len(list(grown)) == 6


@pytest.mark.parametrize("seed", [None, 1])
def test_a_sampler_that_cannot_be_replayed_is_noticed(seed):
    class Unrepeatable:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(10_000).tolist())

    loader = DataLoader(range(10_000), 5000, sampler=Unrepeatable(), seed=seed)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with (
        pytest.raises(ValueError, match="does not repeat") if seed else pytest.warns(match="does not repeat")
    ):
        assert len(list(loader)) == 2


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [1, 4, 6])
def test_an_iterable_resumes_through_its_own_state(workers, stop):
    loader, resumed = (DataLoader(Counter(20), 3, num_workers=workers) for _ in range(2))
    batches = iter(loader)
    list(itertools.islice(batches, stop))
    resumed.load_state_dict(stored(loader.state_dict()))
    assert_same(list(resumed), list(batches))


@pytest.mark.parametrize("workers", [0, 1])
def test_epochs_after_a_resumed_one_are_whole_with_a_hugging_face_stream(workers):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"n": range(12)})

    def make():
        return DataLoader(rows.to_iterable_dataset(), 2, num_workers=workers, persistent_workers=workers > 0)

    loader, resumed = make(), make()
    list(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    epochs = [[n for batch in resumed for n in batch["n"].tolist()] for _ in range(3)]
    assert epochs == [list(range(4, 12)), list(range(12)), list(range(12))]


def test_a_seeded_iterable_draws_without_workers_as_with_one():
    class Drawing(data.IterableDataset):
        def __iter__(self):
            return ((random.random(), np.random.rand(), torch.rand(1)) for _ in range(5))

    before = torch.get_rng_state()
    assert_same(*(list(DataLoader(Drawing(), 2, seed=1, num_workers=count)) for count in (0, 1)))
    assert torch.equal(torch.get_rng_state(), before)


class SelfCounting:
    epoch = 0

    def __len__(self):
        return 9

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(9).tolist())


@pytest.mark.parametrize("stop", [4, 6])
def test_a_sampler_that_counts_its_own_epochs_resumes(stop):
    def endless(loader):
        return itertools.chain.from_iterable(itertools.repeat(loader))

    loader, resumed = (DataLoader(range(9), 3, sampler=SelfCounting(), seed=0) for _ in range(2))
    batches = endless(loader)
    list(itertools.islice(batches, stop))
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(itertools.islice(endless(resumed), 6)), list(itertools.islice(batches, 6)))


def stoppable():
    sizes = [1 + n % 7 for n in range(50)]
    return {
        "seeded": DataLoader(range(50), 4, True, seed=3, shard=(1, 2)),
        "unseeded": DataLoader(range(50), 4, True),
        "budget": DataLoader(range(50), 1, True, sizes=sizes, batch_budget=20),
        "equal epochs": DataLoader(range(50), 1, True, sizes=sizes, batch_budget=20, equal_epochs=True),
        "iterable": DataLoader(
            Counter(20), 3, collate_fn=lambda samples: torch.tensor([each[0] for each in samples]), seed=3
        ),
        "mix": Mix(
            {name: DataLoader(range(n), 2, True, seed=n) for name, n in (("a", 5), ("b", 9))}, steps=12
        ),
    }


def as_lists(batches):
    return [(batch[1] if isinstance(batch, tuple) else batch).tolist() for batch in batches]


@pytest.mark.parametrize("name", stoppable())
def test_state_of_format_1_still_resumes(name):
    saved, loader = json.loads((FORMATS / "state-v1.json").read_text())[name], stoppable()[name]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loader.load_state_dict(saved["state"])
        assert as_lists(loader) == saved["rest"]


def damage(value, choices):
    junk = [None, -1, 2**70, 1.5, float("nan"), "x", [], {}, [[5, 1]], [[1]], True, b"", 7, 10**12]
    if not isinstance(value, dict | list) or not value or choices.random() < 0.15:
        return choices.choice(junk)
    value, key = (
        copy.copy(value),
        choices.choice(list(value) if isinstance(value, dict) else range(len(value))),
    )
    if choices.random() < 0.2:
        del value[key]
    elif key != "dataset":  # that part is the user's own
        value[key] = damage(value[key], choices)
    return value


def check_runs_or_refuses(loader, state):
    try:
        loader.load_state_dict(state)
        assert len(list(loader)) <= 50
        loader.state_dict()
    except ValueError as error:
        assert "Cannot resume" in str(error)


def load_damaged_states(choices, rounds):
    states = json.loads((FORMATS / "state-v1.json").read_text())
    for _ in range(rounds):
        name, loader = choices.choice(list(stoppable().items()))
        check_runs_or_refuses(loader, damage(states[name]["state"], choices))


@pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
def test_damaged_state_gives_only_clear_errors():
    load_damaged_states(random.Random(0), 500)


def test_killed_and_resumed_ddp_training_ends_with_the_same_weights(tmp_path):
    code = """
        import os, signal, sys, torch, torch.distributed as dist, batchwell
        from tests.support import Noise

        def train(name, die_at=None):
            torch.manual_seed(0)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).double())
            optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
            workers = 1 + bool(die_at)
            loader = batchwell.DataLoader(Noise(45), 4, True, num_workers=workers, shard=True, seed=7)
            parts = {"model": model, "optimizer": optimizer, "loader": loader}
            if os.path.exists(name):
                for key, state in torch.load(name, weights_only=True).items():
                    parts[key].load_state_dict(state)
            for epoch in range(loader.next_epoch, 3):
                for indices, draws in loader:
                    optimizer.zero_grad()
                    (model(draws)[:, 0] - indices).square().mean().backward()
                    optimizer.step()
                    if dist.get_rank() == 0:
                        torch.save({key: part.state_dict() for key, part in parts.items()}, name)
                    dist.barrier()
                    if (epoch, loader.last_batch.step) == die_at:
                        os.kill(os.getpid(), signal.SIGKILL)

        dist.init_process_group("gloo")
        if sys.argv[1] == "first":
            train("unbroken.pt")
            train("broken.pt", die_at=(1, 2))
        train("broken.pt")
        growing = batchwell.DataLoader([0, 1], shard=True)
        for steps in (1, 2):
            assert len(list(growing)) == steps
            growing.dataset.extend([2, 3])
        try:
            list(batchwell.DataLoader(range(8), shuffle=True, shard=True, seed=dist.get_rank()))
        except ValueError as error:
            print(error)
        dist.barrier()
    """
    script = write_script(tmp_path, code)
    assert torchrun(script, "first", cwd=tmp_path, check=False).returncode
    assert torch.load(tmp_path / "broken.pt")["loader"]["step"] == 3
    assert "do not add the rank" in torchrun(script, "second", cwd=tmp_path).stdout
    assert_same(*(torch.load(tmp_path / name) for name in ("broken.pt", "unbroken.pt")))
