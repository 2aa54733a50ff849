"""The image sources and transforms under real loaders."""

import multiprocessing
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import batchwell
from batchwell import DataError, images
from batchwell import augment as A
from batchwell.base.scope import WHOLE_BATCH, BatchScope
from batchwell.base.source import BatchRequest
from batchwell.memory.flat_arrays import FlatArray
from testdata.images import MEAN, STD, write_folder
from testdata.lmdb import write_lmdb

TRAIN = A.Compose(
    [A.RandomResizedCrop(16), A.RandomHorizontalFlip(), A.RandAugment(), A.Normalize(MEAN, STD)]
)
SMALL = A.Compose([A.RandomResizedCrop(8), A.Normalize(MEAN, STD)])


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "train")


def source_of(kind, root, transform):
    paths = sorted(root.glob("*/*"))
    if kind == "Records":
        path = write_lmdb(root.parent / "db", {b"%d" % n: path.read_bytes() for n, path in enumerate(paths)})
        return batchwell.lmdb.Records(path, transform=transform)
    (root / "list.txt").write_text("".join(f"{path} {number / 4}\n" for number, path in enumerate(paths)))
    return (
        images.List(root / "list.txt", transform=transform)
        if kind == "List"
        else images.Folder(root, transform=transform)
    )


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["Folder", "List", "Records"])
@pytest.mark.parametrize("transform", [TRAIN, A.Views([TRAIN, A.Views(SMALL, 2), TRAIN])])
def test_a_batch_filled_in_place_is_the_collated_samples(kind, transform, root):
    source, cursor, given = source_of(kind, root, transform), [WHOLE_BATCH], []

    def empty(shape, dtype):
        given.append(np.empty(shape, dtype))
        return given[-1]

    request = BatchRequest(np.array([7, 0, 7, 11]), empty, cursor)
    with BatchScope((1,), range(4), cursor):
        batch = source.read_batch(request)
    with BatchScope((1,), range(4), cursor):
        assert_same(batch, default_collate([source[index] for _, index in request.samples()]))
    while isinstance(batch, list):
        batch = batch[0]
    assert np.shares_memory(batch.numpy(), given[0]) and not source.runs_user_code


def filled_and_collated(source, indices):
    cursor = [WHOLE_BATCH]
    request = BatchRequest(np.array(indices), np.empty, cursor)
    with BatchScope((1,), range(len(indices)), cursor):
        batch = source.read_batch(request)
    with BatchScope((1,), range(len(indices)), cursor):
        return batch, default_collate([source[index] for _, index in request.samples()])


@pytest.mark.parametrize("transform", [TRAIN, A.Views([TRAIN, SMALL])])
def test_a_batch_of_large_files_holds_few_of_them_at_once(transform, root):
    for path in root.glob("*/*"):
        os.truncate(path, 1_500_000)  # zeros behind the picture's end
    source = images.Folder(root, transform=transform)
    tracemalloc.start()
    try:
        batches = filled_and_collated(source, [*range(12), *range(11)])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_same(*batches)
    assert peak < 8 * 1_500_000


def test_a_step_of_the_users_may_return_the_same_array_each_time(root):
    reused = np.empty((16, 16, 3), np.uint8)

    def into_reused(image):
        reused[...] = image
        return reused

    steps = A.Compose([A.RandomResizedCrop(16), into_reused, A.Normalize(MEAN, STD)])
    assert_same(*filled_and_collated(images.Folder(root, transform=steps), range(5)))


@pytest.mark.parametrize("kind", ["Folder", "List", "Records"])
def test_our_loader_fills_batches_in_place(kind, root, monkeypatch):
    source = source_of(kind, root, TRAIN)
    monkeypatch.setattr(source, "_transformed", None)  # reading a sample singly would call it
    assert len(list(batchwell.DataLoader(batchwell.Indexed(source), 4))) == 3


def test_user_steps_are_seeded_and_may_follow_normalize(root):
    def noisy(image):
        return image + torch.rand(())

    folder = images.Folder(root, transform=A.Compose([SMALL, noisy]))
    assert_same(*(list(batchwell.DataLoader(folder, 5, seed=3, num_workers=workers)) for workers in (0, 2)))


@pytest.mark.parametrize(("kind", "method"), [("Folder", "fork"), ("List", "fork"), ("Records", "spawn")])
def test_batches_do_not_depend_on_workers_or_on_what_was_read_before(kind, method, root):
    source = source_of(kind, root, A.Views(TRAIN, 2) if kind == "List" else TRAIN)
    options = {"batch_size": 5, "shuffle": True, "seed": 1}
    with batchwell.DataLoader(source, num_workers=1, multiprocessing_context=method, **options) as loader:
        first = list(loader)
    alone = batchwell.DataLoader(source, **options)
    assert_same(list(alone), first)
    with pytest.raises(AssertionError):
        assert_same(list(alone), first)


def test_torchs_loader_gives_each_worker_and_epoch_its_own_draws(root):
    folder = torch.utils.data.Subset(images.Folder(root, transform=TRAIN), [0] * 4)
    loader = torch.utils.data.DataLoader(folder, 1, num_workers=2)
    torch.manual_seed(0)
    assert len({image.numpy().tobytes() for _ in range(2) for image, _ in loader}) == 8


def test_a_bad_image_is_named_or_skipped(root):
    os.truncate(root / "bee/1.jpg", 700)
    folder = images.Folder(root, transform=TRAIN)
    with pytest.raises(DataError, match=r"bee/1\.jpg"):
        list(batchwell.DataLoader(folder, 4, num_workers=1))
    with pytest.warns(batchwell.BatchwellWarning):
        assert [len(labels) for _, labels in batchwell.DataLoader(folder, 4, on_error="skip")] == [4, 3, 4]


def test_a_batch_transform_repeats_with_the_seed(root):
    def epoch(seed, workers):
        steps = A.Batched([A.RandomHorizontalFlip(), A.RandAugment(), A.Normalize(MEAN, STD)])
        return list(
            batchwell.DataLoader(
                images.Folder(root), 6, seed=seed, num_workers=workers, batch_transform=steps
            )
        )

    assert_same(epoch(1, 0), epoch(1, 2))
    assert epoch(1, 0)[0][0].shape == (6, 3, 48, 64) and not torch.equal(epoch(1, 0)[0][0], epoch(2, 0)[0][0])


def _mark(array):
    array.values[-1] = 7


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_large_index_is_shared_and_not_copied(method):
    array = FlatArray([np.zeros(1 << 18)], np.int64)
    child = multiprocessing.get_context(method).Process(target=_mark, args=(array,))
    child.start()
    child.join()
    assert array.values[-1] == 7


def test_the_torchrun_example_sees_each_image_once():
    example = Path(__file__).parents[2] / "examples/images_torchrun.py"
    launch = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, example],
        capture_output=True,
        text=True,
        env=os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
    )
    assert result.stdout.count("2 ranks saw 96 of 96 images exactly once") == 2, result.stderr
