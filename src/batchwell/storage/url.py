"""URLs, which pass for paths everywhere and never show their secrets."""

from __future__ import annotations

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_plus

from batchwell.base.errors import DataError

StorageOptions = Mapping[str, Any]

_START = re.compile(r"(s3|gs|az|https?)://", re.IGNORECASE)
_ANY_SCHEME = re.compile(r"([a-z][a-z0-9]+):/", re.IGNORECASE)  # one letter is a drive
_BUCKET = re.compile(r"[\w.-]+", re.ASCII)
_WEB_PARTS = re.compile(r"(\w+://)(?:[^/?#]*@)?([^?#]*)\??([^#]*)")  # scheme, host and path, query
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*)(:\d*)?")
# The parts of a query that sign it differ from day to day for one object. Their names are common words, so
# they count as that only in the company of these.
_SIGNING_BY_COMPANY = {
    ("x-amz-signature",): "x-amz-.*",
    ("x-goog-signature",): "x-goog-.*",
    ("signature", "awsaccesskeyid"): "signature|awsaccesskeyid|expires|x-amz-security-token",
    ("signature", "googleaccessid"): "signature|googleaccessid|expires",
    ("signature", "key-pair-id"): "signature|key-pair-id|expires|policy",
    ("sig", "sv"): "sig|sv|se|st|sp|spr|sr|srt|ss|sip|si|sk(t|e|s|v|oid|tid)",
}
_HARMLESS_OPTIONS = re.compile(
    r"(aws_)?(endpoint(_url)?|region|profile|skip_signature|anon|(read_|connect_)?timeout)", re.IGNORECASE
)
_NOT_ESCAPED = "/!$&'()*,:=@"  # unlike + and ;, which some servers read as a space and as an end


class Url(str):
    """As text it lacks any password and query, so it is safe in messages and indexes. `address` has them.

    A query that chooses the object shows as a digest, so that different objects have different texts.
    """

    address: str
    options: str
    """The `storage_options`, as JSON."""

    def __new__(cls, address: str, options: str = "{}") -> Url:
        scheme, _, rest = address.partition("://")
        address = f"{scheme.lower()}://{rest}"
        url = super().__new__(cls, _shown(address))
        url.address, url.options = address, str(options)
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self.address, self.options)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Url):
            return (self.address, self.options) == (other.address, other.options)
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    @property
    def is_web(self) -> bool:
        """Whether it is HTTP or HTTPS. If not, all after the bucket is a key, in which no sign is special."""
        return self.startswith("http")

    @property
    def may_hold_secret(self) -> bool:
        """Whether its pickle may."""
        return self.address != str(self) or OptionsText(self.options).may_hold_secret

    def child(self, name: str) -> Url:
        """The URL of `name`, a relative path, in this folder. A query is kept."""
        folder, query = self._path_and_query()
        if self.is_web:
            name = quote(os.fsencode(name), _NOT_ESCAPED)
        path = f"{folder.rstrip('/')}/{name}"
        if "./" in name or "//" in name:
            scheme, _, server, key = path.split("/", 3)
            path = f"{scheme}//{server}{posixpath.normpath('/' + key)}"
        return Url(path + query, self.options)

    def parent(self) -> Url:
        """The folder that holds it, with the same query."""
        path, query = self._path_and_query()
        return Url(path.rpartition("/")[0] + query, self.options)

    def _path_and_query(self) -> tuple[str, str]:
        if not self.is_web:
            return self.address, ""
        path, mark, query = self.address.partition("?")
        return path, mark + query


class OptionsText(str):
    """`storage_options` as JSON."""

    @property
    def may_hold_secret(self) -> bool:
        """Unless all options are known not to."""
        return not all(map(_HARMLESS_OPTIONS.fullmatch, json.loads(self)))


def is_url(path: object) -> bool:
    """Whether it is text that starts as one of the URLs that can be read."""
    return isinstance(path, str) and _START.match(path) is not None


def as_url(path: Any, storage_options: StorageOptions | None = None) -> Url | None:
    """None for a local path, to which `storage_options` do not apply."""
    text = os.fsdecode(path)
    if isinstance(text, Url):
        return Url(text.address, options_text(storage_options)) if storage_options else text
    if is_url(text):
        return Url(text, options_text(storage_options))
    scheme = _ANY_SCHEME.match(text)
    if scheme is None or os.path.lexists(f"{scheme[1]}:"):  # a folder may have such a name
        return None
    mended = text.replace(":/", "://", 1)
    if isinstance(path, os.PathLike) and is_url(mended):  # `pathlib` has made one slash of two
        return Url(mended, options_text(storage_options))
    raise DataError(
        f"{scheme[0]}/...: a URL must start with s3://, gs://, az://, http:// or https://. "
        "Give a local file by its plain path."
    )


def options_text(storage_options: StorageOptions | None) -> OptionsText:
    """The form in which a `Url` holds them."""
    if not storage_options:
        return OptionsText("{}")
    try:
        return OptionsText(json.dumps(dict(storage_options), sort_keys=True, default=_absolute))
    except (TypeError, ValueError):
        kinds = "texts, paths, numbers, booleans and such dicts"
        raise TypeError(f"storage_options must be a dict of {kinds}") from None


def _absolute(path: os.PathLike[str]) -> str:
    """Raises TypeError for any other object."""
    return str(Path(path).absolute())


def _shown(address: str) -> str:
    if not address.startswith("http"):
        bucket = address.split("/")[2]
        has_login = "@" in bucket or (":" in bucket and "@" in address)  # a secret key may hold a slash
        if has_login or _signing_names(address.partition("?")[2]):
            raise DataError("the URL of a bucket cannot hold credentials: give them as storage_options=")
        if not _BUCKET.fullmatch(bucket):
            raise DataError(f"{address}: {bucket!r} is not the name of a bucket")
        return address
    scheme, place, query = _WEB_PARTS.match(address).groups()  # type: ignore[union-attr]
    server = place.partition("/")[0]
    if "@" in address and not _HOST_AND_PORT.fullmatch(server):
        raise DataError(f"{scheme}...: a password in a URL must have /, ? and # written as %2F, %3F and %23")
    if not server:
        raise DataError(f"{scheme}{place}: the URL names no server")
    choosing = _choosing_parts(query)
    if not choosing:
        return scheme + place
    digest = hashlib.blake2b(os.fsencode("&".join(choosing)), digest_size=8).hexdigest()
    return f"{scheme}{place}#query-{digest}"


def _choosing_parts(query: str) -> list[str]:
    """Those that do not sign it."""
    signing = _signing_names(query)
    return [part for part in query.split("&") if part and _name_of(part) not in signing]


def _signing_names(query: str) -> set[str]:
    """Empty unless it is signed."""
    if not query:  # as for nearly each of a list's millions of URLs
        return set()
    names = set(map(_name_of, query.split("&")))
    for company, signing in _SIGNING_BY_COMPANY.items():
        if names.issuperset(company):
            return {name for name in names if re.fullmatch(signing, name)}
    return set()


def _name_of(part: str) -> str:
    return unquote_plus(part.partition("=")[0]).lower()
