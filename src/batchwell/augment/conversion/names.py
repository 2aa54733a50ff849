"""Telling torchvision's and timm's steps by the names of their classes."""

from __future__ import annotations

from typing import Any

import torch

from batchwell.augment.conversion.holders import forwarded_to

_LIBRARIES = ("torchvision.transforms.", "timm.data.")
_DEEPEST = 32


def library_name(step: Any) -> str | None:
    """As "torchvision.Resize", for v1 and v2 alike. None for all else, a user's subclass included."""
    kind = type(step)
    if not kind.__module__.startswith(_LIBRARIES):
        return None
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def is_pipeline(step: Any) -> bool:
    """Whether it is torchvision's `Compose`, which timm uses too."""
    return library_name(step) == "torchvision.Compose"


def pipelines_held_by(step: Any) -> dict[str, Any]:
    """The attributes of a user's object that are a pipeline, or a list of them."""
    if library_name(step) is not None:
        return {}
    held = {}
    for name, value in getattr(step, "__dict__", {}).items():
        is_list = type(value) is list and value and all(map(is_pipeline, value))
        if is_list or is_pipeline(value):
            held[name] = value
    return held


def shown_name(step: Any) -> str:
    """That of a function, or of an object's class."""
    return str(getattr(step, "__name__", type(step).__name__))


def flattened(step: Any, depth: int = 0) -> list[Any]:
    """The steps within any nesting of `Compose`, `nn.Sequential` and classes that only pass a picture on."""
    if depth > _DEEPEST:
        raise ValueError(f"the pipeline is nested more than {_DEEPEST} deep")
    if is_pipeline(step):
        inner = step.transforms
    elif type(step) is torch.nn.Sequential:
        inner = step
    elif is_pipeline(held := forwarded_to(step)):
        inner = [held]
    else:
        return [step]
    return [leaf for each in inner for leaf in flattened(each, depth + 1)]
