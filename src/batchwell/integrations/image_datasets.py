"""`batchwell run --fast`: torchvision's and timm's image datasets, with converted pipelines and our decoder.

No dataset is changed. While a loader of ours makes a batch, the library's own `__getitem__` runs on a
stand-in, whose `transform` is the conversion and which reads a JPEG's bytes in place of its pixels.
"""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from batchwell.base.errors import DataError, warn
from batchwell.base.scope import running_scope
from batchwell.base.wrappers import sample_name
from batchwell.libraries.after_import import after_import

_BY_LOADER = (
    "DatasetFolder",
    "CLEVRClassification",
    "DTD",
    "FGVCAircraft",
    "Flickr8k",
    "Flickr30k",
    "Flowers102",
    "Food101",
    "Imagenette",
    "SBU",
    "StanfordCars",
    "SUN397",
)
_SELF_DECODING = (
    "Caltech101",
    "Caltech256",
    "CelebA",
    "CIFAR10",
    "FakeData",
    "GTSRB",
    "INaturalist",
    "LSUNClass",
    "PCAM",
    "STL10",
    "SVHN",
)
_STOCK_LOADERS = ("default_loader", "pil_loader")
_MOST_WRAPPERS = 16

_Method = Callable[..., Any]


def install() -> None:
    """Wrap the datasets' methods, once their libraries are imported."""
    after_import("torchvision.datasets", _wrap_torchvisions)
    after_import("timm.data.dataset", _wrap_timms)


def report(dataset: Any) -> str:
    """What becomes of the pipelines within `dataset`."""
    lines = []
    for inner in _datasets_within(dataset):
        transform = getattr(inner, "transform", None)
        if isinstance(inner, tuple(_wrapped_classes)) and callable(transform):
            lines.append(f"{type(inner).__name__}: {_convert(transform)}{_caveat(inner)}")
    if not lines:
        return f"{type(dataset).__name__} stays as it is, having no pipeline to convert."
    return "\n".join(dict.fromkeys(lines))


_wrapped_classes: dict[type, str] = {}
"""With the name of the method that reads."""


def _wrap_torchvisions() -> None:
    datasets = importlib.import_module("torchvision.datasets")
    for name in _BY_LOADER:
        _wrap_getitem(getattr(datasets, name), _read_by_loader)
    for name in _SELF_DECODING:
        _wrap_getitem(getattr(datasets, name), _read_decoded)


def _wrap_timms() -> None:
    datasets = importlib.import_module("timm.data.dataset")
    _wrap_getitem(datasets.ImageDataset, _read_by_reader)
    _wrap_iter(datasets.IterableImageDataset)


def _wrap_getitem(owner: Any, read: _Method) -> None:
    original = owner.__getitem__

    @functools.wraps(original)
    def getitem(dataset: Any, index: Any) -> Any:
        if running_scope() is None or not callable(dataset.transform):
            return original(dataset, index)
        return read(original, dataset, _conversions.of(dataset.transform), index)

    owner.__getitem__ = getitem
    _wrapped_classes[owner] = "__getitem__"


def _wrap_iter(owner: Any) -> None:
    """A stream is begun before its first batch, so each picture must find out whose loader reads it."""
    original = owner.__iter__

    def transformed(dataset: Any, image: Any) -> Any:
        if running_scope() is None:
            return dataset.transform(image)
        return _conversions.of(dataset.transform)(image)

    @functools.wraps(original)
    def iterate(dataset: Any) -> Any:
        if not callable(dataset.transform):
            return original(dataset)
        return original(_StandIn(dataset, transform=functools.partial(transformed, dataset)))

    owner.__iter__ = iterate
    _wrapped_classes[owner] = "__iter__"


def _read_decoded(original: _Method, dataset: Any, converted: Any, index: Any) -> Any:
    return original(_StandIn(dataset, transform=converted), index)


