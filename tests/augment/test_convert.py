"""Expected values are those of the pipeline that was converted. Its ranges are narrowed to fix the draws."""

import io
import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from batchwell import DataLoader, arrays, images
from batchwell import augment as A
from batchwell.base.source import BatchRequest
from testdata.images import MEAN, STD, encoded, photo, write_folder
from tests.augment.drawing import difference, run
from tests.support import assert_same

torchvision = pytest.importorskip("torchvision")
v1, v2 = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")
Mode, tv_tensors = v1.InterpolationMode, torchvision.tv_tensors

PIXELS = photo(48, 64)
PIL = Image.fromarray(PIXELS)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1).contiguous()
LEVEL = 1 / 255 / min(STD) + 1e-5  # one grey level, normalized


@pytest.fixture
def timm():
    return pytest.importorskip("timm.data")


@pytest.fixture
def never_theirs(monkeypatch):
    """Call it once the expected values are made: from then on, a step of torchvision fails the test."""
    return lambda: monkeypatch.setattr(torch.nn.Module, "__call__", lambda step, *_: pytest.fail(repr(step)))


def assert_alike(ours, theirs, tolerance):
    assert type(ours) is type(theirs)
    assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
    assert getattr(ours, "mode", None) == getattr(theirs, "mode", None) or torch.is_tensor(ours)
    # Nearest neighbours that are ties may go either way.
    assert np.quantile(difference(ours, theirs), 0.99) <= tolerance


FIXED_STEPS = {
    "resize": lambda T: T.Resize(30),
    "resize to a limit": lambda T: T.Resize(30, Mode.BICUBIC, max_size=33),
    "resize without antialiasing": lambda T: T.Resize((15, 21), antialias=False),
    "resize to the nearest": lambda T: T.Resize((32, 128), Mode.NEAREST_EXACT),
    "centre": lambda T: T.CenterCrop((55, 21)),
    "resized crop": lambda T: T.RandomResizedCrop((20, 30), (1, 1), (4 / 3, 4 / 3), Mode.BICUBIC),
    "padded crop": lambda T: T.RandomCrop((54, 68), (1, 2, 3, 4), fill=77),
    "mirrored crop": lambda T: T.RandomCrop((52, 70), (3, 2), padding_mode="reflect"),
    "flips": lambda T: T.Compose([T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)]),
    "brightness": lambda T: T.ColorJitter(brightness=(1.3, 1.3)),
    "contrast": lambda T: T.ColorJitter(contrast=(0.6, 0.6)),
    "saturation": lambda T: T.ColorJitter(saturation=(1.5, 1.5)),
    "grey": lambda T: T.Grayscale(3),
    "grey at random": lambda T: T.RandomGrayscale(1),
    "blur": lambda T: T.GaussianBlur((3, 9), 1.5),
    "solarize": lambda T: T.RandomSolarize(100, 1),
    "invert": lambda T: T.RandomInvert(1),
    "equalize": lambda T: T.RandomEqualize(1),
    "autocontrast": lambda T: T.RandomAutocontrast(1),
    "affine": lambda T: T.RandomAffine((20, 20), None, (1.2, 1.2), (5, 5, 9, 9), fill=9, center=(10, 20)),
    "rotation": lambda T: T.RandomRotation((25, 25), fill=(1, 2, 3)),
    "rotation about a point": lambda T: T.RandomRotation((-25, -25), center=(10, 20)),
    "always": lambda T: T.RandomApply([T.RandomInvert(1), T.CenterCrop(9)], p=1),
    "never": lambda T: T.RandomApply([T.RandomInvert(1)], p=0),
    "choice": lambda T: T.RandomChoice([T.RandomInvert(1), T.Compose([T.CenterCrop(9)])], p=[0, 1]),
}


@pytest.mark.parametrize("name", FIXED_STEPS)
@pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
def test_each_step_gives_what_torchvisions_gives(name, T, never_theirs):
    theirs = FIXED_STEPS[name](T)
    pictures = [PIL, TENSOR] + [tv_tensors.Image(TENSOR)] * (T is v2)
    expected = [theirs(picture) for picture in pictures]
    never_theirs()
    for picture, result in zip(pictures, expected, strict=True):
        assert_alike(A.convert(theirs)(picture), result, tolerance=1)


