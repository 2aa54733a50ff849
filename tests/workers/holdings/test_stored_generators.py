"""A generator that the dataset holds is warned of, once, if samples draw from it."""

import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from batchwell import BatchwellWarning, DataLoader

DRAWS = {
    np.random.RandomState: np.random.RandomState.rand,
    np.random.default_rng: np.random.Generator.random,
    random.Random: random.Random.random,
    torch.Generator: lambda generator: torch.rand(1, generator=generator),
}


class Transformed:
    def __init__(self, generator, draw):
        self.steps, self.draw = [SimpleNamespace(R=generator)], draw

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.draw(self.steps[0].R)


def warnings_of_two_epochs(dataset, **options):
    loader = DataLoader(dataset, 2, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(loader), list(loader)
    return [str(each.message) for each in caught if each.category is BatchwellWarning]


@pytest.mark.parametrize("make", DRAWS)
@pytest.mark.parametrize("options", [{"num_workers": 2}, {"seed": 0}, {"num_workers": 1, "threads": 2}])
def test_draws_are_warned_of_once_by_the_attributes_name(make, options):
    (message,) = warnings_of_two_epochs(Transformed(make(), DRAWS[make]), **options)
    assert "dataset.steps[0].R" in message


def test_one_that_no_sample_draws_from_is_not():
    assert not warnings_of_two_epochs(Transformed(random.Random(), lambda _: 0), num_workers=2, seed=0)


def test_nor_is_one_in_a_plain_loader_without_workers():
    assert not warnings_of_two_epochs(Transformed(random.Random(), random.Random.random))
