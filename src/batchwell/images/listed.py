"""Images named by the lines of a text file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from batchwell.images.decoding import check_options
from batchwell.images.files import ImageFiles
from batchwell.lists.listing import read_list
from batchwell.storage.encoded import MAX_PIXELS


class List(ImageFiles):
    """Lines of "path" give images, and lines of "path label" give (image, label).

    Relative paths start at `root`, by default the list's folder. Labels are integers, floats or class
    names; names are numbered in sorted order, or as in `classes`. `columns` picks the path and perhaps the
    label from a wider table, by header name or position. `mode`, `exif_orientation` and `max_pixels` are
    those of `decode`.
    """

    def __init__(
        self,
        list_file: str | os.PathLike[str],
        root: str | os.PathLike[str] | None = None,
        transform: Callable[[Any], Any] | None = None,
        *,
        classes: Iterable[str] | None = None,
        columns: Sequence[str | int] | None = None,
        encoding: str | None = None,
        mode: str = "RGB",
        exif_orientation: bool = True,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        check_options(mode, max_pixels)
        list_file = os.path.abspath(os.path.expanduser(list_file))
        start = os.path.dirname(list_file) if root is None else os.path.abspath(os.path.expanduser(root))
        listing = read_list(
            list_file,
            lambda path: os.path.isfile(os.path.join(os.fsencode(start), _path_bytes(path))),
            _path_bytes,
            classes=classes,
            columns=columns,
            encoding=encoding,
        )
        self.class_to_idx = listing.class_to_idx
        self.classes = None if listing.class_to_idx is None else list(listing.class_to_idx)
        super().__init__(start, listing.names, listing.labels, transform, mode, exif_orientation, max_pixels)


def _path_bytes(path: str) -> bytes:
    try:
        return os.fsencode(path)
    except UnicodeEncodeError:  # an ASCII locale, as in many containers; the names on disk are still UTF-8
        return path.encode("utf-8", "surrogateescape")