ENDINGS = {
    "to tensor": lambda: [v1.ToTensor()],
    "normalized": lambda: [v1.ToTensor(), v1.Normalize(MEAN, STD)],
    "one mean": lambda: [v1.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.Normalize(0.5, 0.3)],
    "bytes": lambda: [v2.PILToTensor()],
    "image": lambda: [v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), v2.RandomVerticalFlip(1)],
    "float image": lambda: [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)],
    "pure": lambda: [v2.RGB(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()],
    "there and back": lambda: [v1.PILToTensor(), torch.nn.Sequential(v1.CenterCrop(9)), v1.ToPILImage()],
    "preset": lambda: [torchvision.models.ResNet18_Weights.DEFAULT.transforms(crop_size=20, resize_size=40)],
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_result_is_of_the_same_kind_from_a_pil_image_and_from_its_file(name, never_theirs):
    theirs = v1.Compose([v1.CenterCrop(40), *ENDINGS[name]()])
    file = encoded(PIXELS, quality=95, subsampling=0)
    opened = Image.open(io.BytesIO(file))
    expected = theirs(opened)
    never_theirs()
    ours = pickle.loads(pickle.dumps(A.convert(theirs)))
    assert ours.left == []
    assert_alike(ours(opened), expected, tolerance=1e-5)
    assert_alike(ours(file), expected, tolerance=1e-5)


def test_a_pipeline_for_arrays_takes_arrays(never_theirs):
    pipelines = [v1.Compose([v1.ToPILImage(), v1.CenterCrop(9), v1.ToTensor()]), v1.ToTensor()]
    expected = [theirs(PIXELS) for theirs in pipelines]
    never_theirs()
    assert_same(
        [A.convert(theirs)(PIXELS).mul(255).round() for theirs in pipelines],
        [each.mul(255).round() for each in expected],
    )


def own_blur(image):
    return image.filter(ImageFilter.GaussianBlur(1))


class OwnFlip(v1.RandomHorizontalFlip):
    def forward(self, image):
        return image.rotate(90)


LEFT = {
    "own_blur: batchwell has no such step": lambda: [own_blur, v1.ToTensor()],
    "OwnFlip: batchwell has no such step": lambda: [OwnFlip(1), v1.ToTensor()],
    "Resize: interpolation must be": lambda: [v1.Resize(20, Mode.LANCZOS), v1.ToTensor()],
    "Resize: it gets floats": lambda: [v1.ToTensor(), v1.Resize(20)],
    'Resize: on tensors, "nearest"': lambda: [v1.PILToTensor(), v1.Resize(17, Mode.NEAREST)],
    "RandomRotation: expand": lambda: [v2.RandomRotation((9, 9), expand=True), v1.ToTensor()],
    "RandomRotation: on tensors": lambda: [v2.ToImage(), v2.RandomRotation((9, 9), Mode.BILINEAR)],
    "RandomApply: it holds own_blur": lambda: [v1.RandomApply([own_blur], 1), v1.ToTensor()],
    "Grayscale: it gives one channel": lambda: [v1.Grayscale(), v1.ToTensor()],
    "ToDtype: it does not scale": lambda: [v2.ToImage(), v2.ToDtype(torch.float32)],
    "ToDtype: it gives another type": lambda: [v2.ToImage(), v2.ToDtype(torch.float16, scale=True)],
    "Normalize: it does not directly": lambda: [v1.ToTensor(), v1.Normalize(0, 2), v1.Normalize(0.5, 2)],
    "Lambda: batchwell has no such step": lambda: [v1.ToTensor(), v1.Lambda(lambda x: x * 255)],
}


@pytest.mark.parametrize("reason", LEFT)
def test_a_step_without_an_equal_stays_as_it_is_and_is_named(reason):
    theirs = v1.Compose([v1.CenterCrop(40), *LEFT[reason]()])
    ours = A.convert(theirs)
    assert len(ours.left) == 1
    assert f"\n  left       {reason}" in str(ours)
    assert_alike(ours(PIL), theirs(PIL), tolerance=1e-4)


def test_conversion_goes_on_after_an_unknown_step(never_theirs):
    theirs = v1.Compose([v1.CenterCrop(40), own_blur, v1.RandomInvert(1), v1.ToTensor()])
    expected = theirs(PIL)
    never_theirs()
    assert_alike(A.convert(theirs)(PIL), expected, tolerance=1e-6)
    assert str(A.convert(theirs)).splitlines() == [
        "3 of 4 steps converted",
        "  converted  CenterCrop",
        "  left       own_blur: batchwell has no such step",
        "  converted  RandomInvert",
        "  converted  ToTensor",
    ]


def test_all_but_an_8_bit_rgb_picture_goes_through_the_original():
    theirs = v2.Compose([v2.Resize(20), v2.RandomHorizontalFlip(1), v2.ToImage()])
    ours, mask = A.convert(theirs), tv_tensors.Mask(TENSOR)
    others = [PIL.convert(mode) for mode in ("L", "P", "RGBA")] + [TENSOR / 255, TENSOR[None], TENSOR[:1]]
    for value in [*others, mask, {"image": PIL, "mask": mask}]:
        assert_same(ours(value), theirs(value))
    assert_same(ours(PIL, mask), theirs(PIL, mask))


def test_a_first_step_that_decodes_gets_the_bytes():
    theirs = v1.Compose([lambda file: Image.open(io.BytesIO(file)), v1.PILToTensor()])
    assert_same(A.convert(theirs)(encoded(PIXELS, "PNG")), TENSOR)


def test_ours_stays_as_it_is_and_a_class_is_refused():
    ours = A.convert(v1.ToTensor())
    assert A.convert(ours) is ours
    with pytest.raises(TypeError, match="is not a transform"):
        A.convert(v1.ToTensor)


def test_a_fill_for_each_type_is_that_of_the_pictures_type():
    theirs = v2.RandomCrop((52, 68), 2, fill={tv_tensors.Image: 9, tv_tensors.Mask: 255, "others": 70})
    for picture in (PIL, TENSOR, tv_tensors.Image(TENSOR)):
        assert_alike(A.convert(theirs)(picture), theirs(picture), tolerance=0)


@pytest.mark.parametrize("use_prefetcher", [False, True])
@pytest.mark.parametrize("options", [{}, {"crop_mode": "squash"}, {"is_training": True, "no_aug": True}])
def test_timms_fixed_pipelines_give_the_same(timm, options, use_prefetcher):
    theirs = timm.create_transform(32, interpolation="bicubic", use_prefetcher=use_prefetcher, **options)
    ours = A.convert(theirs)
    assert ours.left == []
    assert_alike(ours(PIL), theirs(PIL), tolerance=1 if use_prefetcher else LEVEL)


RANDOM_PIPELINES = {
    "DeiT": lambda timm: timm.create_transform(
        24, True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", re_prob=0.5, re_mode="pixel"
    ),
    "weighted": lambda timm: timm.create_transform(
        24,
        True,
        auto_augment="rand-m14-n3-mmax15-p0.8-tweights",
        interpolation="random",
        mean=(0.9, 0.1, 0.5),
    ),
    "AutoAugment": lambda timm: timm.create_transform(24, True, auto_augment="v0", re_prob=0.7, re_count=3),
    "jitter": lambda timm: timm.create_transform(
        24, True, color_jitter_prob=0.8, grayscale_prob=0.3, vflip=1
    ),
    "torchvision": lambda timm: v2.Compose(
        [v2.Resize(24), v2.RandAugment(3, 5, 11, fill=200), v1.ToTensor(), v2.RandomErasing(value="random")]
    ),
    "trivial": lambda timm: v1.Compose(
        [v1.RandomCrop(24), v1.TrivialAugmentWide(fill=255), v1.ToTensor(), v1.RandomErasing(0.8, value=2)]
    ),
}


@pytest.mark.parametrize("name", RANDOM_PIPELINES)
def test_random_pipelines_give_pictures_of_the_same_distribution(timm, name):
    stats = pytest.importorskip("scipy.stats")
    theirs = RANDOM_PIPELINES[name](timm)
    ours = A.convert(theirs)
    assert ours.left == []
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)

    def features(pipeline):
        results = torch.stack([pipeline(PIL) for _ in range(300)])
        roughness = results.diff(dim=3).abs().mean((1, 2, 3))
        colours = results.mean((2, 3)).T
        spread, corner = results.std((1, 2, 3)), results[:, 0, :3, :3].mean((1, 2))
        return torch.stack([*colours, spread, corner, roughness], 1).round(decimals=2)

    assert stats.ks_2samp(features(ours), features(theirs)).pvalue.min() > 0.002


