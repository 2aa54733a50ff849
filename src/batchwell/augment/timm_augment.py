"""timm's RandAugment: its operations, its scale of magnitudes from 0 to 10, and its strings."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from batchwell.augment import arguments
from batchwell.augment.affine import WarpingStep
from batchwell.augment.arguments import Fill
from batchwell.augment.colour import GREY
from batchwell.augment.plan import Blur, Operation, Plan, Recolour
from batchwell.augment.policies import MATRICES
from batchwell.augment.step import Step
from batchwell.base.scope import rng

_FULL_MAGNITUDE = 10
_MOST_STD = 100
"""In a string, a larger `mstd` asks for uniform magnitudes."""


class TimmOperation(WarpingStep):
    """The operation that timm calls `name`, with probability `p`. It is timm's `AugmentOp`.

    The magnitude is drawn around `magnitude`, or from 0 up to it if `magnitude_std` is infinite. At magnitude
    10, relative translations go by `translate_pct` of the side, and the others by `translate_const` pixels.
    """

    def __init__(
        self,
        name: str,
        p: float = 0.5,
        magnitude: float = 10,
        *,
        magnitude_std: float = 0,
        magnitude_max: float | None = None,
        fill: Fill = 128,
        interpolation: Any = "random",
        translate_pct: float = 0.45,
        translate_const: float = 250,
        mask_fill: int | None = None,
    ) -> None:
        if name not in _WARPS and name not in _COLOURS:
            raise ValueError(f"timm has no operation {name!r}; choose from {', '.join(_WARPS | _COLOURS)}")
        if not (0 <= magnitude < math.inf and magnitude_std >= 0):
            raise ValueError(f"magnitude and magnitude_std must be 0 or more: {magnitude}, {magnitude_std}")
        self.name = name
        self.p = arguments.checked_probability(p)
        self.magnitude = magnitude
        self.magnitude_std = magnitude_std
        self.magnitude_max = magnitude_max or _FULL_MAGNITUDE
        self.translate_pct = translate_pct
        self.translate_const = translate_const
        super().__init__(interpolation, fill, mask_fill)

    def _extend(self, plan: Plan) -> Plan:
        arguments.require_grey_or_rgb(self, plan)
        fill = self._fill_for(plan)
        if rng().random() >= self.p:
            return plan
        strength = self._draw_magnitude() / _FULL_MAGNITUDE
        sign = math.copysign(1, rng().random() - 0.5)
        if self.name in _WARPS:
            kernel, full_amount = _WARPS[self.name]
            amount = sign * strength * full_amount(self, *plan.size)
            return plan.then(self._warp(MATRICES[kernel](amount, *plan.size), fill))
        for operation in _COLOURS[self.name](strength, sign):
            plan = plan.then(operation)
        return plan

    def _draw_magnitude(self) -> float:
        magnitude = self.magnitude
        if self.magnitude_std == math.inf:
            magnitude *= rng().random()
        elif self.magnitude_std > 0:
            magnitude += self.magnitude_std * rng().standard_normal()
        return max(0.0, min(magnitude, self.magnitude_max))


class TimmRandAugment(Step):
    """`num_ops` draws from `operations`: with replacement, or without it if they have `weights`."""

    def __init__(
        self, operations: Sequence[TimmOperation], num_ops: int = 2, weights: Sequence[float] | None = None
    ) -> None:
        self.operations = list(operations)
        self.num_ops = operator.index(num_ops)
        self.weights = None
        if not self.operations or self.num_ops < 0:
            raise ValueError("there must be operations to choose from, and num_ops must not be negative")
        if weights is not None:
            self.weights = arguments.checked_weights("weights", weights, len(self.operations))
            if self.num_ops > sum(weight > 0 for weight in self.weights):
                raise ValueError(f"weighted operations are drawn once at most, and there are not {num_ops}")

    @classmethod
    def from_string(cls, config: str, **options: Any) -> TimmRandAugment:
        """`options` are those of `TimmOperation`. As in timm, they win over the string."""
        settings = _settings_in(config)
        names = _CHOICES[settings.get("t", "inc1" if int(settings.get("inc", 0)) else "inc0")]
        magnitude_std = float(settings.get("mstd", 0))
        if magnitude_std > _MOST_STD:
            magnitude_std = math.inf
        options = {"magnitude_std": magnitude_std, "magnitude_max": int(settings.get("mmax", 0)), **options}
        p, magnitude = float(settings.get("p", 0.5)), int(settings.get("m", _FULL_MAGNITUDE))
        operations = [TimmOperation(name, p, magnitude, **options) for name in names]
        weights = None
        if isinstance(names, Mapping):
            weights = list(names.values())
        return cls(operations, int(settings.get("n", 2)), weights)

    def __repr__(self) -> str:
        names = [operation.name for operation in self.operations]
        return f"TimmRandAugment({names}, num_ops={self.num_ops}, magnitude={self.operations[0].magnitude})"

    def _extend(self, plan: Plan) -> Plan:
        for number in self._draw():
            plan = self.operations[number]._extend(plan)
        return plan

    def _draw(self) -> list[int]:
        count = len(self.operations)
        if self.weights is None:
            return [int(draw * count) for draw in rng().random(self.num_ops).tolist()]
        numbers: list[int] = rng().choice(count, self.num_ops, replace=False, p=self.weights).tolist()
        return numbers


def options_in(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """timm's `hparams` as the options of `TimmOperation`."""
    known = "img_mean", "interpolation", "magnitude_std", "magnitude_max", "translate_pct", "translate_const"
    if unknown := sorted(set(hparams) - set(known)):
        raise ValueError(f"hparams may hold {', '.join(known)}, but not {unknown}")
    options = dict(hparams)
    if "img_mean" in options:
        options["fill"] = options.pop("img_mean")
    return options


