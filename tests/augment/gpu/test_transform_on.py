"""`transform_on=` through the loader. The expected batches are those of the same loader on the CPU."""

import dataclasses
import gc
import io
import os
import signal
import threading
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset, default_collate

import batchwell
from batchwell import BatchwellWarning, DataError, DataLoader, Indexed, images
from batchwell import augment as A
from batchwell.augment.gpu import nvjpeg, torch_kernels, translation
from batchwell.transport.nested_batches import replace_within
from testdata.images import MEAN, STD, encoded, photo, real_photos, write_folder
from testdata.lmdb import write_lmdb
from tests.stand_in_gpu import FAILS_THE_CALL, FAILS_TO_PARSE, IS_UNSUPPORTED
from tests.support import assert_same, first_time

NORMALIZE = A.Normalize(MEAN, STD)
CROP = A.RandomResizedCrop(32)
PLAIN = A.Compose([CROP, A.RandomHorizontalFlip(), NORMALIZE])
# Where a level's difference can flip a pixel, the engines' own rounding would decide the comparison.
SMOOTH = A.RandAugment(excluded=["solarize", "posterize", "equalize", "auto_contrast"])
TRAIN = A.Compose([CROP, A.RandomHorizontalFlip(), SMOOTH, NORMALIZE])
EVALUATE = A.Compose([A.Resize(36), A.CenterCrop(32), NORMALIZE])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("pictures"), size=(81, 100))


@pytest.fixture
def stand_in(stand_in):
    """With the quick kernels, as these tests are about what surrounds them."""
    stand_in.interpreted, stand_in.kernels = stand_in.kernels, torch_kernels.run
    return stand_in


def loaders(gpu, dataset, batch_size=4, mode="gpu", **options):
    """On the GPU, and on the CPU."""
    options = {"seed": 1, "shuffle": not isinstance(dataset, IterableDataset), **options}
    on_gpu = DataLoader(dataset, batch_size, device=gpu.device, transform_on=mode, **options)
    return on_gpu, DataLoader(dataset, batch_size, **{**options, "multiprocessing_context": None})


def on_host(batches):
    return replace_within(list(batches), torch.is_tensor, torch.Tensor.cpu)


def assert_close(ours, theirs, mean_error):
    """Equal, but that each picture may be off by `mean_error` grey levels on average."""
    pictures = [], []

    def without_pictures(batches, found):
        def taken(tensor):
            if tensor.ndim < 3:
                return tensor.cpu()
            levels = tensor.cpu().float() * (255 * max(STD) if tensor.is_floating_point() else 1)
            found.extend(levels.reshape(-1, *tensor.shape[-3:]))
            return tensor.shape, tensor.dtype, tensor.stride()

        return replace_within(list(batches), torch.is_tensor, taken)

    assert_same(without_pictures(ours, pictures[0]), without_pictures(theirs, pictures[1]))
    assert max((one - other).abs().mean() for one, other in zip(*pictures, strict=True)) <= mean_error


def check(gpu, dataset, *arguments, **options):
    """Returns how many pictures went which way."""
    on_gpu, on_cpu = loaders(gpu, dataset, *arguments, **options)
    assert_close(on_gpu, on_cpu, gpu.mean_error)
    assert sum(on_gpu.stats().pictures) == on_cpu.stats().pictures.cpu
    return on_gpu.stats().pictures


def all_on_gpu(gpu, count):
    return (count, 0, 0) if gpu.has_engines else (0, count, 0)


def folder_of(tmp_path, files, transform=PLAIN):
    (tmp_path / "a").mkdir()
    for name, data in files.items():
        (tmp_path / "a" / f"{name}.jpg").write_bytes(data)
    return images.Folder(tmp_path, transform=transform)


def sound_files(count):
    return {f"{number}": encoded(photo(70, 80, number)) for number in range(count)}


