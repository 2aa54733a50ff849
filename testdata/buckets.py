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


def seaweedfs():
    """The path of its program, or None where it is not installed."""
    return _program("weed", "s3-server/bin")


def azurite():
    """Likewise."""
    return _program("azurite-blob", "azure-emulator/node_modules/.bin")


def _program(name, folder_in_environment):
    folders = [str(Path(sys.prefix, folder_in_environment)), os.environ.get("PATH", "")]
    return shutil.which(name, path=os.pathsep.join(folders))


class S3Server:
    """SeaweedFS, with one bucket named "data". `options` are the `storage_options` that reach it."""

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
        command = [seaweedfs(), "server", "-s3", "-s3.config=s3.json", "-dir=."]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        command += ["-master.volumeSizeLimitMB=64", "-master.raftHashicorp", "-volume.minFreeSpace=0"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        self._log = Path(folder, "log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            self._wait_until_writable()
        except BaseException:
            self.close()
            raise

    def put(self, key, content):
        self._store.put(key, content)

    def upload(self, folder, prefix):
        """All files under `folder`. Gives the URL that stands for it."""
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://data/{prefix}"

    def close(self):
        self._process.kill()
        self._process.wait()

    def _wait_until_writable(self):
        from obstore.exceptions import BaseError
        from obstore.store import S3Store

        self._store = S3Store("data", **self.options, client_options={"allow_http": True})
        deadline = time.monotonic() + 120
        while True:
            try:
                return self.put("ready", b"yes")  # which also makes the bucket
            except (BaseError, OSError):
                if time.monotonic() > deadline or self._process.poll() is not None:
                    raise RuntimeError(f"SeaweedFS did not start:\n{self._log.read_text()[-3000:]}") from None
                time.sleep(0.2)


class AzureServer:
    """Azurite, with one container named "data". `container` is Microsoft's own client for it."""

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
        command = [azurite(), "--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry"]
        command += ["--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
        environment = os.environ | {"AZURITE_ACCOUNTS": f"{self.account}:{self.key}"}
        self._log = Path(folder, "log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            self._wait_until_listening()
            self.container = self._new_container()
        except BaseException:
            self.close()
            raise

    def put(self, key, content):
        self.container.upload_blob(key, content, overwrite=True)

    def close(self):
        self._process.kill()
        self._process.wait()

    def _wait_until_listening(self):
        deadline = time.monotonic() + 120
        while "successfully listens" not in self._log.read_text():
            if time.monotonic() > deadline or self._process.poll() is not None:
                raise RuntimeError(f"Azurite did not start:\n{self._log.read_text()[-3000:]}")
            time.sleep(0.2)

    def _new_container(self):
        from azure.storage.blob import BlobServiceClient

        service = BlobServiceClient.from_connection_string(self.connection_string, use_env_settings=False)
        return service.create_container("data")


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]
