"""A recipe pickled once, so that every spawned worker and every replacement sees the same dataset."""

from __future__ import annotations

import ast
import collections
import functools
import os
import pickle
import shutil
import sys
import types
from collections.abc import Callable
from multiprocessing import context, reduction
from multiprocessing.reduction import ForkingPickler
from typing import Any, BinaryIO

import cloudpickle
import numpy as np
import torch

from batchwell.libraries import torch_private
from batchwell.memory.mapping import Mapping
from batchwell.memory.shared_file import SharedFile
from batchwell.workers.processes.code_pickles import reduce_code
from batchwell.workers.processes.handles import reduce_handle
from batchwell.workers.processes.mapped_arrays import MappedArrays

_MOST_SHARED_TENSORS = 32  # each costs descriptors; further ones travel by value
_LEAST_OUT_OF_BAND = 1 << 16
_ALIGNMENT = 64


class Shipment:
    """A pickle in a shared file. It arrives in a worker as a `Delivery`.

    Arrays in it are mapped copy-on-write, so workers share them as they would under fork.
    """

    def __init__(self, content: Any) -> None:
        self._content = content
        self._fds: list[SharedFile] = []
        if sys.platform != "win32":
            stand_in: Any = self  # the reducers of locks, values and tensors ask for the starting process
            context.set_spawning_popen(stand_in)
            try:
                self._write()
            finally:
                context.set_spawning_popen(None)

    def duplicate_for_child(self, fd: int) -> int:
        """As multiprocessing's Popen has it: keeps a descriptor for the workers, and numbers it."""
        self._fds.append(SharedFile("shipped", os.dup(fd)))
        return len(self._fds) - 1

    @staticmethod
    def DupFd(number: int) -> _ShippedFd:
        """As multiprocessing's Popen has it."""
        return _ShippedFd(number)

    def __reduce__(self) -> tuple[Any, ...]:
        if sys.platform == "win32":
            self._write()  # handles can be duplicated only into a process that exists
        return Delivery, (self._file, self._spans, [reduction.DupFd(file.fd) for file in self._fds])

    def _write(self) -> None:
        """The pickle, then each large buffer. `_spans` gets the offset and size of each."""
        self._file = SharedFile("dataset")
        buffers: list[pickle.PickleBuffer] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _LEAST_OUT_OF_BAND:
                return True
            buffers.append(buffer)
            return False

        with open(self._file.fd, "wb", closefd=False) as stream:
            _SpawnPickler(stream, in_band).dump(self._content)
            self._spans = [(0, stream.tell())]
            for buffer in buffers:
                padding = -stream.tell() % _ALIGNMENT
                stream.write(bytes(padding))
                offset = stream.tell()
                size = stream.write(buffer.raw())
                self._spans.append((offset, size))


class Delivery:
    """A shipment in the worker, opened once the worker is able to report what goes wrong."""

    def __init__(self, file: SharedFile, spans: list[tuple[int, int]], fds: list[Any]) -> None:
        self._file, self._spans, self._fds = file, spans, fds

    def open(self) -> Any:
        """What was shipped."""
        _ShippedFd.received = [handle.detach() for handle in self._fds]
        last_offset, last_size = self._spans[-1]
        memory = Mapping(self._file.fd, last_offset + last_size, private=True)
        pickled, *buffers = (memory.bytes(*span).data for span in self._spans)
        return pickle.loads(pickled, buffers=buffers)


class _ShippedFd:
    """Stands for a descriptor in the pickle. Each worker receives its own."""

    received: list[int]

    def __init__(self, number: int) -> None:
        self._number = number

    def detach(self) -> int:
        return self.received[self._number]


class _SpawnPickler(cloudpickle.Pickler):
    """multiprocessing's and torch's reducers first; ours only for what those reject."""

    def __init__(self, stream: BinaryIO, in_band: Callable[[pickle.PickleBuffer], bool]) -> None:
        self._theirs = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
        self.dispatch_table = collections.ChainMap(
            self._theirs, {types.CodeType: reduce_code}, cloudpickle.Pickler.dispatch_table
        )
        super().__init__(stream, 5, in_band)
        self._shared_tensors = 0
        self._mapped = MappedArrays()

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, types.FunctionType | type):
            if _child_defines(item):
                return NotImplemented  # by name
            return super().reducer_override(item)
        if type(item) is torch.UntypedStorage and item.device.type == "cpu" and item.nbytes():
            return self._reduce_storage(item)
        if type(item) in self._theirs:
            return NotImplemented
        if type(item) in (np.memmap, np.ndarray):
            return self._mapped.reduce_array(item)
        return reduce_handle(item)

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        if not storage.is_shared():
            if (by_path := self._mapped.reduce_storage(storage)) is not NotImplemented:
                return by_path
            self._shared_tensors += 1
            if self._shared_tensors > _MOST_SHARED_TENSORS or not _dev_shm_has_room(storage.nbytes()):
                content = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
                return _storage_of, (content.numpy(),)
        if torch.multiprocessing.get_sharing_strategy() == "file_system":
            return torch_private.reduce_named_storage(storage)
        return NotImplemented


def _storage_of(content: Any) -> torch.UntypedStorage:
    return torch.from_numpy(content).untyped_storage()


def _dev_shm_has_room(size: int) -> bool:
    if sys.platform != "linux":
        return True
    return os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 2 * size


def _child_defines(item: Any) -> bool:
    """Whether importing the main script, as a spawned process does, defines `item` there too."""
    main: Any = sys.modules["__main__"]
    if getattr(item, "__module__", None) not in ("__main__", "__mp_main__"):
        return False
    path = getattr(main, "__file__", None) or ""
    if not os.path.isfile(path) or os.path.basename(path) in ("__main__.py", "ipython"):
        return False
    names = item.__qualname__.split(".")
    found = main
    for name in names:
        found = getattr(found, name, None)
    return found is item and names[0] not in _names_under_guard(path)


@functools.cache
def _names_under_guard(path: str) -> frozenset[str]:
    """What the script defines under `if __name__ == "__main__":`."""
    try:
        with open(path, "rb") as script:
            statements = ast.parse(script.read()).body
    except (SyntaxError, ValueError):  # compiled, so nothing can be told
        return frozenset()
    guards = (each for each in statements if isinstance(each, ast.If) and "__name__" in ast.dump(each.test))
    nodes = [node for guard in guards for node in ast.walk(guard)]
    defined = {node.name for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return frozenset(defined | assigned)
