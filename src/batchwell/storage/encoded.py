"""How sources hand undecoded images to transforms that decode for themselves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import default_collate

from batchwell.base.joined import Joined
from batchwell.base.scope import transforming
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

    target_transform: Callable[[Any], Any] | None = None
    _was_given_target_transform = False

    def __init__(
        self, length: int, labels: FlatArray | None, transform: Any, target_transform: Any = None
    ) -> None:
        for name, given in (("transform", transform), ("target_transform", target_transform)):
            if given is not None and not callable(given):
                raise TypeError(f"{name} must be callable, not {type(given).__name__}")
        if target_transform is not None:
            if labels is None:
                raise ValueError("target_transform was given, but the samples have no labels")
            self.target_transform, self._was_given_target_transform = target_transform, True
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
        return is_user_code(self.transform) or self._transforms_labels()

    def read_batch(self, request: BatchRequest) -> Any | None:
        """The batch, where the transform can fill it from encoded bytes."""
        if not self._fills_batches():
            return None
        images = self.transform.fill_batch(request, self._encoded)  # type: ignore[union-attr]
        if images is None or self._labels is None:
            return images
        if self._transforms_labels():
            return [images, _collated([self._label(index) for _, index in request.samples()])]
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

    def _fills_batches(self) -> bool:
        # Two of the user's transforms would draw from the global generators in another order.
        return self._hands_over_encoded() and not (self._transforms_labels() and is_user_code(self.transform))

    def _transforms_labels(self) -> bool:
        """A subclass with a `__getitem__` may well keep a `target_transform` that it applies by itself."""
        if self.target_transform is None:
            return False
        return self._was_given_target_transform or type(self).__getitem__ is EncodedSource.__getitem__

    def _encoded(self, index: int) -> Encoded:
        data = self._read(index)
        data.cell = self._sound.values[index : index + 1]
        return data

    def _labelled(self, sample: Any, index: int) -> Any:
        if self._labels is None:
            return sample
        return sample, self._label(index)

    def _label(self, index: int) -> Any:
        assert self._labels is not None
        stored = self._labels.values[index]
        # A view would let one sample's user change every later epoch.
        label = stored.item() if stored.ndim == 0 else stored.copy()
        if self.target_transform is None or not self._transforms_labels():
            return label
        with transforming():
            return self.target_transform(label)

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
        if not all(each.transform is first.transform and each._fills_batches() for each, _ in samples):
            return None

        def read(row: int) -> Any:
            source, index = samples[row]
            return source._encoded(index)

        rows = BatchRequest(np.arange(len(samples)), request.empty, request.cursor)
        images = first.transform.fill_batch(rows, read)
        if images is None or first._labels is None:
            return images
        if any(source._transforms_labels() for source, _ in samples):
            return [images, _collated([samples[row][0]._label(samples[row][1]) for row, _ in rows.samples()])]
        labels = np.array([source._labels.values[index] for source, index in samples])
        return [images, torch.from_numpy(labels)]


def _collated(labels: list[Any]) -> Any:
    """What `default_collate` makes of them within samples, where text stays in a tuple."""
    return default_collate(tuple(labels))  # type: ignore[arg-type]
