"""From a URL and the user's `storage_options` to one of obstore's stores."""

from __future__ import annotations

import base64
import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store

from batchwell.storage.courier import aws, azure, google
from batchwell.storage.courier.messages import Fault, Trouble

Options = dict[str, Any]


class _Cloud(NamedTuple):
    store: Any
    completed: Callable[[Options], Options]
    prefix: str
    """A pattern for what may stand before the name of an option."""


_CLOUDS = {
    "s3": _Cloud(S3Store, aws.completed, "^aws_"),
    "gs": _Cloud(GCSStore, google.completed, "^google_"),
    "az": _Cloud(AzureStore, azure.completed, "^azure_(storage_)?"),
}
_CLIENT_DEFAULTS = {"connect_timeout": "5s", "read_timeout": "20s", "timeout": "600s"}
_CLIENT_OPTIONS = {
    *_CLIENT_DEFAULTS,
    "allow_http",
    "allow_invalid_certificates",
    "default_headers",
    "proxy_url",
    "root_certificate",
    "user_agent",
}
_FSSPEC_NAMES = {
    "anon": "skip_signature",
    "endpoint_url": "endpoint",
    "headers": "default_headers",
    "key": "access_key_id",
    "region_name": "region",
    "secret": "secret_access_key",
}
_WHERE_IT_IS = ("endpoint", "account_name", "base_url", "emulator")


def make_store(base: str, options_text: str, retries: int) -> Any:
    """`base` is a bucket's URL, or a web address to which keys are added."""
    scheme, _, bucket = base.partition("://")
    config, client_options = _options_for(scheme, options_text)
    retry_config: Any = {"max_retries": retries}
    if scheme not in _CLOUDS:
        web_options: Any = _with_password(base, client_options)
        return HTTPStore.from_url(base, client_options=web_options, retry_config=retry_config)
    return _CLOUDS[scheme].store(
        bucket, config=config, client_options=client_options, retry_config=retry_config
    )


def endpoint_of(address: str, options_text: str) -> str:
    """All that chooses the server of a bucket, as text."""
    if address.startswith("http"):
        return ""
    return _endpoint_settings(address.partition("://")[0], options_text)


@functools.cache
def _endpoint_settings(scheme: str, options_text: str) -> str:
    config, _ = _options_for(scheme, options_text)
    if scheme == "s3":
        return str(config.get("endpoint", ""))
    variables = [each for each in os.environ.items() if each[0].startswith(("AZURE_", "GOOGLE_"))]
    settings = [*config.items(), *variables]
    return repr(sorted(each for each in settings if any(word in each[0].lower() for word in _WHERE_IT_IS)))


def _options_for(scheme: str, options_text: str) -> tuple[Options, Options]:
    """The store's own options, and those of its HTTP client."""
    given = json.loads(options_text)
    # A bucket uses plain HTTP only where its endpoint says so. A redirect must not take TLS away.
    client_options = _CLIENT_DEFAULTS | {"allow_http": scheme != "https"} | given.pop("client_options", {})
    given |= given.pop("client_kwargs", {})  # as s3fs has them
    config = {_plain_name(scheme, name): value for name, value in given.items() if value is not None}
    if scheme in _CLOUDS:
        config = _CLOUDS[scheme].completed(config)
    client_options |= {name: config.pop(name) for name in _CLIENT_OPTIONS & config.keys()}
    trust = _whom_to_trust(config.pop("verify", True))
    return config, trust | client_options


def _plain_name(scheme: str, name: str) -> str:
    name = name.lower()
    if scheme in _CLOUDS:
        name = re.sub(_CLOUDS[scheme].prefix, "", name)
    return _FSSPEC_NAMES.get(name, name)


def _whom_to_trust(verify: bool | str) -> Options:
    """`verify` says whether to check certificates, or names a file of further authorities."""
    if verify is True:
        return {}
    if verify is False:
        return {"allow_invalid_certificates": True}
    try:
        return {"root_certificate": Path(verify).expanduser().read_bytes()}
    except OSError as error:  # which must not pass for a missing object
        cause = f"the certificates in {verify} cannot be read: {error.strerror}"
        raise Fault(Trouble.UNUSABLE, cause) from None


def _with_password(address: str, client_options: Options) -> Options:
    parts = urlsplit(address)
    if parts.username is None:
        return client_options
    login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
    headers = {"Authorization": f"Basic {login}", **client_options.get("default_headers", {})}
    return client_options | {"default_headers": headers}
