import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from batchwell import DataError, images
from batchwell import augment as A
from batchwell.images import jpeg
from testdata.images import MEAN, STD, encoded, photo
from tests.augment.drawing import difference, run, seeded

TRAIN = [A.RandomResizedCrop(32), A.RandomHorizontalFlip(), A.RandAugment(), A.Normalize(MEAN, STD)]
JPEG = encoded(photo())


def folder_of(data, tmp_path, transform):
    (tmp_path / "a").mkdir(exist_ok=True)
    (tmp_path / "a/1.jpg").write_bytes(data)
    return images.Folder(tmp_path, transform=transform)


def plainly(steps, data, seed):
    image = images.decode(data)
    with seeded(seed):
        for step in steps:
            image = step(image)
    return image


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"subsampling": "4:4:4"},
        {"progressive": True},
        {"restart_marker_blocks": 3},
        {"mode": "L"},
        {"mode": "CMYK"},
        {"format": "PNG"},
    ],
)
def test_fused_and_plain_paths_give_the_same_values(options, orientation, tmp_path):
    data = encoded(photo(101, 75), orientation=orientation, **options)
    for steps in (TRAIN, TRAIN[:1], [A.CenterCrop((60, 50)), A.CenterCrop(21), A.RandomHorizontalFlip()]):
        folder = folder_of(data, tmp_path, A.Compose(steps))
        for seed in range(8):  # from the second on, the file is known to be sound
            expected = plainly(steps, data, seed)
            assert np.array_equal(run(A.Compose(steps), data, seed), expected)
            assert np.array_equal(run(folder.__getitem__, 0, seed)[0], expected)


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_a_large_jpeg_is_decoded_small_and_stays_within_a_level(orientation, tmp_path):
    data = encoded(np.tile(photo(371, 433), (3, 3, 1)), orientation=orientation)
    steps = [A.RandomResizedCrop((40, 30))]
    folder = folder_of(data, tmp_path, A.Compose(steps))
    for seed in range(6):
        fused = run(A.Compose(steps), data, seed)
        assert 0 < difference(fused, plainly(steps, data, seed)).mean() < 0.5
        assert np.array_equal(run(folder.__getitem__, 0, seed)[0], fused)


@pytest.mark.parametrize(
    "damaged", [JPEG[:-2], JPEG[:-30], JPEG[:-30] + JPEG[-2:], JPEG[:-200] + JPEG[-100:]]
)
def test_damage_below_the_crop_raises_even_in_a_file_that_was_sound(damaged, tmp_path):
    folder = folder_of(JPEG, tmp_path, A.Compose([A.CenterCrop(8)]))
    assert folder[0][0].shape == (8, 8, 3)
    (tmp_path / "a/1.jpg").write_bytes(damaged)
    for _ in range(2):
        with pytest.raises(DataError, match=r"a/1\.jpg: truncated or damaged"):
            folder[0]
    with pytest.raises(DataError):
        folder.transform(damaged)


def test_bytes_arrays_and_pil_images_give_the_same():
    pixels = images.decode(JPEG)
    pixels.flags.writeable = False
    forms = [
        pixels,
        np.asfortranarray(pixels),
        Image.fromarray(pixels).convert("RGBA"),
        np.frombuffer(JPEG, np.uint8),
    ]
    for form in forms:
        assert torch.equal(run(A.Compose(TRAIN), form), run(A.Compose(TRAIN), JPEG))


def test_normalize_is_the_formula():
    expected = (photo().transpose(2, 0, 1) / 255 - np.reshape(MEAN, (3, 1, 1))) / np.reshape(STD, (3, 1, 1))
    result = A.Normalize(MEAN, STD)(photo())
    assert (
        result.dtype == torch.float32 and result.is_contiguous() and difference(result, expected).max() < 1e-6
    )
    grey = photo()[..., 0]
    assert difference(A.Normalize(0.5, 0.25)(grey), [(grey / 255 - 0.5) * 4]).max() < 1e-6
    assert torch.equal(A.Normalize(MEAN, STD)(grey), A.Normalize(MEAN, STD)(np.dstack([grey] * 3)))


