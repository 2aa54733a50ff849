"""What PNG needs beyond Pillow: noticing missing rows, which it leaves black, and EXIF kept as text."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

_HEADER = struct.Struct(">16xIIBB")
_CHUNK = struct.Struct(">I4s")
_CHANNELS = {2: 3, 4: 2, 6: 4}  # by colour type; the others have one
_BEST_RATIO = 1032  # of deflate
_INFLATED_AT_ONCE = 1 << 12  # compressed bytes, so 4 MiB at most
_SHORT = "its data ends before its last row"


def require_one_header(data: bytes) -> None:
    """Pillow goes by the last one, and the checks here by the first chunk."""
    kinds = [kind for kind, _, _ in chunks(data)]
    if kinds[:1] != [b"IHDR"] or kinds.count(b"IHDR") > 1:
        raise ValueError("its header is not its first chunk, or comes again")


def require_enough_bytes(data: bytes) -> None:
    """Before decoding, so that a few bytes cannot claim gigabytes."""
    if len(data) * _BEST_RATIO < _size_of_rows(data):
        raise ValueError(_SHORT)


def require_all_rows(data: bytes, loaded: Any) -> None:
    """After decoding. Counting means inflating again, which a last row that is not blank makes needless."""
    last_row = loaded.crop((0, loaded.height - 1, loaded.width, loaded.height))
    if np.asarray(last_row).any() and not loaded.info.get("interlace"):
        return
    missing, stream = _size_of_rows(data), zlib.decompressobj()
    for piece in _compressed_pieces(data):
        missing -= len(stream.decompress(piece))
        if missing <= 0:
            return
    raise ValueError(_SHORT)


def exif_in_text(texts: dict[str, Any]) -> bytes:
    """The EXIF block that ImageMagick and GIMP keep in a text chunk: three lines of heading, then hex."""
    lines = texts.get("Raw profile type exif", "").split("\n")
    try:
        return bytes.fromhex("".join(lines[3:]))
    except ValueError:  # broken metadata does not make the picture bad
        return b""


def _size_of_rows(data: bytes) -> int:
    """Each row starts with the number of its filter. Interlacing adds a few more of those."""
    width, height, depth, colour_type = _HEADER.unpack_from(data)
    row_bits = width * depth * _CHANNELS.get(colour_type, 1)
    return int(height * (1 + (row_bits + 7) // 8))


def _compressed_pieces(data: bytes) -> Iterator[bytes]:
    for kind, start, stop in chunks(data):
        if kind == b"IDAT":
            for at in range(start, min(stop, len(data)), _INFLATED_AT_ONCE):
                yield data[at : min(at + _INFLATED_AT_ONCE, stop)]


def chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The kind of each, and where its content starts and stops. Anything may follow the last."""
    position, kind = 8, b""
    while kind != b"IEND" and position + _CHUNK.size <= len(data):
        size, kind = _CHUNK.unpack_from(data, position)
        start, stop = position + _CHUNK.size, position + _CHUNK.size + size
        yield kind, start, stop
        position = stop + 4  # past the checksum
