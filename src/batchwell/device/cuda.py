"""Every call to CUDA that the device stage makes. Tests without a GPU put stand-ins in their place."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from batchwell.device.helper_threads import HelperThreads


def is_available() -> bool:
    """Whether torch can use a GPU."""
    return torch.cuda.is_available()


def is_cuda(device: torch.device) -> bool:
    """Whether batches for `device` take the way of `CudaStage`."""
    return device.type == "cuda"


def with_index(device: torch.device) -> torch.device:
    """Plain "cuda" means another GPU on each thread, so this settles it as the calling thread sees it."""
    if device.index is not None:
        return device
    return torch.device("cuda", torch.cuda.current_device())


def adopt(device: torch.device) -> None:
    """For a new thread, which would otherwise open a context on the first GPU."""
    torch.cuda.set_device(device)


@contextmanager
def context_of(device: torch.device) -> Iterator[None]:
    """Within it, other libraries find the CUDA context of `device` on this thread."""
    stream = side_stream(device, 0)
    with stream.current():
        stream.wait()  # torch makes a context current only when it has something to do there
        yield


class SideStream:
    """A queue of GPU work that does not wait for the training loop's."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device, priority=-1)  # or it would starve behind a training step

    @property
    def handle(self) -> int:
        """As a `cudaStream_t`."""
        return int(self._stream.cuda_stream)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Within it, torch queues this thread's work here."""
        # Alone, the stream would end by selecting the earlier GPU, which opens a context on an unused one.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Call within `current`. Keep `tensor` unchanged until `wait` has returned."""
        return tensor.to(self.device, non_blocking=True)

    def wait(self) -> None:
        """Until all that is queued here has ended."""
        ended = torch.cuda.Event(blocking=True)  # sleeps, where a plain wait would keep a core busy
        ended.record(self._stream)
        ended.synchronize()


@functools.cache
def side_stream(device: torch.device, number: int) -> SideStream:
    """Kept for good: torch caches freed memory by stream, so each new one would strand some."""
    return SideStream(device)


def hand_over(tensor: torch.Tensor) -> None:
    """Keep the memory of a tensor from a side stream until the current stream is done with it, too."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def register(device: torch.device, address: int, size: int) -> bool:
    """Pin host memory. False where the system does not allow it."""
    # A failure stays on record for its thread, where torch would raise it at the next kernel.
    with closing(HelperThreads(1, lambda: adopt(device))) as thread:
        status = thread.submit(lambda: torch.cuda.cudart().cudaHostRegister(address, size, 0)).result()
    return int(status) == 0


def unregister(device: torch.device, address: int) -> None:
    """Undo `register`."""
    with torch.cuda.device(device):
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(address))
