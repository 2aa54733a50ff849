"""Images named by the lines of a text file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from batchwell.base.errors import DataError
from batchwell.images.decoding import check_options
from batchwell.images.files import ImageFiles
from batchwell.lists.listing import read_list
from batchwell.lists.names import Store
from batchwell.lists.options import Columns, ListOptions
from batchwell.storage.encoded import MAX_PIXELS, Encoded


class List(ImageFiles):
    """Lines of "path" give images, and lines of "path label" give (image, label).

    Relative paths start at `root`, by default the list's folder. Labels are integers, floats or class
    names; names are numbered in sorted order, or as in `classes`. `columns` picks the path and then the
    labels from a wider table, by title or position; several labels make a vector. `encoding`, `delimiter`
    and `header` (True or False) say what is otherwise judged from the file. `mode`, `exif_orientation` and
    `max_pixels` are those of `decode`.
    """

    def __init__(
        self,
        list_file: str | os.PathLike[str],
        root: str | os.PathLike[str] | None = None,
        transform: Callable[[Any], Any] | None = None,
        *,
        classes: Iterable[str] | None = None,
        columns: Columns | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        header: bool | None = None,
        mode: str = "RGB",
        exif_orientation: bool = True,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        check_options(mode, max_pixels)
        options = ListOptions(classes, columns, encoding, delimiter, header)
        list_file = os.path.abspath(os.path.expanduser(list_file))
        if root is None:
            root = os.path.dirname(list_file)
        root = os.path.abspath(os.path.expanduser(root))
        listing = read_list(list_file, _files_under(root), options)
        super().__init__(root, listing.names, listing.labels, transform, mode, exif_orientation, max_pixels)
        self.class_to_idx = listing.class_to_idx
        self.classes = listing.classes

    def _read(self, index: int) -> Encoded:
        try:
            return super()._read(index)
        except DataError as error:
            if self._paths[index].isascii() or os.path.lexists(self.sample_name(index)):
                raise
            raise DataError(
                f"{error}. If the name is misread, give the list's encoding with encoding=."
            ) from None


def _files_under(root: str) -> Store:
    def holds(path: str) -> bool:
        return os.path.isfile(os.path.join(os.fsencode(root), _path_bytes(path)))

    return Store(_path_bytes, holds)


def _path_bytes(path: str) -> bytes:
    try:
        return os.fsencode(path)
    except UnicodeEncodeError:  # an ASCII locale, as in many containers; the names on disk are still UTF-8
        return path.encode("utf-8", "surrogateescape")
