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
    check_folder_markers(azure, tmp_path / "marked")
    check_files(azure, tmp_path)
    check_faults(azure)
    check_credentials(azure)


def check_folder(azure, root):
    names = ["cat/2.jpg", "cat/10.jpg", "cat/deep/a b#?%41é*+.jpg", "cat-like/1.JPG", "dog/1.jpg"]
    write_files(root, names)
    folder = batchwell.images.Folder(azure.upload(root, "tree"), storage_options=azure.options)
    samples = [(image.numpy(), label) for image, label in DataLoader(folder, None, num_workers=2)]
    assert_same(samples, [(np.asarray(image), label) for image, label in ImageFolder(root)])


def check_folder_markers(azure, root):
    """As azcopy, blobfuse and Hadoop leave them."""
    write_files(root, ["a/1.jpg", "c/2.jpg/1.jpg"])
    (root / "b").mkdir()
    (root / "bb").mkdir()
    azure.put("marked/bb/", b"")
    azure.upload(root, "marked")
    for folder in ("", "/a", "/b", "/c", "/c/2.jpg"):
        azure.container.upload_blob(f"marked{folder}", b"", metadata={"hdi_isfolder": "true"})
    azure.put("marked/_SUCCESS", b"")
    with pytest.warns(batchwell.BatchwellWarning):
        folder = batchwell.images.Folder("az://data/marked", storage_options=azure.options)
    reference = ImageFolder(root, allow_empty=True)
    assert (folder.classes, list(folder.targets)) == (reference.classes, reference.targets)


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
    read(CONNECTION_STRING=f'"{azure.connection_string.rstrip(";")}"')
    read({"connection_string": f"BlobEndpoint={azure.endpoint}/;SharedAccessSignature={sas}"})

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
        "DefaultEndpointsProtocol=http;AccountName=mine;AccountKey=YQ==",
        "BlobEndpoint=http://127.0.0.1:10000/mine;SharedAccessSignature=sv=2020-08-04&sig=YQ%3D%3D",
        "BlobEndpoint=https://mine.blob.core.windows.net/;SharedAccessSignature=sv=2020-08-04&sig=YQ%3D%3D",
    ],
)
def test_a_connection_string_names_the_place_that_it_names_to_microsofts_client(text):
    reference = BlobServiceClient.from_connection_string(text)
    options = completed({"connection_string": text})
    assert options["account_name"] == reference.account_name
    assert options["endpoint"].rstrip("/") == reference.url.partition("?")[0].rstrip("/")


@pytest.mark.parametrize(
    "options",
    [
        {"connection_string": "AccountKey=SECRET=="},
        {"connection_string": "AccountName=mine AccountKey=SECRET=="},
        {"connection_string": "AccountName=mine,AccountKey=SECRET=="},
        {"connection_string": "BlobEndpoint=http://127.0.0.1:1/mine SharedAccessSignature=sig=SECRET"},
        {"account_name": "mine AccountKey=SECRET==", "skip_signature": True},
    ],
)
def test_mistyped_options_are_refused_and_not_shown(options):
    with pytest.raises(StorageUnavailable, match="valid") as caught:
        storage.read("az://data/a", storage_options=options)
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize("url", ["az://data/a?sv=2020&sig=SECRET", "s3://data/a?X-Amz-Signature=SECRET"])
def test_a_signature_on_the_url_of_a_bucket_is_refused_and_not_shown(url):
    with pytest.raises(DataError, match=r"^the URL of a bucket cannot hold credentials: .*storage_options=$"):
        storage.read(url)


# "URL" stands for the server. What it is sent is a signature, the start of an Authorization, or nothing.
MINE = {"account_name": "mine", "endpoint": "URL"}
ELSEWHERE = "BlobEndpoint=http://127.0.0.1:1/mine;SharedAccessSignature=sig=elsewhere"
MY_STRING = "AccountName=mine;BlobEndpoint=URL;SharedAccessSignature=sig=string"


@pytest.mark.parametrize(
    ("variables", "options", "sent"),
    [
        ({"CONNECTION_STRING": ELSEWHERE}, MINE, "nothing"),
        ({"ACCOUNT_NAME": "other", "SAS_TOKEN": "sig=other"}, MINE, "nothing"),
        ({"SAS_TOKEN": "sig=any"}, {"connection_string": "AccountName=mine;BlobEndpoint=URL"}, "nothing"),
        ({"SAS_TOKEN": "sig=any"}, MINE, "sig=any"),
        ({"CONNECTION_STRING": MY_STRING, "ACCOUNT_NAME": "other", "TOKEN": "other"}, {}, "sig=string"),
        ({"CONNECTION_STRING": ELSEWHERE, "ACCOUNT_NAME": "mine", "TOKEN": "t"}, MINE, "Bearer t"),
        ({"ACCOUNT_NAME": "mine", "SAS_TOKEN": "sig=1", "ACCOUNT": "other", "KEY": "YQ=="}, MINE, "sig=1"),
        ({"ACCOUNT_NAME": "other", "TOKEN": "t", "ACCOUNT": "mine", "KEY": "YQ=="}, MINE, "SharedKey mine"),
        ({"CONNECTION_STRING": "QueueEndpoint=URL"}, MINE | {"sas_token": "sig=1"}, "sig=1"),
        ({"USE_EMULATOR": "true"}, {"connection_string": MY_STRING}, "sig=string"),
        ({"CONNECTION_STRING": MY_STRING}, {"bearer_token": "t"}, "Bearer t"),
        ({"CONNECTION_STRING": MY_STRING}, {"azure_storage_master_key": "YQ=="}, "SharedKey mine"),
        ({"CONNECTION_STRING": MY_STRING}, {"use_azure_cli": "false"}, "sig=string"),
    ],
)
def test_a_server_is_sent_the_credential_that_is_meant_for_it(server, one_object, variables, options, sent):
    for name, value in variables.items():
        os.environ[f"AZURE_STORAGE_{name}"] = value.replace("URL", server.url)
    options = {name: value.replace("URL", server.url) for name, value in options.items()}
    if sent == "nothing":  # so the machine's identity is asked for, at a closed port
        with pytest.raises(StorageUnavailable, match="no credentials were found"):
            storage.read("az://data/a", storage_options=options)
        assert not server.requests
        return
    assert storage.read("az://data/a", storage_options=options) == b"content"
    (request,) = server.requests
    assert request.query + request.headers.get("authorization", "").partition(":")[0] == sent


def test_a_signature_outranks_an_identity(server, one_object):
    os.environ.update(AZURE_CLIENT_ID="a", AZURE_CLIENT_SECRET="b", AZURE_TENANT_ID="c")
    os.environ["AZURE_AUTHORITY_HOST"] = server.url
    storage.read("az://data/a", storage_options={"connection_string": MY_STRING.replace("URL", server.url)})
    assert [request.target for request in server.requests] == ["/data/a?sig=string"]
