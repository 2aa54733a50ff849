"""The records of an LMDB as a dataset."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.base.blocks import Blocks
from batchwell.base.errors import DataError
from batchwell.base.scope import transforming
from batchwell.lists.listing import read_list
from batchwell.lists.names import Store
from batchwell.lists.options import Columns, ListOptions
from batchwell.lmdb.data_file import DataFile
from batchwell.lmdb.layouts import AS_GIVEN, MISSING, Index, index_keys, index_samples
from batchwell.lmdb.tree import Tree
from batchwell.memory.flat_arrays import StringTable, packed
from batchwell.storage.by_field import Transform, by_field
from batchwell.storage.contents import remote_content
from batchwell.storage.encoded import Encoded, EncodedSource
from batchwell.storage.paths import resolved
from batchwell.storage.read_ahead import Ranges
from batchwell.storage.url import StorageOptions, Url, as_url

_KEYS_AT_ONCE = 1 << 16


class Records(EncodedSource):
    """Each record's bytes, or `decode(bytes)`. `path` is an LMDB's folder or its single file.

    `keys` chooses and orders the records: keys as bytes or text, or the path of a list file, whose labels
    make each sample a (record, label) pair. By default every record but the metadata of the common
    layouts is a sample. `database` names a database within the file. `classes`, `columns`, `encoding`,
    `delimiter` and `header` describe the list file, as in `images.List`. Both files may be URLs, which
    `storage_options` give access to. `transform` may be a dict, with one for some fields of what `decode`
    gives. `target_transform` is applied to each label.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        keys: Iterable[bytes | str] | str | os.PathLike[str] | None = None,
        decode: Callable[[bytes], Any] | None = None,
        transform: Transform | None = None,
        *,
        target_transform: Callable[[Any], Any] | None = None,
        database: bytes | str | None = None,
        classes: Iterable[str] | None = None,
        columns: Columns | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        header: bool | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        if decode is not None and not callable(decode):
            raise TypeError(f"decode must be callable, not {type(decode).__name__}")
        if decode is None and isinstance(transform, Mapping):
            raise TypeError("a transform for each field needs a decode= that gives the fields of a record")
        if isinstance(keys, set | frozenset):
            raise TypeError("keys is a set, whose order differs from process to process: pass sorted(keys)")
        list_options = ListOptions(classes, columns, encoding, delimiter, header)
        if not isinstance(keys, str | os.PathLike):
            list_options.refuse_any("describes a list file, but keys= is not one")
        self.path = resolved(path, storage_options)
        self.decode = decode
        self.class_to_idx = labels = None
        file = DataFile(self.path)
        self._tree = Tree(file, None if database is None else _as_key(database))
        self._index: Index | None = None
        if keys is None:
            self._index = index_samples(self._tree)
            self._keys = self._index.keys
        elif isinstance(keys, str | os.PathLike):
            self._confirm_whole()
            list_file = as_url(keys, storage_options) or os.path.expanduser(keys)
            listing = read_list(
                list_file, Store(_as_key, self._holds), list_options, remote_content(list_file)
            )
            self._keys, labels, self.class_to_idx = listing.names, listing.labels, listing.class_to_idx
        else:
            self._confirm_whole()
            self._keys = StringTable([packed(block) for block in _key_blocks(keys)])
        if self._index is None and self.is_remote:  # a search for each key would wait for page after page
            self._index = index_keys(self._tree, self._keys)
        self.classes = None if self.class_to_idx is None else list(self.class_to_idx)
        file.confirm_unchanged()
        super().__init__(len(self._keys), labels, by_field(transform), target_transform)

    def __repr__(self) -> str:
        return f"<batchwell.lmdb.Records of {len(self):,} records in {self.path}>"

    def key(self, index: int) -> bytes:
        """The key of a sample."""
        return self._keys[index]

    def read(self, key: bytes | str) -> bytes:
        """The stored bytes under any key, a sample's or not. Raises KeyError if there is none."""
        place = self._tree.find(_as_key(key))
        if place is None:
            self._tree.file.confirm_unchanged()  # a writer may be why it was not found
            raise KeyError(key)
        value = self._tree.file.read_value(*place)
        self._tree.file.confirm_unchanged()
        return value

    def sample_name(self, index: int) -> str:
        """The database and the sample's key."""
        return f"{self.path}, key {repr(self._keys[index])[1:]}"

    def stored_blocks(self) -> Blocks:
        """Runs of the file. Records that `keys` chose are found only when read, so they stay apart."""
        if self._index is None or self._index.layout == AS_GIVEN:
            return Blocks.apart(len(self))
        return Blocks.of_records(self._index.sizes.values, self._index.offsets.values)

    def expect(self, indices: npt.NDArray[np.int64]) -> list[Ranges]:
        """Each record's value, where its place is known."""
        if self._index is None:
            return []
        indices = indices[self._index.offsets.values[indices] != MISSING]
        offsets, sizes = self._index.offsets.values[indices], self._index.sizes.values[indices]
        headers = self._tree.file.header_before(offsets)
        return [Ranges(self._tree.file.identity, offsets - headers, headers + sizes)]

    @property
    def is_remote(self) -> bool:
        """Whether the database lies behind a URL."""
        return isinstance(self.path, Url)

    @property
    def layout(self) -> str:
        """How the samples were chosen, in words."""
        if self._index is None:
            return AS_GIVEN
        return self._index.layout

    @property
    def runs_user_code(self) -> bool:
        """Whether `decode` or `transform` is the user's own."""
        return self.decode is not None or super().runs_user_code

    def _hands_over_encoded(self) -> bool:
        return self.decode is None and super()._hands_over_encoded()

    def _decoded(self, index: int) -> Any:
        sample = self._value(index)
        try:
            if self.decode is not None:
                with transforming():
                    sample = self.decode(sample)
            return self._transformed(sample)
        except DataError as error:  # a decoder that got only bytes could not say whose they were
            cause = str(error).removeprefix(f"{Encoded.name}: ")
            raise DataError(f"{self.sample_name(index)}: {cause}") from error

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        indexed_at = vars(self).pop("_indexed_at", None)  # from the first release
        if indexed_at is not None and not self._tree.file.adopt_present_file(indexed_at):
            self._index = None  # the values may have moved, so each is looked up by its key

    def _read(self, index: int) -> Encoded:
        data = Encoded(self._value(index))
        data.name = self.sample_name(index)
        return data

    def _value(self, index: int) -> bytes:
        try:
            if self._index is None:
                return self.read(self._keys[index])
            offset = self._index.offsets.values.item(index)
            if offset == MISSING:
                raise KeyError(index)
            value = self._tree.file.read_value(offset, self._index.sizes.values.item(index))
            self._tree.file.confirm_unchanged()
        except KeyError:
            raise DataError(f"{self.sample_name(index)}: there is no such record") from None
        except DataError as error:
            raise type(error)(f"{error} (reading key {repr(self._keys[index])[1:]})") from None
        return value

    def _holds(self, key: str) -> bool:
        return self._tree.find(_as_key(key)) is not None

    def _confirm_whole(self) -> None:
        file = self._tree.file
        # LMDB may leave free pages at the end unwritten, so only a scan can tell if a short file lacks any.
        if file.size < (file.last_page + 1) * file.page_size:
            for _ in self._tree.scan():
                pass


def _key_blocks(keys: Iterable[bytes | str]) -> Iterator[list[bytes]]:
    remaining = map(_as_key, keys)
    while block := list(itertools.islice(remaining, _KEYS_AT_ONCE)):
        yield block


def _as_key(key: bytes | str) -> bytes:
    if isinstance(key, bytes):
        return key
    if isinstance(key, str):
        return key.encode("utf-8", "surrogateescape")
    raise TypeError(f"a key is bytes or text, not {type(key).__name__}")
