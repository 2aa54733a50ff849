"""The photographs 32 times over in 16 tar shards or Parquet files, beside a list of the same pictures."""

import importlib.util
import os
import shutil
import tempfile
import urllib.request
from functools import partial
from pathlib import Path

import torch

from benchmarks.peers import batchwell_loader, torch_loader
from benchmarks.workload import Workload
from benchmarks.workloads.images import (
    BATCH,
    TorchvisionPhotos,
    missing_photos,
    our_photos,
    our_steps,
    photo_paths,
    picture_statistics,
)
from benchmarks.workloads.remote import serve
from testdata.shards import image_column, labelled_members, write_parquet, write_tar

PASSES, FILES, ROWS_PER_GROUP = 32, 16, 100
SHARDS, PARQUET_FILES = "{00..15}.tar", "*.parquet"
BUFFER = 1000  # samples, as WebDataset's examples and Hugging Face's default have it
WINDOW, CACHE = 200_000_000, "256M"  # of 700 MB, so that each epoch decodes every row group again


def pictures_of_one_file():
    pictures = [Path(path).read_bytes() for path in photo_paths()]
    repeats = PASSES // FILES
    return pictures * repeats, list(range(len(pictures))) * repeats


def write_shards(folder):
    from batchwell.cli.main import main

    pictures, labels = pictures_of_one_file()
    for number in range(FILES):
        write_tar(folder / f"{number:02}.tar", labelled_members(pictures, labels, number * len(labels)))
    main(["index", str(folder / SHARDS), "-o", str(folder / "shards.index")])
    if importlib.util.find_spec("litdata"):
        from litdata.streaming import Cache

        chunks = Cache(str(folder / "litdata"), chunk_size=len(labels))
        for number in range(FILES * len(labels)):
            chunks[number] = {"jpg": pictures[number % len(labels)], "cls": labels[number % len(labels)]}
        chunks.done()
        chunks.merge()


def write_parquet_files(folder):
    pictures, labels = pictures_of_one_file()
    for number in range(FILES):
        columns = {"image": image_column(pictures), "label": labels}
        write_parquet(folder / f"{number:02}.parquet", columns, ROWS_PER_GROUP)


def our_loader(dataset, shuffle, **options):
    return batchwell_loader(dataset, BATCH, shuffle, 2, seed=0, prefetch_factor=4, **options)


def our_transform():
    from batchwell import augment

    return augment.Compose(our_steps(rand_augment=False))


def local_list(folder, shuffle):
    dataset = our_photos(folder, our_steps(rand_augment=False), PASSES)
    return our_loader(dataset, shuffle)


def our_shards(place, folder, shuffle):
    from batchwell import tar

    root = place(folder)
    samples = tar.Samples(
        f"{root}/{SHARDS}", ["jpg", "cls"], {"jpg": our_transform()}, f"{root}/shards.index"
    )
    return our_loader(samples, shuffle)


def our_parquet(folder, shuffle):
    from batchwell import parquet

    parquet.set_cache_size(CACHE)
    rows = parquet.Rows(folder / PARQUET_FILES, ["image", "label"], {"image": our_transform()})
    if not shuffle:
        return our_loader(rows, False)
    return our_loader(rows, "blocks", shuffle_window=WINDOW)


class Decoding:
    """What the peers do with a picture's bytes: torchvision's decoder and transforms."""

    def __init__(self):
        self.transform = TorchvisionPhotos(False, None).transform

    def __call__(self, data):
        from torchvision.io import decode_jpeg

        return self.transform(decode_jpeg(torch.frombuffer(bytearray(data), dtype=torch.uint8), "RGB"))

    def collate_chunks(self, samples):
        return torch.utils.data.default_collate([(self(each["jpg"]), each["cls"]) for each in samples])

    def collate_rows(self, rows):
        return torch.utils.data.default_collate([(self(row["image"]["bytes"]), row["label"]) for row in rows])


