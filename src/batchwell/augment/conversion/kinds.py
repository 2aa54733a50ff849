"""The forms in which torchvision and timm pass an 8-bit RGB picture from step to step."""

from __future__ import annotations

import enum
import sys
from typing import Any

import numpy as np
import torch

from batchwell.augment.plan import Plan
from batchwell.images.pillow_formats import Image

_TV_TENSORS = "torchvision.tv_tensors"


class Kind(enum.Enum):
    """Their steps behave differently for each, and give back the kind that they get."""

    PIL = "a PIL image"
    ARRAY = "an array"
    TENSOR = "a tensor"
    TV_IMAGE = "a tv_tensors.Image"


def kind_of(value: Any) -> Kind | None:
    """None for all that our steps would not treat as theirs do: grey, floats, masks, batches and so on."""
    if isinstance(value, Image.Image):
        return Kind.PIL if value.mode == "RGB" else None
    if type(value) is np.ndarray and value.dtype == np.uint8 and value.shape[2:] == (3,):
        return Kind.ARRAY
    if isinstance(value, Plan):
        return Kind.PIL  # which is what their datasets make of a file
    kind = _kind_of_tensor(value)
    if kind is None or value.dtype != torch.uint8 or value.shape[:-2] != (3,) or not value.is_cpu:
        return None
    return kind


def plan_of(value: Any) -> Plan:
    """An empty plan on a value of any kind."""
    if isinstance(value, torch.Tensor):
        value = value.numpy().transpose(1, 2, 0)
    return Plan.of(value)


def as_kind(result: Any, kind: Kind) -> Any:
    """What our steps gave, pixels or a tensor, as theirs would have given it."""
    if kind is Kind.PIL:
        return Image.fromarray(result)
    if kind is Kind.TV_IMAGE and type(result) is torch.Tensor:  # in a batch, collation would drop the class
        return result.as_subclass(sys.modules[_TV_TENSORS].Image)
    return result


def _kind_of_tensor(value: Any) -> Kind | None:
    if type(value) is torch.Tensor:
        return Kind.TENSOR
    if _TV_TENSORS in sys.modules and type(value) is sys.modules[_TV_TENSORS].Image:
        return Kind.TV_IMAGE
    return None
