"""HDF5 files as datasets, read in place and with exactly h5py's values."""

from batchwell.hdf5.api.keyed import Keyed
from batchwell.hdf5.api.rows import Rows
from batchwell.hdf5.api.stand_ins import Dataset, File, Group
from batchwell.hdf5.reading.waste import read_waste
from batchwell.storage.block_cache import cache_size, set_cache_size

__all__ = ["Dataset", "File", "Group", "Keyed", "Rows", "cache_size", "read_waste", "set_cache_size"]
