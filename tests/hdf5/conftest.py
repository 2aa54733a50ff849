import pytest

from batchwell import hdf5


@pytest.fixture
def cache_of():
    """`hdf5.set_cache_size`, undone after the test."""
    before = hdf5.cache_size()
    yield hdf5.set_cache_size
    hdf5.set_cache_size(before)
