"""A transform for each field. The expected batches are those of a plain dataset that does it by hand."""

import random

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import batchwell
from batchwell import DataError, DataLoader
from batchwell import augment as A
from batchwell.storage.field_source import FieldSource
from batchwell.storage.fields import Fields
from testdata.images import MEAN, STD, encoded, photo
from tests.support import assert_same

TRAIN = A.Compose([A.RandomResizedCrop(16), A.RandomHorizontalFlip(), A.Normalize(MEAN, STD)])
COLUMNS = {
    "jpg": [encoded(photo(70, 80, seed)) for seed in range(6)],
    "pixels": [photo(20, 24, seed) for seed in range(6)],
    "txt": [f"text {number}" for number in range(6)],
    "cls": list(range(6)),
}


class Table(FieldSource):
    def __init__(self, fields, transform, columns=COLUMNS):
        self.columns = columns
        self._fields = Fields.of(fields)
        self._set_transform(transform)

    def __len__(self):
        return 6

    def sample_name(self, index):
        return f"row {index}"

    def _columns_of(self, indices):
        return [[self.columns[name][index] for index in indices] for name in self._fields.names]


class ByHand(torch.utils.data.Dataset):
    def __init__(self, transforms):
        self.transforms = transforms

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return tuple(self.transforms.get(name, lambda same: same)(COLUMNS[name][index]) for name in COLUMNS)


def noisy(value):
    return f"{value} {random.random()} {batchwell.rng().random()}"


def batches(dataset, **options):
    return list(DataLoader(dataset, 4, shuffle=True, seed=1, **options))


@pytest.mark.parametrize(
    "transforms",
    [
        {},
        {"jpg": TRAIN},
        {"jpg": TRAIN, "pixels": TRAIN},
        {"jpg": A.Views(TRAIN, 2), "txt": noisy},
        {"jpg": A.RandomResizedCrop(8), "pixels": TRAIN},
        {"jpg": TRAIN, "txt": noisy, "cls": noisy},
        {"cls": noisy},
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_those_of_transforming_each_sample_by_hand(transforms, workers):
    ours = batches(Table(list(COLUMNS), transforms), num_workers=workers)
    assert_same(ours, batches(ByHand(transforms)))


def test_a_field_is_named_by_its_key_or_its_name():
    table = Table({"label": "cls", "text": "txt"}, {"label": float, "txt": str.upper})
    assert_same(table[-1], {"label": 5.0, "text": "TEXT 5"})
    assert_same(Table({"cls": "cls", "copy": "cls"}, {"cls": float})[5], {"cls": 5.0, "copy": 5})


@pytest.mark.parametrize(("fields", "transform"), [(["jpg", "txt"], {"jpg": TRAIN}), ("jpg", TRAIN)])
def test_pictures_are_written_straight_into_the_batch(monkeypatch, fields, transform):
    monkeypatch.setattr(Table, "_transformed_value", None)
    assert len(batches(Table(fields, transform))) == 2


def test_pictures_beside_other_fields_go_to_the_gpu(gpu):
    table = Table(["jpg", "txt", "cls"], {"jpg": TRAIN, "txt": str.upper})
    loader = DataLoader(table, 4, shuffle=True, seed=1, device=gpu.device, transform_on="gpu")
    for ours, expected in zip(loader, batches(table), strict=True):
        assert (ours[0].cpu() - expected[0]).abs().mean() * 255 * max(STD) <= gpu.mean_error
        assert ours[1] == expected[1]
    assert loader.stats().pictures.cpu == 0


def test_a_damaged_picture_is_named_with_its_field():
    columns = {**COLUMNS, "jpg": [*COLUMNS["jpg"][:5], COLUMNS["jpg"][5][:900]]}
    with pytest.raises(DataError, match="row 5, field jpg: "):
        batches(Table(["jpg", "cls"], {"jpg": TRAIN}, columns))


def test_bytes_in_an_array_are_decoded_too():
    columns = {"jpg": [np.frombuffer(data, np.uint8) for data in COLUMNS["jpg"]]}
    assert_same(batches(Table("jpg", TRAIN, columns)), batches(Table("jpg", TRAIN)))


def test_mistaken_transforms_are_explained():
    with pytest.raises(ValueError, match="transform names 'png', which is not one of the fields"):
        Table(["jpg"], {"png": TRAIN})
    with pytest.raises(TypeError, match="or a dict of them by field, not list"):
        Table(["jpg"], {"jpg": [TRAIN]})
    with pytest.raises(TypeError, match=r"whole sample.*transform=\{'jpg': pipeline\}"):
        Table(["jpg", "cls"], TRAIN)[0]
    with pytest.raises(TypeError, match=r"holds bytes.*augment\.convert"):
        Table(["jpg"], {"jpg": v2.ToDtype(torch.float32)})[0]