@pytest.mark.parametrize("first", [[], [own_blur]], ids=["fused", "own step first"])
def test_under_the_loader_it_gives_the_batches_of_the_original(tmp_path, first):
    theirs = v2.Compose([*first, v2.CenterCrop(40), v2.ToImage()])
    root = write_folder(tmp_path)
    expected = list(torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(root, theirs), 5))
    assert_same(list(DataLoader(images.Folder(root, transform=A.convert(theirs)), 5)), expected)


@pytest.mark.parametrize("within", [lambda step: step, lambda step: A.Compose([step])])
def test_our_erasing_may_follow_it_under_the_loader(tmp_path, within):
    theirs, root = v1.Compose([v1.CenterCrop(40), v1.ToTensor()]), write_folder(tmp_path)
    expected, _ = next(iter(torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(root, theirs), 5)))
    steps = A.Compose([within(A.convert(theirs)), A.RandomErasing(1, value=-1)])
    batch, _ = next(iter(DataLoader(images.Folder(root, transform=steps), 5)))
    is_erased = batch == -1
    assert is_erased.flatten(1).any(1).all()
    torch.testing.assert_close(batch[~is_erased], expected[~is_erased])


@pytest.mark.parametrize("shapes", [[(9, 9)] * 3, [(9, 9, 3), (9, 9), (9, 9, 3)], [(9, 9), (9, 9, 3)]])
def test_a_batch_holds_the_pictures_that_their_steps_had_to_make(shapes):
    theirs = v1.Compose([v1.CenterCrop(4), v1.Grayscale(3), v1.ToTensor()])
    pictures = [np.full(shape, 50 * row + 9, np.uint8) for row, shape in enumerate(shapes)]
    expected = torch.stack([theirs(Image.fromarray(picture)) for picture in pictures])
    ours, request = A.convert(theirs), BatchRequest(np.arange(len(pictures)))
    for steps in (ours, A.Compose([np.copy, ours])):
        torch.testing.assert_close(
            steps.fill_batch(request, pictures.__getitem__), expected, rtol=0, atol=0.005
        )


