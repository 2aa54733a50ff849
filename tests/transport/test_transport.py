"""Batches arrive intact and stay so, through shared memory and through the pipe."""

import collections
import ctypes
import dataclasses
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import default_collate

from batchwell import DataLoader
from batchwell.transport import unpacker
from tests.support import assert_same, run_python, slot_mappings, wait_until, write_script


@pytest.fixture(params=["memfd", "pipe"])
def path(request, monkeypatch):
    monkeypatch.setenv("BATCHWELL_NO_MEMFD", str(int(request.param == "pipe")))
    return request.param


class Made(torch.utils.data.Dataset):
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def image(index):
    return torch.full((3, 64, 64), float(index)), index


def as_is(sample):
    return sample


def shared_bytes():
    """Resident in the slots that this process has mapped, whoever touched the pages."""
    slots = [
        line.split()[0]
        for line in Path("/proc/self/maps").read_text().splitlines()
        if "batchwell-slot" in line
    ]
    return sum(_resident(*(int(end, 16) for end in slot.split("-"))) for slot in slots)


def file_behind(address):
    """The inode of the slot that is mapped there. Addresses themselves recur even when slots do not."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(end, 16) for end in line.split()[0].split("-"))
        if start <= address < stop and "batchwell-slot" in line:
            return line.split()[4]
    raise AssertionError("not in a slot")


def _resident(start, stop):
    pages = np.zeros((stop - start) // os.sysconf("SC_PAGE_SIZE"), np.uint8)
    assert not ctypes.CDLL(None).mincore(
        ctypes.c_void_p(start), ctypes.c_size_t(stop - start), ctypes.c_void_p(pages.ctypes.data)
    )
    return int((pages & 1).sum()) * os.sysconf("SC_PAGE_SIZE")


@dataclasses.dataclass
class Box:
    content: object


class Tagged(torch.Tensor):
    pass


def oddities(size):
    values = torch.arange(size * 6.0).view(2, 3, size)
    tagged = values.as_subclass(Tagged)
    tagged.note = "kept"
    return {
        "views": [
            values.permute(2, 0, 1),
            values[:, 1],
            values[..., ::2],
            values[0, 0].expand(4, size),
            values[1],
        ],
        "dtypes": [values.to(kind) for kind in (torch.bool, torch.bfloat16, torch.complex64, torch.int8)],
        "conjugate": (values * 1j).conj(),
        "empty": [torch.empty(0, 3), torch.tensor(2.5), np.empty((0, 2))],
        "sparse": [values[0].to_sparse(), values[0].to_sparse_csr()],
        "subclass": [tagged, torch.nn.Parameter(values), values.clone().requires_grad_()],
        "numpy": [
            np.asfortranarray(values.numpy()),
            values.numpy()[::-1, :, ::3],
            values.numpy().astype(">i4"),
            np.arange(size).astype("M8[s]"),
            np.array(["a", "bc"] * size),
            np.array([{"a": 1}, None], object),
            np.ones(size, [("a", "i2"), ("b", "f8")]),
            np.array(3),
            np.float16(1.5),
        ],
        "python": [Box(values), None, b"x" * size, range(3), {1, 2}, collections.deque([1]), torch.Size([2])],
    }


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("size", [5, 40_000])
def test_unusual_contents_arrive_intact(path, size):
    (batch,) = DataLoader(Made(1, lambda _: oddities(size)), None, num_workers=1, collate_fn=as_is)
    expected = oddities(size)
    assert_same(batch, expected)
    assert batch["views"][0].stride() == expected["views"][0].stride()
    assert batch["subclass"][0].note == "kept"
    assert [each.requires_grad for each in batch["subclass"]] == [False, True, True]
    assert batch["numpy"][0].flags.f_contiguous
    assert all(array.flags.writeable for array in batch["numpy"][:-1])


@pytest.mark.filterwarnings("ignore")
def test_quantized_and_nested_tensors_and_local_classes_arrive(path):
    class Local(collections.namedtuple("Fields", "quantized nested")):
        pass

    parts = [torch.ones(2), torch.zeros(3)]
    sample = Local(
        torch.quantize_per_tensor(torch.ones(3), 0.5, 0, torch.qint8), torch.nested.nested_tensor(parts)
    )
    (batch,) = DataLoader([sample], None, num_workers=1, collate_fn=as_is)
    assert type(batch) is Local
    assert batch.quantized.dequantize().tolist() == [1, 1, 1]
    assert_same(list(batch.nested.unbind()), parts)


def test_a_batch_that_cannot_be_pickled_is_an_error_and_not_a_hang(path):
    with pytest.raises(Exception, match="while handing over a batch"):
        list(DataLoader(Made(2, lambda _: lambda: 0), None, num_workers=1))


def test_thousands_of_tensors_in_a_batch(path):
    dataset = Made(6, lambda i: [torch.arange(i, i + 1 + n % 50) for n in range(3000)])
    assert_same(list(DataLoader(dataset, 2, num_workers=2, collate_fn=list))[2], [dataset[4], dataset[5]])


def test_batches_that_vary_a_thousandfold(path):
    sizes = np.random.default_rng(0).choice([10, 3_000, 30_000, 3_000_000], 60).tolist()
    dataset = Made(
        60, lambda i: [torch.full((30_000,), i), np.full(sizes[i], i, np.int16), torch.full((sizes[i],), i)]
    )
    kept = []
    for index, batch in enumerate(DataLoader(dataset, 1, num_workers=2)):
        assert_same(batch, default_collate([dataset[index]]))
        kept.append(batch[1][0, -3:] if index % 3 == 0 else None)
    assert [each.tolist() for each in kept[::3]] == [[index] * 3 for index in range(0, 60, 3)]


@pytest.mark.parametrize("keep", [as_is, lambda batch: batch[0][1, :2], lambda batch: batch[0].numpy()[1:]])
def test_kept_batches_and_views_never_change_and_cost_no_descriptors(path, keep):
    dataset, counts, kept = Made(1200, image), [], []
    for batch in DataLoader(dataset, 4, num_workers=2):
        kept.append(keep(batch))
        counts.append(psutil.Process().num_fds())
    assert_same(kept, [keep(batch) for batch in torch.utils.data.DataLoader(dataset, 4)])
    assert max(counts) <= counts[0]


def test_keeping_more_batches_than_mappings_allow_copies_them(monkeypatch):
    monkeypatch.setattr(unpacker, "_MOST_KEPT", 10)
    before = slot_mappings()
    kept = list(DataLoader(Made(800, image), 4, num_workers=2))
    assert slot_mappings() - before < 40
    assert [batch[0][0, 0, 0, 0].item() for batch in kept] == list(range(0, 800, 4))


def test_slots_are_reused():
    loader = DataLoader(Made(800, image), 4, num_workers=2, prefetch_factor=2)
    files = {file_behind(batch[0].data_ptr()) for batch in loader}
    assert len(files) <= 10


def test_a_kept_part_holds_only_its_own_memory():
    dataset = Made(
        30, lambda i: (torch.full((4_000_000,), i, dtype=torch.uint8), torch.full((10_000,), i), i)
    )
    before = shared_bytes()
    kept = [batch[1:] for batch in DataLoader(dataset, 1, num_workers=2)]
    assert shared_bytes() - before < 30 * 100_000
    assert [(mask.unique().item(), label.item()) for mask, label in kept] == [(i, i) for i in range(30)]


def test_an_idle_loader_gives_its_slots_back():
    before = shared_bytes()
    with DataLoader(Made(40, image), 8, num_workers=2, persistent_workers=True) as loader:
        collections.deque(loader, maxlen=0)
        wait_until(lambda: shared_bytes() - before < 100_000)
        assert_same(list(loader), list(torch.utils.data.DataLoader(loader.dataset, 8)))


def test_a_forked_child_keeps_seeing_the_batch_that_it_inherited(path):
    batches = iter(DataLoader(Made(400, image), 4, num_workers=1))
    next(batches)
    batch = next(batches)
    go, tell = os.pipe()
    if (child := os.fork()) == 0:
        os.read(go, 1)
        os._exit(int(not (batch[0].numpy()[:, 0, 0, 0] == [4, 5, 6, 7]).all()))
    del batch
    rest = list(batches)  # kept, so that the worker takes every slot that it believes free
    os.write(tell, b"!")
    assert (os.waitpid(child, 0)[1], len(rest)) == (0, 98)


def test_a_collate_function_may_keep_what_it_stacked(path):
    earlier = []

    def with_previous(samples):
        earlier.append(default_collate(samples)[0])
        return earlier[-1], earlier[max(len(earlier) - 8, 0)].sum()

    def run(loader_class, **options):
        earlier.clear()
        # Batches of over a mebibyte, because smaller ones are not stacked in the slot.
        loader = loader_class(Made(480, image), 24, collate_fn=with_previous, **options)
        return [(images.sum(), old, options and images.zero_().sum())[:2] for images, old in loader]

    assert_same(run(DataLoader, num_workers=1), run(torch.utils.data.DataLoader))


def test_long_index_lists_and_large_replies_do_not_deadlock(path):
    loader = DataLoader(Made(900_000, str), 150_000, num_workers=1, prefetch_factor=4, collate_fn=list)
    batches = iter(loader)
    time.sleep(0.2)
    assert [batch[-1] for batch in batches] == [str(end - 1) for end in range(150_000, 900_001, 150_000)]


CRAMPED = """
    import os, resource, torch, batchwell
    from torch.utils.data import TensorDataset, default_collate
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    def collate(samples):
        return default_collate(samples)

    if __name__ == "__main__":
        dataset = TensorDataset(torch.arange(40.0)[:, None].repeat(1, 1_000_000))
        for no_memfd in "01":
            os.environ["BATCHWELL_NO_MEMFD"] = no_memfd
            spawned = [{"multiprocessing_context": "spawn"}] if no_memfd == "0" else []
            for options in [{}, {"collate_fn": collate}, *spawned]:
                batches = list(batchwell.DataLoader(dataset, 20, num_workers=2, **options))
                assert torch.equal(torch.cat([batch[0] for batch in batches]), dataset.tensors[0])
            many = [[torch.full((9,), n) for n in range(500)]] * 40
            assert len(list(batchwell.DataLoader(many, 2, num_workers=2, collate_fn=list))) == 20
            assert len(list(batchwell.DataLoader([torch.ones(20_000)] * 1100, num_workers=2))) == 1100
        assert not os.path.exists("/dev/shm") or not os.listdir("/dev/shm")
