"""Ctrl-C at any moment in `next()` loses and repeats nothing."""

import contextlib
import random
import signal

import pytest
import torch
from torch.utils import data

from batchwell import DataLoader, Mix
from tests.resumable import Buffered, Complete, PositionSampler, stored
from tests.support import Noise

# Python drops an exception that strikes in a finalizer, and a file that was being opened is closed by one.
pytestmark = pytest.mark.filterwarnings(
    "error::batchwell.BatchwellWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
    "ignore::ResourceWarning",
)
LENGTH = 120


def negate_in_place(batch):
    return batch.neg_()


def draws(samples):
    return torch.stack([each for _, each in samples])


LOADERS = {
    "seeded": lambda workers: DataLoader(
        Noise(LENGTH), 3, True, num_workers=workers, collate_fn=draws, seed=0
    ),
    "transformed": lambda workers: DataLoader(
        range(LENGTH), 3, num_workers=workers, batch_transform=negate_in_place
    ),
    "weighted": lambda workers: DataLoader(
        range(LENGTH),
        3,
        sampler=data.WeightedRandomSampler([1] * LENGTH, LENGTH),
        num_workers=workers,
        seed=0,
    ),
    "stateful sampler": lambda workers: DataLoader(
        range(10), 1, sampler=PositionSampler(), num_workers=workers
    ),
    "stream": lambda workers: DataLoader(Complete(LENGTH), 3, num_workers=workers, seed=0),
    "buffered stream": lambda workers: DataLoader(Buffered(30), 3, num_workers=workers, seed=0),
    "mix": lambda workers: Mix({name: LOADERS[name](workers) for name in ("seeded", "stream")}, steps=100),
}


def is_within_next(frame):
    while frame is not None:
        if frame.f_code.co_name == "__next__" and frame.f_globals["__name__"].startswith("batchwell."):
            return True
        frame = frame.f_back
    return False


@contextlib.contextmanager
def interrupts(choices, count):
    """Gives a function that sets a real timer, whose signal raises if it finds the loader at work."""

    def handler(number, frame):
        if is_within_next(frame):
            count.append(1)
            raise KeyboardInterrupt

    def arm():
        signal.setitimer(signal.ITIMER_REAL, 10 ** choices.uniform(-5.5, -2.5))

    before = signal.signal(signal.SIGALRM, handler)
    try:
        yield arm
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def as_lists(batches):
    return [(batch[1] if isinstance(batch, tuple) else batch).tolist() for batch in batches]


@pytest.mark.timeout(method="thread")
@pytest.mark.parametrize("resumes", [False, True], ids=["goes on", "saves and resumes"])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", LOADERS)
def test_signals_at_random_moments_change_no_batch(name, workers, resumes):
    with LOADERS[name](workers) as calm:
        expected = as_lists(calm)
    choices, count = random.Random(0), []
    with interrupts(choices, count) as arm:
        while len(count) < (12 if workers else 150):
            loader, seen = LOADERS[name](workers), []
            batches = iter(loader)
            while len(seen) < len(expected):
                try:
                    if choices.random() < 0.8:
                        arm()
                    for batch in batches:
                        seen.append(batch)
                        break
                    else:
                        pytest.fail("the epoch ended early")
                except KeyboardInterrupt:
                    if resumes:
                        state = stored(loader.state_dict())
                        loader.close()
                        loader = LOADERS[name](workers)
                        loader.load_state_dict(state)
                        batches = iter(loader)
            signal.setitimer(signal.ITIMER_REAL, 0)
            loader.close()
            assert as_lists(seen) == expected
