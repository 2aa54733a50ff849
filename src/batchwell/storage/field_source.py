"""Sources whose samples have fields, each of which may have a transform of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.base.scope import transforming
from batchwell.base.source import BatchRequest, Source
from batchwell.memory.flat_arrays import FlatArray, checked_index
from batchwell.storage.encoded import as_encoded, is_encoded, is_user_code, takes_encoded
from batchwell.storage.fields import Fields

Transform = Callable[[Any], Any]
FieldTransforms = Transform | Mapping[Any, Transform | None] | None
"""One for the whole sample, or a dict with one for some fields."""


class FieldSource(Source):
    """A subclass sets `_fields`, calls `_set_transform` once it has a length, and writes `_columns_of`.

    A field's transform that decodes for itself gets `Encoded` bytes, and writes straight into the batch.
    """

    transform: Any
    _fields: Fields
    _sound: Mapping[int, FlatArray] = {}
    """For each field that holds pictures, the cells of `Encoded`."""

    def __getitem__(self, index: int) -> Any:
        index = checked_index(index, len(self))
        return self._transformed_at(index, self._stored_sample(index))

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Any]] | None:
        """How samples are read together for any `collate_fn`. None where user code runs for each sample."""
        if self.transform is not None or type(self).__getitem__ is not FieldSource.__getitem__:
            return None
        return self._stored_samples

    def read_batch(self, request: BatchRequest) -> Any | None:
        """The collated batch, made field by field where that gives the same."""
        is_by_field = self.transform is None or self._transforms_columns
        if not is_by_field or not len(request.indices):
            return None
        return self._batch_of(request, self._columns_of(request.indices))

    def _columns_of(self, indices: npt.NDArray[np.int64]) -> list[Sequence[Any]]:
        """For each field, its stored value in each of these samples."""
        raise NotImplementedError

    def _stored_sample(self, index: int) -> Any:
        """One sample, before any transform."""
        return self._stored_samples([index])[0]

    def _stored_samples(self, indices: Sequence[int]) -> list[Any]:
        if not len(indices):
            return []
        length = len(self)
        columns = self._columns_of(np.array([checked_index(index, length) for index in indices]))
        return [self._fields.sample(values) for values in zip(*columns, strict=True)]

    def _set_transform(self, transform: FieldTransforms) -> None:
        for each in transform.values() if isinstance(transform, Mapping) else [transform]:
            if each is not None and not callable(each):
                kind = type(each).__name__
                raise TypeError(f"transform must be a callable, or a dict of them by field, not {kind}")
        self.transform = transform
        self._sound = {
            field: FlatArray([np.zeros(len(self), np.uint32)], np.uint32)
            for field, each in enumerate(self._field_transforms() or [])
            if takes_encoded(each)
        }

    def _field_transforms(self) -> list[Transform | None] | None:
        """That of each field. None if there is no transform, or one for the whole sample."""
        if isinstance(self.transform, Mapping):
            # With {"ids": "ids", "labels": "ids"}, "ids" means one key and not both fields.
            keys, names = self._fields.keys or [], self._fields.names
            by_key_only = {key: None for key, name in zip(keys, names, strict=False) if name in keys}
            return self._fields.option_for_each("transform", {**by_key_only, **self.transform}, None)
        if self.transform is not None and self._fields.is_single:
            return [self.transform]
        return None

    @property
    def _transforms_columns(self) -> bool:
        """Whether `_batch_of` is quicker than transforming sample by sample, and gives the same."""
        transforms = self._field_transforms() or []
        # Two of the user's transforms would draw from the global generators in another order.
        return any(map(takes_encoded, transforms)) and sum(map(is_user_code, transforms)) <= 1

    def _transformed_at(self, index: int, sample: Any) -> Any:
        """The stored sample `index`, after its transforms."""
        transforms = self._field_transforms()
        if transforms is None:
            return self._transformed_whole(sample)
        return self._fields.mapped(
            sample, lambda field, value: self._transformed_value(transforms[field], index, field, value)
        )

    def _transformed_whole(self, sample: Any) -> Any:
        try:
            return self._transformed(sample)
        except TypeError as error:
            if not takes_encoded(self.transform) or f"not {type(sample).__name__}" not in str(error):
                raise
            example = (self._fields.keys or self._fields.names)[0]
            raise TypeError(
                "the pipeline was given a whole sample, with all its fields. Say which one holds the "
                f"picture, as in transform={{{example!r}: pipeline}}."
            ) from error

    def _batch_of(self, request: BatchRequest, columns: Sequence[Sequence[Any]]) -> Any:
        """The collated batch, from what `_columns_of` gives."""
        transforms = self._field_transforms() or [None] * len(columns)
        collated = []
        for field, (transform, column) in enumerate(zip(transforms, columns, strict=True)):
            if transform is None:
                collated.append(self._collated(request, field, column))
            else:
                collated.append(self._transformed_column(transform, request, field, column))
        return self._fields.batch(collated)

    def _transformed_column(
        self, transform: Any, request: BatchRequest, field: int, column: Sequence[Any]
    ) -> Any:
        if takes_encoded(transform):
            indices = request.indices.tolist()
            rows = BatchRequest(np.arange(len(indices)), request.empty, request.cursor)
            filled = transform.fill_batch(rows, lambda row: self._named(indices[row], field, column[row]))
            if filled is not None:
                return filled
        values = [self._transformed_value(transform, at, field, column[row]) for row, at in request.samples()]
        return self._collated(request, field, values)

    def _collated(self, request: BatchRequest, field: int, values: Sequence[Any]) -> Any:
        try:
            return self._fields.collate_into(request.empty, values)
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            for index, value in zip(request.indices.tolist(), values, strict=True):
                if value is None or (type(value) is int and value.bit_length() > 63):
                    raise TypeError(
                        f"{self.sample_name(index)}: the field {self._fields.names[field]} is {value}, "
                        "which a batch cannot hold. Give that field a transform, or pass a collate_fn."
                    ) from error
            raise

    def _transformed_value(self, transform: Transform | None, index: int, field: int, value: Any) -> Any:
        if transform is None:
            return value
        if takes_encoded(transform):
            value = self._named(index, field, value)
        with transforming():
            result = transform(value)
        if result is value and type(value) is bytes and type(transform).__module__.startswith("torchvision."):
            raise TypeError(
                f"the field {self._fields.names[field]} holds bytes, which torchvision's transforms pass on "
                "untouched. Give it batchwell.augment.convert(transform), which decodes them."
            )
        return result

    def _named(self, index: int, field: int, value: Any) -> Any:
        """Bytes as `Encoded`, and all else as it is."""
        if not is_encoded(value):
            return value
        data = as_encoded(value)
        data.name = f"{self.sample_name(index)}, field {self._fields.names[field]}"
        if field in self._sound:
            data.cell = self._sound[field].values[index : index + 1]
        return data
