"""How sources hand undecoded images to transforms that decode for themselves."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from batchwell.base.joined import Joined
from batchwell.base.source import BatchRequest, Source
from batchwell.base.wrappers import Leaves
from batchwell.memory.flat_arrays import FlatArray, checked_index

MAX_PIXELS = 178_956_970  # where Pillow draws the line too: half a gigabyte of RGB


class Encoded(bytes):
    """The bytes of an image, with what its source knows about them."""

    name = "the given bytes"
    exif_orientation = True
    max_pixels = MAX_PIXELS
    # A cell that all workers share holds `version` once that version of the file has decoded to its end.
    cell: npt.NDArray[np.uint32] | None = None
    version = 1

    @property
    def known_sound(self) -> bool:
        """Whether some worker has decoded this version to its end."""
        return self.cell is not None and bool(self.cell[0] == self.version)

    def set_version(self, *identity: int) -> None:
        """Tell this version of the file from others, by numbers that change with it."""
        self.version = hash(identity) & 0xFFFFFFFF | 1  # never 0, which every cell starts as

    def note_sound(self) -> None:
        """Record that this version has decoded to its end."""
        if self.cell is not None:
            self.cell[0] = self.version


def is_encoded(data: object) -> bool:
    """Whether it is a buffer of bytes, and so neither pixels nor a path."""
    if isinstance(data, np.ndarray):
        return data.ndim == 1 and data.dtype == np.uint8
    if isinstance(data, np.void):  # as h5py gives an opaque value, but also a record
        return data.dtype.names is None
    return isinstance(data, bytes | bytearray | memoryview)


def as_encoded(data: Any) -> Encoded:
    """A copy of any buffer of bytes, with the default options."""
    if not is_encoded(data):
        raise TypeError(f"expected the bytes or the path of an image, not {type(data).__name__}")
    if isinstance(data, np.ndarray | np.void):
        return Encoded(data.tobytes())
    return Encoded(data)


def takes_encoded(transform: Any) -> bool:
    """Whether it decodes for itself. It then has a `fill_batch`, as `EncodedSource` describes."""
    # Asked of the class, so that a wrapper that forwards attributes is not taken for what it wraps.
    return hasattr(type(transform), "takes_encoded") and bool(transform.takes_encoded)


def is_user_code(transform: Any) -> bool:
    """False for None, and for a transform that says so itself, as `augment`'s do."""
    return transform is not None and getattr(transform, "runs_user_code", True) is not False


class EncodedSource(Source):
    """A source of encoded samples, with or without labels.

    A transform with a true `takes_encoded` gets `Encoded` bytes. Its `fill_batch(request, read)` returns
    the collated results for `read(index)` of each sample, or None to decline.
    """

    def __init__(self, length: int, labels: FlatArray | None, transform: Any) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, not {type(transform).__name__}")
        self.transform = transform
        self._labels = labels
        self._sound = FlatArray([np.zeros(length, np.uint32)], np.uint32)

    def __len__(self) -> int:
        return len(self._sound.values)

    def __getitem__(self, index: int) -> Any:
        index = checked_index(index, len(self))
        if self._hands_over_encoded():
            sample = self._transformed(self._encoded(index))
        else:
            sample = self._decoded(index)
        return self._labelled(sample, index)

    @property
    def targets(self) -> npt.NDArray[Any] | None:
        """The label of every sample as a read-only array, or None where there are no labels."""
        if self._labels is None:
            return None
        view = self._labels.values.view()
        view.flags.writeable = False
        return view

    @property
    def runs_user_code(self) -> bool:
        """False also for a transform that says so itself, as `augment`'s do."""
        return is_user_code(self.transform)

    def read_batch(self, request: BatchRequest) -> Any | None:
        """The batch, where the transform can fill it from encoded bytes."""
        if not self._hands_over_encoded():
            return None
        images = self.transform.fill_batch(request, self._encoded)  # type: ignore[union-attr]
        if images is None or self._labels is None:
            return images
        return [images, torch.from_numpy(self._labels.values[request.indices])]

    def joined(self, leaves: Leaves) -> Joined | None:
        """Where all have labels of one form, or none."""
        if any(type(other).read_batch is not EncodedSource.read_batch for other in leaves.datasets):
            return None
        if len({other._label_form() for other in leaves.datasets}) > 1:
            return None
        return _JoinedEncoded(leaves)

    def _label_form(self) -> tuple[np.dtype[Any], tuple[int, ...]] | None:
        if self._labels is None:
            return None
        return self._labels.values.dtype, self._labels.values.shape[1:]

    def _hands_over_encoded(self) -> bool:
        return takes_encoded(self.transform)

    def _encoded(self, index: int) -> Encoded:
        data = self._read(index)
        data.cell = self._sound.values[index : index + 1]
        return data

    def _labelled(self, sample: Any, index: int) -> Any:
        if self._labels is None:
            return sample
        label = self._labels.values[index]
        if label.ndim == 0:
            return sample, label.item()
        return sample, label.copy()  # a view would let one sample's user change every later epoch

    def _read(self, index: int) -> Encoded:
        """The sample's bytes, with their name."""
        raise NotImplementedError

    def _decoded(self, index: int) -> Any:
        """The sample without its label, decoded by the source and then transformed."""
        raise NotImplementedError


class _JoinedEncoded(Joined):
    """Sources that share one transform, which fills the batch from the bytes of all."""

    def read_batch(self, request: BatchRequest) -> Any | None:
        samples = self.leaves.samples(request.indices)
        first = samples[0][0]
        if not first._hands_over_encoded() or any(
            each.transform is not first.transform for each, _ in samples
        ):
            return None

        def read(row: int) -> Any:
            source, index = samples[row]
            return source._encoded(index)

        rows = BatchRequest(np.arange(len(samples)), request.empty, request.cursor)
        images = first.transform.fill_batch(rows, read)
        if images is None or first._labels is None:
            return images
        labels = np.array([source._labels.values[index] for source, index in samples])
        return [images, torch.from_numpy(labels)]
