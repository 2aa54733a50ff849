"""Against Microsoft's emulator, filled by Microsoft's client. One test, in parts, as for S3."""

import base64
import datetime
import os
from unittest import mock

import h5py
import numpy as np
import pytest
from azure.storage.blob import BlobServiceClient, generate_container_sas
from torchvision.datasets import ImageFolder

import batchwell
from batchwell import DataError, DataLoader, StorageUnavailable, storage
from batchwell.storage import meter
from batchwell.storage.courier.azure import completed
from testdata.images import write_files
from tests.support import assert_same

WRONG_KEY = base64.b64encode(b"wrong").decode()


def test_with_azures_emulator(azure, tmp_path):
    azure.put("a", b"content")
    check_folder(azure, tmp_path / "tree")
    check_files(azure, tmp_path)
    check_faults(azure)
    check_credentials(azure)


def check_folder(azure, root):
    names = ["cat/2.jpg", "cat/10.jpg", "cat/deep/a b#?%41é*+.jpg", "cat-like/1.JPG", "dog/1.jpg"]
    write_files(root, names)
    for name in names:
        azure.put(f"tree/{name}", (root / name).read_bytes())
    folder = batchwell.images.Folder("az://data/tree", storage_options=azure.options)
    samples = [(image.numpy(), label) for image, label in DataLoader(folder, None, num_workers=2)]
    assert_same(samples, [(np.asarray(image), label) for image, label in ImageFolder(root)])


def check_files(azure, root):
    values = np.arange(2000).reshape(2, 10, 100)
    for number, part in enumerate(values):
        with h5py.File(root / f"{number}.h5", "w") as file:
            file.create_dataset("x", data=part, chunks=(1, 100), compression="gzip")
        azure.put(f"{number}.h5", (root / f"{number}.h5").read_bytes())
    rows = batchwell.hdf5.Rows("az://data/*.h5", "x", storage_options=azure.options)
    assert_same(next(iter(DataLoader(rows, 20, num_workers=1))).numpy(), values.reshape(20, 100))
    azure.put("0.h5", (root / "1.h5").read_bytes())
    with pytest.raises(DataError, match=r"az://data/0\.h5: the object has changed"):
        rows[0]

    azure.put("empty", b"")
    assert storage.read("az://data/empty", 0, 4, storage_options=azure.options) == b""
    for start in (5, 7, 9):
        assert storage.read("az://data/a", start, 4, storage_options=azure.options) == b"content"[start:]

    storage.configure(cache_size="1M", cache_folder=root / "cache")
    meter.take()
    for _ in range(2):
        assert storage.read("az://data/a", storage_options=azure.options) == b"content"
    assert meter.take().cache_hits == 1
    storage.configure(cache_size=0)


def check_faults(azure):
    with pytest.raises(FileNotFoundError, match="az://data/nothing: no such object"):
        storage.read("az://data/nothing", storage_options=azure.options)
    with pytest.raises(StorageUnavailable, match="no such container"):
        storage.read("az://nothing/a", storage_options=azure.options)
    place = {"endpoint": azure.endpoint, "account_name": azure.account}
    for options, cause in [
        (place | {"account_key": WRONG_KEY}, r"access was refused \(403 Forbidden, \w+\)$"),
        (place | {"sas_token": signature(azure, hours=-1)}, r"access was refused \(403 Forbidden, \w+\)$"),
        ({"endpoint": azure.endpoint}, "no account is named"),
        ({"connection_string": f"AccountKey={azure.key}"}, "the connection string has neither .*Endpoint$"),
    ]:
        with pytest.raises(StorageUnavailable, match=f"^az://data/a: {cause}"):
            storage.read("az://data/a", storage_options=options)


def check_credentials(azure):
    def read(options=None, **variables):
        prefixed = {f"AZURE_STORAGE_{name}": value for name, value in variables.items()}
        with mock.patch.dict(os.environ, prefixed):
            assert storage.read("az://data/a", storage_options=options) == b"content"

    sas = signature(azure, hours=1)
    assert storage.read(f"{azure.endpoint}/data/a?{sas}") == b"content"
    read(ENDPOINT=azure.endpoint, ACCOUNT_NAME=azure.account, ACCOUNT_KEY=azure.key)
    read(ENDPOINT=azure.endpoint, ACCOUNT=azure.account, KEY=azure.key)
    read(CONNECTION_STRING=azure.connection_string)
    read({"account_name": azure.account}, CONNECTION_STRING=azure.connection_string)
    read({"connection_string": f"BlobEndpoint={azure.endpoint};SharedAccessSignature={sas}"})

    # Options outrank variables, whatever their kind of credential.
    read({"sas_token": sas}, ENDPOINT=azure.endpoint, ACCOUNT_NAME=azure.account, ACCOUNT_KEY=WRONG_KEY)
    read({"sas_token": sas}, CONNECTION_STRING=azure.connection_string.replace(azure.key, WRONG_KEY))
    read({"connection_string": azure.connection_string}, TOKEN="stale", ACCOUNT_NAME="another")


def signature(azure, hours):
    expiry = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(hours=hours)
    return generate_container_sas(azure.account, "data", azure.key, permission="rl", expiry=expiry)


@pytest.mark.parametrize(
    "text",
    [
        "AccountName=mine;AccountKey=YQ==",
        "DefaultEndpointsProtocol=https;AccountName=mine;AccountKey=YQ==;EndpointSuffix=core.chinacloudapi.cn",
        "accountname=mine;accountkey=YQ==;blobendpoint=https://files.example.com/;",
        "BlobEndpoint=https://mine.blob.core.windows.net/;SharedAccessSignature=sv=2020-08-04&sig=YQ%3D%3D",
    ],
)
def test_a_connection_string_names_the_place_that_it_names_to_microsofts_client(text):
    reference = BlobServiceClient.from_connection_string(text)
    options = completed({"connection_string": text})
    assert options["account_name"] == reference.account_name
    assert options["endpoint"].rstrip("/") == reference.url.partition("?")[0].rstrip("/")


def test_the_key_of_one_account_is_not_used_for_another():
    os.environ["AZURE_STORAGE_CONNECTION_STRING"] = "AccountName=mine;AccountKey=YQ=="
    assert completed({"account_name": "public"}) == {"account_name": "public"}
