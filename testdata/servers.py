"""A small HTTP server on loopback, which can delay and misbehave."""

import contextlib
import email.utils
import os
import socket
import threading
import time
import urllib.parse
from typing import NamedTuple


class Request(NamedTuple):
    path: str
    query: str
    headers: dict
    target: str  # as it was sent


class Redirect(NamedTuple):
    url: str


class FileServer:
    """Serves the files under `root`, with ranges and ETags.

    `mischief(request)` may return a status to answer with, a `Redirect`, one of "reset", "cut short",
    "stall", "ignore range" and "ignore if-match", or a dict of headers to change (None drops one).
    `etags` is "strong", "weak" or None. With `tls`, an `ssl.SSLContext`, it speaks HTTPS.
    """

    def __init__(self, root, delay=0.0, port=0, tls=None):
        self.root, self.delay = os.fspath(root), delay
        self.mischief = lambda request: None
        self.etags = "strong"
        self.requests = []
        self.sent = []  # (path, start, length) of each body
        self._listener = socket.create_server(("127.0.0.1", port), backlog=1024)
        self._connections = set()
        scheme = "http"
        if tls is not None:
            scheme = "https"
            self._listener = tls.wrap_socket(self._listener, server_side=True, do_handshake_on_connect=False)
        self.url = f"{scheme}://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def bytes_sent(self):
        return sum(length for _, _, length in self.sent)

    def forget(self):
        self.requests.clear()
        self.sent.clear()

    def close(self):
        for each in (self._listener, *self._connections):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # which reaches the copies in forked processes too
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._connections.add(connection)
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection):
        with connection, contextlib.suppress(OSError):
            while (request := _next_request(connection)) and self._answer(connection, request):
                pass
            connection.shutdown(socket.SHUT_RDWR)
        self._connections.discard(connection)

    def _answer(self, connection, request):
        """False if the connection is to be closed."""
        self.requests.append(request)
        trick = self.mischief(request)
        if self.delay:
            time.sleep(self.delay)
        if trick == "stall":
            connection.recv(1)  # until the client gives up
        if trick in ("reset", "stall"):
            return False
        status, headers, body = self._reply(request, trick)
        headers["Content-Length"] = len(body)
        if isinstance(trick, dict):
            headers = {name: value for name, value in (headers | trick).items() if value is not None}
        lines = [f"HTTP/1.1 {status} -", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        if trick == "cut short":
            body = body[: len(body) // 2]
        connection.sendall("\r\n".join(lines).encode() + body)
        return trick != "cut short"

    def _reply(self, request, trick):
        if isinstance(trick, int):
            return trick, {}, f"no, to {request.path}?{request.query}".encode()
        if isinstance(trick, Redirect):
            return 302, {"Location": trick.url}, b""
        if not os.path.isfile(self.root + request.path):
            return 404, {}, b""
        with open(self.root + request.path, "rb", buffering=0) as file:
            facts = os.fstat(file.fileno())
            etag = f'"{facts.st_ino}-{facts.st_ctime_ns}-{facts.st_size}"'
            headers = {"Last-Modified": email.utils.formatdate(facts.st_mtime, usegmt=True)}
            if self.etags:
                headers["ETag"] = {"strong": etag, "weak": f"W/{etag}"}[self.etags]
            if request.headers.get("if-match", etag) != etag and trick != "ignore if-match":
                return 412, {}, b""
            if request.headers.get("if-none-match") == etag:
                return 304, headers, b""
            status, start, end = 200, 0, facts.st_size
            if "range" in request.headers and trick != "ignore range":
                first, last = request.headers["range"].removeprefix("bytes=").split("-")
                status, start, end = 206, int(first), min(int(last or end) + 1, end)
                if start >= end:
                    return 416, {}, b""
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{facts.st_size}"
            self.sent.append((request.path, start, end - start))
            return status, headers, os.pread(file.fileno(), end - start, start)


def _next_request(connection):
    received = b""
    while not received.endswith(b"\r\n\r\n"):
        if not (more := connection.recv(65536)):
            return None
        received += more
    first, *lines = received.decode().strip().split("\r\n")
    path, _, query = first.split(" ")[1].partition("?")
    headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
    return Request(urllib.parse.unquote(path), query, headers, first.split(" ")[1])
