"""A courier's life: take requests, have threads carry them out, and send the replies."""

from __future__ import annotations

import contextlib
import queue
import socket
import threading

from batchwell.storage.courier import messages
from batchwell.storage.courier.client import Body, Client
from batchwell.storage.courier.disk_cache import DiskCache
from batchwell.storage.courier.errand import Errand
from batchwell.storage.courier.messages import SIGN_OF_LIFE_SECONDS, Dispatch, Reply, Request, Settings

_URGENT, _AHEAD = 0, 1


class Service:
    """Replies wait here until they are taken, so requests go on while the other process computes."""

    def __init__(self, descriptor: int, settings: Settings) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._settings = settings
        self._client = Client()
        self._cache = None
        if settings.cache_size:
            self._cache = DiskCache(settings.cache_folder, settings.cache_size)
        self._requests: queue.PriorityQueue[tuple[int, int, Request]] = queue.PriorityQueue()
        self._replies: queue.SimpleQueue[tuple[Reply, Body]] = queue.SimpleQueue()
        self._wanted: set[int] = set()  # the numbers of the requests that are neither done nor cancelled
        self._running: set[int] = set()  # a cancelled one too keeps its thread until its request ends
        self._threads = 0

    def run(self) -> None:
        """Until the other process closes its end, or dies."""
        threading.Thread(target=self._send_replies, daemon=True).start()
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                dispatch, _ = messages.receive(self._socket)
                self._take(dispatch)

    def _take(self, dispatch: Dispatch) -> None:
        self._wanted.difference_update(dispatch.cancelled)
        priority = _URGENT if dispatch.is_urgent else _AHEAD
        for number, request in dispatch.requests:
            self._wanted.add(number)
            self._requests.put((priority, number, request))
        if self._threads < self._settings.connections:
            self._add_threads()

    def _add_threads(self) -> None:
        while self._threads < min(len(self._wanted | self._running), self._settings.connections):
            threading.Thread(target=self._carry_out_requests, daemon=True).start()
            self._threads += 1

    def _carry_out_requests(self) -> None:
        while True:
            _, number, request = self._requests.get()
            self._running.add(number)
            if number in self._wanted:
                self._carry_out(number, request)
            self._running.discard(number)

    def _carry_out(self, number: int, request: Request) -> None:
        errand = Errand(self._client, self._cache, self._settings, lambda: number in self._wanted)
        value, body = errand.run(request)
        self._replies.put((Reply(number, value, errand.counts), body))
        self._wanted.discard(number)

    def _send_replies(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                try:
                    messages.send(self._socket, *self._replies.get(timeout=SIGN_OF_LIFE_SECONDS))
                except queue.Empty:
                    if self._wanted:
                        messages.send(self._socket, None)
