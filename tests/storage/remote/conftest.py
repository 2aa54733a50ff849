import os

import pytest

from batchwell.storage import meter
from batchwell.storage.remote import connection
from testdata.servers import FileServer, S3Server, seaweedfs


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch, tmp_path_factory):
    """No test uses this machine's credentials or proxies, or leaves settings or a courier behind."""
    environment = dict(os.environ)
    for name in environment:
        if (
            name.upper().startswith(("AWS_", "AZURE_", "GOOGLE_", "BATCHWELL_STORAGE_"))
            or "PROXY" in name.upper()
        ):
            del os.environ[name]
    nowhere = str(tmp_path_factory.getbasetemp() / "no such file")
    os.environ.update(AWS_CONFIG_FILE=nowhere, AWS_SHARED_CREDENTIALS_FILE=nowhere)
    # So that a test which forgets its keys or its endpoint still stays on this machine.
    os.environ.update(AWS_METADATA_ENDPOINT="http://127.0.0.1:1", AWS_ENDPOINT="http://127.0.0.1:1")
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


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if seaweedfs() is None:
        pytest.skip("SeaweedFS is not installed; .ci/install-s3-server does that")
    running = S3Server(tmp_path_factory.mktemp("s3"))
    yield running
    running.close()
