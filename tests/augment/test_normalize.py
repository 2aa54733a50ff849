import base64
import json
import pickle

import pytest
import torch

from batchwell import DataLoader, images
from batchwell import augment as A
from testdata.images import MEAN, STD, photo, write_folder
from tests.augment.drawing import run
from tests.support import ROOT, assert_same


class OneByOne(images.Folder):
    def __getitem__(self, index):
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("source", [images.Folder, OneByOne])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_type_and_layout_are_torchs_conversion_of_float32(dtype, channels_last, source, workers, tmp_path):
    def first_batch(**options):
        dataset = source(root, transform=A.Compose([A.Resize((70, 90)), A.Normalize(MEAN, STD, **options)]))
        return next(iter(DataLoader(dataset, 5, num_workers=workers)))[0]

    root = write_folder(tmp_path)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    expected = first_batch().to(dtype, memory_format=layout)
    batch = first_batch(dtype=dtype, channels_last=channels_last)
    assert torch.equal(batch, expected) and (batch.dtype, batch.stride()) == (dtype, expected.stride())


def test_other_types_are_refused():
    with pytest.raises(ValueError, match="dtype must be"):
        A.Normalize(MEAN, STD, dtype=torch.uint8)


def test_transforms_that_the_first_release_pickled_still_work():
    stored = json.loads((ROOT / "tests/formats/transforms-v1.json").read_text())
    views, batched = pickle.loads(base64.b64decode(stored["pickle"]))
    normalize, batch = A.Normalize(MEAN, STD), torch.from_numpy(photo()[None])
    train = [A.RandomResizedCrop(8), A.RandomHorizontalFlip(), A.RandAugment(variant="dali"), normalize]
    expected = A.Views([A.Compose(train), A.Compose([A.Resize(9), A.CenterCrop(8)])])
    assert_same(run(views, photo()), run(expected, photo()))
    assert_same(run(batched, batch), run(A.Batched([A.RandAugment(), normalize]), batch))
