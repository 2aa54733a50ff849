"""What the user's code gets under "gpu" from a pipeline that gives a uint8 array on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from batchwell.augment.gpu.misuse import used_as_picture
from batchwell.augment.gpu.placeholder import Placeholder
from batchwell.libraries import torch_private


class ArrayPlaceholder(NDArrayOperatorsMixin):
    """It can be collated, copied and given to another pipeline. Any other use is an error that explains.

    To `isinstance` it is an array and no Tensor, so that code takes the branch that it takes on the CPU:
    torchvision's `v2.ToTensor` would hand anything else back unchanged. Compiled code is not misled.
    """

    def __init__(self, tensor: Placeholder) -> None:
        self.tensor = tensor
        """What the loop gets in its place."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def __getattr__(self, name: str) -> Any:
        """NumPy and Pillow come here too, for `__array_struct__` or `__array_interface__`."""
        if hasattr(np.ndarray, name):
            raise used_as_picture(name)
        raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> NoReturn:
        """All operators come here."""
        raise used_as_picture(ufunc.__name__)

    def __len__(self) -> NoReturn:
        raise used_as_picture("len")

    def __getitem__(self, key: Any) -> NoReturn:
        raise used_as_picture("indexing")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise used_as_picture("assignment")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise used_as_picture("pickle")

    def __copy__(self) -> ArrayPlaceholder:
        return self  # nothing can change it

    def __deepcopy__(self, memo: Any) -> ArrayPlaceholder:
        return self

    def __repr__(self) -> str:
        return repr(self.tensor)


def unwrapped(item: Any) -> Any:
    """The `Placeholder` within an `ArrayPlaceholder`. Anything else stays as it is."""
    if isinstance(item, ArrayPlaceholder):
        return item.tensor
    return item


def _collate(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    return torch_private.collate([unwrapped(each) for each in batch], collate_fn_map=collate_fn_map)


torch_private.collate_table[ArrayPlaceholder] = _collate
