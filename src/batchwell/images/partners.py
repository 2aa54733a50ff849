"""Which mask belongs to which image, going by their paths."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from batchwell.base.errors import DataError
from batchwell.images.folder import ClassFolders
from batchwell.lists.names import IMAGE_EXTENSIONS
from batchwell.storage.url import Url

_MOST_NAMED = 20
Files = dict[str, list[str]]
"""For each name, the relative paths of the files that have it."""


class Side(NamedTuple):
    """The folder of the images, or that of the masks."""

    noun: str
    root: str
    ending: str | None
    """None for that of any image format."""

    @property
    def is_on_the_web(self) -> bool:
        """Whether it lies behind HTTP, which cannot list a folder."""
        return isinstance(self.root, Url) and self.root.is_web

    def paths(self) -> list[str]:
        """Of its files, relative to `root`."""
        tree = ClassFolders(self.root, [self.ending] if self.ending else IMAGE_EXTENSIONS)
        top = tree.entries("")
        return [*top.images, *(path for folder in top.folders for path in tree.images(folder))]

    def by_name(self, paths: Iterable[str]) -> Files:
        """A file's name is its path without the ending."""
        files: Files = {}
        for path in paths:
            name = path[: -len(self.ending)] if self.ending else os.path.splitext(path)[0]
            files.setdefault(_composed(name), []).append(path)
        return files


def partners(images: Side, masks: Side, names: Iterable[str] | None) -> tuple[list[str], list[str]]:
    """The paths of the images and of their masks: for `names`, or else for all, sorted by name."""
    if images.is_on_the_web or masks.is_on_the_web:
        return _unlisted(images, masks, names)
    mask_paths = masks.paths()
    image_files = images.by_name(_without_masks(images, masks, mask_paths))
    mask_files = masks.by_name(mask_paths)
    for side, files in ((images, image_files), (masks, mask_files)):
        if not files:
            raise DataError(f"{side.root}: holds no {side.noun}s, going by the ending of the files' names")
    if names is None:
        _require_partners(images, image_files, masks, mask_files)
        chosen = sorted(image_files)
    else:
        chosen = [_composed(name) for name in _listed(names)]
    return _path_for_each(chosen, images, image_files), _path_for_each(chosen, masks, mask_files)


def _unlisted(images: Side, masks: Side, names: Iterable[str] | None) -> tuple[list[str], list[str]]:
    """A file that is missing is named only when it is read."""
    if names is None or images.ending is None or masks.ending is None:
        raise ValueError(
            'HTTP cannot list a folder, so pass names=, image_ending=".jpg" and mask_ending=".png"'
        )
    listed = _listed(names)
    return [name + images.ending for name in listed], [name + masks.ending for name in listed]


def _without_masks(images: Side, masks: Side, mask_paths: list[str]) -> list[str]:
    """The masks may lie among the images, or in a folder within theirs."""
    if images.root == masks.root and masks.ending is None:
        raise ValueError(
            'images and masks are one folder, so say which files are masks: mask_ending="_mask.png"'
        )
    taken = {os.path.join(masks.root, path) for path in mask_paths}
    return [path for path in images.paths() if os.path.join(images.root, path) not in taken]


def _require_partners(images: Side, image_files: Files, masks: Side, mask_files: Files) -> None:
    complaints = []
    if alone := _paths_alone(image_files, mask_files):
        complaints.append(f"Under {images.root}, no mask belongs to {_some(alone)}.")
    if alone := _paths_alone(mask_files, image_files):
        complaints.append(f"Under {masks.root}, no image belongs to {_some(alone)}.")
    if not complaints:
        return
    remedy = "To use only some of the files, pass names=."
    if image_files.keys().isdisjoint(mask_files):
        remedy = 'If names differ at their end, say how: mask_ending="_mask.png", or image_ending=.'
    raise DataError(" ".join([*complaints, remedy]))


def _paths_alone(files: Files, others: Files) -> list[str]:
    return sorted(path for name in files.keys() - others.keys() for path in files[name])


def _listed(names: Iterable[str]) -> list[str]:
    """An open file gives its lines."""
    if isinstance(names, str | os.PathLike):
        raise TypeError(f"names must be a list of names; for a file of them, pass open({os.fspath(names)!r})")
    listed = [name.strip("\ufeff\r\n") for name in names if name.strip()]
    if not listed:
        raise ValueError("names is empty")
    return listed


def _path_for_each(names: list[str], side: Side, files: Files) -> list[str]:
    missing = [name for name in names if name not in files]
    if missing:
        raise DataError(
            f"Under {side.root}, there is no {side.noun} for {_some(missing)}. Names have no ending."
        )
    for name in names:
        if len(files[name]) > 1:
            raise DataError(
                f"Under {side.root}, {' and '.join(sorted(files[name]))} have the same name. "
                f"Choose with {side.noun}_ending=."
            )
    return [files[name][0] for name in names]


def _composed(name: str) -> str:
    """macOS may store an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        return f"{shown} and {len(names) - _MOST_NAMED:,} more"
    return shown
