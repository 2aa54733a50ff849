"""HDF5 files as datasets, read in place and with exactly h5py's values."""

from batchwell.hdf5.cache import cache_size, set_cache_size
from batchwell.hdf5.dataset import Dataset
from batchwell.hdf5.file import File, Group
from batchwell.hdf5.keyed import Keyed
from batchwell.hdf5.layout import read_waste
from batchwell.hdf5.rows import Rows

__all__ = ["Dataset", "File", "Group", "Keyed", "Rows", "cache_size", "read_waste", "set_cache_size"]
