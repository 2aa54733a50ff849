"""Other people's servers on loopback: SeaweedFS for S3, and Azurite, Microsoft's emulator of Azure."""

import base64
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from azure.storage.blob import BlobServiceClient
from obstore.exceptions import BaseError
from obstore.store import S3Store


class BucketServer:
    """A program that serves one bucket, named "data". `options` are the `storage_options` that reach it."""

    @classmethod
    def program(cls):
        """Its path, or None where it is not installed."""
        folders = [str(Path(sys.prefix, cls.folder_in_environment)), os.environ.get("PATH", "")]
        return shutil.which(cls.program_name, path=os.pathsep.join(folders))

    def upload(self, folder, prefix):
        """All files under `folder`. Gives the URL that stands for it."""
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.scheme}://data/{prefix}"

    def close(self):
        self._process.kill()
        self._process.wait()

    def _start(self, folder, arguments, environment=None):
        self._log = Path(folder, "log")
        command = [self.program(), *arguments]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        try:
            while not self._make_bucket():
                if time.monotonic() > deadline or self._process.poll() is not None:
                    raise RuntimeError(f"{self.program_name} did not start:\n{self._log.read_text()[-3000:]}")
                time.sleep(0.2)
        except BaseException:
            self.close()
            raise


class S3Server(BucketServer):
    """SeaweedFS."""

    scheme, program_name, folder_in_environment = "s3", "weed", "s3-server/bin"

    def __init__(self, folder):
        keys = {"accessKey": "dummy-key", "secretKey": "dummy-secret"}
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        services = [
            f"{service}.port{kind}"
            for service in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        ports = dict(zip(services, _free_ports(len(services)), strict=True))
        self.options = {
            "endpoint": f"http://127.0.0.1:{ports['s3.port']}",
            "access_key_id": keys["accessKey"],
            "secret_access_key": keys["secretKey"],
        }
        arguments = ["server", "-s3", "-s3.config=s3.json", "-dir=."]
        arguments += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        arguments += ["-master.volumeSizeLimitMB=64", "-master.raftHashicorp", "-volume.minFreeSpace=0"]
        arguments += [f"-{name}={port}" for name, port in ports.items()]
        self._store = S3Store("data", **self.options, client_options={"allow_http": True})
        self._start(folder, arguments)

    def put(self, key, content):
        self._store.put(key, content)

    def _make_bucket(self):
        """False if the server is not ready."""
        try:
            self.put("ready", b"yes")  # the first object makes it
        except (BaseError, OSError):
            return False
        return True


class AzureServer(BucketServer):
    """Azurite. `container` is Microsoft's own client for its bucket."""

    scheme, program_name, folder_in_environment = "az", "azurite-blob", "azure-emulator/node_modules/.bin"
    account = "tests"
    key = base64.b64encode(b"dummy-key").decode()

    def __init__(self, folder):
        (port,) = _free_ports(1)
        self.endpoint = f"http://127.0.0.1:{port}/{self.account}"
        self.options = {"endpoint": self.endpoint, "account_name": self.account, "account_key": self.key}
        self.connection_string = (
            f"DefaultEndpointsProtocol=http;AccountName={self.account};AccountKey={self.key};"
            f"BlobEndpoint={self.endpoint};"
        )
        arguments = ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry"]
        arguments += ["--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
        self._start(folder, arguments, os.environ | {"AZURITE_ACCOUNTS": f"{self.account}:{self.key}"})

    def put(self, key, content):
        self.container.upload_blob(key, content, overwrite=True)

    def _make_bucket(self):
        """False if the server is not ready."""
        if "successfully listens" not in self._log.read_text():
            return False
        service = BlobServiceClient.from_connection_string(self.connection_string, use_env_settings=False)
        self.container = service.create_container("data")
        return True


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]