@pytest.mark.skipif(not real_photos(), reason="needs the third-party photographs")
@pytest.mark.parametrize("variant", ["torchvision", "dali", "dali-non-monotonic"])
def test_real_photographs_through_tritons_kernels_match_the_cpu(gpu, variant, tmp_path):
    is_interpreted = hasattr(gpu, "interpreted")
    paths = real_photos()
    if is_interpreted:
        gpu.kernels, paths = gpu.interpreted, paths[len(variant) :: 70]
    (tmp_path / "list.txt").write_text("".join(f"{path} {label}\n" for label, path in enumerate(paths)))
    augment = A.RandAugment(variant=variant, excluded=() if is_interpreted else SMOOTH.excluded)
    train = A.Compose([A.RandomResizedCrop(150), A.RandomHorizontalFlip(), augment, NORMALIZE])
    dataset = images.List(tmp_path / "list.txt", transform=train)
    pictures = check(gpu, dataset, 2 if is_interpreted else 64, num_workers=2)
    assert pictures.cpu == 0 and (pictures.gpu > len(paths) / 2 or not gpu.has_engines)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("transform", "views"),
    [
        (TRAIN, 1),
        (EVALUATE, 1),
        (CROP, 1),
        (A.Compose([A.RandomHorizontalFlip(), SMOOTH, A.CenterCrop(90), A.Resize(40), CROP, NORMALIZE]), 1),
        (A.Views(TRAIN, 2), 2),
        (A.Compose([A.CenterCrop(70), A.Views([TRAIN, A.Views([EVALUATE, A.RandomResizedCrop(20)])])]), 3),
        (A.Compose([CROP, A.Normalize(MEAN, STD, dtype=torch.float16, channels_last=True)]), 1),
    ],
    ids=["train", "evaluate", "uint8", "unusual order", "views", "nested views", "half, channels last"],
)
def test_pipelines_give_the_cpus_pictures(gpu, root, transform, views, workers):
    dataset = images.Folder(root, transform=transform)
    assert check(gpu, dataset, 5, num_workers=workers) == all_on_gpu(gpu, 12 * views)


@dataclasses.dataclass
class Batch:
    images: object
    names: list

    def to(self, device):
        return Batch(self.images.to(device), self.names)


class Own(torch.utils.data.Dataset):
    """A user's own `__getitem__` round `make(bytes)`."""

    def __init__(self, root, make):
        self.paths, self.make = sorted(root.glob("*/*.jpg")), make

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return {"image": self.make(self.paths[index].read_bytes()), "name": self.paths[index].name}


def in_two_calls(data):
    return NORMALIZE(CROP(data))


def as_batch(samples):
    return Batch(*default_collate(samples).values())


@pytest.mark.parametrize("workers", [0, 2])
def test_every_kind_of_dataset_works(gpu, root, workers, tmp_path):
    files = sorted(root.glob("*/*.jpg"))
    write_lmdb(tmp_path / "db", {b"%08d" % number: path.read_bytes() for number, path in enumerate(files)})
    records = batchwell.lmdb.Records(tmp_path / "db", transform=A.Views(TRAIN, 2))
    joined = ConcatDataset([images.Folder(root, transform=each) for each in (TRAIN, EVALUATE)])
    for dataset, count, options in [
        (Indexed(Subset(records, range(1, 8))), 14, {"shard": (0, 1)}),
        (joined, 24, {}),
        (Own(root, TRAIN), 12, {}),
        (Own(root, TRAIN), 12, {"collate_fn": as_batch}),
        (Own(root, TRAIN), 12, {"collate_fn": list}),
        (Own(root, TRAIN), 12, {"batch_size": None}),
    ]:
        assert check(gpu, dataset, num_workers=workers, **options) == all_on_gpu(gpu, count)


def test_a_placeholder_can_go_into_another_pipeline(gpu, root):
    on_gpu, on_cpu = loaders(gpu, Own(root, in_two_calls))
    assert_close(on_gpu, on_cpu, gpu.mean_error)
    assert on_gpu.stats().pictures == all_on_gpu(gpu, 12)


def test_spawned_workers_work(gpu, root):
    dataset = images.Folder(root, transform=TRAIN)
    assert check(gpu, dataset, num_workers=1, multiprocessing_context="spawn") == all_on_gpu(gpu, 12)


def test_pixels_that_the_dataset_overwrites_afterwards_are_finished_as_they_were(gpu, root):
    reused = np.empty((81, 100, 3), np.uint8)

    def make(data):
        reused[:] = Image.open(io.BytesIO(data))
        return TRAIN(reused)

    assert check(gpu, Own(root, make)) == (0, 12, 0)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_streams_pictures_are_decoded_by_workers(gpu, root, workers):
    class Stream(IterableDataset):
        def __iter__(self):
            return (TRAIN(path.read_bytes()) for path in sorted(root.glob("*/*.jpg")))

    assert check(gpu, Stream(), num_workers=workers) == (0, 12 * max(workers, 1), 0)


