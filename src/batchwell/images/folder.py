"""A folder with one subfolder of images per class."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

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
        endings = tuple(map(str.lower, [extensions] if isinstance(extensions, str) else extensions))
        tree = _Tree(root, endings)
        present = sorted(tree.entries("")[0])
        self.class_to_idx = class_numbers(present if classes is None else classes)
        self.classes = list(self.class_to_idx)
        blocks = {name: packed(map(os.fsencode, tree.images(name))) for name in present}
        counts = {name: len(lengths) for name, (_, lengths) in blocks.items() if len(lengths)}
        if not counts:
            raise DataError(
                f"{root}: no images in class folders. Expected files like {os.path.join('cat', '1.jpg')} "
                "under it; for images without class folders, list them in a file for images.List."
            )
        if unknown := [name for name in counts if name not in self.class_to_idx]:
            raise DataError(f"{root}: these folders hold images but are not in classes=: {_some(unknown)}")
        if tree.hidden:
            warn(f"{root}: skipped hidden folders, which torchvision would read: {_some(tree.hidden)}")
        if classes is None and (empty := [name for name in present if name not in counts]):
            warn(f"{root}: these folders count as classes but hold no images: {_some(empty)}")
        labels = np.repeat([self.class_to_idx[name] for name in counts], list(counts.values()))
        paths = StringTable([blocks[name] for name in counts])
        super().__init__(
            root, paths, FlatArray([labels], np.int64), transform, mode, exif_orientation, max_pixels
        )


class _Tree:
    def __init__(self, root: str, endings: tuple[str, ...]) -> None:
        self.root = root
        self.endings = endings
        self.hidden: list[str] = []

    def images(self, top: str) -> Iterator[str]:
        """The images under `top`, relative to the root: by folder, then by name."""
        found = {}
        pending: list[tuple[str, tuple[str, ...]]] = [(top, (os.path.realpath(self.root),))]
        while pending:
            folder, ancestors = pending.pop()
            real = os.path.realpath(os.path.join(self.root, folder))
            if real in ancestors:
                raise DataError(f"{os.path.join(self.root, folder)} links back to {real}, which contains it")
            subfolders, found[folder] = self.entries(folder)
            pending += [(os.path.join(folder, name), (*ancestors, real)) for name in subfolders]
        for folder in sorted(found):
            yield from map((folder + os.sep).__add__, sorted(found[folder]))

    def entries(self, folder: str) -> tuple[list[str], list[str]]:
        """The names of the subfolders and of the images directly in `folder`."""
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
        return subfolders, images


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
