"""What `Folder` and `List` share: a table of paths, read and decoded one by one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.base.blocks import Blocks
from batchwell.images.decoding import decode_encoded, read_file
from batchwell.images.pillow_formats import Image
from batchwell.memory.flat_arrays import FlatArray, StringTable
from batchwell.storage.encoded import Encoded, EncodedSource
from batchwell.storage.url import StorageOptions, Url, is_url, options_text


class ImageFiles(EncodedSource):
    """Image files by their paths below `root`, with a label for each or for none. Both may be URLs."""

    _url_options: str | None = None
    """The `storage_options` as a `Url` holds them. None if all files are local."""

    def __init__(
        self,
        root: str,
        paths: StringTable,
        labels: FlatArray | None,
        transform: Callable[[Any], Any] | None,
        mode: str,
        exif_orientation: bool,
        max_pixels: int,
        storage_options: StorageOptions | None,
        target_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(len(paths), labels, transform, target_transform)
        self.root = root
        self.mode = mode
        self.exif_orientation = exif_orientation
        self.max_pixels = max_pixels
        self._paths = paths
        if isinstance(root, Url) or paths.mentions(b"://"):
            self._url_options = options_text(storage_options)

    def __repr__(self) -> str:
        return f"<batchwell.images.{type(self).__name__} of {len(self):,} images under {self.root}>"

    def sample_name(self, index: int) -> str:
        """The path or URL of the file."""
        name = os.fsdecode(self._paths[index])
        if self._url_options is None:
            return os.path.join(self.root, name)
        return located(self.root, name, self._url_options)

    def expect(self, indices: npt.NDArray[np.int64]) -> Iterable[str]:
        """Each file is read whole."""
        return map(self.sample_name, indices.tolist())

    @property
    def is_remote(self) -> bool:
        """Whether any file lies behind a URL."""
        return self._url_options is not None

    def stored_blocks(self) -> Blocks:
        """Each file is a block of its own."""
        return Blocks.apart(len(self))

    @property
    def samples(self) -> Sequence[Any]:
        """Each sample's (path, label), or its path where there are no labels. Made on demand."""
        return _Samples(self)

    def _hands_over_encoded(self) -> bool:
        return self.mode == "RGB" and super()._hands_over_encoded()

    def _decoded(self, index: int) -> Any:
        pixels = decode_encoded(self._encoded(index), self.mode)
        if self.transform is not None and self.mode == "RGB":  # torchvision's transforms expect PIL
            return self._transformed(Image.fromarray(pixels))
        return self._transformed(pixels)

    def _read(self, index: int) -> Encoded:
        data = read_file(self.sample_name(index))
        data.exif_orientation, data.max_pixels = self.exif_orientation, self.max_pixels
        return data


def located(root: str, name: str, url_options: str) -> str:
    """Where a name leads: a URL or an absolute path stands for itself, and all else starts at `root`."""
    if is_url(name):
        return Url(name, url_options)
    if isinstance(root, Url) and not os.path.isabs(name):
        return root.child(name)
    return os.path.join(root, name)


class _Samples(Sequence[Any]):
    """`ImageFiles.samples`, without a Python object for each."""

    def __init__(self, files: ImageFiles) -> None:
        self._files = files

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return self._files._labelled(self._files.sample_name(index), index)
