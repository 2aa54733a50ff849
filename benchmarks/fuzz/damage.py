"""Ways to damage bytes and plain values, and to hide the damage from a checksum."""

import copy
import struct
import zlib

import numpy as np

_ODD_BYTES = [bytes([byte]) for byte in b'\0\1\x7f\x80\xff79- \n",\t/']
_ODD_NUMBERS = [-1, 0, 1, 3, 2**31, 2**40, 2**62, 2**70, 0.5, float("nan"), float("inf"), True]
_ODD_VALUES = [*_ODD_NUMBERS, None, "", "x", [], [[5, 1]], [0] * 9, {}]


def damaged(data, draws):
    """With a few bytes changed, and now and then with a part repeated or cut off."""
    data = changed(data, draws)
    at = draws.randrange(len(data))
    return draws.choice([data] * 8 + [data[:at], data[:at] + data[at // 2 :]])


def changed(data, draws, places=None):
    """As long as before. Changes start at or just after `places`, by default all that is not padding."""
    if places is None:
        places = np.flatnonzero(np.frombuffer(data, np.uint8))
    result = bytearray(data)
    for _ in range(draws.choice([1, 1, 1, 2, 4, 16])):
        at = min(places[draws.randrange(len(places))] + draws.choice([0, 0, 1, 2]), len(data) - 1)
        length = draws.choice([1, 1, 1, 2, 4, 8])
        flipped = bytes([data[at] ^ 1 << draws.randrange(8)])
        new = draws.choice([draws.randbytes(length), draws.choice(_ODD_BYTES) * length, flipped])
        result[at : at + len(new)] = new
    return bytes(result[: len(data)])


def with_an_odd_value(value, draws):
    """A copy of nested dicts and lists in which one part, at any depth, is changed or missing."""
    return _changed_at(value, draws.choice(list(_paths_in(value))), draws)


def with_tar_checksums(shard):
    """Or nearly every change to a header would stop at its checksum."""
    blocks = [bytearray(shard[at : at + 512]) for at in range(0, len(shard), 512)]
    for block in blocks:
        if block[257:262] == b"ustar":
            block[148:156] = b" " * 8
            block[148:156] = b"%06o\0 " % sum(block)
    return b"".join(blocks)


def png_of(chunks):
    """From pairs of kind and content, each with the right length and checksum."""
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        for kind, content in chunks
    )


def _paths_in(value, path=()):
    yield path
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _paths_in(part, (*path, key))
    elif isinstance(value, list | tuple):
        for key, part in enumerate(value[:3]):  # or a long list would take nearly all cases
            yield from _paths_in(part, (*path, key))


def _changed_at(value, path, draws):
    if not path:
        return _instead_of(value, draws)
    result = copy.copy(value) if isinstance(value, dict) else list(value)
    if len(path) == 1 and draws.random() < 0.1:
        del result[path[0]]
    else:
        result[path[0]] = _changed_at(value[path[0]], path[1:], draws)
    return result


def _instead_of(value, draws):
    """Mostly of the same type, which gets past more checks."""
    if draws.random() < 0.7:
        if isinstance(value, int):
            return draws.choice([value - 1, value + 1, 2 * value, *_ODD_NUMBERS])
        if isinstance(value, str) and value.strip("\0"):
            return damaged(value.encode(), draws).decode("latin-1")
    return copy.deepcopy(draws.choice(_ODD_VALUES))