def test_unusual_files_give_right_pictures_through_the_cpu(gpu, tmp_path):
    pixels = photo(70, 81)
    unusual = {
        "png": encoded(pixels, "PNG"),
        "progressive": encoded(pixels, progressive=True),
        "cmyk": encoded(pixels, mode="CMYK"),
        "grey": encoded(pixels, mode="L"),
        "rotated": encoded(pixels, orientation=6),
        "one pixel": encoded(pixels[:1, :1]),
        "narrow": encoded(pixels[:, :9]),
        "huge": encoded(np.tile(pixels, (8, 52, 1))),
    }
    usual = {f"sampling {kind}": encoded(pixels, subsampling=kind) for kind in range(3)}
    dataset = folder_of(tmp_path, {**unusual, **usual}, A.Views([TRAIN, EVALUATE]))
    assert check(gpu, dataset, 11) == ((6, 16, 0) if gpu.has_engines else (0, 22, 0))


def test_views_share_one_region_of_the_file(stand_in, root):
    check(stand_in, images.Folder(root, transform=A.Views([A.CenterCrop((66, 20)), A.CenterCrop((10, 70))])))
    assert stand_in.engines.decoded == [(66, 70)] * 12


def test_without_engines_workers_decode_every_picture(stand_in, root):
    stand_in.has_engines = False
    with warnings.catch_warnings():
        warnings.simplefilter("error", BatchwellWarning)
        assert check(stand_in, images.Folder(root, transform=TRAIN), num_workers=2) == (0, 12, 0)


def test_without_nvjpeg_there_is_a_warning_that_says_how_to_get_it(stand_in, root, monkeypatch):
    monkeypatch.setattr(nvjpeg, "library", lambda: __import__("no_such_library"))
    with pytest.warns(BatchwellWarning, match=r"batchwell\[gpu"):
        assert check(stand_in, images.Folder(root, transform=TRAIN)) == (0, 12, 0)


@pytest.mark.parametrize("limit", ["ROUND_BYTES", "ROUND_JPEG_PIXELS"])
def test_a_batch_in_several_rounds_is_the_same(gpu, tmp_path, monkeypatch, limit):
    files = {**sound_files(6), "2 png": encoded(photo(), "PNG"), "4 png": encoded(photo(seed=1), "PNG")}
    loader, _ = loaders(gpu, folder_of(tmp_path, files, A.Views(TRAIN, 2)), 8)
    expected = on_host(loader)
    monkeypatch.setattr(translation, limit, 10_000)
    loader.set_epoch(0)
    assert_same(on_host(loader), expected)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:-2],
        lambda data: data[:900] + bytes(9000),
        bytes.upper,
    ],
    ids=["half", "no end marker", "zeros", "not an image"],
)
def test_a_damaged_file_is_named_and_on_error_applies_to_it_alone(gpu, tmp_path, damage, workers):
    dataset = folder_of(tmp_path, {**sound_files(7), "3 bad": damage(encoded(photo()))})
    with pytest.raises(DataError, match=r"3 bad\.jpg"):
        list(loaders(gpu, dataset, num_workers=workers)[0])
    for on_error, count in (("skip", 7), ("replace", 8)):
        with pytest.warns(BatchwellWarning, match=r"3 bad\.jpg"):
            assert check(gpu, dataset, num_workers=workers, on_error=on_error) == all_on_gpu(gpu, count)


@pytest.mark.parametrize(("workers", "in_order"), [(0, True), (2, True), (2, False)])
def test_a_file_that_the_engines_fail_on_goes_back_to_a_worker(stand_in, tmp_path, workers, in_order):
    marks = {"1 fails": FAILS_THE_CALL, "5 fails": FAILS_THE_CALL, "7 unsupported": IS_UNSUPPORTED}
    refused = {
        name: encoded(photo(seed=len(name) + int(name[0])), comment=mark) for name, mark in marks.items()
    }
    dataset = Indexed(folder_of(tmp_path, {**sound_files(9), **refused}))
    on_gpu, on_cpu = loaders(stand_in, dataset, num_workers=workers, in_order=in_order)
    batches = [
        sorted(each, key=lambda batch: batch[1].tolist()) if not in_order else each
        for each in (on_gpu, on_cpu)
    ]
    assert_close(*batches, stand_in.mean_error)
    assert on_gpu.stats().pictures == (9, 3, 0) and on_gpu.stats().batches == 3


