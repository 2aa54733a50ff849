"""Undoing HDF5's filters outside HDF5. No decoder writes more than the size that it is given."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from batchwell.hdf5.library import h5py

Buffer = Any  # bytes, a bytearray or a one-dimensional uint8 array
SHUFFLE, FLETCHER32 = 2, 3


class CorruptChunk(Exception):
    """The stored bytes are not what the filters wrote."""


class LeaveToHDF5(Exception):
    """A variant of the format that only HDF5's own filter reads."""


@dataclass(frozen=True, slots=True)
class Filter:
    """One step of a dataset's pipeline, by the number under which it is registered."""

    id: int
    parameters: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        """As users know it."""
        if self.id not in _KNOWN:
            return f"filter {self.id}"
        return _KNOWN[self.id].name


class _Decoder(NamedTuple):
    """How one compressor is undone without HDF5."""

    undo: Callable[[ModuleType, Buffer, int, int], Buffer]
    """Takes the library, the stored bytes, the plain size and the size of an item."""
    library: str


class _KnownFilter(NamedTuple):
    """What a message calls a filter, and the package that brings it."""

    name: str
    comes_with: str


def can_decode(filters: Sequence[Filter], itemsize: int) -> bool:
    """Whether `decoder` understands this pipeline: shuffle, one compressor and a checksum, in that order."""
    ids = [each.id for each in filters]
    if not all(each in _DECODERS and _installed(_DECODERS[each].library) for each in ids):
        return False
    if ids[:1] == [SHUFFLE]:
        if filters[0].parameters != (itemsize,):
            return False
        del ids[0]
    if ids[-1:] == [FLETCHER32]:
        del ids[-1]
    return len(ids) <= 1 and SHUFFLE not in ids and FLETCHER32 not in ids


def decoder(filters: Sequence[Filter], size: int, itemsize: int) -> Callable[[bytes, int], Buffer]:
    """A function from a chunk's stored bytes and its mask of skipped filters to its `size` plain bytes."""
    steps = [
        (1 << place, _DECODERS[each.id].undo, _library(_DECODERS[each.id].library), each.name)
        for place, each in reversed(list(enumerate(filters)))
    ]

    def decode(data: Buffer, skipped: int) -> Buffer:
        for bit, undo, library, name in steps:
            if not skipped & bit:
                try:
                    data = undo(library, data, size, itemsize)
                except (CorruptChunk, LeaveToHDF5, MemoryError):
                    raise
                except Exception as error:  # each library has its own classes
                    raise CorruptChunk(
                        f"its {name} data is damaged, or inflates past the declared {size} bytes ({error})"
                    ) from error
        if len(data) != size:
            raise CorruptChunk(f"it holds {len(data)} bytes in place of the declared {size}")
        return data

    return decode


def installed_libraries() -> list[str]:
    """Those of the decoders' libraries that can be imported."""
    return sorted({library for _, library in _DECODERS.values() if _installed(library)})


def missing_filter(filters: Sequence[Filter]) -> str | None:
    """What to tell the user if HDF5 lacks one of these filters."""
    for each in filters:
        if not h5py.h5z.filter_avail(each.id):
            if each.id not in _KNOWN:
                return f"needs HDF5 filter {each.id}, which no known package provides; set HDF5_PLUGIN_PATH"
            return f"needs HDF5 filter {each.id} ({each.name}), which comes with {_KNOWN[each.id].comes_with}"
    return None


def _inflate(deflate: ModuleType, data: Buffer, size: int, itemsize: int) -> Buffer:
    return deflate.zlib_decompress(data, size)


