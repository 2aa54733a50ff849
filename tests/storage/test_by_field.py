"""A transform for each field where fields are not declared, and `target_transform`."""

import json
import random

import h5py
import numpy as np
import pytest
from PIL import Image
from torch.utils.data import ConcatDataset, default_collate

import batchwell
from batchwell import DataLoader
from batchwell import augment as A
from testdata.events import random_events, write_recording
from testdata.images import write_files
from testdata.lmdb import write_lmdb
from tests.support import assert_same

NAMES = ["cat/1.jpg", "cat/2.jpg", "dog/1.jpg", "dog/2.jpg"]


def test_keyed_transforms_the_members_named_and_decodes_pictures(tmp_path):
    write_files(tmp_path, NAMES[:1])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a/jpg"] = np.fromfile(tmp_path / NAMES[0], np.uint8)
        file["a/label"], file["a/more/x"], file["a/more/y"] = 3, [1, 2], [5, 6]
    flip = A.Compose([A.RandomHorizontalFlip(1)])
    sample = batchwell.hdf5.Keyed(tmp_path / "a.h5", transform={"jpg": flip, "more": {"x": np.negative}})[0]
    assert_same(sample["jpg"], flip(np.asarray(Image.open(tmp_path / NAMES[0]))))
    assert (sample["label"], sample["more"]["x"].tolist(), sample["more"]["y"].tolist()) == (
        3,
        [-1, -2],
        [5, 6],
    )
    with pytest.raises(ValueError, match=r"names 'jpeg', which is not one of the fields \['jpg'"):
        batchwell.hdf5.Keyed(tmp_path / "a.h5", transform={"jpeg": flip})[0]
    with pytest.raises(TypeError, match="but a ndarray has none"):
        batchwell.hdf5.Keyed(tmp_path / "a.h5", "a/more", transform={"x": abs})[0]
    with pytest.raises(TypeError, match="not int"):
        batchwell.hdf5.Keyed(tmp_path / "a.h5", transform={"jpg": 3})


def test_records_and_windows(tmp_path):
    write_lmdb(tmp_path / "db", {b"a": b'{"x": 1, "y": 2}'})
    assert batchwell.lmdb.Records(tmp_path / "db", None, json.loads, {"y": str})[0] == {"x": 1, "y": "2"}
    assert batchwell.lmdb.Records(tmp_path / "db", None, lambda data: (data, 7), {0: len})[0] == (16, 7)
    with pytest.raises(TypeError, match="needs a decode="):
        batchwell.lmdb.Records(tmp_path / "db", transform={"y": str})

    events = random_events(500, 5000, 24, 32)
    write_recording(tmp_path / "events.h5", events)
    window = batchwell.events.Windows(tmp_path / "events.h5", 1000, transform={"p": np.sum})[0]
    assert window["p"] == events["p"][events["t"] < 1000].sum()
    assert_same(window["x"], events["x"][events["t"] < 1000])


def drawing(label):
    return {"name": f"class {label}", "draws": [random.random(), batchwell.rng().random()]}


@pytest.mark.parametrize("last_step", [[], [lambda image: image * (random.random() < 0.5)]])
@pytest.mark.parametrize("change", [drawing, str])
def test_labels_are_transformed_alike_in_whole_batches_and_sample_by_sample(tmp_path, change, last_step):
    write_files(tmp_path, NAMES)
    steps = A.Compose([A.RandomResizedCrop(8), *last_step])
    folder = batchwell.images.Folder(tmp_path, transform=steps, target_transform=change)
    other = batchwell.images.Folder(tmp_path, transform=steps)
    other.target_transform = change
    for dataset in (folder, ConcatDataset([folder, other])):
        singly = DataLoader(dataset, 3, seed=0, collate_fn=lambda samples: default_collate(samples))
        assert_same(list(DataLoader(dataset, 3, seed=0)), list(singly))
    assert "1" in str(folder[2][1]) and type(other[2][1]) is type(change(0))


def test_a_list_needs_labels_and_a_subclass_keeps_its_own_target_transform(tmp_path):
    class Own(batchwell.images.List):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, self.target_transform(label)

    write_files(tmp_path, NAMES[:1])
    (tmp_path / "list.txt").write_text(f"{NAMES[0]} 5\n")
    own = Own(tmp_path / "list.txt")
    own.target_transform = np.negative
    assert own[0][1] == batchwell.images.List(tmp_path / "list.txt", target_transform=np.negative)[0][1] == -5
    (tmp_path / "list.txt").write_text(f"{NAMES[0]}\n")
    with pytest.raises(ValueError, match="no labels"):
        batchwell.images.List(tmp_path / "list.txt", target_transform=str)
