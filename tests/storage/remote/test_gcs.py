"""Google's store gives an object for a plain GET, so our own server can show what the options send."""

import base64
import json

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from batchwell import StorageUnavailable, storage


@pytest.fixture
def read(server, one_object):
    """Gives the Authorization header that was sent."""

    def with_options(options):
        options = options | {"endpoint_url": server.url}
        assert storage.read("gs://data/a", 1, 3, storage_options=options) == b"ont"
        return server.requests[-1].headers.get("authorization")

    return with_options


@pytest.mark.parametrize("options", [{"token": "anon", "project": "any"}, {"skip_signature": True}])
def test_a_public_bucket_needs_no_credentials(read, options):
    assert read(options) is None


@pytest.mark.parametrize("variable", ["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT"])
def test_a_service_account_is_taken_from_an_option_or_else_a_variable(read, tmp_path, monkeypatch, variable):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    for name in ("option", "variable"):
        account = {"type": "service_account", "client_email": name, "private_key_id": "1"}
        (tmp_path / name).write_text(json.dumps(account | {"private_key": key.decode()}))
    monkeypatch.setenv(variable, str(tmp_path / "variable"))
    monkeypatch.setenv("SERVICE_ACCOUNT", "trainer@example.com")

    def issuer(options):
        claims = read(options).split(".")[1]
        return json.loads(base64.urlsafe_b64decode(claims + "=="))["iss"]

    assert issuer({}) == issuer({"token": "google_default"}) == "variable"
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "stale")
    for name in ("token", "google_service_account"):
        assert issuer({name: str(tmp_path / "option")}) == "option"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"token": "SECRET"}, 'the option "token" is not'),
        ({"service_account_key": json.dumps(json.dumps({"private_key": "SECRET"}))}, "key is not valid"),
        ({"aws_bearer_token": "SECRET"}, "'aws_bearer_token' is not valid"),
    ],
)
def test_a_credential_that_is_not_understood_is_refused_and_not_shown(read, options, cause):
    with pytest.raises(StorageUnavailable, match=cause) as caught:
        read(options)
    assert "SECRET" not in str(caught.value)
