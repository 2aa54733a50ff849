import os
import threading

import numpy as np
import pytest

from batchwell.storage import byte_ranges
from batchwell.storage.file_version import FileVersion

CONTENT = np.random.default_rng(0).bytes(1 << 20)


@pytest.fixture
def version(tmp_path):
    (tmp_path / "bytes").write_bytes(CONTENT)
    return FileVersion.of(tmp_path / "bytes")


@pytest.mark.parametrize("count", [1, 5, 2500])
@pytest.mark.parametrize("length", [1, 300, 20_000])
def test_gathered_pieces_are_the_files_bytes(version, count, length):
    offsets = np.random.default_rng(count).integers(0, len(CONTENT) - length + 1, count)
    out = np.empty((count, length), np.uint8)
    byte_ranges.gather(version, offsets, length, out)
    assert out.tobytes() == b"".join(CONTENT[at : at + length] for at in offsets)


@pytest.mark.parametrize("offsets", [[7], [300, 0, 100], [900_000, 5, len(CONTENT) - 40]])
def test_ranges_come_in_the_order_asked_and_short_at_the_end(version, offsets):
    pieces = byte_ranges.read(version, offsets, [90] * len(offsets))
    assert list(map(bytes, pieces)) == [CONTENT[at : at + 90] for at in offsets]


def test_truncation_in_the_middle_of_reads_raises_no_sigbus(version):
    offsets, out = np.arange(250) * 4096, np.empty((250, 4096), np.uint8)
    cutter = threading.Timer(0.02, os.truncate, (version.path, 100))
    cutter.start()
    with pytest.raises(OSError, match="truncated"):
        while True:
            byte_ranges.gather(version, offsets, 4096, out)
    cutter.join()
