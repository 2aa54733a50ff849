"""The work that no loader can avoid. Each function prepares it, and returns a call that does some samples."""

import itertools
import random
from pathlib import Path

import numpy as np
import torch


def index_batches(length, batch_size):
    return itertools.cycle([random.choices(range(length), k=batch_size) for _ in range(length // batch_size)])


def indexing(make_dataset, batch_size, folder):
    """The dataset's own `__getitem__`, and one copy of (array, label) samples into reused memory."""
    dataset = make_dataset(folder)
    batches, first = index_batches(len(dataset), batch_size), dataset[0]
    join = None
    if isinstance(first, tuple):
        join = torch.cat if torch.is_tensor(first[0]) else np.concatenate
        out = join([first[0]] * batch_size)

    def work():
        samples = [dataset[index] for index in next(batches)]
        if join:
            join([sample[0] for sample in samples], out=out)
        return batch_size

    return work


def copying_rows(batch_size, folder):
    """From an array that is in memory already."""
    import h5py

    rows = h5py.File(folder / "data.h5")["data"][...]
    batches = itertools.cycle(np.random.default_rng().integers(len(rows), size=(2000, batch_size)))
    out = rows[:batch_size].copy()
    return lambda: len(rows.take(next(batches), 0, out, "clip"))


def inflating_rows(folder):
    import h5py

    return _inflating([[chunk] for chunk in _chunks(h5py.File(folder / "data.h5")["data"])])


def inflating_keys(folder):
    import h5py

    return _inflating([_chunks(dataset) for dataset in h5py.File(folder / "data.h5").values()])


def decompressing_events(windows, folder):
    import h5py
    import imagecodecs

    chunks = [
        chunk for column in h5py.File(folder / "events.h5")["events"].values() for chunk in _chunks(column)
    ]
    random.shuffle(chunks)
    shares = [chunks[window::windows] for window in range(windows)]
    return _decoding(lambda chunk: imagecodecs.blosc_decode(chunk[0], numthreads=1), shares)


def entropy_decoding(paths, folder):
    """Grey at one eighth of the size leaves little but the Huffman decoding of the whole file."""
    import simplejpeg

    files = [[Path(path).read_bytes()] for path in paths()]
    return _decoding(lambda data: simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1), files)


def _decoding(decode, samples):
    random.shuffle(samples)
    samples = itertools.cycle(samples)

    def work():
        for piece in next(samples):
            decode(piece)
        return 1

    return work


def _chunks(dataset):
    """(stored bytes, decoded size) pairs."""
    corners, size = [], np.prod(dataset.chunks).item() * dataset.dtype.itemsize
    dataset.id.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
    return [(dataset.id.read_direct_chunk(corner)[1], size) for corner in corners]


def _inflating(samples):
    import deflate

    return _decoding(lambda chunk: deflate.zlib_decompress(*chunk), samples)
