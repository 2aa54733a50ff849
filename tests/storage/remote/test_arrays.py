"""Arrays behind URLs."""

import numpy as np
import pytest

from batchwell import BatchwellWarning, DataLoader, arrays


@pytest.mark.parametrize("shape", [(8, 70, 90, 3), (9000, 2)])
def test_fortran_order_reads_right_and_gets_a_warning(server, tmp_path, shape):
    values = np.random.default_rng(0).integers(0, 99, shape, np.int32)
    np.save(tmp_path / "a.npy", np.asfortranarray(values))
    with pytest.warns(BatchwellWarning, match="a.npy is in Fortran order"):
        rows = arrays.Rows(f"{server.url}/a.npy")
    np.testing.assert_array_equal(next(iter(DataLoader(rows, 3, sampler=[7, 0, 3]))), values[[7, 0, 3]])
