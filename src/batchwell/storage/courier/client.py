"""Single requests, made through obstore."""

from __future__ import annotations

import itertools
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import unquote

from obstore.store import AzureStore

from batchwell.storage.courier.faults import PAST_THE_END, explained
from batchwell.storage.courier.messages import Facts, Fault, ListFolder, Listing, Read, Request, Trouble
from batchwell.storage.courier.stores import endpoint_of, make_store
from batchwell.storage.recent import Recent
from batchwell.storage.url import Url

Answer = TypeVar("Answer")
Body = bytes | memoryview

_MOST_STORES = 64
_QUESTIONS_AT_ONCE = 32
_ASCII_ESCAPE = re.compile(r"%[0-7][0-9a-f]", re.IGNORECASE)
_ESCAPED_AGAIN = ' "#%<>?\\`{}'
_COMPRESSIONS = ("gzip", "x-gzip", "deflate", "br", "zstd")  # which some clients undo, and others do not
_RETRIES_OF_A_PAGE = 6  # obstore's own, or one failed page would start a long listing again


class Client:
    """Keeps a store, with its connections and credentials, for each server. It raises only `Fault`."""

    def __init__(self) -> None:
        self.has_connected = False
        self._stores: Recent[Any] = Recent(_MOST_STORES)
        self._making_store = threading.Lock()

    def get(self, request: Read, unless_etag: str | None) -> tuple[Facts, Body]:
        """The object's facts, and the bytes asked for. A range that runs past the end comes back short."""
        if not request.address.startswith("http") and not _base_and_key(request.address)[1]:
            raise Fault(Trouble.BAD_OBJECT, "this is a bucket, not an object")  # S3 would send its listing
        options: dict[str, Any] = {}
        if request.end is not None:
            options["range"] = request.start, request.end
        elif request.start:
            options["range"] = {"offset": request.start}
        if request.version is not None and request.version.etag is not None:
            options["if_match"] = request.version.etag
        if unless_etag is not None:
            options["if_none_match"] = unless_etag
        try:
            return self._ask(request, 0, lambda store, key: _taken(store.get(key, options=options), request))
        except Fault as fault:
            # nginx and Go's servers ignore a range if the file is empty, and only then.
            if fault.trouble is Trouble.NO_RANGES and self._ask(request, 0, _size) == 0:
                raise Fault(Trouble.PAST_THE_END, PAST_THE_END) from None
            raise

    def list_folder(self, request: ListFolder) -> Listing:
        """All pages."""
        return self._ask(request, _RETRIES_OF_A_PAGE * self.has_connected, _listing)

    def identity(self, request: Request) -> tuple[str, str]:
        """What tells an object from all others: buckets on different servers may have one name."""
        return str(Url(request.address)), endpoint_of(request.address, request.options)

    def _ask(self, request: Request, retries: int, attempt: Callable[[Any, str], Answer]) -> Answer:
        base, key = _base_and_key(request.address)
        store_key = base, request.options, retries
        try:
            with self._making_store:
                store = self._stores.get(store_key, lambda: make_store(*store_key))
            answer = attempt(store, key)
        except Exception as error:
            fault = explained(error)
            self.has_connected |= fault.trouble is not Trouble.UNREACHABLE
            if fault.trouble is Trouble.REFUSED:
                self._stores.drop(store_key)  # so that credentials which were renewed are read
            raise fault from None
        self.has_connected = True
        return answer


def _base_and_key(address: str) -> tuple[str, str]:
    """The URL of a store, and the object's name in it."""
    scheme, _, rest = address.partition("://")
    server, _, path = rest.partition("/")
    if not scheme.startswith("http"):
        return f"{scheme}://{server}", path.rstrip("/")
    path, mark, query = path.partition("#")[0].partition("?")
    key = unquote(path)
    # obstore encodes a key anew. Where that would change the URL, the store is made for the whole of it.
    is_respelled = any(unquote(escape) not in _ESCAPED_AGAIN for escape in _ASCII_ESCAPE.findall(path))
    if "?" in server or is_respelled or "\ufffd" in key or {"", ".", ".."} & set(key.split("/")):
        return address, ""
    if query and key != path:  # a signature covers the spelling
        return address, ""
    return f"{scheme}://{server}{mark}{query}", key


def _taken(result: Any, request: Read) -> tuple[Facts, Body]:
    meta = result.meta
    start, end = result.range
    if (encoding := result.attributes.get("Content-Encoding", "").lower()) in _COMPRESSIONS:
        cause = f"the server sends it with Content-Encoding: {encoding}. Store it without that."
        raise Fault(Trouble.UNUSABLE, cause)
    if request.most_bytes is not None and end - start > request.most_bytes:
        raise Fault(Trouble.BAD_OBJECT, f"{end - start:,} bytes is over the limit of {request.most_bytes:,}")
    body = memoryview(result.bytes())
    if len(body) != end - start:
        raise Fault(Trouble.PASSING, f"the server sends {len(body):,} bytes in place of {end - start:,}")
    etag = meta["e_tag"]
    if etag and not etag.startswith("W/"):
        return Facts(meta["size"], etag, 0), body
    return Facts(meta["size"], None, round(meta["last_modified"].timestamp())), body


def _size(store: Any, key: str) -> int:
    """By GET, since a URL that is signed for it allows no HEAD. The body is not read."""
    return int(store.get(key).meta["size"])


def _listing(store: Any, key: str) -> Listing:
    found = store.list_with_delimiter(key or None)
    prefix = f"{key}/".lstrip("/")

    def names(paths: Iterable[str]) -> list[str]:
        return sorted(path.removeprefix(prefix) for path in paths)

    def lies_within(path: str) -> bool:
        return path.startswith(prefix) and path != prefix  # unlike an object that stands for the folder

    folders = set(filter(lies_within, found["common_prefixes"]))
    sizes = {each["path"]: each["size"] for each in found["objects"] if lies_within(each["path"])}
    markers = _folder_markers(store, [path for path, size in sizes.items() if size == 0], folders)
    return Listing(names(folders | markers), names(sizes.keys() - markers))


def _folder_markers(store: Any, empty_objects: list[str], folders: set[str]) -> set[str]:
    """Those that stand for a folder of their own name. Azure's tools mark an empty one only in metadata."""
    markers = folders.intersection(empty_objects)
    if not isinstance(store, AzureStore):
        return markers

    def is_marker(path: str) -> bool:
        attributes = store.get(path, options={"head": True}).attributes
        return bool(attributes.get("hdi_isfolder") == "true")

    doubtful = [path for path in empty_objects if path not in markers]
    with ThreadPoolExecutor(_QUESTIONS_AT_ONCE) as pool:
        return markers.union(itertools.compress(doubtful, pool.map(is_marker, doubtful)))