def test_a_header_that_nvjpeg_cannot_parse_does_not_fail_the_files_after_it(stand_in, tmp_path):
    dataset = folder_of(tmp_path, {**sound_files(7), "1 odd": encoded(photo(), comment=FAILS_TO_PARSE)})
    assert check(stand_in, dataset, shuffle=False) == (7, 1, 0)


@pytest.mark.parametrize("function", ["JpegStreamParseHeader", "DecodeBatchedSupportedEx", "DecodeBatchedEx"])
def test_no_file_is_blamed_when_nvjpeg_runs_out_of_memory(stand_in, root, function):
    setattr(stand_in.engines, function, lambda *arguments: nvjpeg.Status.ALLOCATOR_FAILURE)
    with pytest.raises(nvjpeg.NvjpegError, match=f"{function} failed with ALLOCATOR_FAILURE"):
        list(loaders(stand_in, images.Folder(root, transform=PLAIN))[0])


@pytest.mark.parametrize("workers", [0, 2])
def test_engines_that_refuse_every_file_give_a_warning_with_the_cause(stand_in, root, workers):
    stand_in.engines.DecodeBatchedEx = lambda *arguments: nvjpeg.Status.INTERNAL_ERROR
    with pytest.warns(BatchwellWarning, match="every file.*nvjpegDecodeBatchedEx failed with INTERNAL_ERROR"):
        assert check(stand_in, images.Folder(root, transform=PLAIN), 12, num_workers=workers) == (0, 12, 0)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_that_the_worker_fails_on_too_takes_the_usual_path(stand_in, tmp_path, workers):
    data = encoded(photo(), comment=FAILS_THE_CALL)
    bad = {"3 bad": data[:1000] + data[-2:], "4 cut": data[:1000]}
    dataset = folder_of(tmp_path, {**sound_files(6), **bad})
    with pytest.raises(DataError, match=r"3 bad\.jpg: truncated"):
        list(loaders(stand_in, Subset(dataset, range(5)), num_workers=workers)[0])
    on_gpu, on_cpu = loaders(stand_in, dataset, 8, num_workers=workers, on_error="skip")
    with pytest.warns(BatchwellWarning):
        assert_close(on_gpu, on_cpu, stand_in.mean_error)
    assert sorted(os.path.basename(error.name) for error in on_gpu.stats().errors) == [
        "3 bad.jpg",
        "4 cut.jpg",
    ]


def test_refusals_end_even_if_the_dataset_keeps_placeholders_or_changes_its_bytes(stand_in, root):
    kept = []

    def keeping(data):
        kept.append(kept[0] if kept else PLAIN(encoded(photo(), comment=FAILS_THE_CALL)))
        return kept[-1]

    def changing(data):
        return PLAIN(encoded(photo(), comment=FAILS_THE_CALL + os.urandom(8).hex().encode()))

    for make in (keeping, changing):
        loader, _ = loaders(stand_in, Subset(Own(root, make), range(4)))
        assert len(list(loader)) == 1 and loader.stats().pictures.gpu == 0


def test_resuming_and_recovery_are_exact(gpu, root, tmp_path):
    class Dying(images.Folder):
        def __getitem__(self, index):
            if index == 7 and first_time(tmp_path):
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(index)

    dataset = images.Folder(root, transform=TRAIN)
    calm = on_host(loaders(gpu, dataset, 2)[0])
    rough, _ = loaders(gpu, Dying(root, transform=TRAIN), 2, num_workers=2)
    with pytest.warns(BatchwellWarning, match="redoes"):
        assert_same(on_host(rough), calm)
    first, second = (loaders(gpu, dataset, 2, num_workers=count)[0] for count in (2, 1))
    batches = iter(first)
    head = [next(batches), next(batches)]
    second.load_state_dict(first.state_dict())
    assert_same(on_host(head + list(second)), calm)


def test_a_change_reaches_persistent_workers(stand_in, root):
    loader, _ = loaders(
        stand_in, images.Folder(root, transform=PLAIN), num_workers=1, persistent_workers=True
    )
    list(loader)
    loader.transform_on = "cpu"
    assert next(iter(loader))[0].shape == (4, 3, 32, 32) and loader.stats().pictures == (12, 0, 4)
    assert "12 on the GPU, 0 begun by a worker, 4 on the CPU" in str(loader.stats())
    assert loader.stats().as_dict()["pictures_gpu"] == 12


