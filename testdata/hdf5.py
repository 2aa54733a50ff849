"""HDF5 files for tests and benchmarks."""

import ctypes
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

from testdata import third_party

CODECS = {
    "none": {},
    "gzip": {"compression": "gzip"},
    "gzip+shuffle": {"compression": "gzip", "shuffle": True},
    "gzip+shuffle+fletcher32": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "fletcher32": {"fletcher32": True},
    "shuffle": {"shuffle": True},
    "lzf": {"compression": "lzf"},
    "lzf+shuffle": {"compression": "lzf", "shuffle": True},
    "blosc-lz4": dict(hdf5plugin.Blosc("lz4")),
    "blosc-zstd-bitshuffle": dict(hdf5plugin.Blosc("zstd", 1, hdf5plugin.Blosc.BITSHUFFLE)),
    "blosc-snappy": dict(hdf5plugin.Blosc("snappy")),
    "blosc2": dict(hdf5plugin.Blosc2("zstd")),
    "blosc2-bitshuffle": dict(hdf5plugin.Blosc2("lz4", 5, hdf5plugin.Blosc2.BITSHUFFLE)),
    "zstd": dict(hdf5plugin.Zstd()),
    "lz4": dict(hdf5plugin.LZ4()),
    "lz4-blocks": dict(hdf5plugin.LZ4(nbytes=64)),
}
ONLY_THROUGH_H5PY = {"bzip2": dict(hdf5plugin.BZip2()), "bitshuffle": dict(hdf5plugin.Bitshuffle())}


def write(path, datasets, file_options=None, **options):
    """A file with `datasets`, a dict of names and arrays, each made with the same `options`."""
    with h5py.File(path, "w", **(file_options or {})) as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **options)
    return path


def numbers(shape, dtype="f4", seed=0):
    """Values that differ from place to place, and still compress."""
    values = np.random.default_rng(seed).integers(0, 100, shape)
    return np.asarray(values % 2 if np.dtype(dtype) == bool else values).astype(dtype)


def third_party_files():
    folder = third_party("hdf5")
    return sorted(folder.glob("*.hdf5*")) if folder else []


def datasets_in(file):
    """The names of all datasets in an h5py file."""
    names = []
    file.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
    return names


def damage_chunk(path, name, number=0):
    """Overwrite the middle of a stored chunk."""
    with h5py.File(path, "r") as file:
        chunk = file[name].id.get_chunk_info(number)
    with open(path, "r+b") as file:
        file.seek(chunk.byte_offset + chunk.size // 2)
        spoiled = bytes(byte ^ 0x5A for byte in file.read(min(8, chunk.size // 2)))
        file.seek(chunk.byte_offset + chunk.size // 2)
        file.write(spoiled)


def write_with_raw_edge_chunks(path, values, chunks):
    """Use HDF5's "don't filter partial chunks" option, which h5py lacks. False if it is out of reach."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk(chunks)
    properties.set_shuffle()
    properties.set_deflate(4)
    library = ctypes.CDLL(h5py.h5p.__file__)  # symbols are also looked up in what it links to
    if not hasattr(library, "H5Pset_chunk_opts"):
        return False
    library.H5Pset_chunk_opts(ctypes.c_int64(properties.id), ctypes.c_uint(2))
    with h5py.File(path, "w", libver="latest") as file:
        kind, space = h5py.h5t.py_create(values.dtype), h5py.h5s.create_simple(values.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"data", kind, space, properties))[...] = values
    return True


def write_virtual(path, sources, shape, dtype="f4"):
    """A virtual dataset "data" that stacks the "data" of each source, all of one `shape`."""
    layout = h5py.VirtualLayout((len(sources) * shape[0], *shape[1:]), dtype)
    for number, source in enumerate(sources):
        layout[number * shape[0] : (number + 1) * shape[0]] = h5py.VirtualSource(str(source), "data", shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("data", layout, fillvalue=-1)
    return path


def photo_patches(count, side=64):
    """Square crops of real photographs: `count` x 3 x side x side, uint8."""
    from PIL import Image

    paths = sorted(Path(third_party("photos")).glob("*.JPEG"))
    photos = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    photos = [photo for photo in photos if min(photo.shape[:2]) >= side]
    random, patches = np.random.default_rng(0), np.empty((count, 3, side, side), np.uint8)
    for number in range(count):
        photo = photos[number % len(photos)]
        top, left = (random.integers(extent - side + 1) for extent in photo.shape[:2])
        patches[number] = photo[top : top + side, left : left + side].transpose(2, 0, 1)
    return patches
