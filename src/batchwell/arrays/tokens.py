"""A dataset whose samples are windows of files of tokens."""

from __future__ import annotations

import numbers
import os
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from batchwell.arrays.npy import ZIP_MAGIC, Header, header_of, heads_of, is_npy
from batchwell.arrays.series import Series
from batchwell.arrays.stored_array import Array, StoredArray
from batchwell.base.blocks import Blocks
from batchwell.base.errors import DataError
from batchwell.base.source import BatchRequest, Source
from batchwell.memory.flat_arrays import checked_index
from batchwell.storage.byte_ranges import Offsets
from batchwell.storage.file_version import FileVersion
from batchwell.storage.paths import AnyPath, expand_paths, files_named
from batchwell.storage.read_ahead import Ranges
from batchwell.storage.url import StorageOptions

# Raw tokens have no mark of their own, so any file would pass for them.
_NOT_TOKENS = {
    **dict.fromkeys([".gz", ".zst", ".xz", ".bz2"], "compressed: unpack it first"),
    **dict.fromkeys([".idx", ".index"], "an index: give only the files of tokens"),
    **dict.fromkeys([".txt", ".json", ".jsonl", ".csv"], "text: give only the files of tokens"),
    **dict.fromkeys([".arrow", ".parquet", ".safetensors", ".h5", ".pkl"], "of another format"),
}
_LLM_C_HEADER = struct.Struct("<iii1012x")  # magic, version, count of tokens
_LLM_C_WIDTHS = {
    (20240520, 1): (2, 4),
    (20240801, 7): (4,),
}  # by magic and version: the bytes a token may have


