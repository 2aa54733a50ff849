"""What obstore's exceptions mean. Most of that is told only in their text."""

from __future__ import annotations

import re

from batchwell.storage.courier.messages import Fault, Trouble

CHANGED = "the object has changed since it was opened. Open it again to read what it holds now."
PAST_THE_END = "the range lies past its end"

_STATUS = re.compile(r"status code: (\d{3})([^:\n]*)")
_SERVERS_CODE = re.compile(r"<Code>(\w{1,60})</Code>")  # the rest of a reply may repeat the request's secrets
_SYSTEMS_MESSAGE = re.compile(r'\b(?:message|error): "([^"]+)"')
_RUSTS_NAME = re.compile(r"^ +(?:\w+: )?([A-Z]\w+)", re.MULTILINE)  # unlike an object's, which is quoted
_NO_RANGES = Fault(Trouble.NO_RANGES, "the server ignores ranges, so the object cannot be read in parts")
_PAST_THE_END = Fault(Trouble.PAST_THE_END, PAST_THE_END)
_NO_CREDENTIALS = Fault(
    Trouble.UNREACHABLE,
    'no credentials were found. For a public bucket, pass storage_options={"skip_signature": True}',
)

# The first whose text is found decides.
_BY_TEXT = {
    "Range request not supported": _NO_RANGES,
    "non-partial response": _NO_RANGES,
    "/latest/api/token": _NO_CREDENTIALS,
    "/computeMetadata/": _NO_CREDENTIALS,
    "resource=https%3A%2F%2Fstorage.azure.com": _NO_CREDENTIALS,
    "incorrectly configured region": Fault(
        Trouble.UNUSABLE,
        'the bucket is in another region. Name it in AWS_REGION or storage_options={"region": ...}',
    ),
    "MissingContentLength": Fault(Trouble.UNUSABLE, "the server sends no Content-Length, which is needed"),
    "UnexpectedRange": Fault(Trouble.UNUSABLE, "the server sends another range than was asked for"),
    # obstore's own words for these two would quote the option, which may be a secret.
    "Unable parse source url": Fault(Trouble.UNUSABLE, "the account's name or the endpoint is not valid"),
    "Unable to decode service account": Fault(Trouble.UNUSABLE, "the service account's key is not valid"),
    "Account must be specified": Fault(
        Trouble.UNUSABLE,
        "no account is named by AZURE_STORAGE_ACCOUNT_NAME, a valid AZURE_STORAGE_CONNECTION_STRING "
        'or storage_options={"account_name": ...}',
    ),
    # Azure's emulator answers a range that starts at the very end with no bytes, where others refuse it.
    "Wanted range starting at": _PAST_THE_END,
    '"bytes 0--1/0"': _PAST_THE_END,
    "<Code>NoSuchBucket<": Fault(Trouble.UNUSABLE, "there is no such bucket"),
    "<Code>ContainerNotFound<": Fault(Trouble.UNUSABLE, "there is no such container"),
    "<Code>ExpiredToken<": Fault(Trouble.REFUSED, "access was refused: the credentials have expired"),
    "<Code>RequestTimeout<": Fault(Trouble.PASSING, "the server timed out"),
    "Could not parse path": Fault(
        Trouble.BAD_OBJECT, "its name has an empty part, a dot or a control character"
    ),
}
# By the names of Rust's errors. Again the first decides.
_BY_NAME = {
    "TooManyRedirects": "the server redirects again and again",
    "BadScheme": "the server redirects from HTTPS to plain HTTP, which is not followed",
    "InvalidContentType": "the server does not speak HTTPS at this port",
    "ExpiredContext": "the server's certificate has expired",
    "NotValidForNameContext": "the server's certificate is for another name",
    "BadEncoding": "a certificate is damaged",
    "CaUsedAsEndEntity": "the server's certificate is an authority's, which a server may not use. "
    'Issue it with CA:FALSE, or check none with storage_options={"verify": False}',
    "InvalidCertificate": "the server's certificate is not trusted. "
    'If an authority of your own has signed it, name its file in storage_options={"verify": ...} '
    "or SSL_CERT_FILE",
}
_BY_STATUS = {
    304: (Trouble.NOT_MODIFIED, "not modified"),
    401: (Trouble.REFUSED, "access was refused ({answer})"),
    403: (Trouble.REFUSED, "access was refused ({answer})"),
    410: (Trouble.MISSING, "no such object"),
    412: (Trouble.CHANGED, CHANGED),
    416: (Trouble.PAST_THE_END, PAST_THE_END),
}
_PASSING_STATUSES = (408, 429, *range(500, 600))


def explained(error: BaseException) -> Fault:
    """An unknown fault counts against the server, so that no good sample is dropped for it."""
    if isinstance(error, Fault):
        return error
    text = str(error)
    for sign, fault in _BY_TEXT.items():
        if sign in text:
            return Fault(fault.trouble, fault.cause)
    names = _RUSTS_NAME.findall(text.partition("Debug source:")[2])
    for name, cause in _BY_NAME.items():
        if name in names:
            return Fault(Trouble.UNUSABLE, cause)
    if isinstance(error, FileNotFoundError):  # unlike a 404 from a service that hands out credentials
        return Fault(Trouble.MISSING, "no such object")
    if status := _STATUS.search(text):
        return _by_status(int(status[1]), status[2], text)
    if "HttpError" in text:
        return _of_connection(text)
    return Fault(Trouble.UNUSABLE, text.partition("\n")[0] or type(error).__name__)


def _by_status(status: int, phrase: str, text: str) -> Fault:
    answer = ", ".join([f"{status}{phrase}", *_SERVERS_CODE.findall(text)[:1]])
    trouble, cause = _BY_STATUS.get(status, (Trouble.UNUSABLE, "the server answers {answer}"))
    if status in _PASSING_STATUSES:
        trouble = Trouble.PASSING
    return Fault(trouble, cause.format(answer=answer))


def _of_connection(text: str) -> Fault:
    details = _SYSTEMS_MESSAGE.findall(text)
    if "kind: Connect," in text:
        return Fault(Trouble.UNREACHABLE, ": ".join(["the server cannot be reached", *details[-1:]]))
    if "TimedOut" in text or "kind: Timeout" in text:
        return Fault(Trouble.PASSING, "the server does not answer in time")
    if "builder error" in text:
        return Fault(Trouble.UNUSABLE, "no request can be made of this URL and these options")
    return Fault(Trouble.PASSING, ": ".join(["the connection breaks off", *details[-1:]]))
