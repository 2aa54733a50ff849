"""A worker's life: settle in, then answer tasks until the trainer hangs up."""

from __future__ import annotations

import faulthandler
import os
import pickle
import queue
import socket
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from batchwell.libraries import generators, torch_private
from batchwell.memory.shared_file import SharedFile, has_memfd
from batchwell.order.own_state import is_stateful
from batchwell.storage import meter
from batchwell.transport.channel import Channel
from batchwell.transport.collation import Allocate, take_over_default_collate
from batchwell.transport.packer import Packer
from batchwell.workers.dataset_state import StatefulReader
from batchwell.workers.failures.exceptions import format_stack, pack_error
from batchwell.workers.holdings.stored_generators import GeneratorWatch
from batchwell.workers.processes import inbox, settling
from batchwell.workers.processes.status import DUMP_SIGNAL, Cancelled, Status, clock, resident_bytes
from batchwell.workers.read_ahead import with_read_ahead
from batchwell.workers.reading import BatchReader
from batchwell.workers.streams.dataset_copy import StreamCopy
from batchwell.workers.streams.reader import StreamReader
from batchwell.workers.task import SENDING, STARTING, Failure, Reader, Recipe, Result

_MEMORY_EVERY = 0.2
_MOST_THREADS_DUMPED = 64  # faulthandler stops after a hundred, and the main thread comes last


class Ties(NamedTuple):
    """A worker's ends of what joins it to the trainer."""

    connection: socket.socket
    lifeline: socket.socket
    status_file: SharedFile


def run_worker(worker: int, ties: Ties, signals: tuple[int, ...], get_recipe: Callable[[], Recipe]) -> None:
    """A worker process's whole life."""
    settling.arm_lifeline(ties.lifeline, os.getpid())  # the parent does too, unless it is killed first
    status = Status(ties.status_file)
    status.pid[0] = os.getpid()
    settling.outlive_job_signals(signals)
    settling.watch_lifeline(ties.lifeline)
    settling.defer_to_trainer()
    settling.keep_freed_memory()
    ties.connection.set_inheritable(False)
    ties.connection.setblocking(True)
    _dump_stacks_into(status, all_threads=True)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=ties.connection.close)  # or our death would go unnoticed
    meter.watch_waiting(status.note_storage_wait)
    _note_memory(status)
    try:
        recipe = get_recipe()
        if recipe.threads > _MOST_THREADS_DUMPED:
            _dump_stacks_into(status, all_threads=False)
        reader = with_read_ahead(_prepare(worker, recipe, status), recipe)
        held = GeneratorWatch.of(recipe)
    except Exception as error:
        reader, held = _FailedStart(error), GeneratorWatch(None)
    _serve(Channel(ties.connection), status, reader, held)


def become_worker(worker: int, recipe: Recipe) -> frozenset[str]:
    """Start up as torch's workers do. Returns the global generators that are ours to seed for each batch."""
    torch_private.become_worker(worker, recipe.num_workers, recipe.base_seed, recipe.dataset)
    take_over_default_collate()
    torch.manual_seed(recipe.base_seed + worker)  # other devices' generators too
    torch_private.seed_as_worker(recipe.base_seed, worker)
    if torch_private.is_datapipe(recipe.dataset):
        rank, world_size = recipe.ranks
        torch_private.shard_datapipe(
            recipe.dataset, world_size * recipe.num_workers, worker * world_size + rank
        )
    if recipe.worker_init_fn is None:
        return generators.ALL
    before = generators.GeneratorStates.capture()
    recipe.worker_init_fn(worker)
    if recipe.seeded:
        return generators.ALL
    return generators.ALL - generators.GeneratorStates.capture().reseeded_since(before)


def _dump_stacks_into(status: Status, all_threads: bool) -> None:
    """At a crash, and whenever the trainer asks."""
    assert status.file is not None
    faulthandler.disable()
    faulthandler.enable(status.file.fd, all_threads)
    if DUMP_SIGNAL is not None:
        faulthandler.register(DUMP_SIGNAL, status.file.fd, all_threads)
        status.can_dump[0] = 1


def _prepare(worker: int, recipe: Recipe, status: Status) -> Reader:
    ours_to_seed = become_worker(worker, recipe)
    if isinstance(recipe.dataset, IterableDataset):
        return StreamReader(recipe, status, worker, StreamCopy(recipe.dataset))
    if recipe.threads > 1:
        from batchwell.workers.threads.reader import ThreadedReader  # `import batchwell` is timed

        return ThreadedReader(recipe, status, ours_to_seed, in_trainer=False)
    reader = BatchReader(recipe, status, ours_to_seed)
    if recipe.snapshot_every and is_stateful(recipe.dataset):
        return StatefulReader(reader, recipe)
    return reader


class _FailedStart(Reader):
    """Answers every task with the error that kept the worker from starting."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def read(self, task: Any, allocate: Allocate | None = None) -> Result:
        return Result(failures=[Failure("exception", STARTING, error=self._error)])


def _serve(channel: Channel, status: Status, reader: Reader, held: GeneratorWatch) -> None:
    packer = Packer()
    send = channel.send if has_memfd() else _sender_thread(channel)
    largest, measured = 0, 0.0
    status.rest()
    for serial, most_bytes, task in inbox.requests(channel, reader, when_idle=packer.release_idle):
        if serial < status.cancelled_below[0]:
            reader.forget(task)
            continue
        status.serial[0] = serial
        try:
            result = _decline(reader, task) if 0 < most_bytes < largest else reader.read(task, packer.empty)
        except Cancelled:
            packer.cancel()
            status.rest()
            continue
        held.look_after(result)
        result.storage = meter.take()
        status.enter(SENDING)
        file = _pack(result, packer)
        content = None
        if result.has_batch:
            largest = max(largest, result.batch.size)
            *result.batch, content = result.batch  # the content is an attachment, which is not copied
        result.pack_seconds = clock() - status.since[0]
        result.is_tied_to_worker = held.has_found_any or torch_private.has_worker_been_told_apart()
        if clock() - measured > _MEMORY_EVERY:
            measured = clock()
            _note_memory(status)
        send(pickle.dumps((serial, result.values()), 4), () if file is None else (file.fd,), content)
        del file, content, result
        status.rest()


def _decline(reader: Reader, task: Any) -> Result:
    reader.forget(task)
    return Result(declined=True)


def _pack(result: Result, packer: Packer) -> SharedFile | None:
    file = None
    if result.has_batch:
        try:
            result.batch, file = packer.pack(result.take_batch)
        except Exception as error:
            result.has_batch = False
            result.failures.append(Failure("exception", SENDING, error=error))
    if not result.has_batch:
        packer.cancel()
    for failure in result.failures:
        failure.stack, failure.error = format_stack(failure.error), pack_error(failure.error)
    return file


def _sender_thread(channel: Channel) -> Callable[..., None]:
    """A batch does not fit into the socket, and the next one should not have to wait for the trainer."""
    outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def drain() -> None:
        while True:
            channel.send(*outbox.get())

    threading.Thread(target=drain, daemon=True).start()
    return lambda *message: outbox.put(message)


def _note_memory(status: Status) -> None:
    status.memory[0] = resident_bytes(os.getpid())
