"""Everything in some HDF5 files, cut into pieces that can be read in parallel to find damage."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.base.errors import DataError
from batchwell.base.source import Source
from batchwell.hdf5.index.catalog import Catalog, CatalogBuilder, with_progress
from batchwell.hdf5.index.survey import Survey
from batchwell.hdf5.library import blaming, h5py, open_h5
from batchwell.hdf5.reading.chunked_reader import ChunkedReader
from batchwell.hdf5.reading.layout import UNWRITTEN
from batchwell.hdf5.reading.reader import Reader
from batchwell.storage.file_version import FileVersion

Damage = tuple[str, str]
"""What is damaged, and the error."""

_PIECE_BYTES = 8 << 20
_PIECE_TILES = 2048


class Scan(Source):
    """Sample i is the list of damage in piece i. `damage` holds what the files' metadata already showed."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.damage: list[Damage] = []
        builder = CatalogBuilder()
        for path in with_progress(paths, "indexing", "file"):
            try:
                self._index(builder, FileVersion.of(path))
            except DataError as error:
                self.damage.append((path, str(error)))
        self._catalog = Catalog(builder.block())
        self._starts = [0]
        for reader in map(self._catalog.new_reader, range(len(self._catalog))):
            _, grid, step = _tiling(reader)
            self._starts.append(self._starts[-1] + -(-math.prod(grid) // step))

    @property
    def datasets(self) -> int:
        return len(self._catalog)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> list[Damage]:
        reader, piece = self._locate(index)
        sides, grid, step = _tiling(reader)
        numbers = np.arange(piece * step, min((piece + 1) * step, math.prod(grid)))
        if isinstance(reader, ChunkedReader):
            reader.may_cache = False
            if reader.chunks.table is not None:
                numbers = numbers[reader.chunks.table[numbers, 0] != UNWRITTEN]
        damage = []
        for number in numbers:
            corner = [
                int(place) * side for place, side in zip(np.unravel_index(number, grid), sides, strict=True)
            ]
            region = tuple(
                range(at, min(at + side, extent))
                for at, side, extent in zip(corner, sides, reader.shape, strict=True)
            )
            try:
                reader.read(region) if region else reader.through_h5py(())
            except DataError as error:
                place = ", ".join(f"{part.start}:{part.stop}" for part in region)
                damage.append((f"{reader.place.name}[{place}]", str(error)))
        return damage

    def sample_name(self, index: int) -> str:
        reader, piece = self._locate(index)
        return f"{reader.place.file.path}: {reader.place.name}, piece {piece}"

    def _locate(self, index: int) -> tuple[Reader, int]:
        number = bisect.bisect_right(self._starts, range(len(self))[index]) - 1
        return self._catalog.reader(number), index - self._starts[number]

    def _index(self, builder: CatalogBuilder, version: FileVersion) -> None:
        with open_h5(version.path) as h5:
            survey = Survey(version, h5)
            for name, item in with_progress(survey.everything(), "indexing", "object"):
                try:
                    if isinstance(item, DataError):
                        raise item
                    if isinstance(item, h5py.h5d.DatasetID) and _holds_data(item, version.path, name):
                        builder.add(survey, item, name)
                    with blaming(version.path, f"the attributes of {name}"):
                        if h5py.h5a.get_num_attrs(item):
                            dict(h5py.AttributeManager(h5py.HLObject(item)))
                except DataError as error:
                    self.damage.append((name, str(error)))


def _holds_data(dataset: Any, path: str, name: str) -> bool:
    with blaming(path, name):
        return bool(dataset.get_storage_size() or dataset.get_create_plist().get_layout() == h5py.h5d.VIRTUAL)


def _tiling(reader: Reader) -> tuple[Sequence[int], tuple[int, ...], int]:
    """The shape of what is read at once (a chunk, if any), their grid, and how many make a piece."""
    sides, room = list(reader.layout.chunks), _PIECE_BYTES // reader.dtype.itemsize
    for extent in () if sides else reversed(reader.shape):
        sides.insert(0, max(min(extent, room), 1))
        room //= sides[0]
    grid = tuple(-(-extent // side) for extent, side in zip(reader.shape, sides, strict=True))
    return sides, grid, min(max(_PIECE_BYTES // (math.prod(sides) * reader.dtype.itemsize), 1), _PIECE_TILES)
