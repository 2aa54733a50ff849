"""Saying which of the system's limits kept a worker from being started."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator

from batchwell.workers.failures.exceptions import add_to_message

_SHORTAGES = {
    errno.EAGAIN: "the limit on processes and threads is reached. Raise `ulimit -u` or the cgroup's pids.max",
    errno.EMFILE: "the limit on open files is reached. Raise `ulimit -n`",
    errno.ENFILE: "the whole system's limit on open files is reached. Raise fs.file-max",
    errno.ENOMEM: "the system refused it memory. Free some, check `ulimit -v` and vm.overcommit_memory",
}


@contextlib.contextmanager
def shortage_explained() -> Iterator[None]:
    """An OSError from in here keeps its type, as in torch, and says what ran out."""
    try:
        yield
    except OSError as error:
        if error.errno in _SHORTAGES:
            shortage = _SHORTAGES[error.errno]
            add_to_message(error, f"A DataLoader worker cannot be started: {shortage}, or lower num_workers.")
        raise
