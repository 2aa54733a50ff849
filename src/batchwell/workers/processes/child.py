"""A worker's life: settle in, then answer tasks until the trainer hangs up."""

from __future__ import annotations

import faulthandler
import os
import pickle
import queue
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from batchwell.libraries import generators, torch_private
from batchwell.memory.shared_file import SharedFile, has_memfd
from batchwell.order.own_state import is_stateful
from batchwell.transport.channel import Channel
from batchwell.transport.collation import take_over_default_collate
from batchwell.transport.packer import Packer
from batchwell.workers.dataset_state import StatefulReader
from batchwell.workers.failures.exceptions import format_stack, pack_error
from batchwell.workers.processes import settling
from batchwell.workers.processes.status import DUMP_SIGNAL, Cancelled, Status, clock, resident_bytes
from batchwell.workers.reading import BatchReader
from batchwell.workers.streams.dataset_copy import StreamCopy
from batchwell.workers.streams.reader import StreamReader
from batchwell.workers.task import SENDING, STARTING, Failure, Recipe, Result

_IDLE_SECONDS = 2  # after this long without a task, spare slots go back to the system
_MEMORY_EVERY = 0.2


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
    ties.connection.set_inheritable(False)
    ties.connection.setblocking(True)
    faulthandler.disable()
    faulthandler.enable(ties.status_file.fd)
    if DUMP_SIGNAL is not None:
        faulthandler.register(DUMP_SIGNAL, ties.status_file.fd)
        status.can_dump[0] = 1
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=ties.connection.close)  # or our death would go unnoticed
    _note_memory(status)
    try:
        read = _prepare(worker, get_recipe(), status)
    except Exception as error:
        read = _failing(error)
    _serve(Channel(ties.connection), status, read)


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


def _prepare(worker: int, recipe: Recipe, status: Status) -> Callable[..., Result]:
    ours_to_seed = become_worker(worker, recipe)
    if isinstance(recipe.dataset, IterableDataset):
        return StreamReader(recipe, status, worker, StreamCopy(recipe.dataset)).read
    reader = BatchReader(recipe, status, ours_to_seed)
    if recipe.snapshot_every and is_stateful(recipe.dataset):
        return StatefulReader(reader, recipe).read
    return reader.read


def _failing(error: Exception) -> Callable[..., Result]:
    return lambda task, allocate: Result(failures=[Failure("exception", STARTING, error=error)])


def _serve(channel: Channel, status: Status, read: Callable[..., Result]) -> None:
    packer = Packer()
    send = channel.send if has_memfd() else _sender_thread(channel)
    if has_memfd():
        channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _IDLE_SECONDS, 0))
    largest, measured = 0, 0.0
    status.rest()
    while message := _next_message(channel, packer):
        serial, most_bytes, task = pickle.loads(message)
        if serial < status.cancelled_below[0]:
            continue
        status.serial[0] = serial
        try:
            result = Result(declined=True) if 0 < most_bytes < largest else read(task, packer.empty)
        except Cancelled:
            packer.cancel()
            status.rest()
            continue
        status.enter(SENDING)
        file = _pack(result, packer)
        content = None
        if result.has_batch:
            largest = max(largest, result.batch.size)
            if (content := result.batch.content) is not None:
                result.batch = result.batch._replace(content=None)
        result.pack_seconds = clock() - status.since[0]
        if clock() - measured > _MEMORY_EVERY:
            measured = clock()
            _note_memory(status)
        send(pickle.dumps((serial, result), 4), () if file is None else (file.fd,), content)
        del file, content, result
        status.rest()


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


def _next_message(channel: Channel, packer: Packer) -> bytes | None:
    while not channel.messages:
        if not channel.read():
            if channel.ended:
                return None
            packer.release_idle()
    return channel.messages.popleft()[0]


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