"""


@pytest.mark.parametrize(
    "mount",
    ["mount -t tmpfs -o size=64m none /dev/shm",
     "mount -t tmpfs none /dev && mknod /dev/null c 1 3 && mknod /dev/urandom c 1 9"],
    ids=["64 MB", "absent"],
)  # fmt: skip
def test_a_small_or_absent_dev_shm_and_256_descriptors_are_enough(tmp_path, mount):
    if subprocess.run(["sh", "-c", f"unshare -m sh -c '{mount}'"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    run_python(
        write_script(tmp_path, CRAMPED), prefix=["unshare", "-m", "sh", "-c", f'{mount} && exec "$@"', "-"]
    )


def test_slots_are_shared_in_a_python_without_memfd_create(tmp_path):
    code = """
        import os
        vars(os).pop("memfd_create", None)  # as in conda's builds
        import torch, batchwell
        (batch,) = batchwell.DataLoader([torch.ones(1 << 20)], num_workers=1)
        print(open("/proc/self/maps").read())
    """
    assert "batchwell-slot" in run_python(write_script(tmp_path, code), BATCHWELL_NO_MEMFD=0).stdout


@pytest.mark.parametrize("workers", [0, 1])
def test_unlike_arrays_collate_or_fail_as_with_torch(workers):
    mixed = [np.full((200, 100), 3, np.int32), np.full((200, 100), 0.5), np.ones((200, 100), bool)]
    assert_same(
        next(iter(DataLoader(mixed, 3, num_workers=workers))), torch.utils.data.default_collate(mixed)
    )
    for shapes in ([(4,), (3,), (5,)], [(2, 6), (2, 3), (2, 9)], [(1,), ()]):
        with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
            list(DataLoader([np.ones(shape) for shape in shapes], 3, num_workers=workers))
