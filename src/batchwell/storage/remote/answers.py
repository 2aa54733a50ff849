"""The answers to requests, with their faults as the errors that users see."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from batchwell.base.errors import AccessRefused, DataError, MissingFile, StorageUnavailable
from batchwell.storage.courier.messages import Fault, Request, Trouble
from batchwell.storage.remote import connection
from batchwell.storage.remote.connection import Delivery
from batchwell.storage.url import Url


class PastTheEnd(DataError):
    """A range starts at or after the end of its object."""


class NoRanges(StorageUnavailable):
    """The server has the object, but sends only all of it."""


# All other troubles are the server's.
_ERRORS: dict[Trouble, type[DataError]] = {
    Trouble.MISSING: MissingFile,
    Trouble.CHANGED: DataError,
    Trouble.BAD_OBJECT: DataError,
    Trouble.PAST_THE_END: PastTheEnd,
    Trouble.NO_RANGES: NoRanges,
    Trouble.REFUSED: AccessRefused,
}


def answer_to(url: Url, delivery: Delivery) -> tuple[Any, bytes]:
    """Wait for the value and the bytes. Raises DataError."""
    value, body = connection.wait(delivery)
    if isinstance(value, Fault):
        raise _ERRORS.get(value.trouble, StorageUnavailable)(f"{url}: {value.cause}")
    return value, body


def present_answer_to(url: Url, delivery: Delivery) -> tuple[Any, bytes]:
    """As `answer_to`, for a request that was sent ahead: a fault from before now may be over."""
    now = time.monotonic()
    value, _ = connection.wait(delivery)
    if not isinstance(value, Fault) or value.time >= now:
        return answer_to(url, delivery)
    again = Delivery(delivery.request)
    try:
        return answer_to(url, again)
    finally:
        connection.cancel([again])


def ask_of_each(kind: Callable[[str, str], Request], urls: Sequence[Url]) -> list[Any]:
    """The answers to one kind of request, all asked for at once."""
    deliveries = [Delivery(kind(url.address, url.options)) for url in urls]
    try:
        connection.send(deliveries, is_urgent=True)
        return [answer_to(url, delivery)[0] for url, delivery in zip(urls, deliveries, strict=True)]
    finally:
        connection.cancel(deliveries)
