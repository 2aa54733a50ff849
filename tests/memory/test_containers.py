import enum
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchwell import DataLoader, SharedDict, SharedList
from tests.support import assert_same

atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
values = st.recursive(atoms, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)
keys = st.recursive(
    atoms, lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2), max_leaves=3
)


@given(st.lists(values), st.slices(8))
def test_a_shared_list_reads_like_its_list(items, part):
    for shared in (SharedList(iter(items)), pickle.loads(pickle.dumps(SharedList(items)))):
        assert list(shared) == items
        assert shared[part] == items[part]
        assert [shared[np.int64(-n)] for n in range(1, len(items) + 1)] == items[::-1]
        with pytest.raises(IndexError):
            shared[len(items)]


@given(st.dictionaries(keys, values), keys)
def test_a_shared_dict_reads_like_its_dict(entries, probe):
    shared = pickle.loads(pickle.dumps(SharedDict(entries)))
    assert list(shared.items()) == list(entries.items())
    assert (probe in shared, shared.get(probe, "absent")) == (probe in entries, entries.get(probe, "absent"))


class Split(str, enum.Enum):
    TRAIN = "train"


def test_equal_keys_of_other_types_are_found():
    shared = SharedDict({1: "one", "train": 2, Path("a/b"): 3})
    assert [shared[key] for key in (1.0, True, np.int32(1), Split.TRAIN, Path("a") / "b")] == [
        *["one"] * 3,
        2,
        3,
    ]


def test_reads_are_private_and_a_view_does_not_bring_its_whole_tensor():
    table = torch.arange(100_000.0).view(1000, 100)
    items = [{"row": row, "half": row[::2].bfloat16(), "tags": ["a"]} for row in table]
    shared = SharedList(items)
    shared[3]["row"].zero_()
    shared[3]["tags"].append("b")
    assert_same(list(shared), items)
    assert shared.nbytes < 3 * table.nbytes


def own_memory():
    """Without mapped files: a library's pages count as this process's once its other users have ended."""
    total = 0
    with open("/proc/self/smaps", "rb") as lines:  # one by one, as psutil's list of them would take megabytes
        for line in lines:
            if line.startswith(b"Private_Dirty:"):
                private = int(line.split()[1])
            elif line.startswith(b"Anonymous:"):
                total += min(private, int(line.split()[1]))
    return total * 1024


class ReadsAll:
    """Its one sample is how much the worker's own memory grows when it reads every name."""

    def __init__(self, names):
        self.names = names

    def __len__(self):
        return 1

    def __getitem__(self, _):
        before = own_memory()
        assert all(name.startswith("train") for name in self.names)
        return own_memory() - before


def test_reading_a_shared_list_does_not_copy_it():
    def growth(names, method):
        return next(iter(DataLoader(ReadsAll(names), None, num_workers=1, multiprocessing_context=method)))

    names = [f"train/class{n % 1000}/{n:0100d}.jpg" for n in range(200_000)]
    shared = SharedList(names)
    assert list(shared) == names
    assert max(growth(shared, "fork"), growth(shared, "spawn")) < 3e6 < 20e6 < growth(names, "fork")
