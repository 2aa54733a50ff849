"""How remote storage is used. The settings live in environment variables, so that workers inherit them."""

from __future__ import annotations

import functools
import multiprocessing
import os
import tempfile

from batchwell.base.errors import warn
from batchwell.memory.sizes import parse_size
from batchwell.storage.cache_folder import cache_folder as own_folder
from batchwell.storage.courier.messages import Settings
from batchwell.storage.paths import AnyPath, absolute

_PREFIX = "BATCHWELL_STORAGE_"
_CONNECTIONS, _MOST_CONNECTIONS = 64, 1024
_PATIENCE = 60.0
_FIRST_PATIENCE = 1.0


def configure(
    cache_size: int | str | None = None,
    cache_folder: AnyPath | None = None,
    connections: int | None = None,
    patience: float | None = None,
) -> None:
    """Set how URLs are read, in this process and the workers that it starts. What is not given stays.

    `cache_size` is the most that the disk cache may hold, as bytes or "200G"; at first 0, which turns it off.
    All processes that name one `cache_folder` share it. `connections` is the most requests that a process
    makes at once, at first 64. `patience` is for how many seconds a failing request is repeated, at first 60.
    """
    if cache_folder is not None:
        cache_folder = absolute(os.path.expanduser(cache_folder))
    given = {
        "CACHE_SIZE": cache_size,
        "CACHE_FOLDER": cache_folder,
        "CONNECTIONS": connections,
        "PATIENCE": patience,
    }
    variables = {_PREFIX + name: str(value) for name, value in given.items() if value is not None}
    settings_in({**os.environ, **variables})  # to raise before anything has changed
    os.environ.update(variables)


def settings_in(environment: dict[str, str]) -> Settings:
    """What these variables come to. Raises ValueError for a bad one."""
    connections = environment.get(_PREFIX + "CONNECTIONS", str(_CONNECTIONS))
    if not connections.isdecimal() or not 1 <= int(connections) <= _MOST_CONNECTIONS:
        raise ValueError(
            f"connections must be a whole number from 1 to {_MOST_CONNECTIONS}, not {connections}"
        )
    patience = float(environment.get(_PREFIX + "PATIENCE", _PATIENCE))
    if not 0 <= patience < float("inf"):
        raise ValueError(f"patience must be a number of seconds, not {patience}")
    first_patience = patience
    is_trainer = multiprocessing.parent_process() is None
    if is_trainer and _PREFIX + "PATIENCE" not in environment:  # a worker may well start in an outage
        first_patience = min(patience, _FIRST_PATIENCE)
    size_text = environment.get(_PREFIX + "CACHE_SIZE", "0")
    size = parse_size(size_text)
    if size is None:
        raise ValueError(f"{size_text!r} is not a cache size: give bytes, or a size such as '512M' or '200G'")
    folder = environment.get(_PREFIX + "CACHE_FOLDER", "")
    if size and not folder:
        folder = str(own_folder("storage"))
    if size and is_trainer:
        _warn_if_unusable(folder)
    return Settings(int(connections), patience, first_patience, size, folder)


@functools.cache  # once for each
def _warn_if_unusable(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warn(f"{folder}: the disk cache cannot write here, so nothing new is kept: {error.strerror}")
