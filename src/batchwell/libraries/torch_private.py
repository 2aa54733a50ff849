"""Every use of a private name of torch. When a torch release breaks batchwell, look here first."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, _utils, graph_settings

from batchwell.base.errors import warn

Sample = TypeVar("Sample", covariant=True)
Subclass = TypeVar("Subclass", bound=torch.Tensor)
_CPU = torch.device("cpu")

collate: Callable[..., Any] = _utils.collate.collate
"""The recursion behind `default_collate`, which takes a table of functions by type."""

collate_table: dict[Any, Callable[..., Any]] = _utils.collate.default_collate_fn_map
stock_collate_tensors: Callable[..., Any] = _utils.collate.collate_tensor_fn
stock_collate_ints: Callable[..., Any] = _utils.collate.collate_int_fn
stock_collate_arrays: Callable[..., Any] = _utils.collate.collate_numpy_array_fn


class LoaderBase(DataLoader[Sample]):
    """torch's loader, with the private hooks that subclasses and frameworks use given plain names."""

    def _new_iterator(self) -> Any:
        raise NotImplementedError

    def _get_iterator(self) -> Any:
        return self._new_iterator()

    def _reported_stream_length(self) -> int | None:
        """The iterable dataset's length, once `len(loader)` has asked for it."""
        return self._IterableDataset_len_called

    def _forget_persistent_iterator(self) -> None:
        vars(self)["_iterator"] = None


class IteratorBase:
    """The private methods of torch's iterators that its loader, and scripts in the wild, call."""

    def restart(self, loader: Any) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self.restart(loader)

    def _shutdown_workers(self) -> None:
        self.close()


def become_worker(worker_id: int, num_workers: int, base_seed: int, dataset: Any) -> None:
    """Make `get_worker_info()` answer, without its side effect of collating into /dev/shm."""
    WorkerInfo.was_told_apart = False  # whatever the process that forked this one did
    _utils.worker._worker_info = _worker_info(worker_id, num_workers, base_seed, dataset)
    torch.UntypedStorage._new_shared = classmethod(  # type: ignore[method-assign, assignment]
        lambda cls, size, *, device="cpu": cls(size, device=device)
    )


@contextlib.contextmanager
def worker_info_shown(worker_id: int, num_workers: int, base_seed: int, dataset: Any) -> Iterator[None]:
    """Make `get_worker_info()` answer within it. All threads of the process see the same answer."""
    before = _utils.worker._worker_info
    _utils.worker._worker_info = _worker_info(worker_id, num_workers, base_seed, dataset)
    try:
        yield
    finally:
        _utils.worker._worker_info = before


def has_worker_been_told_apart() -> bool:
    """Whether any code in this process has read `get_worker_info().id` or `.seed`."""
    return WorkerInfo.was_told_apart


class WorkerInfo(_utils.worker.WorkerInfo):
    """torch's, which also notes whether anybody cares which worker this is."""

    was_told_apart = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "seed"):
            WorkerInfo.was_told_apart = True
        return super().__getattribute__(name)


def _worker_info(worker_id: int, num_workers: int, base_seed: int, dataset: Any) -> WorkerInfo:
    return WorkerInfo(id=worker_id, num_workers=num_workers, seed=base_seed + worker_id, dataset=dataset)


def seed_as_worker(base_seed: int, worker_id: int) -> None:
    """Seed the three global generators as torch's worker does when it starts."""
    random.seed(base_seed + worker_id)
    torch.default_generator.manual_seed(base_seed + worker_id)
    np.random.seed(_utils.worker._generate_state(base_seed, worker_id))


def pin(batch: Any) -> Any:
    """A copy in torch's own pinned memory, made as torch's loader makes it."""
    return _utils.pin_memory.pin_memory(batch)


def can_pin() -> bool:
    """Whether there is an accelerator that uses pinned memory. Warns if not."""
    accelerator = getattr(torch, "accelerator", torch.cuda)
    if accelerator.is_available() and not torch.backends.mps.is_available():
        return True
    warn("pin_memory=True has no effect: no accelerator that uses it was found.")
    return False


def process_group_store() -> Any:
    """The default process group's key-value store."""
    return dist.distributed_c10d._get_default_store()


def is_plain_subclass(kind: type[torch.Tensor]) -> bool:
    """Whether instances of a Tensor subclass are just their values and their `__dict__`."""
    hooks = ("__torch_dispatch__", "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__slots__")
    return not any(
        hook in vars(base) for base in kind.__mro__[: kind.__mro__.index(torch.Tensor)] for hook in hooks
    )


def tensor_without_values(
    kind: type[Subclass], shape: tuple[int, ...], dtype: torch.dtype, complaint: str
) -> Subclass:
    """An instance of a Tensor subclass that has no memory, and gets every operation on it dispatched.

    What asks for its address without a dispatch gets a RuntimeError with `complaint`, and not a null pointer.
    """
    tensor = torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=_CPU)
    torch._C._set_storage_access_error_msg(tensor, complaint)
    return tensor


def is_datapipe(dataset: Any) -> bool:
    """Of either kind, iterable or map-style."""
    return isinstance(dataset, IterDataPipe | MapDataPipe)


def shard_datapipe(dataset: Any, shards: int, shard: int) -> None:
    """Tell a DataPipe's sharding step which share is this process's."""
    graph_settings.apply_sharding(dataset, shards, shard)


def seed_datapipe(dataset: Any, seed: int) -> None:
    """Seed a DataPipe's shuffles."""
    graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def reduce_named_storage(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """As torch's reducer under its "file_system" strategy, but the result may be loaded many times."""
    return _open_named_storage, tuple(storage._share_filename_cpu_())


def _open_named_storage(*name: Any) -> Any:
    return torch.UntypedStorage._new_shared_filename_cpu(*name)
