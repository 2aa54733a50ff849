import pytest

from batchwell.images import List
from testdata.images import write_files
from tests.lists.samples import NAMES


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    others = ["é.jpg", "x.jpg", "y.jpg", "#1.jpg", "plain", "plain 2", "scan 7", "x.jpg copy.jpg"]
    return write_files(tmp_path_factory.mktemp("listed"), NAMES + others)


@pytest.fixture
def read(root, tmp_path):
    """Reads a list's text or bytes: its names, or (name, label) pairs."""

    def samples(text, **options):
        (tmp_path / "list").write_bytes(text if isinstance(text, bytes) else text.encode())
        listed = List(tmp_path / "list", root, **options)
        names = [listed.sample_name(index).removeprefix(f"{root}/") for index in range(len(listed))]
        return names if listed.targets is None else list(zip(names, listed.targets.tolist(), strict=True))

    return samples
