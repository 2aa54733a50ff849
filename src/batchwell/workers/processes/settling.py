"""Making a new process fit to be a worker: its signals, its thread pools and its tie to the trainer."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Iterator

import threadpoolctl
import torch

# M_MMAP_THRESHOLD and M_TRIM_THRESHOLD, at the most that glibc raises them to by itself.
_MALLOC_LIMITS = {-3: 32 << 20, -1: 64 << 20}
JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


@contextlib.contextmanager
def job_signals_held() -> Iterator[None]:
    """A child started in here cannot be ended by Ctrl-C before it has called `outlive_job_signals`."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        with _ctrl_c_put_off():
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    """Another thread may take the signal, and Python would then raise within the hooks that a fork runs.

    It drops that exception, and a lock that a hook was to release, such as `logging`'s, stays held.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    arrived = []
    handler = signal.signal(signal.SIGINT, lambda number, frame: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            signal.raise_signal(signal.SIGINT)


def outlive_job_signals(handled: tuple[int, ...]) -> None:
    """A signal to the whole job is the trainer's to act on. Subprocesses would inherit SIG_IGN."""
    signal.set_wakeup_fd(-1)
    for number in (*JOB_SIGNALS, *handled):
        signal.signal(number, lambda number, frame: None)
    if hasattr(signal, "pthread_sigmask"):
        for number in (*JOB_SIGNALS, *handled):
            signal.siginterrupt(number, False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)


def signals_handled_here() -> tuple[int, ...]:
    """Those by which job schedulers announce the end, where this process has a handler for them."""
    handled = []
    for name in ("SIGHUP", "SIGUSR1", "SIGUSR2"):
        number = getattr(signal, name, None)
        if number is not None and callable(signal.getsignal(number)):
            handled.append(int(number))
    return tuple(handled)


def arm_lifeline(lifeline: socket.socket, pid: int) -> None:
    """Have the kernel kill `pid` when the other end closes, even if it is stopped or stuck holding the GIL.

    PR_SET_PDEATHSIG would also fire when the thread that started the worker ends.
    """
    if sys.platform == "linux":
        _signal_on_close(lifeline, pid, signal.SIGKILL)
        if _is_cut(lifeline):  # already, so the kernel has nothing more to tell
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def death_put_off(lifeline: socket.socket) -> Iterator[None]:
    """In here the loss of our own lifeline wakes us, if we are stopped, and kills us only afterwards.

    A process that is killed between forking a child and arming its lifeline would leave an orphan.
    """
    if sys.platform == "linux":
        _signal_on_close(lifeline, os.getpid(), signal.SIGCONT)
    try:
        yield
    finally:
        arm_lifeline(lifeline, os.getpid())


def watch_lifeline(lifeline: socket.socket) -> None:
    """The same from within, for systems whose kernel does not do it."""

    def watch() -> None:
        with contextlib.suppress(OSError):
            lifeline.recv(1)
        os._exit(1)

    if sys.platform != "linux":
        threading.Thread(target=watch, daemon=True).start()


def defer_to_trainer() -> None:
    """Keep the same share of the processor, but do not interrupt the trainer on being sent a task."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # sandboxes may forbid it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def keep_freed_memory() -> None:
    """Have glibc reuse the arrays of one sample for the next. Fresh pages cost more than their filling."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    is_tuned_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if mallopt is not None and not is_tuned_by_user:
        for option, size in _MALLOC_LIMITS.items():
            mallopt(option, size)


def use_one_thread() -> None:
    """Limit every numeric library's thread pool: the workers are the parallelism."""
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))  # for libraries that are loaded later
    torch.set_num_threads(1)
    for library in threadpoolctl.ThreadpoolController().lib_controllers:
        if library.num_threads != 1:
            library.set_num_threads(1)
    if hasattr(sys.modules.get("cv2"), "setNumThreads"):
        sys.modules["cv2"].setNumThreads(0)  # 1 would wait for ever for threads that the fork did not copy


def _signal_on_close(lifeline: socket.socket, pid: int, number: int) -> None:
    import fcntl

    fcntl.fcntl(lifeline, fcntl.F_SETSIG, number)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, pid)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)


def _is_cut(lifeline: socket.socket) -> bool:
    """Nothing is ever sent over it, so all that can happen is its end."""
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    return bool(poller.poll(0))