class EvenWork:
    """A loader that costs the same all through its epoch, so that the clock may stop after any batch."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)

    def __len__(self):
        return 1


def stream_loader(stream, shuffle, **options):
    """Unshuffled, it has no workers, so that its first batches are those of all others."""
    if not shuffle:
        return torch_loader(stream, BATCH, None, 0, **options)
    return EvenWork(torch_loader(stream, BATCH, None, 2, prefetch_factor=4, **options))


def webdataset_shards(place, folder, shuffle):
    import webdataset

    stream = webdataset.WebDataset(f"{place(folder)}/{SHARDS}", shardshuffle=FILES if shuffle else False)
    if shuffle:
        stream = stream.shuffle(BUFFER)
    return stream_loader(stream.to_tuple("jpg", "cls").map_tuple(Decoding(), int), shuffle)


def litdata_chunks(place, folder, shuffle):
    """Its own format, converted beforehand. From the server it downloads into an empty cache."""
    import litdata
    from litdata.streaming.downloader import Downloader, register_downloader
    from litdata.streaming.resolver import Dir

    class FromServer(Downloader):
        def download_file(self, url, path):
            if not os.path.exists(path):
                draft = f"{path}.{os.getpid()}.part"
                urllib.request.urlretrieve(url, draft)
                os.replace(draft, path)

    chunks = str(folder / "litdata")
    if place is serve:
        register_downloader("http://", FromServer)
        shutil.rmtree(folder / "downloads", ignore_errors=True)
        (folder / "downloads").mkdir()
        chunks = Dir(tempfile.mkdtemp(dir=folder / "downloads"), f"{serve(folder)}/litdata")
    stream = litdata.StreamingDataset(chunks, shuffle=shuffle)
    return stream_loader(stream, shuffle, collate=Decoding().collate_chunks, kind=litdata_loader)


def litdata_loader(dataset, batch_size, shuffle, **options):
    import litdata

    return litdata.StreamingDataLoader(dataset, batch_size=batch_size, **options)


def hugging_face_rows(is_streamed, folder, shuffle):
    """Unless it is streamed, it is converted to Arrow's files beforehand."""
    import datasets

    datasets.disable_progress_bars()
    files = sorted(map(str, folder.glob(PARQUET_FILES)))
    collate = Decoding().collate_rows
    if not is_streamed:
        rows = datasets.Dataset.from_parquet(files, cache_dir=str(folder / "converted"))
        return EvenWork(torch_loader(rows, BATCH, shuffle, 2, collate, prefetch_factor=4))
    stream = datasets.IterableDataset.from_parquet(files, cache_dir=str(folder / "converted"))
    if shuffle:
        stream = stream.shuffle(seed=0, buffer_size=BUFFER)
    return stream_loader(stream, shuffle, collate=collate)


def row(name, target, ours, peers, prepare):
    """`peers` has for each contender the module that it needs, and what makes it."""
    contenders = {"batchwell/2 workers": ours, "local/2 workers": local_list}
    contenders |= {name: make for name, (module, make) in peers.items() if importlib.util.find_spec(module)}
    return Workload(
        name,
        BATCH,
        target,
        contenders,
        against="local",
        missing=missing_photos,
        fingerprint=picture_statistics,
        checked_batches=9,
        tolerance=0.08,
        seconds=3.0,
        whole_epochs=True,
        prepare=prepare,
    )


def shards_row(name, target, place):
    peers = {
        "webdataset/2 workers": ("webdataset", partial(webdataset_shards, place)),
        "litdata/2 workers": ("litdata", partial(litdata_chunks, place)),
    }
    return row(name, target, partial(our_shards, place), peers, prepare=write_shards)


HUGGING_FACE = {
    "datasets/converted": ("datasets", partial(hugging_face_rows, False)),
    "datasets-streamed/2 workers": ("datasets", partial(hugging_face_rows, True)),
}
WORKLOADS = [
    shards_row("tar", 0.85, str),
    shards_row("remote-tar", 0.7, serve),
    row("parquet", 0.75, our_parquet, HUGGING_FACE, prepare=write_parquet_files),
]
