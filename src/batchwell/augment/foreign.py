"""Steps that are not batchwell's: which kind of image each is given."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwell.images.pillow_formats import Image
from batchwell.images.pixels import Pixels

Transform = Callable[[Any], Any]

_WRITTEN_FOR_PIL = ("torchvision.", "timm.", "PIL.ImageOps")
_MAKING_PIL = ("ToPILImage", "to_pil_image")
# What code for PIL images says to an array. An array's `size` is one number, and an image's is two.
_WANTS_PIL = re.compile(
    r"\bPIL\b"
    r"|(Unexpected|unsupported|inputs of) type.*numpy\.ndarray"
    r"|non-iterable int object|'int' object is not (subscriptable|iterable)"
    r"|cannot resize (an|this) array|axes don't match array"  # both have `resize` and `transpose`
    r"|'numpy\.ndarray' object has no attribute '(?P<attribute>\w+)'"
)


class OnPIL:
    """Gives `step` a PIL image in place of an array: `OnPIL(lambda image: image.filter(...))`."""

    def __init__(self, step: Transform) -> None:
        self.step = checked(step)

    def __call__(self, image: Any) -> Any:
        if is_pixels(image):
            return _run_on_pil(self.step, image)
        return self.step(image)

    def __repr__(self) -> str:
        return f"OnPIL({self.step!r})"


class ImageOnly:
    """Says that `step` leaves each pixel in its place, so that masks, boxes and keypoints can pass it by."""

    def __init__(self, step: Transform) -> None:
        self.step = checked(step)

    def __call__(self, image: Any) -> Any:
        return run_foreign(self.step, image)

    def __repr__(self) -> str:
        return f"ImageOnly({self.step!r})"


def run_foreign(step: Transform, image: Any) -> Any:
    """`step(image)`, with pixels as a PIL image for the libraries that expect one."""
    if not is_pixels(image):
        return step(image)
    if _wants_pil(step):
        return _run_on_pil(step, image)
    try:
        return step(image)
    except (AttributeError, TypeError, ValueError) as error:
        if not _asks_for_pil(error):
            raise
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(
            f"The step {step!r} was given a NumPy array, and raised {error!r}. "
            "If it is written for PIL images, wrap it: augment.OnPIL(step)."
        ) from error


def checked(step: Any) -> Transform:
    """`step`, if it can be one."""
    if not callable(step) or isinstance(step, type):
        raise TypeError(f"{step!r} is not a transform: expected a function or an instance")
    transform: Transform = step
    return transform


def is_pixels(image: Any) -> bool:
    """Whether it is a uint8 array, as batchwell's steps give."""
    return isinstance(image, np.ndarray) and image.dtype == np.uint8


def as_pil(pixels: Pixels) -> Any:
    """A PIL image of them."""
    if pixels.shape[2:] == (1,):  # Pillow takes grey only with two axes
        pixels = pixels[..., 0]
    return Image.fromarray(pixels)


def _run_on_pil(step: Transform, pixels: Pixels) -> Any:
    result = step(as_pil(pixels))
    if isinstance(result, Image.Image):
        return np.array(result)
    return result


def _wants_pil(step: Any) -> bool:
    """Those of some libraries do, unless they begin by making the PIL image themselves."""
    while isinstance(step, functools.partial):
        step = step.func
    origins = [step, *type(step).__mro__]  # a function has a module of its own
    if not any(str(getattr(each, "__module__", "")).startswith(_WRITTEN_FOR_PIL) for each in origins):
        return False
    first = _first_within(step)
    return getattr(first, "__name__", type(first).__name__) not in _MAKING_PIL


def _first_within(step: Any) -> Any:
    """The first step of torchvision's `Compose`, or else `step` itself."""
    if type(step).__name__ != "Compose":
        return step
    inner = getattr(step, "transforms", None)
    if isinstance(inner, list | tuple) and inner:
        return inner[0]
    return step


def _asks_for_pil(error: Exception) -> bool:
    found = _WANTS_PIL.search(str(error))
    if found is None or "OnPIL(step)" in str(error):  # a pipeline within the step has explained it already
        return False
    return found["attribute"] is None or hasattr(Image.new("L", (1, 1)), found["attribute"])
