"""Telling the class folders of an image tree from folders such as `train` and `validation`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from batchwell.cli.data.places import Place
from batchwell.images.folder import ClassFolders
from batchwell.lists.names import IMAGE_EXTENSIONS

_TRAINING_WORDS = frozenset({"train", "training", "trainset", "trainval"})
_SPLIT_WORDS = _TRAINING_WORDS | {
    "val", "valid", "validate", "validation", "valset", "dev", "eval", "evaluation", "holdout",
    "test", "testing", "testset",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Splits:
    """Where the classes of a tree are. A tree without splits has just `main`."""

    main: Place
    """The folder to train on."""
    classes: list[str]
    """Its subfolders that hold images."""
    others: dict[str, Place]
    """The other splits, by their names."""


def find_splits(root: Place) -> Splits:
    """Looks through any folder that only wraps another, as unpacked archives leave them."""
    root, names = _unwrapped(root)
    split_names = [name for name in names if _words(name) & _SPLIT_WORDS]
    if not _are_splits(root, split_names, len(names)):
        return Splits(root, names, {})
    main = min(split_names, key=lambda name: not _words(name) & _TRAINING_WORDS)
    others = {name: _unwrapped(root / name)[0] for name in names if name != main}
    return Splits(*_unwrapped(root / main), others)


def folders_with_images(parent: Place) -> list[str]:
    """The sorted names of the subfolders that hold an image at any depth."""
    subfolders, _ = _entries(parent)
    return [name for name in sorted(subfolders) if _holds_an_image(parent / name)]


def _entries(folder: Place) -> tuple[list[str], list[str]]:
    """The names of the subfolders and of the images that `images.Folder` would see directly in `folder`."""
    return ClassFolders(str(folder), IMAGE_EXTENSIONS).entries("")


def _holds_an_image(top: Place) -> bool:
    pending, seen = [top], set()
    while pending:
        folder = pending.pop().resolve()
        if folder in seen:  # links can form a loop
            continue
        seen.add(folder)
        subfolders, images = _entries(folder)
        if images:
            return True
        pending += [folder / name for name in subfolders]
    return False


def _unwrapped(folder: Place) -> tuple[Place, list[str]]:
    """The first folder down from `folder` that holds more than one other, and `folders_with_images` of it."""
    names = folders_with_images(folder)
    while len(names) == 1:
        _, images = _entries(folder / names[0])
        if images:  # a single class
            break
        folder /= names[0]
        names = folders_with_images(folder)
    return folder, names


def _are_splits(root: Place, split_names: list[str], folders: int) -> bool:
    """A train is also a vehicle, and a test tube a class of ImageNet, so one name does not decide."""
    if not split_names or 2 * len(split_names) < folders:
        return False
    if len(split_names) > 1 or folders == 1:
        return True
    return len(folders_with_images(root / split_names[0])) > 1


def _words(name: str) -> set[str]:
    """Of "seg_train", "val2017" or "TrainImages"."""
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
