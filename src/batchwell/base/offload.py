"""How pictures that are to be finished on a GPU pass through the parts that know nothing of pictures.

`augment.gpu` implements these protocols. Workers call the first two, and the device stage the third.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

_MOST_REFUSALS = 3  # of one batch; by then its bytes differ each time that it is made


class PictureCounts(NamedTuple):
    """How many results of `augment`'s pipelines were made in which way."""

    gpu: int = 0
    """Decoded by the GPU's JPEG engines, and finished there."""
    mixed: int = 0
    """Decoded and cropped by a worker, and finished on the GPU."""
    cpu: int = 0
    """Made on the CPU from start to end."""

    def plus(self, other: PictureCounts) -> PictureCounts:
        """The sum, count by count."""
        return PictureCounts(self.gpu + other.gpu, self.mixed + other.mixed, self.cpu + other.cpu)


@dataclass(frozen=True, slots=True)
class Refusal:
    """The files of a batch that the JPEG engines failed on. A worker decodes them when it makes it again."""

    checksums: frozenset[int]
    times: int = 1

    @classmethod
    def of(cls, files: list[Any]) -> Refusal:
        """The first refusal of a batch, from the bytes of the files at fault."""
        return cls(frozenset(map(zlib.crc32, files)))

    def after(self, earlier: Refusal | None) -> Refusal:
        """Joined with the batch's earlier refusals, if it has any."""
        if earlier is None:
            return self
        return Refusal(earlier.checksums | self.checksums, earlier.times + self.times)

    def covers(self, file: bytes) -> bool:
        """Whether a worker must decode this file."""
        return self.times >= _MOST_REFUSALS or zlib.crc32(file) in self.checksums


class Deferral(Protocol):
    """While one batch is made under it, pipelines return placeholders."""

    misuse: Exception | None
    """Why the batch cannot be finished on the GPU. No sample is to blame, so `on_error` does not apply."""

    def examine(self, error: Exception) -> None:
        """Sets `misuse` if this error of the dataset or of `collate_fn` is owed to a placeholder."""

    def seal(self, batch: Any, empty: Callable[[tuple[int, ...], Any], Any]) -> tuple[Any, PictureCounts]:
        """The collated batch as a `Finisher` takes it, with its large buffers in memory from `empty`."""


class Offload(Protocol):
    """A loader's choice to finish pictures on its GPU."""

    @property
    def is_required(self) -> bool:
        """True for `transform_on="gpu"`, and False for "auto"."""

    def begin(self, refusal: Refusal | None) -> Deferral:
        """For one batch."""

    def finisher(self, stream: Stream) -> Finisher:
        """For one thread of the training process."""


class Finisher(Protocol):
    """Turns a sealed batch's placeholders into tensors on the GPU."""

    def finish(self, batch: Any) -> tuple[Any, list[torch.Tensor]] | Refusal:
        """A sealed batch with its pictures in their places, and those tensors. The stream may still run."""


class Stream(Protocol):
    """The queue of GPU work that a `Finisher` adds to. It is the current one while `finish` runs."""

    device: torch.device

    @property
    def handle(self) -> int:
        """As a `cudaStream_t`."""

    def current(self) -> AbstractContextManager[None]:
        """Within it, this thread has the stream's GPU selected."""

    def wait(self) -> None:
        """Until all that is queued has ended."""
