"""The faults themselves."""

import contextlib
import os
import signal
import threading

import psutil

from batchwell.loader.iterator import LoaderIterator

SAMPLE_TIMEOUT = 0.5
_MEAN_PAUSE = 0.03  # seconds between two faults
_FAULTS_AHEAD = 2  # of the batches
_SIGNALS = {
    "worker killed": signal.SIGKILL,
    "worker segfaulted": signal.SIGSEGV,
    "worker stopped": signal.SIGSTOP,
}
_REPLIES = {"reply of 503": 503, "connection reset": "reset", "short body": "cut short"}
_WEIGHTS = {
    "worker killed": 60,
    "worker segfaulted": 25,
    "worker stopped": 3,
    "Ctrl-C": 30,
    "job suspended": 1,
}


class Hazard:
    """Within its block, a thread strikes at `loader`, at the server and at the disk cache.

    `faults` counts only those that have hit something.
    """

    def __init__(self, loader, choices, faults, server=None, cache_folder=None):
        self.loader = loader
        self._choices, self._faults = choices, faults
        self._server, self._cache_folder = server, cache_folder
        self._weights = dict(_WEIGHTS)
        if server is not None:
            self._weights |= dict.fromkeys(_REPLIES, 25)
        if cache_folder is not None:
            self._weights["cache entry cut"] = 25
        self._bad_replies = []
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._strike_until_over)

    def __enter__(self):
        self._handler = signal.signal(signal.SIGINT, self._interrupt)
        if self._server is not None:
            self._server.mischief = self._next_reply
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._over.set()
        self._thread.join()
        self._bad_replies.clear()
        signal.signal(signal.SIGINT, self._handler)

    def _strike_until_over(self):
        struck = 0
        while not self._over.wait(self._choices.expovariate(1 / _MEAN_PAUSE)):
            # Or on a slow machine most faults would hit a worker that has yet to start.
            if struck > self.loader.stats().batches + _FAULTS_AHEAD:
                continue
            struck += 1
            (kind,) = self._choices.choices(list(self._weights), self._weights.values())
            if kind in _SIGNALS:
                self._signal_a_worker(kind)
            elif kind in _REPLIES:
                self._bad_replies.append(kind)
            elif kind == "Ctrl-C":
                os.kill(os.getpid(), signal.SIGINT)
            elif kind == "job suspended":
                self._suspend_job()
            else:
                self._cut_cache_entry()

    def _interrupt(self, number, frame):
        """Only within `next()`: what the loop does about its own lines is not the loader's affair."""
        while frame is not None:
            if frame.f_code is LoaderIterator.__next__.__code__:
                self._faults["Ctrl-C"] += 1
                raise KeyboardInterrupt
            frame = frame.f_back

    def _next_reply(self, request):
        try:
            kind = self._bad_replies.pop()
        except IndexError:
            return None
        self._faults[kind] += 1
        return _REPLIES[kind]

    def _workers(self):
        """Those that run, and are certain to be this process's."""
        pids = set(self.loader.stats().worker_memory)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.pid in pids and process.status() not in (
                    psutil.STATUS_ZOMBIE,
                    psutil.STATUS_STOPPED,
                ):
                    yield process

    def _signal_a_worker(self, kind):
        if workers := list(self._workers()):
            with contextlib.suppress(psutil.NoSuchProcess):
                self._choices.choice(workers).send_signal(_SIGNALS[kind])
                self._faults[kind] += 1

    def _suspend_job(self):
        """For longer than `sample_timeout`."""
        pids = " ".join(str(each.pid) for each in (*self._workers(), psutil.Process()))
        script = f"exec 2>/dev/null; kill -STOP {pids}; sleep {1.5 * SAMPLE_TIMEOUT}; kill -CONT {pids}"
        # `subprocess` would wait for a pipe to close, which workers that are forked meanwhile inherit.
        os.waitpid(os.posix_spawnp("sh", ["sh", "-c", script], os.environ), 0)
        self._faults["job suspended"] += 1

    def _cut_cache_entry(self):
        with contextlib.suppress(FileNotFoundError):
            if entries := list(self._cache_folder.glob("*/*/*")):
                entry = self._choices.choice(entries)
                os.truncate(entry, entry.stat().st_size // 2)
                self._faults["cache entry cut"] += 1
