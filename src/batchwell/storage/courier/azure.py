"""The options of an Azure store, completed from where Azure's own tools would look."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from batchwell.storage.courier import environment
from batchwell.storage.courier.messages import Fault, Trouble

Options = dict[str, Any]

_PLACE = ("account_name", "endpoint", "use_emulator")
_CREDENTIALS = (
    "account_key",
    "sas_key",
    "token",
    "client_secret",
    "federated_token_file",
    "use_azure_cli",
    "skip_signature",
)
_ALIASES = {
    "access_key": "account_key",
    "master_key": "account_key",
    "sas_token": "sas_key",
    "bearer_token": "token",
}
# Those that belong to one account. An identity, such as AZURE_CLIENT_ID, is left for obstore to find.
_OPTION_BY_VARIABLE = {
    "AZURE_STORAGE_CONNECTION_STRING": "connection_string",
    "AZURE_STORAGE_ACCOUNT_NAME": "account_name",
    "AZURE_STORAGE_ACCOUNT_KEY": "account_key",
    "AZURE_STORAGE_ACCESS_KEY": "account_key",
    "AZURE_STORAGE_MASTER_KEY": "account_key",
    "AZURE_STORAGE_SAS_KEY": "sas_key",
    "AZURE_STORAGE_SAS_TOKEN": "sas_key",
    "AZURE_STORAGE_TOKEN": "token",
    "AZURE_ENDPOINT": "endpoint",
    "AZURE_STORAGE_ENDPOINT": "endpoint",
    "AZURE_STORAGE_USE_EMULATOR": "use_emulator",
    "AZURE_SKIP_SIGNATURE": "skip_signature",
}
_OFF = ("", "false", "0", "no", "off")
# Anything else is a mistyped connection string, whose key must not become part of an address.
_ENDPOINT = re.compile(r"https?://([\w-]+)[\w.:-]*(?:/([\w-]*))?/?")

_variables: Options = {}


def take_variables() -> None:
    """Out of the environment, for `completed` alone."""
    _variables.update(environment.taken(_OPTION_BY_VARIABLE))


def completed(given: Options) -> Options:
    """What the options leave open comes from one account in the environment, which they do not contradict."""
    config = _plain(given)
    if text := config.pop("connection_string", None):
        account = _from_connection_string(text)
        if account is None:
            raise Fault(Trouble.UNUSABLE, "the connection string has no valid AccountName or BlobEndpoint")
    else:
        fitting = (each for each in _accounts_in_environment() if not _are_apart(config, each))
        account = next(fitting, {})
    if config.keys() & _CREDENTIALS:
        account = {name: value for name, value in account.items() if name in _PLACE}
    config = account | config
    if "endpoint" in config:
        config["endpoint"] = config["endpoint"].rstrip("/")  # obstore would double it
    if "sas_key" in config:  # or obstore would prefer an identity that it finds
        config.setdefault("credential_type", "sas_token")
    return config


def _plain(options: Options) -> Options:
    """With one name for each, and without a place or a credential that is switched off."""
    renamed = {_ALIASES.get(name, name): value for name, value in options.items()}
    off = {name for name in (*_PLACE, *_CREDENTIALS) if str(renamed.get(name)).lower() in _OFF}
    return {name: value for name, value in renamed.items() if name not in off}


def _accounts_in_environment() -> Iterator[Options]:
    """The connection string's, that of the single variables, and that of the `az` command's."""
    single = _plain(_variables)
    if account := _from_connection_string(single.pop("connection_string", "")):
        yield account
    name, key = os.environ.get("AZURE_STORAGE_ACCOUNT", ""), os.environ.get("AZURE_STORAGE_KEY", "")
    commands = _plain({"account_name": name, "account_key": key})
    if _are_apart(single, commands):
        yield single
        yield commands
    else:
        yield commands | single


def _are_apart(one: Options, other: Options) -> bool:
    """Whether they name different accounts or servers."""
    pairs = zip(_account_and_server(one), _account_and_server(other), strict=True)
    return any(first and second and first != second for first, second in pairs)


def _account_and_server(options: Options) -> tuple[str, str]:
    if "use_emulator" in options:
        return options.get("account_name", ""), "emulator"
    return options.get("account_name", ""), options.get("endpoint", "").rstrip("/")


def _from_connection_string(text: str) -> Options | None:
    """None unless it says where the blobs are."""
    pairs = (part.partition("=") for part in text.strip("\"'").split(";"))  # an env file keeps quotes
    parts = {name.strip().lower(): value.strip() for name, _, value in pairs}
    name = parts.get("accountname", "")
    suffix = parts.get("endpointsuffix", "core.windows.net")
    endpoint = parts.get("blobendpoint", f"https://{name}.blob.{suffix}")
    if not (address := _ENDPOINT.fullmatch(endpoint)):
        return None
    name_in_host, name_in_path = address.groups()
    account = {"account_name": name or name_in_path or name_in_host, "endpoint": endpoint}
    if key := parts.get("accountkey"):
        return account | {"account_key": key}
    if signature := parts.get("sharedaccesssignature"):
        return account | {"sas_key": signature}
    return account
