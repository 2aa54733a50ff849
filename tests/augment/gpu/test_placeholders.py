"""What users' code does with a pipeline's result: the CPU's pictures, or an error that explains."""

import collections
import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset
from torch.utils.dlpack import from_dlpack, to_dlpack

from batchwell import BatchwellWarning, DataLoader
from batchwell.augment.gpu import torch_kernels
from testdata.images import encoded, photo, write_folder
from tests.augment.gpu.test_transform_on import (
    CROP,
    PLAIN,
    Own,
    all_on_gpu,
    assert_close,
    check,
    folder_of,
    loaders,
    on_host,
    sound_files,
)
from tests.support import assert_same

USED = "placeholder, which was used as a picture"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("pictures"), size=(81, 100))


@pytest.fixture
def stand_in(stand_in):
    """With the quick kernels."""
    stand_in.kernels = torch_kernels.run
    return stand_in


def assert_auto_is_the_cpus(gpu, dataset, **options):
    automatic, on_cpu = loaders(gpu, dataset, mode="auto", **options)
    assert_same(on_host(automatic), on_host(on_cpu))


def with_own_message(pixels):
    try:
        return torch.from_numpy(pixels)
    except TypeError as error:
        raise ValueError("bad sample") from error


def unless_tensor(pixels):
    return pixels if torch.is_tensor(pixels) else torch.tensor(pixels).permute(2, 0, 1)


def if_array(pixels):
    return pixels.transpose(2, 0, 1) if isinstance(pixels, np.ndarray) else pixels


ARRAY_USES = {
    "ToTensor": lambda pixels: pytest.importorskip("torchvision.transforms").ToTensor()(pixels),
    "v2.ToTensor": lambda pixels: pytest.importorskip("torchvision.transforms.v2").ToTensor()(pixels),
    "from_numpy": torch.from_numpy,
    "frombuffer": lambda pixels: torch.frombuffer(pixels, dtype=torch.uint8),
    "cv2": lambda pixels: pytest.importorskip("cv2").flip(pixels, 1),
    "fromarray": lambda pixels: np.array(Image.fromarray(pixels)),
    "memoryview": lambda pixels: bytes(memoryview(pixels)),
    "arithmetic": lambda pixels: 255 - pixels,
    "indexing": lambda pixels: pixels[:5],
    "pickle": lambda pixels: pickle.loads(pickle.dumps(pixels)),
    "own message": with_own_message,
    "unless tensor": unless_tensor,
    "if array": if_array,
}


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
@pytest.mark.parametrize("use", ARRAY_USES)
def test_using_a_uint8_result_is_explained_under_gpu_and_works_under_auto(gpu, root, use):
    dataset = Own(root, lambda data: ARRAY_USES[use](CROP(data)))
    dataset[0]  # skips the test if the library is missing
    for on_error, workers in (("raise", 0), ("skip", 0), ("replace", 1)):
        loader, _ = loaders(gpu, dataset, on_error=on_error, num_workers=workers)
        with pytest.raises(TypeError, match=USED):
            next(iter(loader))
        assert not loader.stats().errors
    assert_auto_is_the_cpus(gpu, dataset)


def test_using_a_uint8_result_in_collate_fn_is_explained(gpu, root):
    def collate(samples):
        return [torch.from_numpy(sample["image"]) for sample in samples]

    with pytest.raises(TypeError, match=USED):
        list(loaders(gpu, Own(root, CROP), collate_fn=collate)[0])


def test_a_samples_own_error_after_the_pipeline_is_still_skipped(gpu, tmp_path):
    class Labelled(Own):
        def __getitem__(self, index):
            return super().__getitem__(index), int(None if index == 2 else index)

    folder_of(tmp_path, sound_files(4))
    with pytest.warns(BatchwellWarning, match="Skipped sample 2"):
        check(gpu, Labelled(tmp_path, CROP), on_error="skip")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("make", [CROP, lambda data: copy.deepcopy(copy.copy(CROP(data)))])
def test_a_uint8_result_that_is_only_returned_is_made_on_the_gpu(gpu, root, make, workers):
    assert check(gpu, Own(root, make), num_workers=workers) == all_on_gpu(gpu, 12)
    assert check(gpu, Own(root, make), None, num_workers=workers) == all_on_gpu(gpu, 12)


@pytest.mark.parametrize("batch_size", [None, 4])
def test_a_stream_may_yield_uint8_results(gpu, root, batch_size):
    class Stream(IterableDataset):
        def __iter__(self):
            return (CROP(path.read_bytes()) for path in sorted(root.glob("*/*.jpg")))

    assert check(gpu, Stream(), batch_size) == (0, 12, 0)


