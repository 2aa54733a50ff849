"""One pass over a stream: how its workers begin, and the place that each batch leads to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterDataPipe

from batchwell.base.scope import derive_seed
from batchwell.libraries import torch_private
from batchwell.loader.seeding import Seeding
from batchwell.loader.settings import Settings
from batchwell.order import stream_epoch
from batchwell.order.bookmark import Bookmark, Seeds
from batchwell.order.ranks import group_ranks
from batchwell.progress.place import BatchInfo, Place
from batchwell.workers.scheduling.jobs import Job
from batchwell.workers.task import Opening, StreamRules


class StreamPass:
    """Each worker of each rank has a stream of its own, and a bookmark in it."""

    sampler_error = None

    def __init__(self, settings: Settings, place: Place, seeding: Seeding) -> None:
        self._settings = settings
        rank, world_size = group_ranks()
        if torch_private.is_datapipe(settings.dataset) and not settings.num_workers:
            torch_private.shard_datapipe(settings.dataset, world_size, rank)
        place = place._replace(bookmarks=self._bookmarks_at(place, seeding))
        if place.base_seed is None:
            place = seeding.marked(place)
        place = place._replace(shared_seed=self._shared_seed(place, seeding))
        self.start = place = seeding.settle(place)
        self.workers_seed = seeding.workers_seed(place, rank)
        seeds = Seeds((*seeding.key(place), rank), seeding.base_seed(place, rank), place.shared_seed)
        self.opening = Opening(seeds, self._epoch_for_stream(place), self._rules(), Bookmark())

    def after(self, place: Place, job: Job) -> Place:
        """The place that `job` leads to."""
        bookmarks = list(place.bookmarks)
        bookmarks[job.worker] = job.bookmark or bookmarks[job.worker]
        return place.moved(int(job.has_batch), place.position, tuple(bookmarks), (), job.worker + 1)

    def info(self, place: Place, job: Job) -> BatchInfo:
        """What `loader.last_batch` tells of this job."""
        return BatchInfo(place.epoch, place.step, None, None)

    def draw_inputs(self, place: Place, job: Job) -> tuple[tuple[int, ...], Sequence[int]]:
        """The key and the positions that the draws of `batch_transform` depend on."""
        return self.opening.seeds.key, [place.step]

    def length_notice(self, before: Place, after: Place) -> str | None:
        """A warning at the batch with which the stream outruns the length that it reported."""
        settings, length = self._settings, self._settings.stream_length
        if length is None or not before.stream_samples <= length < after.stream_samples:
            return None
        notice = (
            f"Length of IterableDataset {type(settings.dataset).__name__} was reported to be {length}, "
            f"but {after.stream_samples} samples have been fetched."
        )
        if settings.num_workers > 1:
            notice += " Each worker gives the whole stream, unless __iter__ shards it by get_worker_info()."
        return notice

    def _bookmarks_at(self, place: Place, seeding: Seeding) -> tuple[Bookmark, ...]:
        settings = self._settings
        count = max(settings.num_workers, 1)
        if len(place.bookmarks) != count:
            return (Bookmark(),) * count
        if not settings.num_workers or seeding.do_workers_live_on(place):
            return place.bookmarks
        return tuple(bookmark._replace(earlier=None) for bookmark in place.bookmarks)

    def _shared_seed(self, place: Place, seeding: Seeding) -> int | None:
        """A DataPipe shuffles alike in all workers of all ranks."""
        if not isinstance(self._settings.dataset, IterDataPipe):
            return None
        if place.known_shared_seed is not None:
            return place.known_shared_seed  # the other ranks may not be at a broadcast
        if self._settings.seed is not None:
            return derive_seed(self._settings.seed, place.epoch) >> 66
        shared = [seeding.draw()]
        if group_ranks()[1] > 1:
            group: Any = dist.new_group(backend="gloo")
            dist.broadcast_object_list(shared, src=0, group=group)
        return shared[0]

    def _epoch_for_stream(self, place: Place) -> int | None:
        began_in_version_1 = any(bookmark.fingerprint is None for bookmark in place.bookmarks)
        if self._settings.seed is None or began_in_version_1:
            return None
        if not stream_epoch.is_ours_to_set(self._settings.dataset):
            return None
        stream_epoch.set_by_us(self._settings.dataset, place.epoch)
        return place.epoch

    def _rules(self) -> StreamRules:
        settings, options = self._settings, self._settings.options
        return StreamRules(
            batch_size=settings.batch_size or 1,
            drop_last=settings.drop_last,
            on_error=options.on_error,
            max_errors=options.max_errors,
            max_replay=options.max_replay,
            trust_stream_state=options.trust_stream_state,
            snapshot_every=settings.snapshot_every,
            batches_ahead=settings.prefetch if settings.num_workers else 0,
        )