def test_slots_stay_pinned_while_files_and_pixels_travel_in_them(stand_in, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8)  # too large to be copied out
    files = {"jpeg": encoded(noise, quality=95), "png": encoded(noise, "PNG")}
    dataset = Subset(folder_of(tmp_path, files, NORMALIZE), [0, 1] * 10)
    batches = iter(loaders(stand_in, dataset, 2, num_workers=1, shuffle=False)[0])
    for _ in range(9):
        next(batches)
    assert stand_in.pinned


def test_threads_and_decoders_end_with_the_pass(stand_in, root):
    before = set(threading.enumerate())
    gc.disable()
    try:
        batches = list(loaders(stand_in, images.Folder(root, transform=PLAIN), num_workers=2)[0])
    finally:
        gc.enable()
    assert not stand_in.engines.objects and set(threading.enumerate()) <= before
    assert {id(tensor) for batch in batches for tensor in batch} <= stand_in.handed_over


def test_a_decoder_that_cannot_be_completed_leaves_nothing_behind(stand_in, root):
    stand_in.engines.JpegStreamCreate = lambda *arguments: nvjpeg.Status.ALLOCATOR_FAILURE
    with pytest.raises(nvjpeg.NvjpegError, match="ALLOCATOR_FAILURE"):
        list(loaders(stand_in, images.Folder(root, transform=PLAIN))[0])
    assert not stand_in.engines.objects


def invert(pixels):
    return 255 - pixels


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_step_with_no_gpu_form_is_named(gpu, root, on_error):
    dataset = images.Folder(root, transform=A.Views([PLAIN, A.Compose([CROP, invert, NORMALIZE])]))
    with pytest.raises(TypeError, match=r"invert.* has no GPU form"):
        next(iter(loaders(gpu, dataset, num_workers=1, on_error=on_error)[0]))


def test_under_auto_the_gpu_takes_over_after_the_last_foreign_step(gpu, root):
    in_the_middle = A.Compose([CROP, invert, SMOOTH, NORMALIZE])
    at_the_end = A.Compose([CROP, NORMALIZE, torch.neg])
    assert check(gpu, images.Folder(root, transform=in_the_middle), mode="auto") == (0, 12, 0)
    assert check(gpu, images.Folder(root, transform=at_the_end), mode="auto") == (0, 0, 12)
    assert check(gpu, images.Folder(root, transform=CROP), mode="auto") == all_on_gpu(gpu, 12)


def test_a_transform_that_is_no_pipeline_is_named_in_a_warning(gpu, root):
    with pytest.warns(BatchwellWarning, match="no effect.*array"):
        list(loaders(gpu, images.Folder(root, transform=np.array))[0])


def erased(picture):
    picture[:, :5] = 0
    return picture


def through_torchvision(picture):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    return v2.RandomErasing(1)({"image": picture})["image"]


def as_tv_tensor(picture):
    return pytest.importorskip("torchvision.tv_tensors").Image(picture)


USES = {
    "shape": lambda picture: (picture, picture.shape[0]),
    "stack": lambda picture: torch.stack([picture, picture]),
    "arithmetic": lambda picture: 1 - picture,
    "in place": erased,
    "numpy": np.asarray,
    "torch.tensor": lambda picture: torch.Tensor.clone(picture),
    "subclass": lambda picture: picture.as_subclass(torch.Tensor),
    "torchvision": through_torchvision,
    "tv_tensors": as_tv_tensor,
}


@pytest.mark.parametrize("use", USES)
def test_a_placeholder_that_is_used_is_the_cpus_result_under_auto_and_an_error_under_gpu(gpu, root, use):
    def make(data):
        picture = TRAIN(data)
        try:
            return USES[use](picture)
        except Exception:
            return torch.zeros(3, 32, 32)  # as careless datasets do

    automatic, on_cpu = loaders(gpu, Own(root, make), mode="auto", num_workers=1)
    assert_same(on_host(automatic), on_host(on_cpu))
    assert automatic.stats().pictures == (0, 0, 12)
    with pytest.raises(TypeError, match="placeholder, which was used as a picture"):
        list(loaders(gpu, Own(root, make), on_error="skip")[0])


def test_under_auto_a_dataset_gets_an_array_where_it_would_on_the_cpu(gpu, root):
    assert check(gpu, Own(root, lambda data: torch.from_numpy(CROP(data))), mode="auto") == (0, 0, 12)
    with pytest.raises(TypeError, match=r"used as a picture \(astype\)"):
        list(loaders(gpu, Own(root, lambda data: CROP(data).astype(float)))[0])


