"""The options of an Azure store, completed from where Azure's own tools would look."""

from __future__ import annotations

import os
from typing import Any
from urllib.parse import urlsplit

from batchwell.storage.courier.messages import Fault, Trouble

# obstore prefers some kinds of credential, wherever it finds them, unless it is told which to use.
_CREDENTIAL_TYPES = {
    "account_key": "access_key",
    "access_key": "access_key",
    "sas_token": "sas_token",
    "sas_key": "sas_token",
    "token": "bearer_token",
    "client_secret": "client_secret",
    "federated_token_file": "workload_identity",
    "use_azure_cli": "azure_cli",
}
# Those of the `az` command, each with the variable that obstore reads in its place.
_COMMANDS_VARIABLES = {
    "AZURE_STORAGE_ACCOUNT": "AZURE_STORAGE_ACCOUNT_NAME",
    "AZURE_STORAGE_KEY": "AZURE_STORAGE_ACCOUNT_KEY",
}


def take_variables() -> None:
    """Give the variables of the `az` command the names that obstore knows. Call it before threads run."""
    for name, name_for_obstore in _COMMANDS_VARIABLES.items():
        if value := os.environ.get(name):
            os.environ.setdefault(name_for_obstore, value)


def completed(given: dict[str, Any]) -> dict[str, Any]:
    """Options come first, then a connection string, then the variables that obstore reads by itself."""
    config = dict(given)
    if text := config.pop("connection_string", None):
        account, credential = _parsed(text)
    else:
        account, credential = _from_environment(config.get("account_name"))
    if not _type_of_credential(config):
        config |= credential
    if credential_type := _type_of_credential(config):
        config.setdefault("credential_type", credential_type)
    return account | config


def _type_of_credential(config: dict[str, Any]) -> str | None:
    types = (kind for option, kind in _CREDENTIAL_TYPES.items() if config.get(option))
    return next(types, None)


def _from_environment(wanted_account: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The connection string there, unless it is for another account."""
    if text := os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
        account, credential = _parsed(text)
        if wanted_account in (None, account["account_name"]):
            return account, credential
    return {}, {}


def _parsed(connection_string: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that say where the account is, and those that open it."""
    pairs = (part.partition("=") for part in connection_string.split(";"))
    parts = {name.strip().lower(): value.strip() for name, _, value in pairs}
    if parts.get("usedevelopmentstorage") == "true":
        return {"account_name": "devstoreaccount1", "use_emulator": True}, {}
    if "accountkey" in parts:
        return _account(parts), {"account_key": parts["accountkey"]}
    if "sharedaccesssignature" in parts:
        return _account(parts), {"sas_token": parts["sharedaccesssignature"]}
    return _account(parts), {}


def _account(parts: dict[str, str]) -> dict[str, Any]:
    name, endpoint = parts.get("accountname"), parts.get("blobendpoint")
    if endpoint:
        name_in_host = urlsplit(endpoint).netloc.partition(".")[0]
        return {"account_name": name or name_in_host, "endpoint": endpoint}
    if not name:
        raise Fault(Trouble.UNUSABLE, "the connection string has neither AccountName nor BlobEndpoint")
    protocol = parts.get("defaultendpointsprotocol", "https")
    suffix = parts.get("endpointsuffix", "core.windows.net")
    return {"account_name": name, "endpoint": f"{protocol}://{name}.blob.{suffix}"}