def _unshuffle(_: ModuleType, data: Buffer, size: int, itemsize: int) -> Buffer:
    if itemsize == 1 or len(data) != size:
        return data
    planes = np.frombuffer(data, np.uint8).reshape(itemsize, -1)
    items = np.empty((size // itemsize, itemsize), np.uint8)
    for place, plane in enumerate(planes):  # several times faster than one transposing copy
        items[:, place] = plane
    return items.reshape(-1)


def _check_fletcher32(codecs: ModuleType, data: Buffer, size: int, itemsize: int) -> Buffer:
    if len(data) <= 4:
        raise CorruptChunk("it is too short to hold its fletcher32 checksum")
    body, stored = memoryview(data)[:-4], bytes(data[-4:])
    expected = struct.pack("<I", codecs.h5checksum_fletcher32(body))
    # HDF5 before 1.6.3 wrote the bytes of each half the other way round, and still reads that.
    if stored != expected and stored != expected[1::-1] + expected[:1:-1]:
        raise CorruptChunk("its fletcher32 checksum does not match")
    return body


def _unlzf(codecs: ModuleType, data: Buffer, size: int, itemsize: int) -> Buffer:
    return codecs.lzf_decode(data, out=size)


def _unzstd(codecs: ModuleType, data: Buffer, size: int, itemsize: int) -> Buffer:
    return codecs.zstd_decode(data, out=size)


def _unlz4(codecs: ModuleType, data: Buffer, size: int, itemsize: int) -> Buffer:
    total, block = struct.unpack_from(">QI", data)
    _expect_size(total, size)
    view, at, blocks = memoryview(data), 12, []
    for start in range(0, size, block):
        wanted = min(block, size - start)
        (length,) = struct.unpack_from(">I", data, at)
        stored = view[at + 4 : at + 4 + length]
        at += 4 + length
        if length == wanted:  # it did not compress
            blocks.append(stored)
        else:
            blocks.append(codecs.lz4_decode(stored, out=wanted))
    return blocks[0] if len(blocks) == 1 else b"".join(blocks)


def _unblosc(codecs: ModuleType, data: Buffer, size: int, itemsize: int) -> Buffer:
    flags, plain, stored = struct.unpack_from("<2xBxI4xI", data)
    _expect_size(plain, size)
    if not 16 <= stored <= len(data):
        raise CorruptChunk(f"its Blosc header declares {stored} stored bytes, of {len(data)}")
    if flags >> 5 == 2:  # Snappy, which c-blosc2 dropped
        raise LeaveToHDF5
    return codecs.blosc2_decode(memoryview(data)[:stored], numthreads=1)


def _unblosc2(codecs: ModuleType, data: Buffer, size: int, itemsize: int) -> Buffer:
    """A frame around one Blosc buffer. From rank 2 on, the buffer holds the chunk as padded blocks."""
    if bytes(data[2:9]) != b"b2frame":
        raise CorruptChunk("it is not a Blosc2 frame")
    header, plain, stored, piece = struct.unpack_from(">11xI15xQxQ11xI", data)
    shapes = _b2nd_shapes(bytes(data[:header]))
    if shapes is None:
        _expect_size(plain, size)
    else:
        shape, padded_shape, block = shapes
        _expect_size(math.prod(shape) * itemsize, size)
        grid = [-(-extent // side) for extent, side in zip(padded_shape, block, strict=True)]
        if plain > size << len(shape):
            _expect_size(plain, size)
    if piece != plain or stored <= 32:  # several pieces, or one that is all zeros and has no bytes
        raise LeaveToHDF5
    codec, filters = data[header + 2] >> 5, data[header + 16 : header + 22]
    if codec > 4 or max(filters) > 4:  # from a plugin
        raise LeaveToHDF5
    flat = _unblosc(codecs, memoryview(data)[header:], plain, itemsize)
    if shapes is None or (block[1:] == shape[1:] and plain == size):
        return flat
    rank = len(shape)
    blocks = np.frombuffer(flat, f"V{itemsize}").reshape(*grid, *block)
    whole = blocks.transpose([axis + half for axis in range(rank) for half in (0, rank)])
    whole = whole.reshape([count * side for count, side in zip(grid, block, strict=True)])
    return np.ascontiguousarray(whole[tuple(map(slice, shape))]).reshape(-1).view(np.uint8)


def _b2nd_shapes(header: bytes) -> list[tuple[int, ...]] | None:
    """The array, chunk and block shapes in a frame's `b2nd` layer: MessagePack, with fixed widths."""
    if (entry := header.find(b"\xa4b2nd\xd2")) < 0:
        return None
    at = struct.unpack_from(">I", header, entry + 6)[0] + 5
    version, rank = header[at + 1], header[at + 2]
    if version != 0 or rank > 8:
        raise LeaveToHDF5
    # Each shape is a marker, and then a marker and a number for each axis.
    layout = "".join("x" + number * rank for number in ("xQ", "xI", "xI"))
    sides = struct.unpack_from(">" + layout, header, at + 3)
    return [sides[:rank], sides[rank : 2 * rank], sides[2 * rank :]]


def _expect_size(claimed: int, size: int) -> None:
    if claimed != size:
        verb = "inflates past" if claimed > size else "falls short of"
        raise CorruptChunk(f"it {verb} the declared {size} bytes, to {claimed}")


@functools.cache
def _installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


_library = functools.cache(importlib.import_module)

_DECODERS = {
    1: _Decoder(_inflate, "deflate"),
    SHUFFLE: _Decoder(_unshuffle, "numpy"),
    FLETCHER32: _Decoder(_check_fletcher32, "imagecodecs"),
    32000: _Decoder(_unlzf, "imagecodecs"),
    32001: _Decoder(_unblosc, "imagecodecs"),
    32004: _Decoder(_unlz4, "imagecodecs"),
    32015: _Decoder(_unzstd, "imagecodecs"),
    32026: _Decoder(_unblosc2, "imagecodecs"),
}

_PLUGINS = "hdf5plugin: pip install hdf5plugin"
_KNOWN = {
    1: _KnownFilter("gzip", "h5py"),
    SHUFFLE: _KnownFilter("shuffle", "h5py"),
    FLETCHER32: _KnownFilter("fletcher32", "h5py"),
    4: _KnownFilter("szip", "builds of HDF5 that include libaec"),
    5: _KnownFilter("n-bit", "h5py"),
    6: _KnownFilter("scale-offset", "h5py"),
    305: _KnownFilter("LZO", "PyTables, when it is built with LZO"),
    307: _KnownFilter("bzip2", _PLUGINS),
    32000: _KnownFilter("lzf", "h5py"),
    32001: _KnownFilter("blosc", _PLUGINS),
    32004: _KnownFilter("lz4", _PLUGINS),
    32008: _KnownFilter("bitshuffle", _PLUGINS),
    32013: _KnownFilter("zfp", _PLUGINS),
    32015: _KnownFilter("zstd", _PLUGINS),
    32017: _KnownFilter("sz", _PLUGINS),
    32018: _KnownFilter("fcidecomp", _PLUGINS),
    32020: _KnownFilter("vbz", "vbz-h5py-plugin: pip install vbz-h5py-plugin"),
    32024: _KnownFilter("sz3", _PLUGINS),
    32026: _KnownFilter("blosc2", _PLUGINS),
    32028: _KnownFilter("sperr", _PLUGINS),
}
