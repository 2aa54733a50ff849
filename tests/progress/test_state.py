"""State of format 2 resumes for ever, and damage to it gives a clear error."""

import json
import random

import pytest

from batchwell import DataLoader
from tests.loader.test_resume import FORMATS, as_lists, check_runs_or_refuses, damage, stoppable
from tests.resumable import Buffered, Complete, CountsReads, PositionSampler, Stateless

STORED = json.loads((FORMATS / "state-v2.json").read_text())
LOADERS = {
    **{name: lambda name=name: stoppable()[name] for name in stoppable()},
    "stream without state": lambda: DataLoader(Stateless(30), 3, seed=1),
    "stream with a buffer": lambda: DataLoader(Buffered(30), 3, seed=1),
    "stream in workers": lambda: DataLoader(Complete(30), 3, num_workers=2, persistent_workers=True, seed=1),
    "stateful sampler": lambda: DataLoader(range(10), 2, sampler=PositionSampler(), seed=1),
    "stateful dataset": lambda: DataLoader(CountsReads(), 2, num_workers=2, seed=1),
}


@pytest.mark.filterwarnings("error::batchwell.BatchwellWarning")
@pytest.mark.parametrize("name", LOADERS)
def test_state_of_format_2_resumes(name):
    with LOADERS[name]() as loader:
        loader.load_state_dict(STORED[name]["state"])
        assert as_lists(loader) == STORED[name]["rest"]


@pytest.mark.parametrize("name", ["seeded", "budget"])
def test_format_2_has_the_keys_of_format_1(name):
    older = json.loads((FORMATS / "state-v1.json").read_text())[name]["state"]
    assert LOADERS[name]().state_dict().keys() == older.keys()


@pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
def test_damage_gives_only_clear_errors():
    choices = random.Random(0)
    for _ in range(600):
        name = choices.choice(
            [name for name in LOADERS if name not in ("stream in workers", "stateful dataset")]
        )
        check_runs_or_refuses(LOADERS[name](), damage(STORED[name]["state"], choices))
