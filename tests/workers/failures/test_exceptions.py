"""An exception that pickle cannot carry still arrives, as nearly itself as it can."""

import threading

import pytest

from batchwell import DataLoader


class Raising:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise self.make()


class Locked(Exception):
    def __init__(self):
        super().__init__("the device is busy")
        self.lock = threading.Lock()


def test_an_attribute_that_cannot_be_pickled_is_left_behind():
    with pytest.raises(Locked, match="the device is busy\nRaised on sample 0") as caught:
        list(DataLoader(Raising(Locked), num_workers=1))
    assert not hasattr(caught.value, "lock")


def test_a_class_that_only_the_worker_has_becomes_a_runtime_error_that_names_it():
    dataset = Raising(lambda: type("MadeInTheWorker", (Exception,), {})("no luck"))
    with pytest.raises(RuntimeError, match="MadeInTheWorker: no luck\nRaised on sample 0"):
        list(DataLoader(dataset, num_workers=1))
