"""Samplers, datasets and streams with every kind of state of their own, as people write them."""

import io
import itertools
import random

import torch
from torch.utils import data

from tests.support import first_time, misbehave


def stored(state):
    stream = io.BytesIO()
    torch.save(state, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


def plain(batches):
    return [batch.tolist() for batch in batches]


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def share_of(length):
    info = data.get_worker_info()
    return range(length)[info.id :: info.num_workers] if info else range(length)


class Stateless(data.IterableDataset):
    """Shuffles with the global generator. It may kill its worker once."""

    def __init__(self, length=14, die_at=None, once=None):
        self.length, self.die_at, self.once = length, die_at, once

    def __iter__(self):
        for value in self.values():
            if value == self.die_at and first_time(self.once):
                misbehave("kill")
            yield value

    def values(self):
        share = share_of(self.length)
        return random.sample(share, len(share))


class CountsPasses(Stateless):
    """Has no state_dict, and shuffles by how often it was iterated."""

    passes = 0

    def values(self):
        self.passes += 1
        share = share_of(self.length)
        return random.Random(self.passes).sample(share, len(share))


class CountsAtItsEnd(Stateless):
    """The same, but it counts only the passes that it has finished."""

    def __init__(self):
        super().__init__()
        self.epoch = 0

    def values(self):
        share = share_of(self.length)
        yield from random.Random(self.epoch).sample(share, len(share))
        self.epoch += 1


class ToldItsEpoch(Stateless):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def values(self):
        share = share_of(self.length)
        return random.Random(self.epoch).sample(share, len(share))


class KeepsItsPosition:
    """Shuffles by its own count of epochs. A loaded state makes the next pass go on from its position."""

    epoch = position = 0

    def rest_of_epoch(self, values):
        order = random.Random(self.epoch).sample(values, len(values))
        while self.position < len(order):
            self.position += 1
            yield order[self.position - 1]
        self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state):
        self.epoch, self.position = state["epoch"], state["position"]


class Complete(KeepsItsPosition, Stateless):
    """Its state holds all, also the count of its epochs."""

    def values(self):
        yield from self.rest_of_epoch(share_of(self.length))


class Buffered(Complete):
    """Its state leaves out a shuffle buffer."""

    def values(self):
        buffer = []
        for value in super().values():
            buffer.append(value)
            if len(buffer) > 3:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer


class StateOnlyOnceBegun(Stateless):
    loaded = 0

    def values(self):
        self.position, self.loaded = self.loaded, 0
        share = share_of(self.length)
        while self.position < len(share):
            self.position += 1
            yield share[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.loaded = state["position"]


STREAMS = [Stateless, CountsPasses, ToldItsEpoch, Complete, Buffered, StateOnlyOnceBegun]


class CountingSampler(data.Sampler):
    """Its state is the count of its epochs."""

    passes = 0

    def __len__(self):
        return 10

    def __iter__(self):
        yield from random.Random(self.passes).sample(range(10), 10)
        self.passes += 1

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class PositionSampler(KeepsItsPosition, data.Sampler):
    """As samplers are written for torchdata."""

    def __len__(self):
        return 10

    def __iter__(self):
        yield from self.rest_of_epoch(range(10))


class CountsReads(data.Dataset):
    """Each sample shows how many this copy has read."""

    def __init__(self, die_at=None, once=None):
        self.reads, self.die_at, self.once = 0, die_at, once

    def __len__(self):
        return 10

    def __getitem__(self, index):
        if index == self.die_at and first_time(self.once):
            misbehave("kill")
        self.reads += 1
        return 100 * self.reads + index

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]
