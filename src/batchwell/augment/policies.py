"""What each library means by "RandAugment", as tables."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Operation:
    kernel: str
    """Its name in `colours.KERNELS`, `torch_colours.KERNELS` or `warps.MATRICES`."""
    weakest: float = 0.0
    strongest: float = 0.0
    """The amounts at the first and the last magnitude bin."""
    signed: bool = False


@dataclass(frozen=True, slots=True)
class Policy:
    operations: dict[str, Operation]
    max_translate: float
    translate_is_relative: bool
    whole_pixel_translation: bool
    fill: int
    interpolation: str
    rounding: float
    """Added to a result before it is cut down to an integer."""


_TORCHVISION = Policy(
    {
        "identity": Operation("identity"),
        "shear_x": Operation("shear_x", 0, -0.3, signed=True),
        "shear_y": Operation("shear_y", 0, -0.3, signed=True),
        "translate_x": Operation("translate_x", 0, 1, signed=True),  # times the largest translation
        "translate_y": Operation("translate_y", 0, 1, signed=True),
        "rotate": Operation("rotate", 0, 30, signed=True),
        "brightness": Operation("brightness", 0, 0.9, signed=True),  # the factor is 1 + amount
        "color": Operation("color", 0, 0.9, signed=True),
        "contrast": Operation("contrast", 0, 0.9, signed=True),
        "sharpness": Operation("sharpen_inside", 0, 0.9, signed=True),
        "posterize": Operation("posterize", 8, 4),  # bits kept
        "solarize": Operation("solarize", 255, 0),
        "auto_contrast": Operation("auto_contrast"),
        "equalize": Operation("equalize_as_pillow"),
    },
    max_translate=150 / 331,
    translate_is_relative=True,
    whole_pixel_translation=True,
    fill=0,
    interpolation="nearest",
    rounding=0.0,
)

_DALI = Policy(
    {
        **_TORCHVISION.operations,
        "shear_x": Operation("shear_x", 0, 0.3, signed=True),
        "shear_y": Operation("shear_y", 0, 0.3, signed=True),
        "sharpness": Operation("sharpen", 0, 0.9, signed=True),
        "solarize": Operation("solarize", 256, 0),
        "equalize": Operation("equalize_as_opencv"),
    },
    max_translate=100,
    translate_is_relative=False,
    whole_pixel_translation=False,
    fill=128,
    interpolation="bilinear",
    rounding=0.5,
)

_DALI_NON_MONOTONIC = replace(
    _DALI,
    operations={
        **_DALI.operations,
        "brightness": Operation("brightness", -0.9, 0.9),
        "color": Operation("color", -0.9, 0.9),
        "contrast": Operation("contrast", -0.9, 0.9),
        "sharpness": Operation("sharpen", -0.9, 0.9),
        "posterize": Operation("posterize", 0, 4),
        "solarize": Operation("solarize", 0, 256),
    },
)

POLICIES = {"torchvision": _TORCHVISION, "dali": _DALI, "dali-non-monotonic": _DALI_NON_MONOTONIC}
