"""Images named by the lines of a text file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from batchwell.base.errors import DataError, MissingFile
from batchwell.images.decoding import check_options
from batchwell.images.files import ImageFiles
from batchwell.images.lookups import read_image_list
from batchwell.lists.options import Columns, ListOptions
from batchwell.storage.encoded import MAX_PIXELS, Encoded
from batchwell.storage.paths import folder_of, resolved
from batchwell.storage.url import StorageOptions, Url, options_text


class List(ImageFiles):
    """Lines of "path" give images, and lines of "path label" give (image, label).

    Relative paths start at `root`, by default the list's folder. Labels are integers, floats or class
    names; names are numbered in sorted order, or as in `classes`. `columns` picks the path and then the
    labels from a wider table, by title or position; several labels make a vector. `encoding`, `delimiter`
    and `header` (True or False) say what is otherwise judged from the file. `mode`, `exif_orientation` and
    `max_pixels` are those of `decode`. The list, `root` and each path may be URLs, which `storage_options`
    give access to. `target_transform` is applied to each label.
    """

    def __init__(
        self,
        list_file: str | os.PathLike[str],
        root: str | os.PathLike[str] | None = None,
        transform: Callable[[Any], Any] | None = None,
        *,
        target_transform: Callable[[Any], Any] | None = None,
        classes: Iterable[str] | None = None,
        columns: Columns | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        header: bool | None = None,
        mode: str = "RGB",
        exif_orientation: bool = True,
        max_pixels: int = MAX_PIXELS,
        storage_options: StorageOptions | None = None,
    ) -> None:
        check_options(mode, max_pixels)
        options = ListOptions(classes, columns, encoding, delimiter, header)
        list_file = resolved(list_file, storage_options)
        root = resolved(folder_of(list_file) if root is None else root, storage_options)
        listing = read_image_list(list_file, root, options_text(storage_options), options)
        super().__init__(
            root,
            listing.names,
            listing.labels,
            transform,
            mode,
            exif_orientation,
            max_pixels,
            storage_options,
            target_transform,
        )
        self.class_to_idx = listing.class_to_idx
        self.classes = listing.classes

    def _read(self, index: int) -> Encoded:
        try:
            return super()._read(index)
        except DataError as error:
            if self._paths[index].isascii() or not self._is_missing(index, error):
                raise
            raise DataError(
                f"{error}. If the name is misread, give the list's encoding with encoding=."
            ) from None

    def _is_missing(self, index: int, error: DataError) -> bool:
        path = self.sample_name(index)
        if isinstance(path, Url):
            return isinstance(error, MissingFile)
        return not os.path.lexists(path)