@pytest.mark.parametrize(
    "collate",
    [
        lambda samples: torch.stack([image for image, _ in samples]),
        lambda samples: default_collate(samples)[0].flip(0),
        lambda samples: default_collate([torch.zeros(3, 32, 32), samples[0][0]]),
        lambda samples: default_collate([samples[0][0], erased(samples[1][0])]),
    ],
)
def test_under_auto_a_collate_fn_may_use_the_pictures_and_a_bad_file_is_still_skipped(gpu, tmp_path, collate):
    data = encoded(photo())
    dataset = folder_of(tmp_path, {**sound_files(7), "0 bad": data[:1000] + data[-2:]})
    options = {"collate_fn": collate, "on_error": "skip", "shuffle": False}
    automatic, on_cpu = loaders(gpu, dataset, mode="auto", **options)
    with pytest.warns(BatchwellWarning, match=r"0 bad\.jpg"):
        assert_same(on_host(automatic), on_host(on_cpu))


@pytest.mark.parametrize("mode", ["cpu", "auto", "gpu"])
@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
@pytest.mark.parametrize("transform", [NORMALIZE, A.Views([PLAIN, NORMALIZE])], ids=["one", "views"])
def test_pictures_of_different_sizes_are_named_and_never_dropped(gpu, tmp_path, mode, on_error, transform):
    dataset = folder_of(tmp_path, {**sound_files(4), "0": encoded(photo(80, 70))}, transform)
    loader, _ = loaders(gpu, dataset, mode=mode, on_error=on_error, shuffle=False)
    with pytest.raises(
        RuntimeError, match=r"\(3, 80, 70\) and \(3, 70, 80\) cannot share.*0\.jpg and .*1\.jpg"
    ):
        next(iter(loader))
    assert not loader.stats().errors


def test_pictures_of_different_sizes_from_an_own_dataset_are_named_by_their_places(gpu, tmp_path):
    folder_of(tmp_path, {**sound_files(4), "2": encoded(photo(80, 70))})
    with pytest.raises(RuntimeError, match=r"cannot share a batch.*entry 0 and entry 2"):
        list(loaders(gpu, Own(tmp_path, NORMALIZE), on_error="skip", shuffle=False)[0])


def test_without_cuda_gpu_is_an_error_and_auto_is_the_cpus_result(root, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    dataset = images.Folder(root, transform=TRAIN)
    with pytest.raises(RuntimeError, match="needs a CUDA device"):
        DataLoader(dataset, device="cuda", transform_on="gpu")
    with pytest.raises(ValueError, match="transform_on must be"):
        DataLoader(dataset, transform_on="cuda")
    for device in (None, "cpu"):
        automatic = DataLoader(dataset, 4, seed=0, device=device, transform_on="auto")
        assert_same(list(automatic), list(DataLoader(dataset, 4, seed=0)))
        assert automatic.stats().pictures == (0, 0, 12)


def test_gpu_needs_a_device_by_the_first_pass(gpu, root):
    loader = DataLoader(images.Folder(root, transform=PLAIN), 4, transform_on="gpu")
    with pytest.raises(ValueError, match='needs device="cuda"'):
        iter(loader)
    assert len(list(loader.with_options(device=gpu.device))) == 3  # as frameworks give it


def test_the_steps_of_the_recipes_run_on_the_gpu(gpu, root):
    erasing = A.RandomApply([A.RandomErasing(1, mode="pixel")])
    timms = A.RandAugment.from_timm("rand-m5-n1-t3a")
    colours = A.RandomChoice([A.ColorJitter(0.4, 0.4, 0.2, 0.1), A.GaussianBlur(5), A.RandomGrayscale(1)])
    crop = [A.Resize(40), A.RandomVerticalFlip(), A.RandomCrop(32, padding=4)]
    timms.operations.pop(0)  # solarize, for the reason that SMOOTH has none
    views = [[CROP, timms], [*crop, colours], [CROP, A.RandomAffine(20, interpolation="bicubic")]]
    transform = A.Views([A.Compose([*steps, NORMALIZE, erasing]) for steps in views])
    dataset = images.Folder(root, transform=transform)
    on_gpu, on_cpu = loaders(gpu, dataset)
    assert_close(on_gpu, on_cpu, gpu.mean_error + 0.25)  # on the GPU a blur rounds twice
    assert on_gpu.stats().pictures == all_on_gpu(gpu, 3 * len(dataset))
