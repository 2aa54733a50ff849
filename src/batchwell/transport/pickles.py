"""Pickling a batch with its tensors and arrays out of band."""

from __future__ import annotations

import copyreg
import functools
import io
import operator
import pickle
import sys
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.multiprocessing.reductions import reduce_tensor

from batchwell.libraries import torch_private
from batchwell.libraries.dtypes import TORCH_DTYPES

Sizes = tuple[int, ...]
PlaceArray = Callable[[Any, int, int], None]
"""Is told (owner, address, size) of each array that is left out of the pickle."""

_TINY = 4096  # bytes; a tensor up to this size costs least inside the pickle
_LEFT_OUT = pickle.PickleBuffer(bytearray(1))
_DTYPES = {dtype.name: getattr(torch, dtype.name) for dtype in TORCH_DTYPES}
"""Those that NumPy has too. They travel by name, since each global in a pickle costs an import."""
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def dump_batch(batch: Any, place: PlaceArray) -> bytes:
    """A pickle for `pickle.loads`, whose `buffers` must be the arrays that `place` was told of, in order."""
    stream = io.BytesIO()
    _BatchPickler(stream, place).dump(batch)
    return stream.getvalue()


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
        super().__init__(stream, 5, buffer_callback=functools.partial(operator.is_not, _LEFT_OUT))
        self._place = place

    def reducer_override(self, item: Any) -> Any:
        """Takes over tensors, arrays and classes."""
        if isinstance(item, torch.Tensor):
            return _reduce_tiny_tensor(item) or self._reduce_tensor(item)
        if type(item) is np.ndarray:
            return self._reduce_array(item)
        if isinstance(item, type):
            return _reduce_class(item)
        return NotImplemented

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
        shape, dtype, width = tuple(tensor.shape), tensor.dtype, tensor.element_size()
        if not tensor.numel():
            return _empty_tensor, (dtype, shape, tensor.stride())
        tensor, elements = _without_gaps(tensor)
        self._place(tensor, tensor.data_ptr(), elements * width)
        if dtype not in _DTYPE_NAMES:
            return _tensor_of_other_dtype, (_LEFT_OUT, dtype, shape, tensor.stride())
        byte_strides = tuple(stride * width for stride in tensor.stride())
        return _tensor, (_LEFT_OUT, _DTYPE_NAMES[dtype], shape, byte_strides)

    def _reduce_array(self, array: npt.NDArray[Any]) -> Any:
        if array.dtype.hasobject or not array.nbytes:
            return NotImplemented
        if not array.flags.c_contiguous:
            if array.flags.f_contiguous:
                return np.transpose, (array.T,)
            array = array.copy()
        self._place(array, array.__array_interface__["data"][0], array.nbytes)
        return _array, (_LEFT_OUT, array.dtype, array.shape)


def _reduce_tiny_tensor(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """A quicker way for the commonest kind, of which a batch may hold thousands. None for any other."""
    if type(tensor) is not torch.Tensor or tensor.__dict__:
        return None
    try:
        if not 0 < tensor.nbytes <= _TINY:
            return None
        dtype = _DTYPE_NAMES[tensor.dtype]
        values = tensor.numpy()  # one call that fails for everything unusual
    except (TypeError, RuntimeError, KeyError):
        return None
    if values.ndim == 1:
        return _vector, (bytearray(values.data), dtype)
    if not values.flags.c_contiguous:
        return None
    return _tensor, (bytearray(values.data), dtype, values.shape, values.strides)


def _vector(content: bytearray, dtype: str) -> torch.Tensor:
    return torch.frombuffer(content, dtype=_DTYPES[dtype])


def _tensor(content: Any, dtype: str, shape: Sizes, byte_strides: Sizes) -> torch.Tensor:
    """By way of NumPy, which takes a third of the time of torch's own views."""
    return torch.from_numpy(np.ndarray(shape, dtype, content, 0, byte_strides))


def _tensor_of_other_dtype(content: Any, dtype: torch.dtype, shape: Sizes, strides: Sizes) -> torch.Tensor:
    """Detached, because autograd treats views differently."""
    return torch.frombuffer(content, dtype=dtype).as_strided(shape, strides).detach()


def _empty_tensor(dtype: torch.dtype, shape: Sizes, strides: Sizes) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _array(content: Any, dtype: np.dtype[Any], shape: Sizes) -> npt.NDArray[Any]:
    """One that is not lent from a slot owns its memory, as after any other pickle."""
    array: npt.NDArray[Any] = np.ndarray(shape, dtype, content)
    return array.copy() if type(content) is bytearray else array


def _without_gaps(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The tensor to send, and how many elements it spans in memory.

    Permuted and expanded tensors keep their strides; a slice leaves its gaps behind.
    """
    elements = tensor.numel()
    if tensor.is_contiguous():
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
