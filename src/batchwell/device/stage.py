"""What a stage is, and the two that make no copy to a CUDA device."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import torch

from batchwell.device import cuda
from batchwell.device.helper_threads import HelperThreads
from batchwell.libraries import torch_private
from batchwell.transport.nested_batches import replace_within
from batchwell.transport.unpacker import Lease

Value = TypeVar("Value")


class Stage(Protocol):
    """Takes a batch from where it was made to where the training loop wants it."""

    ahead: int
    """How many batches should be started before their turn."""

    def start(self, batch: Any, reuse: bool) -> Any:
        """Returns a ticket for `finish`. `batch` is a worker's `Lease`, and `reuse` that of its `open`.

        Without workers it is the batch itself.
        """

    def finish(self, ticket: Any) -> Any:
        """The batch, ready for use on this thread, or a `Refusal`. Any error of this batch is raised here."""

    def close(self) -> None:
        """End threads and free buffers. Another `start` brings them back."""


class PlainStage:
    """Does everything in `finish`: opens the batch, and moves or pins it."""

    ahead = 0

    def __init__(self, device: torch.device | None, pins: bool) -> None:
        self._device = device
        self._pins = pins

    def start(self, batch: Any, reuse: bool) -> tuple[Any, bool]:
        """The ticket only holds the arguments."""
        return batch, reuse

    def finish(self, ticket: tuple[Any, bool]) -> Any:
        """The batch, opened and then moved or pinned."""
        batch, reuse = ticket
        if isinstance(batch, Lease):
            batch = batch.open(reuse)
        if self._device is not None:
            return moved(batch, self._device)
        if self._pins:
            return torch_private.pin(batch)
        return batch

    def close(self) -> None:
        """It holds nothing."""


class PinningStage:
    """Copies workers' batches into torch's pinned memory, on a thread."""

    ahead = 1

    def __init__(self) -> None:
        self._thread: HelperThreads | None = None

    def start(self, batch: Lease, reuse: bool) -> Future[Any]:
        """Open the batch here, and pin it on the thread."""
        if self._thread is None:
            device = None
            if torch.cuda.is_available():
                device = cuda.with_index(torch.device("cuda"))
            self._thread = start_helpers(1, device)
        opened = outcome_of(lambda: batch.open(reuse))
        return self._thread.submit(lambda: torch_private.pin(opened.result()))

    def finish(self, ticket: Future[Any]) -> Any:
        """Wait for the pinned batch."""
        return ticket.result()

    def close(self) -> None:
        """End the thread."""
        if self._thread is not None:
            self._thread.close()
            self._thread = None


def is_movable(item: Any) -> bool:
    """A tensor, or an object that moves itself."""
    return callable(getattr(type(item), "to", None))


def moved(batch: Any, device: torch.device) -> Any:
    """`batch` with all that is movable in it on `device`."""
    return replace_within(batch, is_movable, lambda item: item.to(device))


def outcome_of(function: Callable[[], Value]) -> Future[Value]:
    """Calls it now, but keeps an error for the batch's own turn: the one before it is still to be given."""
    outcome: Future[Value] = Future()
    try:
        outcome.set_result(function())
    except Exception as error:
        outcome.set_exception(error)
    return outcome


def start_helpers(count: int, device: torch.device | None) -> HelperThreads:
    """Threads that use one torch thread each, and `device` as their GPU."""
    torch.get_num_threads()  # settles this thread's own count, which would otherwise follow the helpers'
    return HelperThreads(count, lambda: _prepare_thread(device))


def _prepare_thread(device: torch.device | None) -> None:
    torch.set_num_threads(1)  # or one large copy would take every core
    if device is not None:
        cuda.adopt(device)
