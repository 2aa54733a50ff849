"""What `batchwell run` does inside the script's processes."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections import Counter
from multiprocessing import util
from typing import Any

import torch.utils.data

from batchwell import DataLoader
from batchwell.base.errors import warn
from batchwell.base.scope import derive_seed
from batchwell.cli.run_summary import RunSummary
from batchwell.cli.terminal import printable
from batchwell.device import cuda
from batchwell.integrations import image_datasets
from batchwell.libraries.after_import import after_import
from batchwell.loader import hooks

FLAGS_VARIABLE = "BATCHWELL_RUN_FLAGS"
"""In the environment, which the ranks that a script starts inherit."""

_FRAMEWORKS_THAT_SHARD = ("accelerate", "lightning", "pytorch_lightning", "lightning_fabric")


def take_over() -> None:
    """Put our loader under torch's name, as the flags say, and print each one's statistics at the end."""
    if torch.utils.data.DataLoader is DataLoader:
        return
    for module in (torch.utils.data, torch.utils.data.dataloader):
        vars(module)["DataLoader"] = DataLoader
    after_import("torchdata.stateful_dataloader", _say_that_torchdata_is_not_covered)
    flags = json.loads(os.environ.get(FLAGS_VARIABLE, "{}"))
    if flags.get("options"):
        _DefaultOptions(flags["options"]).install()
    if flags.get("fast"):
        image_datasets.install()
        hooks.listeners.append(lambda loader: _say_once(image_datasets.report(loader.dataset)))
    summary = RunSummary()
    hooks.listeners.append(summary.note)
    util.Finalize(None, summary.print, exitpriority=0)  # unlike atexit, also in spawned ranks


class _DefaultOptions:
    """The options from the command line. Each loader gets those that the script does not give it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._loaders_by_length: Counter[int | None] = Counter()

    def install(self) -> None:
        own_init = DataLoader.__init__

        @functools.wraps(own_init)
        def init(loader: DataLoader[Any], dataset: Any, *arguments: Any, **keywords: Any) -> None:
            own_init(loader, dataset, *arguments, **{**self._for_next_loader(dataset, keywords), **keywords})
            if "seed" in self._options and "seed" not in keywords:
                _warn_if_ranks_would_read_alike(loader)

        DataLoader.__init__ = init  # type: ignore[method-assign, assignment]

    def _for_next_loader(self, dataset: Any, given: dict[str, Any]) -> dict[str, Any]:
        options = {name: value for name, value in self._options.items() if name not in given}
        if "seed" in options:
            options["seed"] = self._next_seed(_length_of(dataset))
        if options.get("transform_on", "cpu") != "cpu" and cuda.is_available():
            options["device"] = "cuda"
        if options.get("threads", 1) > 1 and isinstance(dataset, torch.utils.data.IterableDataset):
            warn(f"--threads does not apply to {type(dataset).__name__}, which is a stream.")
            del options["threads"]
        return options

    def _next_seed(self, length: int | None) -> int:
        """With one seed for all, a script that makes a new loader for each epoch would repeat its first.

        Each length is counted apart, so that a loader which only rank 0 makes does not shift the others.
        """
        seed: int = self._options["seed"]
        earlier = self._loaders_by_length[length]
        self._loaders_by_length[length] += 1
        if not earlier:
            return seed
        return derive_seed(seed, "loader", earlier) >> 66


def _length_of(dataset: Any) -> int | None:
    if isinstance(dataset, torch.utils.data.IterableDataset):
        return None
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):  # with a sampler, torch needs none
        return None


def _warn_if_ranks_would_read_alike(loader: DataLoader[Any]) -> None:
    order = loader._current_order()
    if order is None or order.distributed_sampler is not None or loader._options.shard:
        return
    if any(name in sys.modules for name in _FRAMEWORKS_THAT_SHARD):
        return
    if order.shuffle and _world_size() > 1:
        warn(
            "With --seed, every rank shuffles this loader alike, so all read the same samples. "
            "Give it a DistributedSampler, or leave out --seed."
        )


def _world_size() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1))


@functools.cache
def _say_once(report: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(printable(f"batchwell --fast: {report}"), file=sys.stderr)


def _say_that_torchdata_is_not_covered() -> None:
    """Its checkpoints have a format of their own, so a script's old ones would no longer load."""
    loader_class = sys.modules["torchdata.stateful_dataloader"].StatefulDataLoader
    their_init = loader_class.__init__

    @functools.wraps(their_init)
    def init(*arguments: Any, **keywords: Any) -> None:
        warn(
            "`batchwell run` leaves torchdata's StatefulDataLoader as it is. batchwell.DataLoader takes the "
            "same arguments: import it in its place."
        )
        their_init(*arguments, **keywords)

    loader_class.__init__ = init
