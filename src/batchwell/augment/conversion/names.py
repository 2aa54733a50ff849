"""Telling torchvision's and timm's steps by the names of their classes."""

from __future__ import annotations

from typing import Any

import torch

_LIBRARIES = ("torchvision.transforms.", "timm.data.")
_DEEPEST = 32


def library_name(step: Any) -> str | None:
    """As "torchvision.Resize", for v1 and v2 alike. None for all else, a user's subclass included."""
    kind = type(step)
    if not kind.__module__.startswith(_LIBRARIES):
        return None
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def shown_name(step: Any) -> str:
    """That of a function, or of an object's class."""
    return str(getattr(step, "__name__", type(step).__name__))


def flattened(step: Any, depth: int = 0) -> list[Any]:
    """The steps within any nesting of `Compose` and `nn.Sequential`."""
    if depth > _DEEPEST:
        raise ValueError(f"the pipeline is nested more than {_DEEPEST} deep")
    if library_name(step) == "torchvision.Compose":
        inner = step.transforms
    elif type(step) is torch.nn.Sequential:
        inner = step
    else:
        return [step]
    return [leaf for each in inner for leaf in flattened(each, depth + 1)]
