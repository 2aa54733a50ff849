"""Pickling a batch with its tensors and arrays out of band."""

from __future__ import annotations

import copyreg
import io
import pickle
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from batchwell.libraries import torch_private
from batchwell.transport.parcel import SMALL


class Memory(Protocol):
    """Where an unpickled batch finds its arrays."""

    def tensor(self, offset: int, size: int, dtype: torch.dtype, shape: Any, strides: Any) -> Any: ...
    def array(self, offset: int, size: int, dtype: Any, shape: Any) -> Any: ...


def dump_batch(batch: Any, place: Callable[[Any, int, int], int]) -> bytes:
    """`place(owner, address, size)` is told of each array, and answers with its offset in the slot.

    Small ones come as `bytes`, with no address.
    """
    stream = io.BytesIO()
    _BatchPickler(stream, place).dump(batch)
    return stream.getvalue()


def load_batch(pickled: Any, memory: Memory) -> Any:
    return _BatchUnpickler(pickled, memory).load()


def dump_plain(item: Any) -> bytes:
    """An ordinary pickle, in which the training process's local classes can be named."""
    stream = io.BytesIO()
    _PlainPickler(stream, 4).dump(item)
    return stream.getvalue()


def _reduce_class(kind: type) -> Any:
    """Local and notebook classes cannot be found by name here, but the training process has them too."""
    found: Any = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    if found is kind or kind.__module__ == "builtins":
        return NotImplemented
    return _find_class, (kind.__module__, kind.__name__, id(kind))


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        return _reduce_class(item) if isinstance(item, type) else NotImplemented


class _BatchPickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, place: Callable[[Any, int, int], int]) -> None:
        self.dispatch_table = _reducers()
        super().__init__(stream, 4)
        self._place = place

    def reducer_override(self, item: Any) -> Any:
        if type(item) is torch.Tensor and not item.__dict__:
            try:
                values = item.numpy()  # one call that fails for everything unusual
            except (TypeError, RuntimeError):
                return self._reduce_tensor(item)
            size = values.nbytes
            if 0 < size < SMALL and values.flags.c_contiguous:
                return _tensor, (self._place(values.tobytes(), 0, size), size, item.dtype, values.shape, None)
        if isinstance(item, torch.Tensor):
            return self._reduce_tensor(item)
        if type(item) is np.ndarray and not item.dtype.hasobject and item.nbytes:
            if item.flags.f_contiguous and not item.flags.c_contiguous:
                return np.transpose, (item.T,)
            item = item if item.flags.c_contiguous else item.copy()
            offset = self._place(item, item.__array_interface__["data"][0], item.nbytes)
            return _array, (offset, item.nbytes, item.dtype, item.shape)
        return _reduce_class(item) if isinstance(item, type) else NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        kind = type(tensor)
        if tensor.is_cuda:
            return reduce_tensor(tensor)
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            return NotImplemented
        if kind is not torch.Tensor or tensor.requires_grad or tensor.__dict__:
            if not torch_private.is_plain_subclass(kind):
                return NotImplemented
            values = tensor.as_subclass(torch.Tensor).detach()
            return _dress_tensor, (values, kind, tensor.requires_grad, tensor.__dict__)
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        count = tensor.numel()
        if count and not tensor.is_contiguous():
            # Permuted and expanded tensors keep their strides; a slice leaves its gaps behind.
            extent = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
            tensor, count = (tensor, extent) if extent <= count else (tensor.contiguous(), count)
        size = count * tensor.element_size()
        offset = self._place(tensor, tensor.data_ptr(), size)
        return _tensor, (offset, size, tensor.dtype, tuple(tensor.shape), tensor.stride())


class _BatchUnpickler(pickle.Unpickler):
    def __init__(self, pickled: Any, memory: Memory) -> None:
        super().__init__(io.BytesIO(pickled))
        self._memory = memory

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in ("_tensor", "_array"):
            return getattr(self._memory, name[1:])
        return super().find_class(module, name)


def _tensor(*description: Any) -> None:
    """Stands for `Memory.tensor` in a pickle."""


def _array(*description: Any) -> None:
    """Stands for `Memory.array` in a pickle."""


def _dress_tensor(values: torch.Tensor, kind: Any, requires_grad: bool, attributes: dict[str, Any]) -> Any:
    tensor = values if kind is torch.Tensor else values.as_subclass(kind)
    tensor.__dict__.update(attributes)
    return tensor.requires_grad_() if requires_grad else tensor


def _find_class(module: str, name: str, identity: int) -> type:
    key = (module, name, identity)
    if key not in _found_classes:
        pending, seen, matches = [object], set(), []
        while pending:
            for kind in type.__subclasses__(pending.pop()):
                if id(kind) not in seen:
                    seen.add(id(kind))
                    pending.append(kind)
                    matches += [kind] if kind.__name__ == name and kind.__module__ == module else []
        if not matches:
            raise pickle.UnpicklingError(f"the class {module}.{name} exists only in the worker")
        # A forked worker has the class at the same address; otherwise the newest definition is meant.
        _found_classes[key] = next((kind for kind in matches if id(kind) == identity), matches[-1])
    return _found_classes[key]


def _reducers() -> dict[Any, Any]:
    """Those of `multiprocessing`, less torch's, which would move each tensor to /dev/shm."""
    extra = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    if _known_reducers[0] != len(extra):
        ours = {kind: reduce for kind, reduce in extra.items() if not kind.__module__.startswith("torch")}
        _known_reducers[:] = len(extra), ours
    return {**copyreg.dispatch_table, **_known_reducers[1]}


_found_classes: dict[tuple[str, str, int], type] = {}
_known_reducers: list[Any] = [-1, {}]
