"""Images and their masks, from two folders."""

from __future__ import annotations

import importlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.base.blocks import Blocks
from batchwell.base.errors import warn
from batchwell.base.scope import transforming
from batchwell.base.source import BatchRequest, Source
from batchwell.images.decoding import check_options, open_stored
from batchwell.images.files import ImageFiles
from batchwell.images.jpeg import Jpeg
from batchwell.images.masks import Frame, check_drawn_on, decoded_mask, turn_for_mask
from batchwell.images.partners import Side, partners
from batchwell.images.pillow_formats import Image
from batchwell.images.pixels import Pixels, contiguous_copy
from batchwell.memory.flat_arrays import StringTable, checked_index, packed
from batchwell.storage.encoded import MAX_PIXELS, is_user_code
from batchwell.storage.paths import resolved
from batchwell.storage.url import StorageOptions


class Pairs(Source):
    """(image, mask) for the files under `images` and `masks` whose paths are the same but for the ending.

    A file without a partner is an error. `image_ending` and `mask_ending` choose files, and are cut off
    before names are compared: "_mask.png" pairs "a_mask.png" with "a.jpg". `names` chooses pairs, in
    its order. `drawn_on` is "stored" or "upright": how masks lie on images that have an EXIF orientation.

    `transform` takes both. It is one of `augment`, of torchvision's v2 or of Albumentations, or a function
    of (image, mask).
    """

    transform: Any

    def __init__(
        self,
        images: str | os.PathLike[str],
        masks: str | os.PathLike[str],
        transform: Callable[..., Any] | None = None,
        *,
        names: Iterable[str] | None = None,
        image_ending: str | None = None,
        mask_ending: str | None = None,
        drawn_on: str | None = None,
        exif_orientation: bool = True,
        max_pixels: int = MAX_PIXELS,
        storage_options: StorageOptions | None = None,
    ) -> None:
        check_options("RGB", max_pixels)
        check_drawn_on(drawn_on)
        _check_transform(transform)
        self.transform = transform
        self.drawn_on = drawn_on
        image_side = Side("image", resolved(images, storage_options), image_ending)
        mask_side = Side("mask", resolved(masks, storage_options), mask_ending)
        image_paths, mask_paths = partners(image_side, mask_side, names)

        if mask_ending is None:
            _warn_of_lossy_masks(mask_side.root, mask_paths)

        def files(root: str, paths: list[str]) -> ImageFiles:
            table = StringTable([packed(map(os.fsencode, paths))])
            return ImageFiles(root, table, None, None, "RGB", exif_orientation, max_pixels, storage_options)

        self._images = files(image_side.root, image_paths)
        self._masks = files(mask_side.root, mask_paths)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> Any:
        index = checked_index(index, len(self))
        if self.transform is None:
            return self._decoded(index)
        if hasattr(type(self.transform), "takes_encoded"):  # one of augment's
            return _as_pair(self.transform(**self._keywords(index)))
        image, mask = self._decoded(index)
        with transforming():
            return _as_pair(_called(self.transform, image, mask))

    def __repr__(self) -> str:
        return f"<batchwell.images.Pairs of {len(self):,} images under {self._images.root}>"

    def sample_name(self, index: int) -> str:
        """The path or URL of the image."""
        return self._images.sample_name(index)

    def mask_name(self, index: int) -> str:
        """The path or URL of its mask."""
        return self._masks.sample_name(index)

    def read_batch(self, request: BatchRequest) -> Any | None:
        """The batch, where the transform can fill it from encoded bytes."""
        if not hasattr(type(self.transform), "fill_pairs"):
            return None
        return self.transform.fill_pairs(request, self._keywords)

    def expect(self, indices: npt.NDArray[np.int64]) -> Iterator[str]:
        """Both files are read whole."""
        for index in indices.tolist():
            yield self.sample_name(index)
            yield self.mask_name(index)

    def stored_blocks(self) -> Blocks:
        """Each pair is a block of its own."""
        return Blocks.apart(len(self))

    @property
    def is_remote(self) -> bool:
        """Whether either folder lies behind a URL."""
        return self._images.is_remote or self._masks.is_remote

    @property
    def runs_user_code(self) -> bool:
        """False also for a transform that says so itself, as `augment`'s do."""
        return is_user_code(self.transform)

    def _keywords(self, index: int) -> dict[str, Any]:
        """For a pipeline of `augment`."""
        keywords: dict[str, Any] = {"image": self._images._encoded(index), "mask": self._masks._read(index)}
        if self.drawn_on is not None:
            keywords["drawn_on"] = self.drawn_on
        return keywords

    def _decoded(self, index: int) -> tuple[Pixels, Pixels]:
        data = self._images._encoded(index)
        stored, orientation = open_stored(data)
        if isinstance(stored, Jpeg):
            stored = stored.whole()
        image = orientation.upright(stored)
        mask = decoded_mask(self._masks._read(index))
        turn = turn_for_mask(
            mask, Frame(data.name, (image.shape[0], image.shape[1]), orientation), self.drawn_on
        )
        return contiguous_copy(image), contiguous_copy(turn.upright(mask.values))


def _warn_of_lossy_masks(root: str, paths: list[str]) -> None:
    lossy = next((path for path in paths if path.lower().endswith((".jpg", ".jpeg"))), None)
    if lossy is not None:
        warn(
            f"{root}: the mask {lossy} is a JPEG, which does not keep classes exact. Are the two folders "
            'swapped? If it is meant, pass mask_ending=".jpg".'
        )


def _is_from(transform: Any, package: str) -> bool:
    return any(f"{kind.__module__}.".startswith(f"{package}.") for kind in type(transform).__mro__)


def _check_transform(transform: Any) -> None:
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be callable, not {type(transform).__name__}")
    if _is_from(transform, "torchvision.transforms.transforms"):
        raise TypeError(
            "torchvision's first transforms take no mask. Use torchvision.transforms.v2, or augment."
        )


def _called(transform: Callable[..., Any], image: Pixels, mask: Pixels) -> Any:
    """In the way that its library expects."""
    if _is_from(transform, "torchvision.transforms.v2"):
        if mask.ndim == 3:
            mask = mask.transpose(2, 0, 1)
        # It would take a PIL image for a second picture, and change its colours.
        tv_mask = importlib.import_module("torchvision.tv_tensors").Mask(mask)
        return transform(Image.fromarray(image), tv_mask)
    if _takes_two_by_position(transform) and not _is_from(transform, "albumentations"):
        return transform(image, mask)
    return transform(image=image, mask=mask)


def _takes_two_by_position(transform: Callable[..., Any]) -> bool:
    try:
        inspect.signature(transform).bind(None, None)
    except TypeError:
        return False
    return True


def _as_pair(result: Any) -> Any:
    """A dict of just the image and the mask becomes a tuple, also in each of several views."""
    if isinstance(result, Mapping) and result.keys() == {"image", "mask"}:
        return result["image"], result["mask"]
    if type(result) is tuple:
        return tuple(map(_as_pair, result))
    return result
