"""Lays out captioned pictures in a grid."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.libraries.extras import require

_SMALLEST, _LARGEST = 112, 256  # the longer side of the largest picture, as drawn
_GAP, _VIEW_GAP, _CAPTION = 10, 2, 20
_MAX_VIEWS = 16


@dataclass(frozen=True, slots=True)
class Cell:
    views: list[Any]
    """uint8 RGB arrays, drawn side by side."""
    caption: str


def draw_grid(cells: list[Cell]) -> Any:
    image, draw, font = (require(f"PIL.{name}", "images") for name in ("Image", "ImageDraw", "ImageFont"))
    strips = [_scaled(cell.views[:_MAX_VIEWS], image) for cell in cells]
    width = max(_SMALLEST, *(sum(view.width + _VIEW_GAP for view in strip) - _VIEW_GAP for strip in strips))
    height = max(view.height for strip in strips for view in strip)
    step_x, step_y = width + _GAP, height + _GAP + (_CAPTION if any(cell.caption for cell in cells) else 0)
    columns = min(len(cells), max(1, round(math.sqrt(1.4 * len(cells) * step_y / step_x))))
    sheet = image.new("RGB", (columns * step_x + _GAP, -(-len(cells) // columns) * step_y + _GAP), "white")
    pen, typeface = draw.Draw(sheet), font.load_default(13)
    for number, (cell, strip) in enumerate(zip(cells, strips, strict=True)):
        x, y = number % columns * step_x + _GAP, number // columns * step_y + _GAP
        caption = " ".join(cell.caption[:200].encode(errors="replace").decode().split())
        while pen.textlength(caption, typeface) > width:
            caption = caption[:-4] + "..."
        pen.text((x, y + height + 3), caption, "black", typeface)
        for view in strip:
            sheet.paste(view, (x, y))
            x += view.width + _VIEW_GAP
    return sheet


def _scaled(views: list[Any], image: Any) -> list[Any]:
    """All by one factor, so that small views look small. Enlarging keeps the pixels sharp."""
    longest = max(max(view.shape[:2]) for view in views)
    factor = math.ceil(_SMALLEST / longest) if longest < _SMALLEST else min(1, _LARGEST / longest)
    resampling = image.Resampling.NEAREST if factor >= 1 else image.Resampling.LANCZOS
    return [
        image.fromarray(np.ascontiguousarray(view)).resize(
            [max(1, round(side * factor)) for side in view.shape[1::-1]], resampling
        )
        for view in views
    ]
