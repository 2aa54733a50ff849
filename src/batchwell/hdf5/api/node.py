"""What the stand-ins for h5py's groups and datasets have in common: a name, a file and attributes."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from batchwell.hdf5.library import blaming, decoded
from batchwell.memory.shared_file import is_spawning
from batchwell.storage.file_version import FileVersion, opened

if TYPE_CHECKING:
    from batchwell.hdf5.api.stand_ins import File


class Node:
    """Holds no handle, only a name: so it can be forked, pickled and shared among threads."""

    _stands_for: ClassVar[type]
    _borrowed: ClassVar[frozenset[str]]
    """Facts that the h5py object gives as they are."""

    def __init__(self, file: File, name: str, home: FileVersion) -> None:
        """`name` leads from `file` to the object, which lies in `home`."""
        self._file, self._name, self._home = file, name, home

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Code that walks a file tells its objects apart by `isinstance(item, h5py.Dataset)`.
        # A pickler must not mistake it for one of h5py's, and hand the worker the real thing.
        return type(self) if is_spawning() else self._stands_for

    @property
    def file(self) -> File:
        """As in h5py, the file that holds this object: another one behind an external link."""
        return self._file._linked(self._home)

    @property
    def name(self) -> str:
        """Within `file`."""
        return self._name if self._home == self._file.version else decoded(self._h5().name)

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
        raise TypeError(f"{self._file.filename} is read-only; write with h5py.File")

    def __bool__(self) -> bool:
        return not self._file.closed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and (other._file.version, other._name) == (
            self._file.version,
            self._name,
        )

    def __hash__(self) -> int:
        return hash((self._file.version, self._name))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._file, self._name, self._home)

    def _h5(self) -> Any:
        self._file.require_open()
        self._file.version.check(self._name)
        if self._home != self._file.version:
            self._home.check(self._name)
        return opened(self._file.version).find(self._name)


class Attributes(Mapping[str, Any]):
    def __init__(self, node: Node) -> None:
        self._node = node

    def __getitem__(self, name: str) -> Any:
        attributes = self._node._h5().attrs
        with blaming(self._node._file.filename, f"attribute {name} of {self._node._name}"):
            if name in attributes:
                return attributes[name]
        raise KeyError(f"{self._node._name} in {self._node._file.filename} has no attribute {name!r}")

    def __iter__(self) -> Iterator[str]:
        attributes = self._node._h5().attrs
        with blaming(self._node._file.filename, f"attributes of {self._node._name}"):
            return iter(list(attributes))

    def __len__(self) -> int:
        return len(self._node._h5().attrs)

    def __repr__(self) -> str:
        return f"<attributes of {self._node._name!r}: {', '.join(self)}>"