class Tokens(Source):
    """Each sample is `length` tokens in a row, as int64. A window never leaves its file.

    Args:
        paths: a path, a glob pattern (its matches are sorted) or a list of those. Each is a file of raw
            integers, an .npy file or one of llm.c's. They may be URLs, opened with `storage_options`.
        length: the tokens in a sample. For inputs and targets of 1,024, take 1,025.
        dtype: the type of raw files, such as "uint16". The other two tell their own.
        stride: the tokens from the start of one window to that of the next. None: `length`.
        offset: the bytes to pass over at the start of each raw file.
    """

    def __init__(
        self,
        paths: AnyPath | Iterable[AnyPath],
        length: int,
        dtype: Any = None,
        stride: int | None = None,
        offset: int = 0,
        *,
        storage_options: StorageOptions | None = None,
    ) -> None:
        self.length = _whole_number("length", length, least=1)
        self.stride = _whole_number("stride", length if stride is None else stride, least=1)
        offset, dtype = _whole_number("offset", offset, least=0), _integer_type(dtype)
        self.paths = expand_paths(paths, storage_options)
        files = [
            (version, _tokens_in(version, head, dtype, offset)) for version, head in heads_of(self.paths)
        ]
        self._series = Series([self._windows_in(*each) for each in files])
        if not len(self._series):
            version, header = max(files, key=lambda each: each[1].shape)
            raise DataError(
                f"no file has a window of {length:,} tokens: the longest, {version.path}, "
                f"has {header.shape[0]:,}"
            )

    def __len__(self) -> int:
        return len(self._series)

    def __getitem__(self, index: int) -> Any:
        array, window = self._series.locate(checked_index(index, len(self)))
        return self._transformed(array.read(np.array([window]))[0].astype(np.int64))

    def __repr__(self) -> str:
        return f"<batchwell.arrays.Tokens of {len(self):,} windows in {files_named(self.paths)}>"

    def read_batch(self, request: BatchRequest) -> torch.Tensor | None:
        """All windows in one read."""
        if self.transform is not None or not len(request.indices):
            return None
        out: Array = request.empty((len(request.indices), self.length), np.int64)
        self._series.fill(request.indices, out)
        return torch.from_numpy(out)

    def sample_name(self, index: int) -> str:
        """The file, and the place of the window's first token in it."""
        array, window = self._series.locate(checked_index(index, len(self)))
        return f"{array.file.path}, token {window * self.stride}"

    def stored_blocks(self) -> Blocks:
        """Runs of each file."""
        arrays = self._series.arrays
        return Blocks([array.count for array in arrays], 1, [array.step for array in arrays])

    def expect(self, indices: Offsets) -> list[Ranges]:
        """The bytes of each window."""
        return self._series.ranges(indices)

    @property
    def is_remote(self) -> bool:
        """Whether any file lies behind a URL."""
        return self._series.is_remote

    def _windows_in(self, version: FileVersion, header: Header) -> StoredArray:
        count = max((header.shape[0] - self.length) // self.stride + 1, 0)
        step = self.stride * header.dtype.itemsize
        return StoredArray(version, header.dtype, (self.length,), count, header.offset, step)


def _tokens_in(version: FileVersion, head: bytes, dtype: np.dtype[Any] | None, offset: int) -> Header:
    """The file as an array of one axis."""
    if len(head) >= _LLM_C_HEADER.size and _LLM_C_HEADER.unpack_from(head)[:2] in _LLM_C_WIDTHS:
        return _llm_c_tokens_in(version, head, dtype, offset)
    if not is_npy(head):
        return _raw_tokens_in(version, head, dtype, offset)
    path, header = version.path, header_of(version, head)
    if header.dtype.kind not in "iu":
        raise DataError(f"{path}: tokens are integers, but it holds {header.dtype}")
    if dtype is not None and dtype.name != header.dtype.name:
        raise DataError(f"{path}: dtype is {dtype}, but the file's header says {header.dtype}")
    if offset:
        raise DataError(f"{path}: offset is for raw files. An .npy file tells where its values start.")
    if header.is_fortran and len(header.shape) > 1:
        raise DataError(f"{path}: in Fortran order a row's tokens do not lie together. Use arrays.Rows.")
    return header._replace(shape=(int(np.prod(header.shape, dtype=np.int64)),))


def _llm_c_tokens_in(version: FileVersion, head: bytes, dtype: np.dtype[Any] | None, offset: int) -> Header:
    magic, format_version, count = _LLM_C_HEADER.unpack_from(head)
    path, start = version.path, _LLM_C_HEADER.size
    widths = [
        width for width in _LLM_C_WIDTHS[magic, format_version] if start + width * count == version.size
    ]
    if not widths:
        raise DataError(
            f"{path}: the file is truncated or damaged: its llm.c header counts {count:,} tokens, "
            f"but {version.size - start:,} bytes follow"
        )
    stored = np.dtype(f"<u{widths[0]}")
    if dtype is not None and dtype.itemsize != stored.itemsize:
        raise DataError(f"{path}: dtype is {dtype}, but the file's llm.c header says {stored}")
    if offset not in (0, start):
        raise DataError(f"{path}: offset is {offset:,}, but the file's llm.c header has {start:,} bytes")
    return Header(stored, (count,), False, start)


def _raw_tokens_in(version: FileVersion, head: bytes, dtype: np.dtype[Any] | None, offset: int) -> Header:
    path, size = version.path, version.size
    if not offset and (what := _what_else(version, head)):
        raise DataError(f"{path}: this file is {what}")
    if dtype is None:
        raise DataError(f'{path}: a raw file does not tell its type. Pass it, for example dtype="uint16".')
    if offset > size:
        raise DataError(f"{path}: offset is {offset:,}, but the file has {size:,} bytes")
    count, rest = divmod(size - offset, dtype.itemsize)
    if rest:
        raise DataError(
            f"{path}: {size - offset:,} bytes are not a whole number of {dtype}. The file is truncated, or "
            "dtype or offset is wrong."
        )
    return Header(dtype, (count,), False, offset)


def _what_else(version: FileVersion, head: bytes) -> str | None:
    """What the file is, if it is plainly not tokens from its first byte on."""
    if head.startswith(ZIP_MAGIC):
        return "a zip archive, as numpy.savez and torch.save write: save the tokens with numpy.save"
    return _NOT_TOKENS.get(os.path.splitext(version.path)[1].lower())


def _integer_type(dtype: Any) -> np.dtype[Any] | None:
    """NumPy's or torch's, as NumPy's."""
    if dtype is None:
        return None
    if isinstance(dtype, torch.dtype):
        dtype = str(dtype).removeprefix("torch.")
    integers: np.dtype[Any] = np.dtype(dtype)
    if integers.kind not in "iu":
        raise TypeError(
            f"dtype is the type of the stored tokens, so it must be one of integers, not {integers}"
        )
    return integers


def _whole_number(name: str, value: Any, least: int) -> int:
    if (
        not isinstance(value, numbers.Integral)
        or isinstance(value, bool)
        or not least <= int(value) < 1 << 56
    ):
        raise ValueError(f"{name} must be an int from {least} up, not {value!r}")
    return int(value)
