"""`torch.distributed.checkpoint` resumes every kind of loader, and loads version 1."""

import itertools
import json

import pytest
import torch.distributed.checkpoint as dcp

from batchwell import DataLoader
from tests.loader.test_resume import FORMATS, as_lists, stoppable
from tests.resumable import Buffered, CountsReads, PositionSampler, Stateless
from tests.support import torchrun, write_script

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::batchwell.BatchwellWarning")

LOADERS = {
    **{name: lambda name=name: stoppable()[name] for name in stoppable()},
    "stream without state": lambda: DataLoader(Stateless(), 3, seed=0),
    "stream in workers": lambda: DataLoader(Buffered(30), 3, num_workers=2),
    "stateful sampler": lambda: DataLoader(range(10), 2, sampler=PositionSampler()),
    "stateful dataset": lambda: DataLoader(CountsReads(), 2, num_workers=2, seed=0),
}


def check_resume(make, folder):
    loader, resumed = make(), make()
    batches = iter(loader)
    list(itertools.islice(batches, 2))
    dcp.save({"run": {"loader": loader.state_dict()}, "loader": loader}, checkpoint_id=folder)
    dcp.load({"loader": resumed}, checkpoint_id=folder)
    expected = as_lists(batches)
    assert expected
    assert as_lists(resumed) == expected


@pytest.mark.parametrize("name", LOADERS)
def test_a_fresh_loader_takes_the_checkpoint(tmp_path, name):
    check_resume(LOADERS[name], tmp_path)


@pytest.mark.parametrize("name", ["seeded", "budget", "mix"])
def test_a_checkpoint_of_version_1_loads(tmp_path, name):
    saved, loader = json.loads((FORMATS / "state-v1.json").read_text())[name], stoppable()[name]
    dcp.save({"loader": saved["state"]}, checkpoint_id=tmp_path)
    dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    assert as_lists(loader) == saved["rest"]


def test_two_ranks_each_get_their_own_stream(tmp_path):
    code = """
        import warnings, torch.distributed as dist
        from tests.integrations.test_distributed_checkpoint import *

        dist.init_process_group("gloo")
        rank = dist.get_rank()

        class OfRank(Buffered):
            def values(self):
                return (100 * rank + value for value in super().values())

        def make():
            return DataLoader(OfRank(20), 3, seed=0)

        check_resume(make, "stream")
        check_resume(lambda: DataLoader(range(40), 2, True), "unseeded")
        check_resume(lambda: DataLoader(CountsReads(), 1, shard=True), "stateful")

        # A checkpoint without parts for the ranks, as version 1 wrote it.
        loader, resumed = (DataLoader(CountsReads(), 1, shard=True) for _ in range(2))
        next(iter(loader))
        common = {key: value for key, value in loader.state_dict().items() if "rank" not in key}
        dcp.save({"loader": {**common, "version": 1, "streams": []}}, checkpoint_id="old")
        dcp.load({"loader": resumed}, checkpoint_id="old")
        assert [batch.item() % 100 for batch in resumed] == list(range(2 + rank, 10, 2))

        # With rank 0's state alone, the other rank is told, and goes by the count of batches.
        loader, resumed = make(), make()
        batches = iter(loader)
        next(batches)
        states = [loader.state_dict()]
        dist.broadcast_object_list(states)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            resumed.load_state_dict(states[0])
        assert ["rank 0's" in str(each.message) for each in caught] == [True] * rank
        assert as_lists(resumed) == as_lists(batches)
    """
    torchrun(write_script(tmp_path, code), cwd=tmp_path)
