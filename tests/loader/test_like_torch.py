"""The same arguments give what torch's loader gives."""

import collections
import copy
import inspect
import itertools
import pickle
import random
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from batchwell import DataLoader
from tests.support import Noise, assert_same, descendants

Pair = collections.namedtuple("Pair", "left right")

LEAVES = {
    "int": lambda i: i,
    "float": lambda i: i / 3,
    "bool": lambda i: i % 2 == 0,
    "text": lambda i: f"sample {i}",
    "bytes": lambda i: bytes([i]),
    "numpy scalar": lambda i: np.float32(i),
    "0-d array": lambda i: np.array(i, np.int16),
    "array": lambda i: np.arange(6, dtype=np.uint8).reshape(2, 3) + i,
    "large array": lambda i: np.full((100, 90), i, np.float64).T,
    "empty array": lambda i: np.zeros((0, 3)),
    "tensor": lambda i: torch.arange(4) * i,
    "large tensor": lambda i: (torch.arange(30000.0).view(100, 100, 3) + i).permute(2, 0, 1),
    "bfloat16": lambda i: torch.full((40000,), i, dtype=torch.bfloat16),
    "worker": lambda i: (info.id, info.seed % 1000) if (info := data.get_worker_info()) else (-1, 0),
}
CONTAINERS = {
    "tuple": tuple,
    "list": list,
    "dict": lambda parts: dict(enumerate(parts)),
    "ordered": lambda parts: collections.OrderedDict((f"key{n}", part) for n, part in enumerate(parts)),
    "namedtuple": lambda parts: Pair(parts[0], parts[-1]),
}
structures = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda inner: st.tuples(st.sampled_from(list(CONTAINERS)), st.lists(inner, min_size=1, max_size=3)),
    max_leaves=5,
)


def build(structure, index):
    if isinstance(structure, str):
        return LEAVES[structure](int(index))
    return CONTAINERS[structure[0]]([build(part, index) for part in structure[1]])


class Mapped(data.Dataset):
    def __init__(self, structure, length):
        self.structure, self.length = structure, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index, build(self.structure, index)


class Batched(Mapped):
    def __getitems__(self, indices):
        return [(*self[index], len(indices)) for index in indices]


