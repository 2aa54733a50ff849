"""What a file really is, when it is not of the format that was asked for."""

from __future__ import annotations

_COMPRESSED = (
    "it is compressed with {}, so it can only be read from start to end. Unpack it once with `{} FILE`"
)
_EXPLANATIONS = {
    b"\x1f\x8b": _COMPRESSED.format("gzip", "gunzip"),
    b"BZh": _COMPRESSED.format("bzip2", "bunzip2"),
    b"\xfd7zXZ\0": _COMPRESSED.format("xz", "unxz"),
    b"\x28\xb5\x2f\xfd": _COMPRESSED.format("zstd", "unzstd"),
    b"\x04\x22\x4d\x18": _COMPRESSED.format("lz4", "unlz4"),
    b"PK\x03\x04": "it is a zip archive",
    b"version https://git-lfs": "it is a pointer of Git LFS. Fetch the file itself with `git lfs pull`",
    b"<!DOCTYPE": "it is a web page, such as a failed download leaves",
    b"<!doctype": "it is a web page, such as a failed download leaves",
    b"ARROW1": "it is in Arrow's own file format",
}


def explanation_of(start: bytes) -> str | None:
    """Why a file that starts with these bytes cannot be read, if they tell."""
    if not start:
        return "it is empty, 0 bytes"
    return next((text for signature, text in _EXPLANATIONS.items() if start.startswith(signature)), None)
