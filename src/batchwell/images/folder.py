"""A folder with one subfolder of images per class."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from batchwell.base.errors import DataError, warn
from batchwell.images.decoding import check_options
from batchwell.images.files import ImageFiles
from batchwell.lists.labels import class_numbers
from batchwell.lists.names import IMAGE_EXTENSIONS
from batchwell.memory.flat_arrays import FlatArray, StringTable, packed
from batchwell.storage.encoded import MAX_PIXELS

_SYSTEM_FOLDERS = frozenset({"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found", "@eaDir"})


class Folder(ImageFiles):
    """`root/class/.../image` as (image, label), in the order of torchvision's `ImageFolder`.

    `classes` fixes the numbering, so that a split which lacks a class keeps the labels of the others.
    `extensions` replaces the file endings that count as images. `mode`, `exif_orientation` and
    `max_pixels` are those of `decode`.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        classes: Iterable[str] | None = None,
        transform: Callable[[Any], Any] | None = None,
        *,
        extensions: str | Iterable[str] = IMAGE_EXTENSIONS,
        mode: str = "RGB",
        exif_orientation: bool = True,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        check_options(mode, max_pixels)
        if callable(classes):
            raise TypeError("the second argument of Folder is classes; pass the transform as transform=")
        root = os.path.abspath(os.path.expanduser(root))
        if isinstance(extensions, str):
            extensions = [extensions]
        tree = ClassFolders(root, extensions)
        folders = sorted(tree.entries("").folders)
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
        super().__init__(root, paths, labels, transform, mode, exif_orientation, max_pixels)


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

    def paths_under(self, folders: list[str]) -> tuple[StringTable, dict[str, int]]:
        """The images under one folder after the other, and how many each has that has any."""
        blocks, counts = [], {}
        for folder in folders:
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
            pending += [(os.path.join(folder, name), [*ancestors, real]) for name in contents.folders]
        for folder in sorted(images_in):
            prefix = folder + os.sep
            yield from (prefix + name for name in sorted(images_in[folder]))

    def entries(self, folder: str) -> _Contents:
        """What lies directly in `folder`, less what systems and editors leave there."""
        subfolders, images = [], []
        try:
            with os.scandir(os.path.join(self.root, folder)) as listing:
                for entry in listing:
                    name = entry.name
                    if not entry.is_dir():
                        # macOS keeps metadata in "._name.jpg" on foreign file systems.
                        if name.lower().endswith(self.endings) and not name.startswith("._"):
                            images.append(name)
                    elif name.startswith("."):
                        self.hidden.append(os.path.join(folder, name))
                    elif name not in _SYSTEM_FOLDERS:
                        subfolders.append(name)
        except OSError as error:
            raise DataError(f"{error.filename}: cannot be listed: {error.strerror}") from None
        return _Contents(subfolders, images)


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:5])
    if len(names) > 5:
        return f"{shown} and {len(names) - 5} more"
    return shown
