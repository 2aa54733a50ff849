"""Noticing that a training framework is copying a loader, which it does without asking."""

from __future__ import annotations

import sys
from typing import Any

from batchwell.base.errors import warn

_REMEDIES = {
    "ray.train": "Use batchwell.integrations.prepare_for_ray(loader) instead.",
    "accelerate.data_loader": "Use accelerator.prepare(loader), without dispatch_batches or skipping.",
}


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
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_reinstantiate_wrapped_cls":
        frame = frame.f_back
    return frame is not None