class Streamed(data.IterableDataset):
    def __init__(self, structure, length):
        self.structure, self.length = structure, length

    def __iter__(self):
        worker = info.id if (info := data.get_worker_info()) else 0
        for index in range(self.length // (worker + 1)):
            yield build(self.structure, index), random.random(), np.random.rand(), torch.rand(1)


class EagerSampler(data.Sampler):
    """Draws in `__iter__` itself, so it shows how often and when that is called."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(torch.randperm(self.length).tolist())


class EagerBatches(EagerSampler):
    def __iter__(self):
        return iter([part.tolist() for part in torch.randperm(self.length).split(3)])


class LazySampler(EagerSampler):
    def __iter__(self):
        return (int(torch.randint(self.length, ())) for _ in range(self.length))


def wrapped_default(samples):
    return {"count": len(samples), "batch": data.default_collate(samples)}


def mark_dataset(worker):
    data.get_worker_info().dataset.length -= worker


DATASETS = {
    "map": Mapped,
    "batched": Batched,
    "subset": lambda *shape: data.Subset(Batched(*shape), list(range(shape[1]))[::-1]),
    "concat": lambda *shape: data.ConcatDataset([Mapped(*shape), Mapped(*shape)]),
    "iterable": Streamed,
}
ORDERS = {
    "plain": lambda n: {},
    "shuffle": lambda n: {"shuffle": True},
    "generator": lambda n: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "weighted": lambda n: {"sampler": data.WeightedRandomSampler(range(1, n + 1), n + 3)},
    "replacement": lambda n: {"sampler": data.RandomSampler(range(n), True, 70)},
    "distributed": lambda n: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    "list": lambda n: {"sampler": [n - 1, 0, 0]},
    "tensor": lambda n: {"sampler": torch.arange(n)},
    "eager": lambda n: {"sampler": EagerSampler(n)},
    "lazy": lambda n: {"sampler": LazySampler(n)},
    "batches": lambda n: {"batch_sampler": EagerBatches(n)},
}


def three_epochs(loader_class, dataset, options, stop_after):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(7)
    loader, seen = loader_class(dataset, **options), []
    for limit in (None, stop_after, None):
        seen += [(batch, torch.rand(1)) for batch in itertools.islice(loader, limit)]
    return seen


@settings(max_examples=40)
@given(
    structure=structures,
    length=st.integers(1, 14),
    kind=st.sampled_from(list(DATASETS)),
    order=st.sampled_from(list(ORDERS)),
    batch_size=st.sampled_from([None, 1, 3, 4]),
    drop_last=st.booleans(),
    collate=st.sampled_from([None, None, list, wrapped_default]),
    workers=st.sampled_from([0, 0, 1, 2]),
    prefetch=st.sampled_from([None, 1, 3]),
    persistent=st.booleans(),
    stop_after=st.integers(0, 3),
)
def test_batches_and_draws_are_torchs(
    structure, length, kind, order, batch_size, drop_last, collate, workers, prefetch, persistent, stop_after
):
    def options():
        chosen = {} if kind == "iterable" else ORDERS[order](length)
        if "batch_sampler" not in chosen:
            chosen |= {"batch_size": batch_size, "drop_last": drop_last and batch_size is not None}
        if workers:
            chosen |= {"num_workers": workers, "prefetch_factor": prefetch, "persistent_workers": persistent}
            chosen |= {"worker_init_fn": mark_dataset, "timeout": 60} if kind == "iterable" else {}
        return chosen | {"collate_fn": collate if batch_size else None}

    if kind == "iterable" and persistent:
        stop_after = None  # how many draws torch's workers spend on abandoned batches depends on timing
    dataset = DATASETS[kind](structure, length)
    theirs = three_epochs(data.DataLoader, dataset, options(), stop_after)
    assert_same(three_epochs(DataLoader, dataset, options(), stop_after), theirs)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods_give_the_same_batches(method):
    dataset = Mapped(("dict", ["large tensor", "text", "worker", "array"]), 13)
    options = {"batch_size": 3, "shuffle": True, "num_workers": 2, "persistent_workers": True}
    theirs = three_epochs(data.DataLoader, dataset, options, 2)
    assert_same(three_epochs(DataLoader, dataset, {**options, "multiprocessing_context": method}, 2), theirs)


def test_every_argument_of_torchs_has_its_place_and_default():
    def shape(loader_class):
        return [
            (each.name, each.kind, each.default)
            for each in inspect.signature(loader_class).parameters.values()
        ]

    assert shape(DataLoader)[: len(shape(data.DataLoader))] == shape(data.DataLoader)
    assert issubclass(DataLoader, data.DataLoader)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"batch_size": 0},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"batch_size": None, "drop_last": True},
        {"num_workers": 1, "multiprocessing_context": "unknown"},
        {"timeout": 1},
        {"num_workers": 1, "prefetch_factor": 0},
    ],
    ids=str,
)
def test_what_torch_refuses_is_refused_alike(options):
    with pytest.raises((ValueError, AssertionError)) as theirs:
        iter(data.DataLoader(range(4), **options))
    with pytest.raises(theirs.type):
        iter(DataLoader(range(4), **options))


@pytest.mark.parametrize(
    "options",
    [{"seed": 1.5}, {"tail": "cut"}, {"on_error": "ignore"}, {"retries": -1}, {"shard": (2, 2)}, {"shard": 1},
     {"sample_timeout": 0}, {"sizes": [1] * 4}, {"num_workers": "many"}, {"max_memory": "1GB"}],
    ids=str,
)  # fmt: skip
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DataLoader(range(4), **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_two_iterators_run_side_by_side(workers):
    def interleaved(loader_class):
        torch.manual_seed(0)
        loader = loader_class(range(20), 3, True, num_workers=workers)
        return list(zip(loader, loader, strict=True))

    assert_same(interleaved(DataLoader), interleaved(data.DataLoader))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_change_to_the_dataset_between_epochs_is_seen_as_in_torch(persistent):
    def changing(loader_class):
        values = list(range(6))
        loader, seen = loader_class(values, 2, num_workers=2, persistent_workers=persistent), []
        for _ in range(3):
            seen += list(loader)
            values[:] = [value + 10 for value in values] + [0] * (not persistent)
        return seen

    assert_same(changing(DataLoader), changing(data.DataLoader))


def endless(base, first_epoch=None, **options):
    class Repeat:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from iter(self.sampler)

    class Endless(base):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            object.__setattr__(self, "batch_sampler", Repeat(self.batch_sampler))
            self.iterator = super().__iter__()

        def __len__(self):
            return len(self.batch_sampler.sampler)

        def __iter__(self):
            for _ in range(len(self)):
                yield next(self.iterator)

    torch.manual_seed(0)
    loader = Endless(range(10), 4, True, **options)
    if first_epoch is not None:
        loader.sampler.set_epoch(first_epoch)
    epochs = [list(loader) for _ in range(3)]
    loader.iterator = loader._get_iterator()
    return [*epochs, list(loader)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_subclass_can_swap_in_an_endless_batch_sampler(workers):
    assert_same(endless(DataLoader, num_workers=workers), endless(data.DataLoader, num_workers=workers))


def test_an_endless_batch_sampler_goes_through_the_seeded_epochs():
    plain = DataLoader(range(10), 4, True, seed=3, shard=(1, 2))
    assert_same(endless(DataLoader, num_workers=2, seed=3, shard=(1, 2))[:3], [list(plain) for _ in range(3)])


def test_an_endless_batch_sampler_starts_at_the_epoch_that_is_set():
    assert_same(endless(DataLoader, 2, num_workers=1, seed=3)[0], endless(DataLoader, seed=3)[2])


def test_a_subclass_keeps_its_own_meaning_of_our_option_names():
    class OnDevice(DataLoader):
        def __init__(self, dataset):
            self.seed = "mine"
            super().__init__(dataset, 2)
            self.device = "not a device"

    loader = OnDevice(range(4))
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    assert (loader.seed, loader.device) == ("mine", "not a device")


class WaitsForOthers(data.Dataset):
    def __init__(self, gate):
        self.gate = gate

    def __len__(self):
        return 12

    def __getitem__(self, index):
        while index == 0 and not self.gate.exists():
            time.sleep(0.01)
        return index


def test_out_of_order_delivery_passes_a_slow_sample(tmp_path):
    batches = iter(DataLoader(WaitsForOthers(tmp_path / "open"), None, num_workers=2, in_order=False))
    early = list(itertools.islice(batches, 8))
    (tmp_path / "open").touch()
    assert 0 not in early
    assert sorted([*early, *batches]) == list(range(12))


def test_a_timeout_names_the_sample_and_leaves_the_iterator_usable(tmp_path):
    batches = iter(DataLoader(WaitsForOthers(tmp_path / "open"), None, num_workers=1, timeout=2))
    with pytest.raises(RuntimeError, match=r"(?s)timed out after 2 seconds.*on sample 0.*in __getitem__"):
        next(batches)
    (tmp_path / "open").touch()
    assert list(batches) == list(range(12))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without an accelerator")
def test_pinning_without_an_accelerator_only_warns():
    with pytest.warns(UserWarning, match="pin_memory"):
        assert [batch.tolist() for batch in DataLoader(range(4), 2, pin_memory=True)] == [[0, 1], [2, 3]]


def test_a_datapipe_is_sharded_and_shuffled_as_in_torch():
    def run(loader_class):
        torch.manual_seed(0)
        pipe = data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
        return list(loader_class(pipe, 3, num_workers=2))

    assert_same(run(DataLoader), run(data.DataLoader))


def test_a_loader_with_running_workers_can_be_copied_and_pickled():
    before = descendants()
    with DataLoader(range(10), 2, True, num_workers=1, persistent_workers=True, seed=1) as loader:
        list(loader)
        for clone in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
            clone.sampler.set_epoch(5)
            assert (clone.next_epoch, loader.next_epoch) == (5, 1)
    assert descendants() <= before


class Rewinding(data.IterableDataset):
    def __iter__(self):
        self.count = 0
        return self

    def __next__(self):
        self.count += 1
        if self.count > 5:
            raise StopIteration
        return self.count

    def state_dict(self, figures_from_its_own_loader): ...

    def load_state_dict(self, state): ...


class BareDistributed(data.DistributedSampler):
    def __init__(self):
        self.num_samples = 2

    def __iter__(self):
        return iter([2, 0])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("dataset", "sampler"),
    [
        (torch.arange(5), None),
        (np.ones((3, 2)), None),
        ([], None),
        (Rewinding(), None),
        ("abc", BareDistributed()),
    ],
    ids=["tensor", "array", "empty", "its own iterator", "bare sampler"],
)
def test_unusual_datasets_and_samplers_load_as_in_torch(dataset, sampler, workers):
    ours, theirs = (
        make(dataset, 2, sampler=sampler, num_workers=workers) for make in (DataLoader, data.DataLoader)
    )
    ours.state_dict()
    assert_same(list(itertools.islice(ours, 9)), list(theirs))


def test_reseeding_torch_repeats_the_draws_of_a_pass():
    loader, passes = DataLoader(Noise(6), 2, num_workers=1), []
    for _ in range(2):
        torch.manual_seed(0)
        passes.append(list(loader))
    assert_same(*passes)


def test_batches_from_workers_are_not_views_to_autograd():
    with torch.no_grad():
        (batch,) = DataLoader([(torch.ones(3), torch.ones(300, 300))] * 2, 2, num_workers=1)
    for tensor in batch:
        tensor.detach_().add_(torch.ones((), requires_grad=True))
        assert tensor.requires_grad