def test_a_seed_fixes_the_draws_that_their_steps_make_for_grey_pictures(tmp_path):
    np.save(tmp_path / "grey.npy", np.stack([PIXELS[..., 0]] * 8))
    theirs = v1.Compose([v1.RandomCrop(8), v1.ToTensor()])

    def batches(transform):
        return list(DataLoader(arrays.Rows(tmp_path / "grey.npy", transform=transform), 4, seed=1))

    assert_same(batches(A.convert(theirs)), batches(lambda pixels: theirs(Image.fromarray(pixels))))


def test_it_is_a_step_like_any_other():
    ours = A.convert(v1.Compose([v1.RandomResizedCrop(16), v1.ToTensor(), v1.Normalize(MEAN, STD)]))
    written = A.Compose([A.RandomResizedCrop(16), A.Normalize(MEAN, STD)])
    for within in (lambda step: A.Views(step, 2), lambda step: A.Compose([np.fliplr, step])):
        assert_same(run(within(ours), encoded(PIXELS)), run(within(written), encoded(PIXELS)))


@pytest.mark.parametrize("ending", ["normalized", "bytes", "float image"])
def test_it_runs_on_the_gpu(tmp_path, gpu, ending):
    ours = A.convert(v2.Compose([v2.RandomResizedCrop(16), *ENDINGS[ending]()]))
    folder = images.Folder(write_folder(tmp_path, per_class=1), transform=ours)
    loader = DataLoader(folder, 3, seed=0, device=gpu.device, transform_on="gpu")
    (on_gpu, _), (on_cpu, _) = next(iter(loader)), next(iter(DataLoader(folder, 3, seed=0)))
    assert_alike(on_gpu.cpu(), on_cpu, tolerance=1 if ending == "bytes" else LEVEL)


