"""Reading a list of images, whose layout is judged by which of its names exist, on disk or on a server."""

from __future__ import annotations

import os
import re

from batchwell.base.errors import AccessRefused, DataError
from batchwell.images.files import located
from batchwell.lists.listing import Listing, read_list
from batchwell.lists.names import Store, is_image
from batchwell.lists.options import ListOptions
from batchwell.storage.contents import remote_content
from batchwell.storage.recent import Recent
from batchwell.storage.url import Url, is_url

_MOST_REMEMBERED = 4096  # answers of a server on whether an object exists
_MOST_REFUSED_IMAGES = 8  # with none found, after which the credentials are at fault
# A label may have been taken for the end of the query or the host, where a server might overlook it.
_NOT_ONE_URL = re.compile(r"[?#].*[\s,;|]|^\w+://[^/]*[\s,;|]")


def read_image_list(list_file: str, root: str, url_options: str, options: ListOptions) -> Listing:
    """A table may hold links beside its names. So URLs in it are looked up only if they are the names."""
    content = remote_content(list_file)
    under_root = _Lookups(root, url_options, follows_urls=False)
    try:
        listing = under_root.read(list_file, options, content)
    except DataError:
        if under_root.has_found or not under_root.has_met_url:
            raise
    else:
        if not listing.names.mentions(b"://"):
            return listing
    return _Lookups(root, url_options, follows_urls=True).read(list_file, options, content)


class _Lookups:
    """Tells which names exist. A refusal may mean "missing", as on S3, but not if all are refused."""

    def __init__(self, root: str, url_options: str, follows_urls: bool) -> None:
        self._root, self._url_options, self._follows_urls = root, url_options, follows_urls
        self.has_found = self.has_met_url = False
        self._answers: Recent[bool] = Recent(_MOST_REMEMBERED)
        self._refusal: AccessRefused | None = None
        self._refused_images = 0

    def read(self, list_file: str, options: ListOptions, content: bytes | None) -> Listing:
        """The list, as these look-ups make it out."""
        try:
            listing = read_list(list_file, Store(_path_bytes, self._holds), options, content)
        except DataError:
            self._raise_if_all_were_refused()
            raise
        self._raise_if_all_were_refused()
        return listing

    def _raise_if_all_were_refused(self) -> None:
        """Whatever was made of the list is then a guess."""
        if self._refusal is not None and not self.has_found:
            raise self._refusal from None

    def _holds(self, name: str) -> bool:
        self.has_met_url |= is_url(name)
        if is_url(name) and not self._follows_urls:
            return False
        place = located(self._root, name, self._url_options)
        if isinstance(place, Url):
            exists = self._answers.get(place, lambda: self._server_holds(place))
        else:
            exists = os.path.isfile(os.path.join(os.fsencode(self._root), _path_bytes(name)))
        self.has_found |= exists
        return exists

    def _server_holds(self, url: Url) -> bool:
        from batchwell.storage.remote.objects import is_there

        if url.is_web and _NOT_ONE_URL.search(url.address):
            return False
        try:
            return is_there(url)
        except AccessRefused as refusal:
            names_an_image = is_image(url.partition("#")[0])
            if self._refusal is None or (names_an_image and not self._refused_images):
                self._refusal = refusal
            self._refused_images += names_an_image
            if self._refused_images >= _MOST_REFUSED_IMAGES and not self.has_found:
                raise
            return False


def _path_bytes(path: str) -> bytes:
    try:
        return os.fsencode(path)
    except UnicodeEncodeError:  # an ASCII locale, as in many containers; the names on disk are still UTF-8
        return path.encode("utf-8", "surrogateescape")