def test_to_dlpack_is_explained_under_gpu_and_works_under_auto(gpu, root):
    dataset = Own(root, lambda data: from_dlpack(to_dlpack(PLAIN(data))) + 1)
    with pytest.raises(TypeError, match=USED):  # in a worker, so that a crash would not end the tests
        list(loaders(gpu, dataset, num_workers=1, on_error="skip")[0])
    assert_auto_is_the_cpus(gpu, dataset, num_workers=1, on_error="skip")


def in_object_array(picture):
    array = np.empty(1, object)
    array[:] = [Holder(picture)]
    return array


class Holder:
    def __init__(self, picture):
        self.picture = picture


HIDING_PLACES = {
    "deque": (lambda picture: collections.deque([picture]), lambda deque: deque[0]),
    "object array": (in_object_array, lambda array: array[0].picture),
    "closure": (lambda picture: lambda: picture, lambda closure: closure()),
    "partial": (lambda picture: functools.partial(Holder, picture), lambda partial: partial.args[0]),
    "key": (lambda picture: {Holder(picture): 1}, lambda mapping: next(iter(mapping)).picture),
}


@pytest.mark.parametrize(
    ("place", "workers"), [*((place, 0) for place in HIDING_PLACES), ("deque", 1), ("object array", 1)]
)
def test_a_result_out_of_reach_is_the_cpus_under_auto_and_an_error_under_gpu(gpu, root, place, workers):
    hide, find = HIDING_PLACES[place]
    options = {"collate_fn": list, "num_workers": workers, "on_error": "skip"}
    dataset = Own(root, lambda data: hide(PLAIN(data)))
    automatic, on_cpu = (
        [find(sample["image"]) for batch in loader for sample in batch]
        for loader in loaders(gpu, dataset, mode="auto", **options)
    )
    assert_same(automatic, on_cpu)
    for pipeline in (PLAIN, CROP):
        with pytest.raises(TypeError, match="no picture can be put in its place"):
            next(iter(loaders(gpu, Own(root, lambda data: hide(pipeline(data))), **options)[0]))  # noqa: B023


def test_a_damaged_file_out_of_reach_is_skipped_under_auto(gpu, tmp_path):
    data = encoded(photo())
    folder_of(tmp_path, {**sound_files(3), "0 bad": data[:1000] + data[-2:]})
    dataset = Own(tmp_path, lambda data: collections.deque([PLAIN(data)]))
    with pytest.warns(BatchwellWarning, match="Skipped"):
        (batch,) = loaders(gpu, dataset, mode="auto", on_error="skip")[0]
    assert len(batch["image"][0]) == 3


KEPT = []


def test_what_a_module_keeps_is_not_taken_for_a_part_of_the_batch(gpu, root):
    def make(data):
        KEPT[:] = [PLAIN(data)]
        return KEPT[0], with_own_message  # a function of this module

    assert check(gpu, Own(root, make), collate_fn=list) == all_on_gpu(gpu, 12)


@pytest.mark.parametrize("mode", ["auto", "gpu"])
def test_a_dataset_that_caches_gives_its_first_pictures_in_every_epoch(gpu, root, mode):
    on_gpu = loaders(gpu, Own(root, functools.cache(PLAIN)), mode=mode)[0]
    on_cpu = loaders(gpu, Own(root, functools.cache(PLAIN)))[1]
    for _ in range(2):
        batches = list(on_gpu)
        assert_close(batches, on_cpu, gpu.mean_error)
        batches[0]["image"].zero_()
    assert on_gpu.stats().pictures == all_on_gpu(gpu, 24)


def test_what_was_cached_under_auto_gives_tensors_in_a_loader_on_the_cpu(gpu, root):
    dataset = Own(root, functools.cache(PLAIN))
    automatic, on_cpu = loaders(gpu, dataset, mode="auto")
    list(automatic)
    assert_same(list(on_cpu), list(loaders(gpu, Own(root, PLAIN))[1]))


@pytest.mark.parametrize("pipeline", [PLAIN, CROP])
def test_what_was_cached_under_gpu_is_explained_in_a_loader_on_the_cpu(gpu, root, pipeline):
    dataset = Own(root, functools.cache(pipeline))
    list(loaders(gpu, dataset)[0])
    with pytest.raises(TypeError, match="placeholder, which was kept"):
        next(iter(DataLoader(dataset, 4, on_error="skip")))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("is_used_before", [False, True])
def test_a_copy_shares_with_its_original_just_what_a_tensors_does(gpu, root, duplicate, is_used_before):
    def make(data):
        picture = PLAIN(data)
        if is_used_before:
            picture.neg_()
        other = duplicate(picture)
        other[0] = 0
        other.unsqueeze_(0)
        return picture + 0, other

    assert_auto_is_the_cpus(gpu, Own(root, make))
    assert check(gpu, Own(root, lambda data: duplicate(PLAIN(data)))) == all_on_gpu(gpu, 12)
