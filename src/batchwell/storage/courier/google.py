"""The options of a Google store, which may be written as for gcsfs, completed from Google's variables."""

from __future__ import annotations

import os
from typing import Any

from batchwell.storage.courier import environment
from batchwell.storage.courier.messages import Fault, Trouble

_CREDENTIALS = (
    "application_credentials",
    "bearer_token",
    "service_account",
    "service_account_key",
    "service_account_path",
    "skip_signature",
)

_variables: dict[str, str] = {}


def take_variables() -> None:
    """Out of the environment, for `completed` alone."""
    _variables.update(environment.taken({f"GOOGLE_{name.upper()}": name for name in _CREDENTIALS}))
    os.environ.pop("SERVICE_ACCOUNT", None)  # a common name for an address, which obstore takes for a path


def completed(given: dict[str, Any]) -> dict[str, Any]:
    """Credentials come from the options or from the variables, never from both."""
    config = dict(given)
    config.pop("project", None)  # reading needs none
    if "endpoint" in config:
        config["base_url"] = config.pop("endpoint").rstrip("/")
    if "token" in config:
        config |= _meaning_of_token(str(config.pop("token")))
    if any(map(config.get, _CREDENTIALS)):
        return config
    return _variables | config


def _meaning_of_token(token: str) -> dict[str, Any]:
    if token == "anon":
        return {"skip_signature": True}
    if token == "google_default":
        return {}
    if os.path.isfile(path := os.path.expanduser(token)):
        return {"application_credentials": path}
    # It is not shown, since it may be a secret.
    raise Fault(Trouble.UNUSABLE, 'the option "token" is not "anon", "google_default" or a file that exists')