def _settings_in(config: str) -> dict[str, str]:
    """By key, as {"m": "9", "inc": "1"} for "rand-m9-inc1"."""
    kind, *sections = config.split("-")
    matches = [_SECTION.fullmatch(section) for section in sections]
    if kind != "rand" or not all(matches):
        raise ValueError(
            f'{config!r} is not like "rand-m9-mstd0.5-inc1". After "rand" may come m, n, mmax and inc with '
            "an integer, mstd and p with a number, and one of tweights, t3a and t3aw"
        )
    return {key: value for match in matches if match for key, value in match.groupdict().items() if value}


_SECTION = re.compile(
    r"m(?P<m>\d+)|n(?P<n>\d+)|mmax(?P<mmax>\d+)|inc(?P<inc>\d+)"
    r"|mstd(?P<mstd>\d+\.?\d*)|p(?P<p>\d+\.?\d*)|t(?P<t>weights|3a|3aw)"
)

# Each name's entry in `MATRICES`, and its amount at magnitude 10 for a step and a picture's height and width.
_WARPS: dict[str, tuple[str, Callable[[TimmOperation, int, int], float]]] = {
    "Rotate": ("rotate", lambda step, height, width: 30),
    "ShearX": ("shear_x", lambda step, height, width: 0.3),
    "ShearY": ("shear_y", lambda step, height, width: 0.3),
    "TranslateX": ("translate_x", lambda step, height, width: step.translate_const),
    "TranslateY": ("translate_y", lambda step, height, width: step.translate_const),
    "TranslateXRel": ("translate_x", lambda step, height, width: step.translate_pct * width),
    "TranslateYRel": ("translate_y", lambda step, height, width: step.translate_pct * height),
}

_Colour = Callable[[float, float], list[Operation]]
"""From a strength, which is 1 at magnitude 10, and a random sign."""


def _recolour(kernel: str, amount: float = 0.0) -> list[Operation]:
    return [Recolour(kernel, amount, 0.0)]


def _enhance(kernel: str) -> _Colour:
    return lambda strength, sign: _recolour(kernel, 1.8 * strength - 0.9)


def _enhance_increasing(kernel: str) -> _Colour:
    return lambda strength, sign: _recolour(kernel, max(sign * 0.9 * strength, -0.9))


def _posterize(bits: int) -> list[Operation]:
    if bits < 1:
        return _recolour("brightness", -1)  # black, where "posterize" would keep one bit
    return _recolour("posterize", min(bits, 8))


