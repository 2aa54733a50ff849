"""What the stand-ins for h5py's groups and datasets have in common: a name, a file and attributes."""

from __future__ import annotations

import operator
import posixpath
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from batchwell.base.shared_file import is_spawning
from batchwell.hdf5.files import opened
from batchwell.hdf5.library import blaming

if TYPE_CHECKING:
    from batchwell.hdf5.file import File


class Node:
    """Holds no handle, only a name: so it can be forked, pickled and shared among threads."""

    _stands_for: ClassVar[type]
    _borrowed: ClassVar[frozenset[str]]
    """Facts that the h5py object gives as they are."""

    def __init__(self, file: File, name: str) -> None:
        self._file = file
        self.name = name

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Code that walks a file tells its objects apart by `isinstance(item, h5py.Dataset)`.
        # A pickler must not mistake it for one of h5py's, and hand the worker the real thing.
        return type(self) if is_spawning() else self._stands_for

    @property
    def file(self) -> File:
        return self._file

    @property
    def parent(self) -> Any:
        return self.file[posixpath.dirname(self.name)]

    @property
    def attrs(self) -> Attributes:
        return Attributes(self)

    def __getattr__(self, name: str) -> Any:
        if name not in self._borrowed:
            raise AttributeError(f"batchwell's read-only {type(self).__name__} has no attribute {name!r}")
        return getattr(self._h5(), name)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError(f"{self.file.filename} is read-only; write with h5py.File")

    def __bool__(self) -> bool:
        return not self.file.closed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and (other.file.version, other.name) == (self.file.version, self.name)

    def __hash__(self) -> int:
        return hash((self.file.version, self.name))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.file.closed:  # a leftover in some dataset: it must travel, and say so if it is used
            return self.file.__reduce__()
        return operator.getitem, (self.file, self.name)

    def _h5(self) -> Any:
        self.file.require_open()
        self.file.version.check(self.name)
        return opened(self.file.version).find(self.name)


class Attributes(Mapping[str, Any]):
    def __init__(self, node: Node) -> None:
        self._node = node

    def __getitem__(self, name: str) -> Any:
        attributes = self._node._h5().attrs
        with blaming(self._node.file.filename, f"attribute {name} of {self._node.name}"):
            if name in attributes:
                return attributes[name]
        raise KeyError(f"{self._node.name} in {self._node.file.filename} has no attribute {name!r}")

    def __iter__(self) -> Iterator[str]:
        attributes = self._node._h5().attrs
        with blaming(self._node.file.filename, f"attributes of {self._node.name}"):
            return iter(list(attributes))

    def __len__(self) -> int:
        return len(self._node._h5().attrs)

    def __repr__(self) -> str:
        return f"<attributes of {self._node.name!r}: {', '.join(self)}>"
