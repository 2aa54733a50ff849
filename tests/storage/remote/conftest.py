import os
import re
import socket

import pytest

from batchwell.storage import meter
from batchwell.storage.remote import connection
from testdata.buckets import AzureServer, S3Server
from testdata.images import write_files
from testdata.servers import FileServer


@pytest.fixture(scope="session")
def dead_end():
    """The URL of a port that is ours, and refuses every connection."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch, tmp_path_factory, dead_end):
    """No test uses this machine's credentials or proxies, or leaves settings or a courier behind."""
    environment = dict(os.environ)
    for name in environment:
        if re.match(r"(AWS|AZURE|GOOGLE|BATCHWELL_STORAGE)_|.*PROXY|IDENTITY_ENDPOINT", name, re.IGNORECASE):
            del os.environ[name]
    nowhere = str(tmp_path_factory.getbasetemp() / "no such file")
    os.environ.update(AWS_CONFIG_FILE=nowhere, AWS_SHARED_CREDENTIALS_FILE=nowhere)
    # So that a test which forgets its keys or its endpoint still stays on this machine.
    os.environ.update(AWS_METADATA_ENDPOINT=dead_end, AWS_ENDPOINT=dead_end, AZURE_MSI_ENDPOINT=dead_end)
    host = dead_end.removeprefix("http://")
    os.environ.update(GCE_METADATA_HOST=host, GCE_METADATA_IP=host)
    os.environ.update(HTTP_PROXY=dead_end, HTTPS_PROXY=dead_end, NO_PROXY="127.0.0.1")
    meter.take()
    yield
    connection.close()
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path`."""
    running = FileServer(tmp_path)
    yield running
    running.close()


@pytest.fixture
def pictures(tmp_path):
    """A list of 24 files, each with its number as its label."""
    names = [f"{number}.jpg" for number in range(24)]
    write_files(tmp_path, names)
    (tmp_path / "list.txt").write_text("".join(f"{name} {label}\n" for label, name in enumerate(names)))
    return tmp_path / "list.txt"


@pytest.fixture
def one_object(tmp_path):
    """What a server of `tmp_path` gives for the key "a" in the bucket "data"."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a").write_bytes(b"content")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    yield from _running(S3Server, ".ci/install-s3-server", tmp_path_factory)


@pytest.fixture(scope="module")
def azure(tmp_path_factory):
    yield from _running(AzureServer, ".ci/install-azure-emulator", tmp_path_factory)


def _running(kind, installer, tmp_path_factory):
    if kind.program() is None:
        pytest.skip(f"{kind.program_name} is not installed; {installer} does that")
    running = kind(tmp_path_factory.mktemp(kind.scheme))
    yield running
    running.close()
