import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from batchwell import augment as A
from testdata.images import MEAN, STD, encoded, photo, real_photos
from tests.augment.drawing import difference, run, seeded

T = pytest.importorskip("torchvision.transforms")
sides = st.one_of(st.integers(1, 6), st.integers(1, 300))


@given(sides, sides, sides, sides, st.sampled_from(["bilinear", "bicubic"]), st.sampled_from([(), (3,)]))
def test_resizing_is_within_rounding_of_pillow(height, width, new_height, new_width, interpolation, channels):
    # Away from black and white, where the order of the two passes decides how an overshoot is clipped.
    image = np.random.default_rng(0).integers(40, 216, (height, width, *channels), np.uint8)
    theirs = Image.fromarray(image).resize((new_width, new_height), Image.Resampling[interpolation.upper()])
    errors = difference(A.Resize((new_height, new_width), interpolation)(image), theirs)
    assert errors.max() <= 2


@given(sides, sides, sides, sides, st.sampled_from(["bilinear", "bicubic"]), st.integers(1, 4), st.booleans())
def test_resizing_is_the_exact_filter_rounded_once(
    height, width, new_height, new_width, interpolation, channels, mirrored
):
    image = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)
    image = image[::-1, ::-1] if mirrored else image[::-1]
    size, method = (new_width, new_height), Image.Resampling[interpolation.upper()]
    planes = [
        Image.fromarray(plane.astype(np.float32)).resize(size, method) for plane in image.transpose(2, 0, 1)
    ]
    ours = A.Resize((new_height, new_width), interpolation)(image)
    assert difference(ours, np.dstack(planes).clip(0, 255)).max() < 0.501


def test_nearest_picks_the_pixels_that_pillow_picks():
    resize = T.Resize((33, 201), T.InterpolationMode.NEAREST)
    ours = A.Resize(resize.size, resize.interpolation)(photo(97, 127))
    assert np.array_equal(ours, resize(Image.fromarray(photo(97, 127))))


@given(sides, sides, st.integers(1, 20), sides, sides)
def test_sizes_and_centres_are_torchvisions(height, width, shorter, crop_height, crop_width):
    image = np.random.default_rng(0).integers(1, 256, (height, width, 3), np.uint8)
    assert A.Resize(shorter)(image).shape == np.shape(T.Resize(shorter)(Image.fromarray(image)))
    crop = (crop_height, crop_width)
    assert np.array_equal(A.CenterCrop(crop)(image), T.CenterCrop(crop)(Image.fromarray(image)))


def evaluation_errors(paths):
    ours = A.Compose([A.Resize(256), A.CenterCrop(224), A.Normalize(MEAN, STD)])
    theirs = T.Compose([T.Resize(256), T.CenterCrop(224), T.ToTensor(), T.Normalize(MEAN, STD)])
    levels = 255 * np.array(STD)[:, None, None]
    return [
        (difference(ours(path.read_bytes()), theirs(Image.open(path).convert("RGB"))) * levels).mean()
        for path in paths
    ]


def test_evaluation_matches_torchvision_on_real_photos():
    if not real_photos():
        pytest.skip("no third-party photos")
    assert max(evaluation_errors(real_photos())) < 0.3  # Pillow rounds between its two passes


def test_evaluation_matches_torchvision_where_the_decoder_shrinks(tmp_path):
    (tmp_path / "large.jpg").write_bytes(encoded(np.tile(photo(223, 301), (7, 7, 1))))
    assert 0 < evaluation_errors([tmp_path / "large.jpg"])[0] < 0.5


@pytest.mark.parametrize(
    ("shape", "scale"),
    [((375, 500), (0.08, 1)), ((500, 60), (0.08, 1)), ((40, 900), (0.5, 1)), ((9, 7), (0.01, 0.4))],
)
def test_crops_are_distributed_as_torchvisions(shape, scale):
    count = 2500
    torch.manual_seed(0)
    theirs = np.array(
        [T.RandomResizedCrop.get_params(torch.empty(0, *shape), scale, (3 / 4, 4 / 3)) for _ in range(count)]
    )
    with seeded(0):
        ours = np.array([A.RandomResizedCrop(8, scale)._draw(*shape) for _ in range(count)])

    def features(boxes):
        top, left, height, width = boxes.T
        return (
            top,
            left,
            height,
            width,
            height * width,
            width / height,
            top + height,
            left + width,
            top - left,
        )

    for our_values, their_values in zip(features(ours), features(theirs), strict=True):
        points = np.union1d(our_values, their_values)
        our_ranks, their_ranks = (
            np.sort(values).searchsorted(points, "right") for values in (our_values, their_values)
        )
        assert np.abs(our_ranks - their_ranks).max() / count < 0.055  # Kolmogorov-Smirnov, p = 0.001


def test_a_random_crop_is_its_box_resized():
    crop = A.RandomResizedCrop((40, 50))
    for seed in range(10):
        with seeded(seed):
            box = crop._draw(96, 128)
        theirs = T.functional.resized_crop(Image.fromarray(photo()), *box, [40, 50])
        assert difference(run(crop, photo(), seed), theirs).max() <= 1


def test_flips_are_as_frequent_as_asked():
    with seeded(0):
        rows = [A.RandomHorizontalFlip(0.2)(np.uint8([[1, 2]])).tolist() for _ in range(2000)]
    assert 340 < rows.count([[2, 1]]) == 2000 - rows.count([[1, 2]]) < 460


def test_a_resize_that_would_fill_the_memory_is_refused():
    with pytest.raises(ValueError, match="pixels"):
        A.Resize(256)(np.zeros((1, 60_000, 3), np.uint8))


@pytest.mark.parametrize(
    "make",
    [
        lambda: A.Resize(0),
        lambda: A.Resize(8, "lanczos"),
        lambda: A.CenterCrop((1, 2, 3)),
        lambda: A.RandomResizedCrop(8, scale=(1, 0.5)),
        lambda: A.RandomResizedCrop(8, ratio=(0, 1)),
        lambda: A.RandomHorizontalFlip(50),
        lambda: A.Normalize((123.7, 116.3, 103.5), (58.4, 57.1, 57.4)),
        lambda: A.Normalize(0.5, 0),
        lambda: A.Normalize((0.5, 0.5), STD),
    ],
)
def test_wrong_arguments_are_refused_at_once(make):
    with pytest.raises(ValueError):
        make()
