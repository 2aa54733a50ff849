"""The files that tests and benchmarks read: made here, or found through BATCHWELL_TEST_DATA."""

import os
from pathlib import Path


def third_party(folder):
    """A folder of real files (`hdf5`, `photos`, `exif`), or None where they are not at hand."""
    root = os.environ.get("BATCHWELL_TEST_DATA")
    return Path(root, folder) if root and Path(root, folder).is_dir() else None
