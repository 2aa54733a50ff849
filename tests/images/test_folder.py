import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from batchwell import BatchwellWarning, DataError, augment
from batchwell.images import Folder
from testdata.images import deep_png, encoded, photo, write_files, write_folder

NAMES = [
    "b/2.jpg",
    "b/10.JPG",
    "b/x/1.png",
    "b/x-y/1.jpg",
    "b/x/z/0.jpeg",
    "a b/é.jpg",
    "B/1.jpg",
    "a/.1.jpg",
]


def test_samples_and_classes_are_torchvisions(tmp_path):
    datasets = pytest.importorskip("torchvision.datasets")
    write_files(tmp_path, [*NAMES, "stray.jpg", "b/notes.txt"])
    (tmp_path / "linked").symlink_to(tmp_path / "b")
    ours, theirs = Folder(tmp_path), datasets.ImageFolder(tmp_path)
    assert (ours.classes, ours.class_to_idx) == (theirs.classes, theirs.class_to_idx)
    assert (list(ours.samples), ours.targets.tolist()) == (theirs.samples, theirs.targets)
    for (image, label), (their_image, their_label) in zip(ours, theirs, strict=True):
        assert np.array_equal(image, their_image) and label == their_label and type(label) is int


def test_a_torchvision_transform_works_unchanged(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    transform = torchvision.transforms.Compose(
        [torchvision.transforms.Resize(20), torchvision.transforms.ToTensor()]
    )
    write_folder(tmp_path)
    theirs = torchvision.datasets.ImageFolder(tmp_path, transform)
    assert torch.equal(Folder(tmp_path, transform=transform)[-1][0], theirs[-1][0])


def test_our_transforms_get_bytes_and_others_a_pil_image(tmp_path):
    class Spy(augment.Compose):
        def __call__(self, image):
            return image

    write_folder(tmp_path)
    assert Folder(tmp_path, transform=Spy([]))[0][0] == (tmp_path / "ant/0.jpg").read_bytes()
    assert isinstance(Folder(tmp_path, transform=lambda image: image)[0][0], Image.Image)


def test_hidden_folders_are_skipped_with_a_warning(tmp_path):
    write_files(tmp_path, ["a/1.jpg", ".ipynb_checkpoints/1.jpg", "a/.cache/2.jpg"])
    with pytest.warns(BatchwellWarning, match=r"\.ipynb_checkpoints, a/\.cache"):
        folder = Folder(tmp_path)
    assert (folder.classes, len(folder)) == (["a"], 1)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_what_operating_systems_leave_is_ignored(tmp_path):
    litter = ["a/._1.jpg", "a/.DS_Store", "a/Thumbs.db", "__MACOSX/a/._1.jpg", "a/@eaDir/1.jpg/small.jpg"]
    folder = Folder(write_files(tmp_path, ["a/1.jpg", *litter]))
    assert (folder.classes, len(folder)) == (["a"], 1)


def test_classes_keep_labels_aligned_across_splits(tmp_path):
    train = Folder(write_folder(tmp_path / "train"))
    write_folder(tmp_path / "val", ["ant", "cat"], 1)
    assert Folder(tmp_path / "val", classes=train.classes).targets.tolist() == [0, 2]
    assert Folder(tmp_path / "val", classes=["cat", "ant"]).targets.tolist() == [1, 0]
    with pytest.raises(DataError, match="not in classes=: bee"):
        Folder(tmp_path / "train", classes=["ant", "cat"])


def test_an_empty_class_keeps_its_number_and_warns(tmp_path):
    (write_folder(tmp_path, ["b"], 1) / "a").mkdir()
    with pytest.warns(BatchwellWarning, match="no images: a"):
        assert Folder(tmp_path).targets.tolist() == [1]


def test_unusable_roots_say_why(tmp_path):
    with pytest.raises(DataError, match=r"gone.*No such"):
        Folder(tmp_path / "gone")
    with pytest.raises(DataError, match="no images in class folders"):
        Folder(write_files(tmp_path, ["1.jpg"]))
    (write_folder(tmp_path) / "ant/up").symlink_to(tmp_path)
    with pytest.raises(DataError, match="links back"):
        Folder(tmp_path)
    with pytest.raises(TypeError, match="transform="):
        Folder(tmp_path, augment.Resize(8))


@pytest.mark.parametrize("transform", [None, augment.Compose([]), np.asarray])
def test_decoding_options_reach_every_kind_of_transform(tmp_path, transform):
    (write_folder(tmp_path) / "ant/0.jpg").write_bytes(encoded(photo(20, 30), orientation=6))
    assert Folder(tmp_path, transform=transform)[0][0].shape == (30, 20, 3)
    assert Folder(tmp_path, transform=transform, exif_orientation=False)[0][0].shape == (20, 30, 3)
    with pytest.raises(DataError, match=r"ant/0\.jpg.*max_pixels"):
        Folder(tmp_path, transform=transform, max_pixels=599)[0]


def test_unchanged_mode_keeps_16_bits(tmp_path):
    deep = np.full((2, 2, 3), 40000, np.uint16)
    (write_folder(tmp_path) / "ant/0.jpg").write_bytes(deep_png(deep))
    assert np.array_equal(Folder(tmp_path, mode="unchanged", transform=np.copy)[0][0], deep)


def test_copies_work_from_any_working_directory(tmp_path, monkeypatch):
    write_folder(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    folder = Folder("data")
    monkeypatch.chdir("/")
    for twin in (pickle.loads(pickle.dumps(folder)), copy.deepcopy(folder)):
        assert np.array_equal(twin[5][0], folder[5][0]) and twin[5][1] == 1
