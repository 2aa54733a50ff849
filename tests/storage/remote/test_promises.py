"""Every source reads a URL as it reads a file, and shards and Parquet fetch no more than they need."""

import os
import pickle
from urllib.parse import quote

import numpy as np
import pytest

from batchwell import DataError, DataLoader, parquet, tar
from batchwell.cli.main import main
from testdata.shards import write_parquet, write_tar
from tests.test_promises import FORMATS, VALUES, assert_gives_all, made, numbers_in

NOISE = [os.urandom(5000) for _ in range(400)]


@pytest.mark.filterwarnings("ignore:.*in Fortran order")
def test_a_url_gives_what_the_file_gives_until_that_changes(server, tmp_path):
    """All in one test, since the process that makes requests is slow to start."""
    for name, format in FORMATS.items():
        if format.needs_listing:
            continue
        (tmp_path / name).mkdir()
        _, path = made(name, tmp_path / name)
        url = f"{server.url}/{quote(name)}/data"
        if format.is_indexed:
            stale = format.open(url)
            os.utime(path, (1, 1))  # which changes its ETag
            with pytest.raises(DataError, match="changed"):
                stale[40]
        source = pickle.loads(pickle.dumps(format.open(url)))
        assert_gives_all(source, num_workers=1)
        np.testing.assert_array_equal(numbers_in(source[5]), VALUES[5:6])


def test_an_index_spares_the_download_of_a_shard_and_a_sample_takes_one_request(server, tmp_path):
    members = {f"{key}.{ending}": data for key, data in enumerate(NOISE) for ending in "ab"}
    shard = write_tar(tmp_path / "a shard.tar", members)
    assert main(["index", str(shard), "-o", str(tmp_path / "index")]) == 0
    samples = tar.Samples(f"{server.url}/a%20shard.tar?download=1", ["a", "b"], index=f"{server.url}/index")
    assert (
        sum(length for path, _, length in server.sent if path.endswith(".tar")) < shard.stat().st_size / 100
    )
    server.forget()
    assert samples[7] == (NOISE[7], NOISE[7])
    assert len(server.requests) == 1


def test_each_chosen_column_of_a_row_group_is_fetched_about_once(server, tmp_path):
    size = write_parquet(tmp_path / "a.parquet", {"x": NOISE, "n": range(400)}, 20).stat().st_size
    for name, values, most_bytes in [("n", range(400), size / 20), ("x", NOISE, 1.2 * size)]:
        rows = parquet.Rows(f"{server.url}/a.parquet", [name])
        server.forget()
        loader = DataLoader(rows, 16, "blocks", num_workers=2, collate_fn=list, shuffle_window="500K")
        assert sorted(value for batch in loader for (value,) in batch) == sorted(values)
        assert server.bytes_sent < most_bytes
