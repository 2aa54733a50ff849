"""A folder with one subfolder of images per class."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from batchwell.base.errors import DataError, MissingFile, warn
from batchwell.images.decoding import check_options
from batchwell.images.files import ImageFiles
from batchwell.lists.labels import class_numbers
from batchwell.lists.names import IMAGE_EXTENSIONS
from batchwell.memory.flat_arrays import FlatArray, StringTable, packed
from batchwell.storage.encoded import MAX_PIXELS
from batchwell.storage.folders import folders_under
from batchwell.storage.paths import resolved
from batchwell.storage.url import StorageOptions, Url

_SYSTEM_FOLDERS = frozenset({"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found", "@eaDir"})
_LISTED_AHEAD = 64


class Folder(ImageFiles):
    """`root/class/.../image` as (image, label), in the order of torchvision's `ImageFolder`.

    `classes` fixes the numbering, so that a split which lacks a class keeps the labels of the others.
    `extensions` replaces the file endings that count as images. `mode`, `exif_orientation` and
    `max_pixels` are those of `decode`. `root` may lie in a bucket, which `storage_options` give access to.
    `target_transform` is applied to each label.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        classes: Iterable[str] | None = None,
        transform: Callable[[Any], Any] | None = None,
        *,
        target_transform: Callable[[Any], Any] | None = None,
        extensions: str | Iterable[str] = IMAGE_EXTENSIONS,
        mode: str = "RGB",
        exif_orientation: bool = True,
        max_pixels: int = MAX_PIXELS,
        storage_options: StorageOptions | None = None,
    ) -> None:
        check_options(mode, max_pixels)
        if callable(classes):
            raise TypeError("the second argument of Folder is classes; pass the transform as transform=")
        root = resolved(root, storage_options)
        if isinstance(extensions, str):
            extensions = [extensions]
        tree = ClassFolders(root, extensions)
        folders = sorted(tree.entries("").folders)
        if not folders and isinstance(root, Url) and not any(folders_under(root).listing("")):
            raise MissingFile(f"{root}: the bucket holds nothing under this prefix")
        if classes is None:
            self.class_to_idx = class_numbers(folders)
        else:
            self.class_to_idx = class_numbers(classes)
        self.classes = list(self.class_to_idx)

        paths, counts = tree.paths_under(folders)
        _refuse_unusable_folders(root, counts, self.class_to_idx)
        if tree.hidden:
            warn(f"{root}: skipped hidden folders, which torchvision would read: {_some(tree.hidden)}")
        empty = [folder for folder in folders if folder not in counts]
        if empty and classes is None:
            warn(f"{root}: these folders count as classes but hold no images: {_some(empty)}")

        numbers = [self.class_to_idx[folder] for folder in counts]
        labels = FlatArray([np.repeat(numbers, list(counts.values()))], np.int64)
        super().__init__(
            root,
            paths,
            labels,
            transform,
            mode,
            exif_orientation,
            max_pixels,
            storage_options,
            target_transform,
        )


def _refuse_unusable_folders(root: str, counts: dict[str, int], class_to_idx: dict[str, int]) -> None:
    if not counts:
        raise DataError(
            f"{root}: no images in class folders. Expected files like {os.path.join('cat', '1.jpg')} "
            "under it; for images without class folders, list them in a file for images.List."
        )
    unknown = [folder for folder in counts if folder not in class_to_idx]
    if unknown:
        raise DataError(f"{root}: these folders hold images but are not in classes=: {_some(unknown)}")


class _Contents(NamedTuple):
    """The names of what lies directly in one folder, in no order."""

    folders: list[str]
    images: list[str]


class ClassFolders:
    """The folders and images below `root`. All paths are relative to it."""

    def __init__(self, root: str, extensions: Iterable[str]) -> None:
        self.root = root
        self.endings = tuple(extension.lower() for extension in extensions)
        self.hidden: list[str] = []
        """The hidden folders that have been passed over so far."""
        self._reader = folders_under(root)

    def paths_under(self, folders: list[str]) -> tuple[StringTable, dict[str, int]]:
        """The images under one folder after the other, and how many each has that has any."""
        blocks, counts = [], {}
        for number, folder in enumerate(folders):
            self._reader.expect(folders[number : number + _LISTED_AHEAD])
            paths = [os.fsencode(path) for path in self.images(folder)]
            if paths:
                blocks.append(packed(paths))
                counts[folder] = len(paths)
        return StringTable(blocks), counts

    def images(self, top: str) -> Iterator[str]:
        """The images under `top`: by folder, then by name. Links are followed."""
        images_in = {}
        # Each folder goes with the real paths of those above it, among which a link in a circle shows.
        pending = [(top, [os.path.realpath(self.root)])]
        while pending:
            folder, ancestors = pending.pop()
            path = os.path.join(self.root, folder)
            real = os.path.realpath(path)
            if real in ancestors:
                raise DataError(f"{path} links back to {real}, which contains it")
            contents = self.entries(folder)
            images_in[folder] = contents.images
            self._reader.expect([os.path.join(folder, name) for name in contents.folders])
            pending += [(os.path.join(folder, name), [*ancestors, real]) for name in contents.folders]
        for folder in sorted(images_in):
            prefix = folder + os.sep
            yield from (prefix + name for name in sorted(images_in[folder]))

    def entries(self, folder: str) -> _Contents:
        """What lies directly in `folder`, less what systems and editors leave there."""
        listing = self._reader.listing(folder)
        self.hidden += [os.path.join(folder, name) for name in listing.folders if name.startswith(".")]
        subfolders = [name for name in listing.folders if name[0] != "." and name not in _SYSTEM_FOLDERS]
        # macOS keeps metadata in "._name.jpg" on foreign file systems.
        images = [name for name in listing.files if name.lower().endswith(self.endings) and name[:2] != "._"]
        return _Contents(subfolders, images)


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:5])
    if len(names) > 5:
        return f"{shown} and {len(names) - 5} more"
    return shown
