"""TLS, with an authority of the user's own, as a store inside a company or a university has."""

import contextlib
import datetime
import os
import socket
import ssl
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import trustme

import batchwell
from batchwell import DataLoader, StorageUnavailable, storage
from testdata.servers import FileServer, Redirect
from tests.support import assert_same

AUTHORITY = trustme.CA()
KEYS = {"key": "dummy", "secret": "dummy"}


@pytest.fixture
def serve(tmp_path, one_object):
    """Starts a server of `tmp_path`, and gives it. The arguments are those of its certificate."""
    servers = []

    def start(name="127.0.0.1", **validity):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        AUTHORITY.issue_cert(name, **validity).configure_cert(context)
        servers.append(FileServer(tmp_path, tls=context))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def authority(tmp_path):
    AUTHORITY.cert_pem.write_to_path(tmp_path / "authority.pem")
    return str(tmp_path / "authority.pem")


def test_workers_read_through_tls_and_its_broken_connections(serve, authority, tmp_path):
    values = np.arange(40 * 20_000, dtype=np.int32).reshape(40, -1)
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["x"] = values
    server = serve()
    rows = batchwell.hdf5.Rows(f"{server.url}/rows.h5", "x", storage_options={"verify": authority})
    tricks = ["reset", "cut short"]
    server.mischief = lambda request: tricks.pop() if tricks else None
    loader = DataLoader(rows, 8, num_workers=2)
    assert_same(np.concatenate(list(loader)), values)
    assert loader.stats().storage.retries == 2


def test_an_unknown_authority_is_refused_until_the_user_names_it(serve, authority):
    url = f"{serve().url}/data/a"
    with pytest.raises(StorageUnavailable, match=f'{url}: .* not trusted.*"verify"'):
        storage.read(url)
    for options in (
        {"verify": authority},
        {"verify": False},
        {"root_certificate": AUTHORITY.cert_pem.bytes().decode()},
    ):
        assert storage.read(url, storage_options=options) == b"content"
    os.environ["SSL_CERT_FILE"] = authority
    assert storage.read(url) == b"content"


@pytest.mark.parametrize(
    ("url", "options"), [("s3://data/a", {}), ("gs://data/a", {}), ("az://data/a", {"account_name": "mine"})]
)
def test_a_check_that_is_switched_off_or_on_is_so_for_every_cloud(serve, server, url, options):
    public = options | {"skip_signature": True}
    assert (
        storage.read(url, storage_options=public | {"endpoint": serve().url, "verify": False}) == b"content"
    )
    with pytest.raises(StorageUnavailable):
        storage.read(url, storage_options=public | {"endpoint": server.url, "allow_http": False})
    assert not server.requests


def test_s3_trusts_the_authority_that_awss_tools_were_given(serve, server, authority, tmp_path):
    options = KEYS | {"endpoint": serve().url}
    with pytest.raises(StorageUnavailable, match="not trusted"):
        storage.read("s3://data/a", storage_options=options)
    as_for_s3fs = options | {"client_kwargs": {"verify": authority}}
    assert storage.read("s3://data/a", storage_options=as_for_s3fs) == b"content"

    (tmp_path / "config").write_text(f"[default]\nca_bundle = {authority}\n")
    os.environ["AWS_CONFIG_FILE"] = str(tmp_path / "config")
    assert storage.read("s3://data/a", storage_options=options) == b"content"

    (tmp_path / "config").unlink()
    os.environ["AWS_CA_BUNDLE"] = authority
    assert storage.read("s3://data/a", storage_options=options) == b"content"

    os.environ["AWS_CA_BUNDLE"] = str(tmp_path / "gone")  # which plain HTTP does not need
    assert storage.read("s3://data/a", storage_options=KEYS | {"endpoint": server.url}) == b"content"


def test_a_server_that_shows_an_authoritys_own_certificate_gets_advice_that_works(serve, authority, tmp_path):
    """As `openssl req -x509` makes one."""
    (tmp_path / "both.pem").write_bytes(AUTHORITY.private_key_pem.bytes() + AUTHORITY.cert_pem.bytes())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "both.pem")
    with contextlib.closing(FileServer(tmp_path, tls=context)) as server:
        with pytest.raises(StorageUnavailable, match=r'CA:FALSE.*"verify": False'):
            storage.read(f"{server.url}/data/a", storage_options={"verify": authority})
        assert storage.read(f"{server.url}/data/a", storage_options={"verify": False}) == b"content"


def test_a_redirect_cannot_take_tls_away(serve, server, authority):
    secure = serve()
    secure.mischief = lambda request: Redirect(f"{server.url}/data/a")
    with pytest.raises(StorageUnavailable, match="redirects from HTTPS to plain HTTP"):
        storage.read(f"{secure.url}/data/a", storage_options={"verify": authority})
    assert not server.requests
    allowing = {"verify": authority, "allow_http": True}
    assert storage.read(f"{secure.url}/data/a", storage_options=allowing) == b"content"


def test_a_relative_path_of_authorities_outlasts_a_change_of_folder(serve, authority, tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.arange(4))
    monkeypatch.chdir(tmp_path)
    rows = batchwell.arrays.Rows(f"{serve().url}/a.npy", storage_options={"verify": Path("authority.pem")})
    monkeypatch.chdir(tmp_path / "data")
    assert next(iter(DataLoader(rows, 4, num_workers=1))).tolist() == [0, 1, 2, 3]


def test_the_name_of_a_missing_object_is_not_taken_for_a_fault_of_tls(server):
    with pytest.raises(FileNotFoundError):
        storage.read(f"{server.url}/InvalidCertificate(BadEncoding).jpg")


@pytest.mark.parametrize(
    ("certificate", "cause"),
    [
        ({"name": "other.test"}, "is for another name"),
        ({"not_after": datetime.datetime(2020, 1, 1)}, "has expired"),
    ],
)
def test_a_bad_certificate_is_refused_with_its_fault(serve, authority, certificate, cause):
    server = serve(**certificate)
    with pytest.raises(StorageUnavailable, match=f"/data/a: the server's certificate {cause}$"):
        storage.read(f"{server.url}/data/a", storage_options={"verify": authority})
    assert not server.requests


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, r"bad\.pem cannot be read: No such file"),
        ("no certificate", "No certificates found"),
        ("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n", "a certificate is damaged"),
    ],
)
def test_a_bad_file_of_authorities_is_no_fault_of_a_sample(serve, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "bad.pem").write_text(text)
    with pytest.raises(StorageUnavailable, match=cause):
        storage.read(f"{serve().url}/data/a", storage_options={"verify": str(tmp_path / "bad.pem")})


def test_a_server_without_tls_is_named_at_once():
    def refuse_in_plain_text():
        connection, _ = listener.accept()
        with connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            connection.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse_in_plain_text, daemon=True).start()
        with pytest.raises(StorageUnavailable, match=r"does not speak HTTPS at this port$"):
            storage.read(f"https://127.0.0.1:{listener.getsockname()[1]}/a")
