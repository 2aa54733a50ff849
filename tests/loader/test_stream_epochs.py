"""A stream's `set_epoch` is the user's if they call it, and otherwise the seeded loader's."""

import random

import pytest
from torch.utils import data

from batchwell import DataLoader
from tests.loader.test_streams import WORKERS, check_every_stop
from tests.resumable import Stateless, ToldItsEpoch, plain, stored

pytestmark = pytest.mark.filterwarnings("error::batchwell.BatchwellWarning")


class Wraps(data.IterableDataset):
    def __init__(self):
        self.parts = [ToldItsEpoch()]

    def set_epoch(self, epoch):
        self.parts[0].set_epoch(epoch)

    def __iter__(self):
        return iter(self.parts[0])


class NamesItOtherwise(Stateless):
    current_epoch, steps_per_epoch = 0, 5

    def set_epoch(self, epoch):
        self.current_epoch = epoch

    def values(self):
        return random.Random(self.current_epoch).sample(range(14), 14)


class KeepsNoEpoch(data.IterableDataset):
    def __init__(self):
        self.steps_per_epoch = 5
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.order = random.Random(epoch).sample(range(14), 14)

    def __iter__(self):
        return iter(self.order)


class SavesItsEpoch(ToldItsEpoch):
    position = loaded = 0

    def values(self):
        self.position, self.loaded = self.loaded, 0
        for value in super().values()[self.position :]:
            self.position += 1
            yield value

    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state):
        self.epoch, self.loaded = state["epoch"], state["position"]


def torchs_epochs(stream, epochs, **options):
    return [stream.set_epoch(epoch) or plain(data.DataLoader(stream, 3, **options)) for epoch in epochs]


@pytest.mark.parametrize("is_told_first", [False, True])
@pytest.mark.parametrize("kind", [ToldItsEpoch, Wraps, NamesItOtherwise, KeepsNoEpoch])
def test_the_users_epoch_stands_wherever_the_stream_keeps_it(kind, is_told_first):
    stream = kind()
    if is_told_first:
        stream.set_epoch(5)
    loader = DataLoader(stream, 3, seed=0)
    seen = [stream.set_epoch(epoch) or plain(loader) for epoch in (5, 5, 9)]
    assert seen == torchs_epochs(kind(), (5, 5, 9))


@pytest.mark.parametrize("kind", [ToldItsEpoch, Wraps, NamesItOtherwise])
def test_the_loaders_epoch_reaches_a_stream_that_the_user_does_not_tell(kind):
    loader = DataLoader(kind(), 3, seed=0)
    assert [plain(loader) for _ in range(3)] == torchs_epochs(kind(), range(3))


def test_a_stream_may_hold_settings_that_answer_any_name_with_a_key_error():
    stream = ToldItsEpoch()
    stream.settings = type("Settings", (dict,), {"__getattr__": dict.__getitem__})()
    assert plain(DataLoader(stream, 3)) == plain(data.DataLoader(stream, 3))


@pytest.mark.parametrize("workers", ["none", "persistent"])
def test_the_epoch_in_a_streams_state_does_not_undo_the_loaders(workers):
    check_every_stop(lambda: DataLoader(SavesItsEpoch(), 3, seed=0, **WORKERS[workers]), [3, 5, 6, 10], 14)


@pytest.mark.parametrize("seed", [None, 0])
def test_the_epoch_in_a_streams_state_does_not_undo_the_users(seed):
    loader, resumed = (DataLoader(SavesItsEpoch(), 3, seed=seed) for _ in range(2))
    loader.dataset.set_epoch(4)
    list(loader)
    resumed.load_state_dict(stored(loader.state_dict()))
    resumed.dataset.set_epoch(5)
    assert [plain(resumed)] == torchs_epochs(SavesItsEpoch(), [5])
