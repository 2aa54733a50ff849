"""Objects that are read in whichever version they have, as the images of a folder are."""

from __future__ import annotations

from batchwell.base.errors import AccessRefused, DataError, StorageUnavailable
from batchwell.storage.courier.messages import Describe, Facts, Read
from batchwell.storage.remote.answers import NoRanges, PastTheEnd, answer_to, ask_of_each
from batchwell.storage.remote.connection import Delivery, cancel
from batchwell.storage.remote.forecast import LARGEST_OBJECT, WHOLE, fetched
from batchwell.storage.url import Url


def read_whole(url: Url) -> tuple[Facts, memoryview]:
    """All of an object, from a forecast if one has it."""
    return fetched((url, None), [WHOLE])[0]


def read_range(url: Url, start: int, length: int | None) -> bytes:
    """Fewer bytes, or none, if the object ends first."""
    if length == 0:
        return b""
    end = None if length is None else start + length
    delivery = Delivery(Read(url.address, url.options, start, end, most_bytes=LARGEST_OBJECT))
    try:
        return answer_to(url, delivery)[1]
    except PastTheEnd:
        return b""
    finally:
        cancel([delivery])


def exists(url: Url) -> bool:
    """Whether there is such an object. Without the right to list, a missing one shows as refused access."""
    try:
        return is_there(url)
    except AccessRefused:
        return False


def is_there(url: Url) -> bool:
    """As `exists`, but a refusal is raised."""
    try:
        ask_of_each(Describe, [url])
    except NoRanges:
        return True
    except StorageUnavailable:
        raise
    except DataError:
        return False
    return True
