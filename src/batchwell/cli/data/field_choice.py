"""Which fields of tar shards or Parquet files the commands read, and which of them hold pictures."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from batchwell.cli.data.kinds import looks_like_image
from batchwell.storage.encoded import Encoded
from batchwell.storage.file_version import FileVersion
from batchwell.tar import Samples

_PICTURE_ENDINGS = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm")


def usual_fields(samples: Samples) -> list[str]:
    """Those that most samples have. Pictures that come in several formats are one field, "jpg;png"."""
    counts = samples.endings
    formats = [ending for ending in counts if ending in _PICTURE_ENDINGS]
    pictures = sum(counts[ending] for ending in formats)
    if formats and pictures <= len(samples):  # otherwise some sample has two, such as a picture and its mask
        others = {ending: count for ending, count in counts.items() if ending not in formats}
        counts = {";".join(formats): pictures, **others}
    return [name for name, count in counts.items() if 2 * count > len(samples)]


def is_picture_ending(ending: str) -> bool:
    """Also for such as "depth.png"."""
    return ending.rpartition(".")[2] in _PICTURE_ENDINGS


def columns_of(path: str) -> list[str]:
    """The names of all columns of a Parquet file, but for the index that pandas adds."""
    from batchwell.parquet.footer import column_names  # loads pyarrow

    return [name for name in column_names(FileVersion.of(path)) if not name.startswith("__index_level_")]


def are_pictures(values: Iterable[Any]) -> bool:
    """Whether at least a quarter look like pictures, so that the others are damaged ones."""
    votes = [isinstance(value, bytes) and looks_like_image(value) for value in values if value is not None]
    return bool(votes) and 4 * sum(votes) >= len(votes)


def picture_size(data: bytes, field: str) -> tuple[int, int]:
    """Height and width, by decoding all of it. A DataError names the field."""
    from batchwell.images.decoding import decode_encoded  # loads the image libraries

    encoded = Encoded(data)
    encoded.name = f"field {field}"
    height, width, _ = decode_encoded(encoded, "RGB").shape
    return height, width