def _read_by_loader(original: _Method, dataset: Any, converted: Any, index: Any) -> Any:
    """torchvision's datasets open a path with their `loader`."""
    loader = getattr(dataset, "loader", None)
    is_torchvisions = getattr(loader, "__module__", None) == "torchvision.datasets.folder"
    if not is_torchvisions or getattr(loader, "__name__", None) not in _STOCK_LOADERS:
        return _read_decoded(original, dataset, converted, index)
    return _read_encoded(original, dataset, converted, index, loader=_bytes_at)


def _read_by_reader(original: _Method, dataset: Any, converted: Any, index: Any) -> Any:
    """timm's dataset can hand over what its reader gives."""
    if dataset.load_bytes:
        return original(dataset, index)
    if getattr(dataset, "input_img_mode", None) != "RGB":
        return _read_decoded(original, dataset, converted, index)
    return _read_encoded(original, dataset, converted, index, load_bytes=True)


def _read_encoded(original: _Method, dataset: Any, converted: Any, index: Any, **giving_bytes: Any) -> Any:
    """Other formats and damaged files go to the library, so that it makes of them what it always did."""
    if not converted.takes_encoded:  # an unknown first step may want what Pillow found, such as EXIF
        return _read_decoded(original, dataset, converted, index)
    stand_in = _StandIn(dataset, transform=functools.partial(_from_jpeg, converted), **giving_bytes)
    try:
        return original(stand_in, index)
    except _NotAJpeg:
        pass
    except DataError as error:
        name = sample_name(dataset, index) or f"sample {index} of {type(dataset).__name__}"
        warn(f"--fast leaves {name} to the dataset's own decoder, as batchwell's refuses it. {error}")
    return _read_decoded(original, dataset, converted, index)


class _NotAJpeg(Exception):
    """Pillow decodes other formats in any case."""


def _from_jpeg(converted: Any, content: bytes) -> Any:
    from batchwell.images.jpeg import SIGNATURE  # it needs the extra, and `run` does not
    from batchwell.storage.encoded import Encoded

    if not content.startswith(SIGNATURE):
        raise _NotAJpeg
    data = Encoded(content)
    data.name = "the file"
    data.exif_orientation = False  # as in both libraries
    return converted(data)


def _bytes_at(path: Any) -> bytes:
    with open(path, "rb") as file:
        return file.read()


class _StandIn:
    """A dataset with some other attributes. All else is read from, and written to, the dataset itself."""

    def __init__(self, dataset: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _stands_for=dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stands_for, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._stands_for, name, value)

    def __len__(self) -> int:
        return len(self._stands_for)


class _Conversions(threading.local):
    """Made anew for each batch, since scripts change their transforms in place, as for progressive sizes."""

    def __init__(self) -> None:
        self._batch: object = None
        self._by_identity: dict[int, Any] = {}  # a conversion keeps its original alive

    def of(self, transform: Any) -> Any:
        if running_scope() is not self._batch:
            self._batch, self._by_identity = running_scope(), {}
        if id(transform) not in self._by_identity:
            self._by_identity[id(transform)] = _convert(transform)
        return self._by_identity[id(transform)]


_conversions = _Conversions()


def _convert(transform: Any) -> Any:
    """`augment` takes a second to import, which only scripts with pictures should pay."""
    return importlib.import_module("batchwell.augment").convert(transform)


def _datasets_within(dataset: Any, depth: int = 0) -> Iterator[Any]:
    """Wrappers keep them in attributes of these names, by custom."""
    yield dataset
    if depth >= _MOST_WRAPPERS:
        return
    attributes = getattr(dataset, "__dict__", {})
    if "dataset" in attributes:
        yield from _datasets_within(attributes["dataset"], depth + 1)
    if isinstance(attributes.get("datasets"), list | tuple):
        for inner in attributes["datasets"]:
            yield from _datasets_within(inner, depth + 1)


def _caveat(dataset: Any) -> str:
    for owner, name in _wrapped_classes.items():
        if isinstance(dataset, owner) and getattr(type(dataset), name) is not getattr(owner, name):
            return f"\n  This applies only if its own {name} calls that of {owner.__name__}."
    return ""
