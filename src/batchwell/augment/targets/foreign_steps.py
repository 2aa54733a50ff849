"""Targets through a step that is not batchwell's. One whose effect on them is unknown is refused."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from batchwell.augment.foreign import ImageOnly, OnPIL, as_pil, is_pixels, run_foreign
from batchwell.augment.plan import Size
from batchwell.augment.targets.coordinates import hide_outside
from batchwell.augment.targets.masks import checked_fill
from batchwell.augment.targets.reading import read_targets
from batchwell.augment.targets.sample import Sample
from batchwell.augment.targets.targets import Targets
from batchwell.images.masks import Frame
from batchwell.images.pillow_formats import Image
from batchwell.images.pixels import Pixels

# Steps of torchvision and timm, by the name of their class.
_MOVING_NO_PIXEL = frozenset(
    {
        *("ColorJitter", "Grayscale", "RandomGrayscale", "RGB", "RandomChannelPermutation", "JPEG"),
        *("RandomPhotometricDistort", "RandomInvert", "RandomPosterize", "RandomSolarize", "RandomEqualize"),
        *("RandomAutocontrast", "RandomAdjustSharpness", "GaussianBlur", "GaussianNoise", "RandomErasing"),
        *("ToTensor", "PILToTensor", "MaybeToTensor", "MaybePILToTensor", "ToImage", "ToPILImage"),
        *("ConvertImageDtype", "Normalize"),
    }
)
_COVERED = 1 << 20
"""A mask of this value, which is no step's fill, shows where a step has uncovered ground."""
_HOLDING_OTHERS = ("Compose", "RandomApply", "RandomChoice", "RandomOrder")


def through_foreign(step: Any, sample: Sample) -> Sample:
    """`sample`, whose image is finished and no plan, after `step`."""
    if _moves_no_pixel(step):
        return _beside(step, sample)
    if any(kind.__module__.startswith("torchvision.transforms.v2.") for kind in type(step).__mro__):
        return _as_tv_tensors(step, sample)
    keys = list(sample.targets.given)
    if _takes(step, keys):
        return _by_keywords(step, sample)
    raise TypeError(
        f"The step {step!r} takes an image alone, so it might part that from its {' and '.join(keys)}. If it "
        "leaves each pixel in its place, wrap it: augment.ImageOnly(step). If not, use one of torchvision's "
        f"v2 transforms, or a function of (image, {', '.join(keys)}) that returns a dict of the same keys."
    )


def _moves_no_pixel(step: Any) -> bool:
    if isinstance(step, ImageOnly):
        return True
    if isinstance(step, OnPIL):
        return _moves_no_pixel(step.step)
    kind = type(step)
    if not kind.__module__.startswith(("torchvision.", "timm.")):
        return False
    if kind.__name__ in _HOLDING_OTHERS:
        return all(map(_moves_no_pixel, step.transforms))
    return kind.__name__ in _MOVING_NO_PIXEL


def _takes(step: Any, keys: list[str]) -> bool:
    """Whether its parameters are named as a pipeline's are."""
    try:
        signature = inspect.signature(step)
        signature.bind(image=None, **dict.fromkeys(keys))
    except (TypeError, ValueError):  # the second for compiled functions, which have no signature
        return False
    return "image" in signature.parameters


def _beside(step: Any, sample: Sample) -> Sample:
    image = run_foreign(step, sample.image)
    sizes = _sizes_of(image)
    if sizes and sample.size not in sizes:
        raise ValueError(f"{step!r} has changed the image's size, so it has parted that from its targets")
    return sample._replace(image=image)


def _by_keywords(step: Any, sample: Sample) -> Sample:
    keywords = sample.caught_up().result(sample.image)
    result = step(**keywords)
    if not isinstance(result, Mapping) or result.keys() != keywords.keys():
        raise TypeError(f"The step {step!r} must return a dict with the keys {', '.join(keywords)}")
    given = dict(result)
    image = given.pop("image")
    frame = Frame(f"the image from {step!r}", _sizes_of(image)[0])
    return Sample(image, read_targets(given, frame, None), (), sample.rules)


