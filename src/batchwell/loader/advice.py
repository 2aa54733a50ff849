"""The sentence that ends `stats()`: why training waits for data, and which argument would help."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from batchwell.memory.limits import cores_of_rank
from batchwell.workers.processes.status import MOST_THREADS
from batchwell.workers.read_ahead import reads_urls
from batchwell.workers.retrying import FIRST_PAUSE

if TYPE_CHECKING:
    from batchwell.loader.settings import Settings
    from batchwell.loader.stats import Stats

_NEGLIGIBLE_WAIT = 0.05
_MUCH_OF_THE_WAIT = 0.4
_STRAGGLER_FACTOR = 10  # times the mean sample
_LARGEST_FIRST_TRY = 64  # threads


class Setup(NamedTuple):
    """What advice must know of a loader's arguments, so as to offer only what is possible and not yet set."""

    threads: int = 1
    takes_threads: bool = True
    is_prefetch_chosen: bool = False
    against_stragglers: str | None = None
    against_epoch_gaps: str | None = None
    is_remote: bool = False
    is_stream: bool = False

    @classmethod
    def of(cls, settings: Settings) -> Setup:
        """As they stand when a pass begins."""
        return cls(
            settings.threads,
            settings.obstacle_to_threads() is None,
            settings.is_prefetch_chosen,
            _against_stragglers(settings),
            _against_epoch_gaps(settings),
            reads_urls(settings.dataset),
            settings.order is None,
        )


def advice_for(stats: Stats) -> str:
    """The first cause that explains the wait decides."""
    if not stats.batches:
        return "No batch has been loaded yet."
    if stats.wait_fraction < _NEGLIGIBLE_WAIT:
        return "The loader keeps up, so a faster one would not speed up training."
    advice = _on_stragglers(stats) or _on_epoch_gaps(stats) or _on_storage(stats)
    return advice or _on_retries(stats) or _on_blocking(stats) or _on_computing(stats)


def _on_stragglers(stats: Stats) -> str | None:
    if stats.straggler_seconds < _MUCH_OF_THE_WAIT * stats.wait_seconds or not stats.slowest:
        return None
    slowest = stats.slowest[0]
    mean = (stats.read_seconds + stats.transform_seconds) * stats.setup.threads / max(stats.samples, 1)
    if slowest.seconds < _STRAGGLER_FACTOR * mean:
        return None
    remedy = stats.setup.against_stragglers or "speed up those samples"
    example = f"sample {slowest.index} ({slowest.seconds * 1000:,.0f} ms)"
    return f"Training waits behind stragglers, such as {example}, while other workers are idle: {remedy}."


def _on_epoch_gaps(stats: Stats) -> str | None:
    remedy = stats.setup.against_epoch_gaps
    if remedy is None or stats.epoch_gap_seconds < _MUCH_OF_THE_WAIT * stats.wait_seconds:
        return None
    return f"Training waits for the first batch of each epoch: {remedy}."


def _on_storage(stats: Stats) -> str | None:
    """For sources that read ahead, which more threads would not help."""
    work = stats.read_seconds + stats.transform_seconds + stats.collate_seconds
    if not stats.setup.is_remote or stats.storage.wait_seconds <= work * stats.setup.threads / 2:
        return None
    remedy = "raise connections= or give a cache_size= in batchwell.storage.configure"
    if stats.setup.is_prefetch_chosen:
        remedy = "leave prefetch_factor unset, so that more is read ahead"
    return f"Training waits for remote storage: {remedy}."


def _on_retries(stats: Stats) -> str | None:
    paused = stats.retries * FIRST_PAUSE / stats.setup.threads
    if not stats.retries or paused < _MUCH_OF_THE_WAIT * stats.read_seconds:
        return None
    return (
        f"Training waits for the pauses before {stats.retries:,} retries: look for the cause of those errors."
    )


def _on_blocking(stats: Stats) -> str | None:
    work = stats.read_seconds + stats.transform_seconds + stats.collate_seconds
    if stats.blocked_seconds <= work / 2:
        return None
    share, setup = min(stats.blocked_seconds / work, 1.0), stats.setup
    cause = f"Training waits for data, and samples spend {share:.0%} of their time waiting, not computing"
    if not setup.takes_threads or 2 * setup.threads > MOST_THREADS:
        return f"{cause}: {_try_workers(stats, 2 * max(stats.num_workers, 1))}, even beyond the cores."
    if setup.threads > 1 and setup.is_prefetch_chosen:
        return f"{cause}: leave prefetch_factor unset, so that all threads get work, or raise threads."
    to_fill_a_core = min(setup.threads / max(1 - share, 0.01), _LARGEST_FIRST_TRY)
    rounded_down = 2 ** int(math.log2(to_fill_a_core))
    return f"{cause}: try threads={max(rounded_down, 2 * setup.threads)}, if the dataset is safe for threads."


def _on_computing(stats: Stats) -> str:
    stages = stats.stages()
    stage = max(stages, key=stages.__getitem__)
    spare = cores_of_rank()
    if stats.num_workers < spare and (stats.num_workers or spare > 1) and stage != "hand-over":
        return f"Training waits for data, mostly for {stage}: {_try_workers(stats, spare)}."
    remedies = {
        "reading": "speed up the dataset, starting with the slowest samples",
        "transforming": "use cheaper transforms, or move them to the device with batch_transform=",
        "collating": "return fewer or smaller arrays per sample, or simplify collate_fn",
        "hand-over": "send fewer, smaller objects (uint8, arrays rather than lists)",
    }
    if stats.pictures.cpu:
        remedies["transforming"] = "use cheaper transforms, or run them on a GPU with transform_on="
    if stats.pictures.gpu or stats.pictures.mixed:
        remedies["transforming"] = "store pictures as baseline JPEGs, and use only steps with a GPU form"
        remedies["hand-over"] = "the GPU is the limit, so store smaller pictures"
    return f"Training waits for data, mostly for {stage}: {remedies[stage]}."


def _try_workers(stats: Stats, count: int) -> str:
    if stats.setup.is_stream and stats.num_workers < 2:  # or each worker would give every sample
        return f"if the stream splits itself by get_worker_info(), try num_workers={count}"
    return f"try num_workers={count}"


def _against_stragglers(settings: Settings) -> str | None:
    order = settings.order
    if order is not None and not order.is_fixed:
        return "raise prefetch_factor"
    if order is not None and settings.is_prefetch_chosen:
        return "raise prefetch_factor, or leave it unset so that it grows by itself"
    needs_order_kept = order is not None and order.needs_order_kept
    if settings.in_order and not needs_order_kept:
        return "pass in_order=False, or speed up those samples"
    return None


def _against_epoch_gaps(settings: Settings) -> str | None:
    if settings.num_workers and not settings.persistent_workers:
        return "try persistent_workers=True"
    if not settings.options.prefetch_epochs and settings.lacking_to_prefetch_epochs() is None:
        return "try prefetch_epochs=True"
    has_plain_order = settings.order is not None and settings.order.is_fixed and not settings.tracks_copies
    if settings.num_workers and settings.seed is None and has_plain_order:
        return "try prefetch_epochs=True, which needs seed= and shuffle= in place of a sampler"
    return None