def test_normalize_takes_pixels_in_any_layout():
    planar = photo().transpose(2, 0, 1).copy().transpose(1, 2, 0)
    for pixels in (planar, planar[:, ::-1], photo()[::-1, ::-1], photo().swapaxes(0, 1), photo()[..., ::-1]):
        assert difference(A.Normalize(0, 1)(pixels), pixels.transpose(2, 0, 1) / 255).max() < 1e-6


def test_results_and_inputs_never_change_afterwards():
    def erase(image):
        image[:] = 0
        return image

    pixels = photo()
    erased, kept = A.Views([A.Compose([A.CenterCrop(50), erase]), A.CenterCrop(50)])(pixels)
    A.Compose([erase])(pixels)
    assert not erased.any() and kept.all() and np.array_equal(pixels, photo())
    for step in (
        A.CenterCrop(50),
        A.RandomHorizontalFlip(0),
        A.RandomHorizontalFlip(1),
        A.Resize(96),
        A.RandAugment(0),
    ):
        first = step(JPEG)
        copy = first.copy()
        step(encoded(photo(seed=1)))
        assert np.array_equal(first, copy) and first.flags.c_contiguous and first.flags.writeable
        assert not np.shares_memory(step(pixels), pixels)


def test_any_callable_is_a_step():
    steps = [
        lambda image: image[:10],
        Image.fromarray,
        A.Compose([A.Resize((4, 4)), A.Normalize(0, 1)]),
        torch.neg,
    ]
    assert torch.equal(A.Compose(steps)(JPEG), -A.Normalize(0, 1)(A.Resize((4, 4))(images.decode(JPEG)[:10])))


def test_torchvision_steps_really_run():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    assert np.array_equal(A.Compose([v2.RandomInvert(1), A.CenterCrop((96, 128))])(photo()), 255 - photo())
    assert not A.Compose([A.Normalize(0, 1), v2.RandomErasing(1, (0.3, 0.3), (1, 1))])(photo()).all()
    assert np.array_equal(
        A.Compose([v2.Compose([v2.ToPILImage(), v2.RandomInvert(1)])])(photo()), 255 - photo()
    )


def test_a_subclass_with_its_own_call_is_called():
    class Doubled(A.Normalize):
        def __call__(self, image):
            return 2 * super().__call__(image)

    assert torch.equal(A.Compose([Doubled(0, 1)])(JPEG), 2 * A.Normalize(0, 1)(JPEG))


def test_views_decode_once_and_differ(monkeypatch):
    train, small = A.Compose(TRAIN), A.RandomResizedCrop(8)
    with seeded(0):
        expected = [train(JPEG), train(JPEG), small(JPEG)]
    calls, part = [], jpeg.Jpeg.part
    monkeypatch.setattr(jpeg.Jpeg, "part", lambda *a, **k: (calls.append(1), part(*a, **k))[1])
    views = run(A.Views([train, train, small]), JPEG)
    assert len(calls) == 1 and type(views) is tuple and not torch.equal(views[0], views[1])
    assert all(map(np.array_equal, views, expected))
    assert all(map(torch.equal, run(A.Views(train, 2), JPEG), expected))


def test_draws_come_from_rng_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    assert torch.equal(run(A.Compose(TRAIN), JPEG), run(A.Compose(TRAIN), JPEG)) and states() == before
    results = []
    for seed in (1, 1, 2):  # outside our loader, rng() follows torch's seed
        torch.manual_seed(seed)
        results.append(A.Compose(TRAIN)(JPEG))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


def test_threads_do_not_disturb_each_other():
    files = [encoded(photo(200, 200, seed)) for seed in range(4)] * 25
    with ThreadPoolExecutor(4) as pool:
        assert all(map(np.array_equal, pool.map(A.Resize(50), files), map(A.Resize(50), files)))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (torch.zeros(2, 8, 8, 3, dtype=torch.uint8), "Batched"),
        (np.zeros((8, 8, 3)), "uint8"),
        (np.zeros((3, 8, 8), np.uint8), "channels"),
        (np.zeros((0, 8, 3), np.uint8), "height"),
        ("cat.jpg", "not str"),
    ],
)
def test_what_is_no_image_is_refused(image, message):
    with pytest.raises((TypeError, ValueError), match=message):
        A.Compose(TRAIN)(image)
