"""From a URL and the user's `storage_options` to one of obstore's stores."""

from __future__ import annotations

import base64
import configparser
import functools
import json
import os
from typing import Any
from urllib.parse import unquote, urlsplit

from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store

from batchwell.storage.courier.messages import Fault, Trouble

Options = dict[str, Any]

_BUCKET_STORES: dict[str, Any] = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}
# Plain HTTP is used only where a URL or an endpoint says so.
_CLIENT_DEFAULTS = {"allow_http": True, "connect_timeout": "5s", "read_timeout": "20s", "timeout": "600s"}
_CLIENT_OPTIONS = {
    *_CLIENT_DEFAULTS,
    "allow_invalid_certificates",
    "default_headers",
    "proxy_url",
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
_SOURCES_OF_AWS_KEYS = ("access_key_id", "skip_signature", "web_identity_token_file")
_AWS_CREDENTIALS = ("access_key_id", "secret_access_key", "session_token", "skip_signature")
_AWS_ENDPOINTS = ("endpoint_url_s3", "endpoint_url", "endpoint")  # the first that is set counts
_WHERE_IT_IS = ("endpoint", "account_name", "base_url", "emulator")

_aws_variables: dict[str, str] = {}


def take_aws_variables() -> None:
    """Out of the environment, where obstore would mix them with the options. Call it before threads run."""
    for name in (*_AWS_CREDENTIALS, *_AWS_ENDPOINTS):
        if value := os.environ.pop(f"AWS_{name.upper()}", None):
            _aws_variables[name] = value


def make_store(base: str, options_text: str, retries: int) -> Any:
    """`base` is a bucket's URL, or a web address to which keys are added."""
    config, client_options = _parsed(options_text)
    retry_config: Any = {"max_retries": retries}
    scheme, _, bucket = base.partition("://")
    if scheme not in _BUCKET_STORES:
        web_options: Any = _with_password(base, client_options)
        return HTTPStore.from_url(base, client_options=web_options, retry_config=retry_config)
    if scheme == "s3":
        config = _completed_for_s3(config)
    return _BUCKET_STORES[scheme](
        bucket, config=config, client_options=client_options, retry_config=retry_config
    )


def endpoint_of(address: str, options_text: str) -> str:
    """All that chooses the server of a bucket, as text."""
    if address.startswith("http"):
        return ""
    return _endpoint_settings(address.partition("://")[0], options_text)


@functools.cache
def _endpoint_settings(scheme: str, options_text: str) -> str:
    config, _ = _parsed(options_text)
    if scheme == "s3":
        return str(_completed_for_s3(config).get("endpoint", ""))
    variables = [each for each in os.environ.items() if each[0].startswith(("AZURE_", "GOOGLE_"))]
    settings = [*config.items(), *variables]
    return repr(sorted(each for each in settings if any(word in each[0].lower() for word in _WHERE_IT_IS)))


def _parsed(options_text: str) -> tuple[Options, Options]:
    """The store's own options, and those of its HTTP client."""
    given = json.loads(options_text)
    client_options = _CLIENT_DEFAULTS | given.pop("client_options", {})
    given |= given.pop("client_kwargs", {})  # as s3fs has them
    config = {}
    for name, value in given.items():
        name = name.lower().removeprefix("aws_")
        name = _FSSPEC_NAMES.get(name, name)
        if name in _CLIENT_OPTIONS:
            client_options[name] = value
        elif value is not None:
            config[name] = value
    return config, client_options


def _with_password(address: str, client_options: Options) -> Options:
    parts = urlsplit(address)
    if parts.username is None:
        return client_options
    login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
    headers = {"Authorization": f"Basic {login}", **client_options.get("default_headers", {})}
    return client_options | {"default_headers": headers}


def _completed_for_s3(given: Options) -> Options:
    """Options come first, then the environment, then the files in ~/.aws, of which obstore knows nothing."""
    config = dict(given)
    if "token" in config:
        config["session_token"] = config.pop("token")
    name = config.pop("profile", None) or os.environ.get("AWS_PROFILE", "default")
    profile = _aws_profile(name)
    if "region" in profile and not {"AWS_REGION", "AWS_DEFAULT_REGION"} & set(os.environ):
        config.setdefault("region", profile["region"])
    endpoints = [*map(_aws_variables.get, _AWS_ENDPOINTS), profile.get("endpoint_url")]
    if endpoint := next(filter(None, endpoints), None):
        config.setdefault("endpoint", endpoint)

    # Credentials come from one place: a token from another would spoil them.
    if any(map(config.get, _SOURCES_OF_AWS_KEYS)):
        return config
    from_environment = {key: _aws_variables[key] for key in _AWS_CREDENTIALS if key in _aws_variables}
    is_in_environment = any(map(from_environment.get, _SOURCES_OF_AWS_KEYS))
    if "profile" not in given and (is_in_environment or "AWS_WEB_IDENTITY_TOKEN_FILE" in os.environ):
        return from_environment | config
    keys = {key: profile[f"aws_{key}"] for key in _AWS_CREDENTIALS if f"aws_{key}" in profile}
    if not keys and name != "default":
        raise Fault(
            Trouble.UNUSABLE,
            f"the AWS profile {name!r} holds no keys. Put them into the environment, "
            "as `aws configure export-credentials --format env` prints them",
        )
    return config | keys


def _aws_profile(name: str) -> dict[str, str]:
    paths = [
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    ]
    files = configparser.RawConfigParser(strict=False)
    try:
        files.read(map(os.path.expanduser, paths))
    except (configparser.Error, UnicodeError):  # whose text would quote a line of the file
        raise Fault(Trouble.UNUSABLE, f"{' or '.join(paths)} cannot be parsed") from None
    sections = filter(files.has_section, (f"profile {name}", name))
    return {key: value for section in sections for key, value in files.items(section)}