@pytest.mark.parametrize("left", [[], [v2.Pad(3)]], ids=["fused", "with a step that is left"])
def test_targets_by_keyword_move_as_they_do_in_v2(left):
    pad = v2.RandomCrop((54, 68), (1, 2, 3, 4), fill={tv_tensors.Mask: 255, "others": 7})
    scale = v2.ToDtype(torch.float32, scale=True)
    theirs = v2.Compose([v2.ToImage(), pad, *left, v2.RandomHorizontalFlip(1), scale])
    mask, boxes = PIXELS[..., 0] // 64, np.array([[4.0, 5, 30, 20]])
    their_boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(48, 64))
    expected = theirs(PIL, tv_tensors.Mask(mask), their_boxes)
    result = A.convert(theirs)(image=PIL, mask=mask, boxes=boxes)
    for ours, theirs in zip(result.values(), expected, strict=True):
        assert difference(ours, theirs).max() < 1e-6


def test_an_unknown_step_may_not_part_an_image_from_its_mask():
    with pytest.raises(TypeError, match="might part that from its mask"):
        A.convert(v1.Compose([own_blur, v1.ToTensor()]))(image=PIL, mask=PIXELS[..., 0])


def test_a_files_bytes_move_with_the_targets_that_follow_them():
    theirs, mask = v2.Compose([v2.RandomHorizontalFlip(1), v2.ToImage()]), tv_tensors.Mask(TENSOR[0])
    assert_same(A.convert(theirs)(encoded(PIXELS, "PNG", orientation=3), mask), theirs(PIL, mask))


class Preset:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, img):
        """As torchvision's reference scripts have it."""
        return self.transforms(img)


class ManyViews:
    def __init__(self, large, small):
        self.large, self.small, self.count = large, [small], 2

    def __call__(self, image):
        views = [self.large(image)]
        views.extend(each(image) for each in self.small for _ in range(self.count))
        return views


class SameCropTwice(Preset):
    def __call__(self, image):
        with torch.random.fork_rng():
            first = self.transforms(image)
        return first, self.transforms(image)


class StepByStep(Preset):
    def __call__(self, image):
        return [step(image) for step in self.transforms.transforms]


def test_a_class_that_only_calls_its_pipelines_has_them_converted(never_theirs):
    large, small = (v1.Compose([v1.CenterCrop(side), v1.PILToTensor()]) for side in (30, 9))
    preset, views = Preset(large), ManyViews(large, small)
    expected = [preset(PIL), views(PIL)]
    never_theirs()
    assert_same([A.convert(each)(encoded(PIXELS, "PNG")) for each in (preset, views)], expected)
    assert A.convert(preset).left == []
    assert ".small[0]: 2 of 2 steps converted" in str(A.convert(views))
    assert views.large is large


def test_a_class_that_does_more_keeps_its_pipelines():
    crop = v1.Compose([v1.RandomCrop(9), v1.PILToTensor()])
    assert_same(*run(A.convert(SameCropTwice(crop)), PIL))
    assert "Convert those yourself: transforms" in str(A.convert(StepByStep(crop)))


def test_bilinear_rand_augment_warps_as_pillow_does():
    theirs = v1.RandAugment(1, 9, interpolation=Mode.BILINEAR)
    [ours] = A.convert(theirs).steps
    ours._draw = lambda generator: [("rotate", False)]
    assert difference(ours(PIL), PIL.rotate(9, Image.Resampling.BILINEAR)).max() <= 1


@pytest.mark.parametrize("fill", [128, 128.0, (128,), {tv_tensors.Mask: 128.0, "others": 0}])
def test_every_spelling_of_a_fill_reaches_the_mask(fill):
    ours = A.convert(v2.RandomAffine((30, 30), fill=fill))
    assert ours(image=PIL, mask=np.ones((48, 64), np.uint8))["mask"][0, 0] == 128


def test_it_runs_on_whole_batches():
    theirs = v1.Compose([v1.RandomHorizontalFlip(1), v1.ToTensor(), v1.Normalize(MEAN, STD)])
    batch = A.Batched(A.convert(theirs))(torch.from_numpy(PIXELS)[None])
    torch.testing.assert_close(batch, theirs(PIL)[None])
