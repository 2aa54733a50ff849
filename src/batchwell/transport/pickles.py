"""Pickling a batch with its tensors and arrays out of band."""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch.multiprocessing.reductions import reduce_tensor

from batchwell.libraries import torch_private
from batchwell.transport.parcel import SMALL

Sizes = tuple[int, ...]
PlaceArray = Callable[[Any, int, int], int]
"""Is told (owner, address, size) of each array, and answers with its offset in the slot.

A small tensor's owner is its `bytes`, and its address is 0.
"""


class Memory(Protocol):
    """Where an unpickled batch finds its arrays."""

    def tensor(
        self, offset: int, size: int, dtype: torch.dtype, shape: Sizes, strides: Sizes | None
    ) -> torch.Tensor:
        """The tensor in the `size` bytes at `offset`."""

    def array(self, offset: int, size: int, dtype: np.dtype[Any], shape: Sizes) -> npt.NDArray[Any]:
        """The contiguous array in the `size` bytes at `offset`."""


def dump_batch(batch: Any, place: PlaceArray) -> bytes:
    """A pickle that holds, for each tensor and array, only the offset that `place` gave."""
    stream = io.BytesIO()
    _BatchPickler(stream, place).dump(batch)
    return stream.getvalue()


def load_batch(pickled: memoryview, memory: Memory) -> Any:
    """The opposite of `dump_batch`."""
    return _BatchUnpickler(pickled, memory).load()


def dump_plain(item: Any) -> bytes:
    """An ordinary pickle, in which the training process's local classes can be named."""
    stream = io.BytesIO()
    _PlainPickler(stream, 4).dump(item)
    return stream.getvalue()


class _PlainPickler(pickle.Pickler):
    """Differs from the usual one only in how it names classes."""

    def reducer_override(self, item: Any) -> Any:
        """Takes over classes."""
        if isinstance(item, type):
            return _reduce_class(item)
        return NotImplemented


class _BatchPickler(pickle.Pickler):
    """Where a method returns NotImplemented, the item is pickled in the usual way."""

    def __init__(self, stream: io.BytesIO, place: PlaceArray) -> None:
        self.dispatch_table = _reducers()
        super().__init__(stream, 4)
        self._place = place

    def reducer_override(self, item: Any) -> Any:
        """Takes over tensors, arrays and classes."""
        if isinstance(item, torch.Tensor):
            return self._reduce_small_tensor(item) or self._reduce_tensor(item)
        if type(item) is np.ndarray:
            return self._reduce_array(item)
        if isinstance(item, type):
            return _reduce_class(item)
        return NotImplemented

    def _reduce_small_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...] | None:
        """A quicker way for the commonest kind, of which a batch may hold thousands. None for any other."""
        if type(tensor) is not torch.Tensor or tensor.__dict__:
            return None
        try:
            values = tensor.numpy()  # one call that fails for everything unusual
        except (TypeError, RuntimeError):
            return None
        size = values.nbytes
        if not 0 < size < SMALL or not values.flags.c_contiguous:
            return None
        offset = self._place(values.tobytes(), 0, size)
        return _tensor, (offset, size, tensor.dtype, values.shape, None)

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
        tensor, elements = _without_gaps(tensor)
        size = elements * tensor.element_size()
        offset = self._place(tensor, tensor.data_ptr(), size)
        return _tensor, (offset, size, tensor.dtype, tuple(tensor.shape), tensor.stride())

    def _reduce_array(self, array: npt.NDArray[Any]) -> Any:
        if array.dtype.hasobject or not array.nbytes:
            return NotImplemented
        if not array.flags.c_contiguous:
            if array.flags.f_contiguous:
                return np.transpose, (array.T,)
            array = array.copy()
        offset = self._place(array, array.__array_interface__["data"][0], array.nbytes)
        return _array, (offset, array.nbytes, array.dtype, array.shape)


class _BatchUnpickler(pickle.Unpickler):
    """Puts the methods of a `Memory` in the place of `_tensor` and `_array`."""

    def __init__(self, pickled: memoryview, memory: Memory) -> None:
        super().__init__(io.BytesIO(pickled))
        self._memory = memory

    def find_class(self, module: str, name: str) -> Any:
        """As usual, but for the two stand-ins."""
        if module == __name__ and name in ("_tensor", "_array"):
            return getattr(self._memory, name[1:])
        return super().find_class(module, name)


def _tensor(*description: Any) -> None:
    """Stands for `Memory.tensor` in a pickle."""


def _array(*description: Any) -> None:
    """Stands for `Memory.array` in a pickle."""


def _without_gaps(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The tensor to send, and how many elements it spans in memory.

    Permuted and expanded tensors keep their strides; a slice leaves its gaps behind.
    """
    elements = tensor.numel()
    if not elements or tensor.is_contiguous():
        return tensor, elements
    spanned = 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    if spanned <= elements:
        return tensor, spanned
    return tensor.contiguous(), elements


def _dress_tensor(
    tensor: torch.Tensor, kind: type[torch.Tensor], requires_grad: bool, attributes: dict[str, Any]
) -> torch.Tensor:
    """Give bare values back what `_reduce_tensor` took off."""
    if kind is not torch.Tensor:
        tensor = tensor.as_subclass(kind)
    tensor.__dict__.update(attributes)
    if requires_grad:
        tensor.requires_grad_()
    return tensor


def _reduce_class(kind: type) -> Any:
    """Local and notebook classes cannot be found by name here, but the training process has them too."""
    found: Any = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    if found is kind or kind.__module__ == "builtins":
        return NotImplemented
    return _find_class, (kind.__module__, kind.__name__, id(kind))


@functools.cache
def _find_class(module: str, name: str, address: int) -> type:
    matches = [kind for kind in _all_classes() if kind.__name__ == name and kind.__module__ == module]
    if not matches:
        raise pickle.UnpicklingError(f"the class {module}.{name} exists only in the worker")
    for kind in matches:
        if id(kind) == address:  # as it is in a forked worker
            return kind
    return matches[-1]  # the newest definition


def _all_classes() -> Iterator[type]:
    pending: list[type] = [object]
    seen = set()
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        for kind in subclasses:
            if id(kind) not in seen:
                seen.add(id(kind))
                pending.append(kind)
                yield kind


def _reducers() -> dict[Any, Any]:
    registered = len(ForkingPickler._extra_reducers)  # type: ignore[attr-defined]
    return {**copyreg.dispatch_table, **_multiprocessing_reducers(registered)}


@functools.lru_cache(maxsize=1)
def _multiprocessing_reducers(registered: int) -> dict[Any, Any]:
    """Less torch's, which would move each tensor to /dev/shm. The count only tells when to look again."""
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    return {kind: reduce for kind, reduce in reducers.items() if not kind.__module__.startswith("torch")}
