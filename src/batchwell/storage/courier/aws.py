"""The options of an S3 store, completed from where AWS's own tools would look."""

from __future__ import annotations

import configparser
import os
from typing import Any

from batchwell.storage.courier import environment
from batchwell.storage.courier.messages import Fault, Trouble

_SOURCES_OF_KEYS = ("access_key_id", "skip_signature", "web_identity_token_file")
_CREDENTIALS = ("access_key_id", "secret_access_key", "session_token", "skip_signature")
_ENDPOINTS = ("endpoint_url_s3", "endpoint_url", "endpoint")  # the first that is set counts

_variables: dict[str, str] = {}


def take_variables() -> None:
    """Out of the environment, for `completed` alone."""
    names = (*_CREDENTIALS, *_ENDPOINTS)
    _variables.update(environment.taken({f"AWS_{name.upper()}": name for name in names}))


def completed(given: dict[str, Any]) -> dict[str, Any]:
    """Options come first, then the environment, then the files in ~/.aws, of which obstore knows nothing."""
    config = dict(given)
    if "token" in config:
        config["session_token"] = config.pop("token")
    name = config.pop("profile", None) or os.environ.get("AWS_PROFILE", "default")
    profile = _profile(name)
    if "region" in profile and not {"AWS_REGION", "AWS_DEFAULT_REGION"} & set(os.environ):
        config.setdefault("region", profile["region"])
    endpoints = [*map(_variables.get, _ENDPOINTS), profile.get("endpoint_url")]
    if endpoint := next(filter(None, endpoints), None):
        config.setdefault("endpoint", endpoint)
    authorities = os.environ.get("AWS_CA_BUNDLE") or profile.get("ca_bundle")
    if authorities and not config.get("endpoint", "").startswith("http://"):
        config.setdefault("verify", authorities)

    # Credentials come from one place: a token from another would spoil them.
    if any(map(config.get, _SOURCES_OF_KEYS)):
        return config
    from_environment = {key: _variables[key] for key in _CREDENTIALS if key in _variables}
    is_in_environment = any(map(from_environment.get, _SOURCES_OF_KEYS))
    if "profile" not in given and (is_in_environment or "AWS_WEB_IDENTITY_TOKEN_FILE" in os.environ):
        return from_environment | config
    keys = {key: profile[f"aws_{key}"] for key in _CREDENTIALS if f"aws_{key}" in profile}
    if not keys and name != "default":
        raise Fault(
            Trouble.UNUSABLE,
            f"the AWS profile {name!r} holds no keys. Put them into the environment, "
            "as `aws configure export-credentials --format env` prints them",
        )
    return config | keys


def _profile(name: str) -> dict[str, str]:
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
