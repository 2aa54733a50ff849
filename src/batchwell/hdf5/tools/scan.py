"""Everything in some HDF5 files, cut into pieces that can be read in parallel to find damage."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchwell.base.errors import DataError, StorageUnavailable
from batchwell.base.source import Source
from batchwell.hdf5.index.catalog import Catalog, CatalogBuilder
from batchwell.hdf5.index.survey import Survey
from batchwell.hdf5.library import H5Id, blaming, h5py
from batchwell.hdf5.reading.chunked_reader import ChunkedReader
from batchwell.hdf5.reading.handles import open_version, version_of
from batchwell.hdf5.reading.layout import UNWRITTEN
from batchwell.hdf5.reading.reader import Reader
from batchwell.storage.block_cache import Numbers
from batchwell.storage.file_version import FileVersion, urls_among
from batchwell.storage.progress_bar import with_progress
from batchwell.storage.read_ahead import Ranges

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
                self._index(builder, version_of(path))
            except StorageUnavailable:
                raise
            except DataError as error:
                self.damage.append((path, str(error)))
        self._catalog = Catalog(builder.block(), urls=urls_among(version.path for version in builder.files))
        self._starts = [0]
        for reader in map(self._catalog.new_reader, range(len(self._catalog))):
            self._starts.append(self._starts[-1] + _Tiling.of(reader).pieces)

    @property
    def datasets(self) -> int:
        """How many hold data."""
        return len(self._catalog)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> list[Damage]:
        reader, piece = self._locate(index)
        tiling = _Tiling.of(reader)
        numbers = np.array(tiling.tiles_of(piece))
        if isinstance(reader, ChunkedReader):
            reader.may_cache = False
            if reader.chunks.table is not None:
                numbers = numbers[reader.chunks.table[numbers, 0] != UNWRITTEN]
        damage = []
        for number in numbers:
            region = tiling.region(number)
            try:
                if region:
                    reader.read(region)
                else:
                    reader.through_h5py(())
            except StorageUnavailable:
                raise
            except DataError as error:
                place = ", ".join(f"{part.start}:{part.stop}" for part in region)
                damage.append((f"{reader.location.name}[{place}]", str(error)))
        return damage

    def expect(self, indices: Numbers) -> Iterator[Ranges]:
        """Each tile of each piece."""
        for reader, piece in map(self._locate, indices.tolist()):
            tiling = _Tiling.of(reader)
            for tile in tiling.tiles_of(piece):
                yield from reader.expect(tiling.region(tile))

    @property
    def is_remote(self) -> bool:
        """Whether any file lies behind a URL."""
        return self._catalog.is_remote

    def sample_name(self, index: int) -> str:
        """The file, the dataset and the piece."""
        reader, piece = self._locate(index)
        return f"{reader.location}, piece {piece}"

    def _locate(self, index: int) -> tuple[Reader, int]:
        number = bisect.bisect_right(self._starts, range(len(self))[index]) - 1
        return self._catalog.reader(number), index - self._starts[number]

    def _index(self, builder: CatalogBuilder, version: FileVersion) -> None:
        with open_version(version) as h5:
            survey = Survey(version, h5)
            for name, item in with_progress(survey.everything(), "indexing", "object"):
                try:
                    if isinstance(item, DataError):
                        raise item
                    if isinstance(item, h5py.h5d.DatasetID) and _holds_data(item, version.path, name):
                        builder.add(survey, item, name)
                    with blaming(version.path, f"the attributes of {name}"):
                        if h5py.h5a.get_num_attrs(item):
                            dict(h5py.AttributeManager(h5py.HLObject(item)))  # reads each
                except DataError as error:
                    self.damage.append((name, str(error)))
        version.check("while it was indexed")


def _holds_data(dataset: H5Id, path: str, name: str) -> bool:
    with blaming(path, name):
        return bool(dataset.get_storage_size() or dataset.get_create_plist().get_layout() == h5py.h5d.VIRTUAL)


class _Tiling(NamedTuple):
    """A dataset as a grid of tiles, each of which is read at once. Its chunks, if any, are the tiles."""

    shape: tuple[int, ...]
    sides: tuple[int, ...]
    grid: tuple[int, ...]
    tiles_per_piece: int

    @classmethod
    def of(cls, reader: Reader) -> _Tiling:
        """For a reader's dataset."""
        itemsize = reader.dtype.itemsize
        sides = reader.layout.chunks or _longest_run(reader.shape, _PIECE_BYTES // itemsize)
        grid = tuple(-(-extent // side) for extent, side in zip(reader.shape, sides, strict=True))
        fitting = _PIECE_BYTES // (math.prod(sides) * itemsize)
        return cls(reader.shape, sides, grid, min(max(fitting, 1), _PIECE_TILES))

    @property
    def pieces(self) -> int:
        """How many runs of `tiles_per_piece` it has."""
        return -(-math.prod(self.grid) // self.tiles_per_piece)

    def tiles_of(self, piece: int) -> range:
        """The numbers of the tiles in one piece."""
        first = piece * self.tiles_per_piece
        return range(first, min(first + self.tiles_per_piece, math.prod(self.grid)))

    def region(self, tile: int) -> tuple[range, ...]:
        """The selection that a tile covers."""
        axes = zip(map(int, np.unravel_index(tile, self.grid)), self.sides, self.shape, strict=True)
        return tuple(range(place * side, min((place + 1) * side, extent)) for place, side, extent in axes)


def _longest_run(shape: tuple[int, ...], room: int) -> tuple[int, ...]:
    """The shape of the most values that are adjacent in the file, up to `room` of them."""
    sides: list[int] = []
    for extent in reversed(shape):
        sides.insert(0, max(min(extent, room), 1))
        room //= sides[0]
    return tuple(sides)
