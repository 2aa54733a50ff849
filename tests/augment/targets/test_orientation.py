"""Images with an EXIF orientation. Pillow says what is upright."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from batchwell import DataError
from batchwell import augment as A
from testdata.images import encoded, photo
from tests.augment.targets.scene import BOXES, SIZE, scene_mask

STORED = scene_mask()
NOTHING = A.Compose([])


def upright(pixels, orientation):
    return np.asarray(
        ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(pixels, "PNG", None, orientation))))
    )


def box_of(mask):
    rows, columns = np.nonzero(mask == 1)
    return [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_targets_lie_on_the_upright_image_whichever_way_up_they_were_drawn(orientation, format):
    image, expected = encoded(photo(*SIZE), format, None, orientation), upright(STORED, orientation)
    dot = np.zeros(SIZE, np.uint8)
    dot[4, 9] = 1
    point = box_of(upright(dot, orientation))[0][:2]
    ways = {"stored": (STORED, BOXES[:1], [[9, 4]]), "upright": (expected, box_of(expected), [point])}
    for drawn_on, (mask, boxes, keypoints) in ways.items():
        keywords = {"image": image, "mask": mask, "boxes": boxes, "keypoints": keypoints}
        results = [NOTHING(**keywords, drawn_on=drawn_on)]
        if orientation in (2, 3, 4):
            with pytest.raises(DataError, match=r'EXIF orientation.* drawn_on="stored"'):
                NOTHING(**keywords)
        else:  # the mask's size tells
            results.append(NOTHING(**keywords))
        for result in results:
            assert list(result) == list(keywords) and np.array_equal(result["image"], NOTHING(image))
            assert np.array_equal(result["mask"], expected)
            assert result["boxes"].tolist() == box_of(expected) and result["keypoints"].tolist() == [point]
    with_own_tag = NOTHING(image=image, mask=encoded(STORED, "PNG", None, orientation))
    assert np.array_equal(with_own_tag["mask"], expected)


def test_what_cannot_be_told_is_refused():
    turned = encoded(photo(*SIZE), orientation=6)
    with pytest.raises(DataError, match="the image and its boxes"):
        NOTHING(image=turned, boxes=BOXES)
    with pytest.raises(DataError, match="drawn_on is 'upright'"):
        NOTHING(image=turned, mask=STORED, drawn_on="upright")
    with pytest.raises(DataError, match="cannot be told"):
        NOTHING(image=encoded(photo(40, 40), orientation=6), mask=STORED[:, :40])
    assert NOTHING(image=turned, boxes=[])["boxes"].shape == (0, 4)