def _as_tv_tensors(step: Any, sample: Sample) -> Sample:
    """torchvision moves what it is given as its own types."""
    tv_tensors = importlib.import_module("torchvision.tv_tensors")
    targets = sample.caught_up()
    inputs = {"image": as_pil(sample.image) if is_pixels(sample.image) else sample.image}
    if "masks" in targets.masks:
        inputs["masks"] = tv_tensors.Mask(targets.masks["masks"].planes)
    if "mask" in targets.masks:  # plane by plane, or SanitizeBoundingBoxes would take the planes for objects
        inputs["mask"] = [tv_tensors.Mask(plane) for plane in targets.masks["mask"].planes]
    if targets.boxes is not None:
        inputs["boxes"] = tv_tensors.BoundingBoxes(targets.boxes, format="XYXY", canvas_size=targets.size)
        inputs["labels"] = torch.arange(len(targets.boxes))  # which tells what it has dropped
    if targets.keypoints is not None:
        if sample.rules.keypoint_pairs or not hasattr(tv_tensors, "KeyPoints"):
            raise TypeError(f"{step!r} cannot move keypoints with keypoint_pairs, or before torchvision 0.23")
        inputs["keypoints"] = tv_tensors.KeyPoints(
            targets.keypoints[..., :2].copy(), canvas_size=targets.size
        )
    if targets.masks and _leaves_mask_fill_to_us(step):
        inputs["ground"] = tv_tensors.Mask(torch.full(targets.size, _COVERED, dtype=torch.int32))
    outputs = step(inputs)
    targets = _from_tv_tensors(outputs, targets, step)
    if "ground" in outputs and outputs["ground"].dtype == torch.int32:
        targets = _filled(targets, outputs["ground"].numpy() != _COVERED, sample.rules.mask_fill)
    return Sample(outputs["image"], targets, (), sample.rules)


def _leaves_mask_fill_to_us(step: Any) -> bool:
    """False if it has a fill for masks in particular, or holds code that may change a mask's values."""
    kind = type(step)
    if not kind.__module__.startswith("torchvision.") or kind.__name__ == "Lambda":
        return False
    if kind.__name__ in _HOLDING_OTHERS:
        return all(map(_leaves_mask_fill_to_us, step.transforms))
    fill = getattr(step, "fill", None)
    return not isinstance(fill, dict) or all(getattr(key, "__name__", key) != "Mask" for key in fill)


def _filled(targets: Targets, is_uncovered: Pixels, mask_fill: float) -> Targets:
    masks = {}
    for key, mask in targets.masks.items():
        fill = checked_fill(mask_fill if key == "mask" else 0, mask.planes.dtype)
        masks[key] = mask._replace(planes=np.where(is_uncovered, fill, mask.planes))
    return replace(targets, masks=masks)


def _from_tv_tensors(outputs: dict[str, Any], targets: Targets, step: Any) -> Targets:
    size = _sizes_of(outputs["image"])[0]
    if targets.keypoints is not None:
        keypoints = targets.keypoints.copy()
        if outputs["keypoints"].shape[:-1] != keypoints.shape[:-1]:
            raise ValueError(
                f"{step!r} has dropped keypoints. Give them a visibility as a third value instead."
            )
        keypoints[..., :2] = outputs["keypoints"].numpy()
        points = keypoints[..., :2]
        places = np.where(points > -1, abs(points), points)  # its flips put the last pixel between -1 and 0
        hide_outside(keypoints, places, size)
        targets = replace(targets, keypoints=keypoints)
    if targets.boxes is not None:
        layout = getattr(getattr(outputs["boxes"], "format", None), "name", "XYXY")
        if layout != "XYXY":
            raise ValueError(f"{step!r} gives boxes as {layout}. Run it on the pipeline's result instead.")
        targets = targets.keeping(outputs["labels"].long().numpy())
        targets = replace(targets, boxes=outputs["boxes"].numpy().astype(np.float64))
    masks = {}
    for key, mask in targets.masks.items():
        planes = [plane.numpy() for plane in outputs[key]]
        masks[key] = mask._replace(
            planes=np.stack(planes) if planes else np.empty((0, *size), mask.planes.dtype)
        )
    return replace(targets, masks=masks, size=size)


def _sizes_of(image: Any) -> list[Size]:
    """What its height and width may be, the likelier first: arrays may have their channels at either end."""
    if isinstance(image, Image.Image):
        return [(image.height, image.width)]
    shape = tuple(getattr(image, "shape", ()))
    if len(shape) < 2:
        return []
    sizes = [(shape[0], shape[1]), (shape[-2], shape[-1])]
    if isinstance(image, torch.Tensor):
        return sizes[::-1]
    return sizes
