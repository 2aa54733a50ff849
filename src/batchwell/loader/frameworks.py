"""Noticing what a training framework does to a loader without asking: copy it, or fix its length."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from batchwell.base.errors import warn

_REMEDIES = {
    "ray.train": "Use batchwell.integrations.prepare_for_ray(loader) instead.",
    "accelerate.data_loader": "Use accelerator.prepare(loader), without dispatch_batches or skipping.",
}
_TRAINERS = ("lightning.pytorch.", "pytorch_lightning.", "transformers.trainer")


class WarnsWhenCopied:
    """An attribute that only code which builds a stock loader out of ours has reason to read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, loader: Any, value: Any) -> None:
        vars(loader)[self._name] = value

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            return self
        reader = sys._getframe(1).f_globals.get("__name__", "")
        for package, remedy in _REMEDIES.items():
            if reader.startswith(package):
                message = f"{reader} is replacing batchwell's loader with torch's, which loses its options."
                warn(f"{message} {remedy}")
        return vars(loader)[self._name]


def is_being_rebuilt() -> bool:
    """Whether Lightning is making this loader anew, to put a sampler of its own into it."""
    return any(frame.f_code.co_name == "_reinstantiate_wrapped_cls" for frame in _callers())


def is_asked_by_trainer() -> bool:
    """Whether the call comes from a framework that takes one epoch's length for that of all."""
    return any(frame.f_globals.get("__name__", "").startswith(_TRAINERS) for frame in _callers())


def _callers() -> Iterator[Any]:
    frame: Any = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
