import numpy as np
import pytest
from PIL import Image

from batchwell import DataError, DataLoader
from batchwell.images import Pairs
from tests.images.test_pairs import NAMES, mask_of, write_pairs
from tests.support import assert_same


def test_pairs_are_read_over_http(server, tmp_path):
    images, _ = write_pairs(tmp_path / "images", tmp_path / "masks")
    urls = f"{server.url}/images", f"{server.url}/masks"
    with pytest.raises(ValueError, match="HTTP cannot list"):
        Pairs(*urls)
    pairs = Pairs(*urls, names=[*NAMES, "absent"], image_ending=".jpg", mask_ending=".png")
    samples = iter(DataLoader(pairs, None))
    for number, name in enumerate(NAMES):
        expected = [np.asarray(Image.open(images / f"{name}.jpg")), mask_of(number)]
        assert_same([part.numpy() for part in next(samples)], expected)
    with pytest.raises(DataError, match=r"images/absent\.jpg"):
        next(samples)