def _desaturate(strength: float, sign: float) -> list[Operation]:
    if strength >= 1:
        return [GREY]
    return _recolour("color", -0.5 - 0.5 * strength)


def _blur_as_pillow(sigma: float) -> list[Operation]:
    """Three box blurs, whose outermost pixels count by the fraction that gives the Gaussian's variance."""
    variance = sigma * sigma / 3
    whole = math.floor((math.sqrt(12 * variance + 1) - 1) / 2)
    fraction = (2 * whole + 1) * (3 * variance - whole * (whole + 1)) / (6 * ((whole + 1) ** 2 - variance))
    across = Blur((0, whole + 1), decay=1.0, outermost=fraction, mode="edge")
    down = across._replace(radii=(whole + 1, 0))
    return [across, across, across, down, down, down]  # Pillow rounds after each


def _blur_at_random(strength: float, sign: float) -> list[Operation]:
    return _blur_as_pillow(arguments.between((0.1, 2 * min(strength, 1)), rng().random()))


_ENHANCEMENTS = {
    "Color": "color",
    "Contrast": "contrast",
    "Brightness": "brightness",
    "Sharpness": "sharpen_inside",
}
_COLOURS: dict[str, _Colour] = {
    **{name: _enhance(kernel) for name, kernel in _ENHANCEMENTS.items()},
    **{name + "Increasing": _enhance_increasing(kernel) for name, kernel in _ENHANCEMENTS.items()},
    "AutoContrast": lambda strength, sign: _recolour("auto_contrast"),
    "Equalize": lambda strength, sign: _recolour("equalize_as_pillow"),
    "Invert": lambda strength, sign: _recolour("solarize", 0),
    "Posterize": lambda strength, sign: _posterize(int(4 * strength)),
    "PosterizeIncreasing": lambda strength, sign: _posterize(4 - int(4 * strength)),
    "PosterizeOriginal": lambda strength, sign: _posterize(4 + int(4 * strength)),
    "Solarize": lambda strength, sign: _recolour("solarize", min(int(256 * strength), 256)),
    "SolarizeIncreasing": lambda strength, sign: _recolour("solarize", max(256 - int(256 * strength), 0)),
    "SolarizeAdd": lambda strength, sign: _recolour("solarize_add", min(int(110 * strength), 128)),
    "Desaturate": _desaturate,
    "GaussianBlur": lambda strength, sign: _blur_as_pillow(0.1 + 1.9 * min(strength, 1)),
    "GaussianBlurRand": _blur_at_random,
}

_ALWAYS = ["AutoContrast", "Equalize", "Invert", "SolarizeAdd"]
_ALWAYS += ["Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel"]
_GRADED = ["Posterize", "Solarize", *_ENHANCEMENTS]
_THREE_AUGMENT = ["SolarizeIncreasing", "Desaturate", "GaussianBlur"]
# What a string may choose from: names, or names with their weights.
_CHOICES: dict[str, list[str] | dict[str, float]] = {
    "inc0": _ALWAYS + _GRADED,
    "inc1": _ALWAYS + [name + "Increasing" for name in _GRADED],
    "3a": _THREE_AUGMENT,
    "3aw": {
        **dict.fromkeys(_THREE_AUGMENT, 6),
        "Rotate": 3,
        **dict.fromkeys(["ShearX", "ShearY"], 2),
        **dict.fromkeys(["AutoContrast", "Equalize", "Invert", "PosterizeIncreasing"], 1),
        **dict.fromkeys([name + "Increasing" for name in _ENHANCEMENTS], 1),
    },
    "weights": {
        "Rotate": 3,
        **dict.fromkeys(["ShearX", "ShearY"], 2),
        **dict.fromkeys(["TranslateXRel", "TranslateYRel"], 1),
        **dict.fromkeys(["AutoContrast", "ColorIncreasing", "SharpnessIncreasing"], 0.25),
        **dict.fromkeys(["Equalize", "Invert", "SolarizeAdd", "SolarizeIncreasing"], 0.05),
        **dict.fromkeys(["PosterizeIncreasing", "ContrastIncreasing", "BrightnessIncreasing"], 0.05),
    },
}
