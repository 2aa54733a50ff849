"""`shuffle="blocks"` outlasts the frameworks that make a loader anew."""

import pytest
from torch.utils import data

from batchwell.integrations.stock import from_torch
from batchwell.order.ranks import InBlocks
from tests.integrations.test_distributed_checkpoint import check_resume
from tests.order.test_blocks import SAMPLE, Stored, flat, loader_of

DATASET = Stored([10] * 20)


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("is_made_in_a_hook", [False, True])
@pytest.mark.parametrize("mode", ["train", "predict"])
def test_lightning_shards_it(seed, is_made_in_a_hook, mode):
    lightning = pytest.importorskip("lightning")
    loader = loader_of(DATASET, 4, 50, seed=seed)
    if is_made_in_a_hook:  # Lightning then rebuilds it from the arguments, and not from its attributes
        with lightning.fabric.utilities.data._replace_dunder_methods(data.DataLoader, "dataset"):
            loader = loader_of(DATASET, 4, 50, seed=seed)
    stage = lightning.pytorch.trainer.states.RunningStage(mode)
    sampler = data.DistributedSampler(DATASET, 2, 1, shuffle=mode == "train")
    rebuilt = lightning.pytorch.trainer.connectors.data_connector._update_dataloader(loader, sampler, stage)
    expected = loader_of(DATASET, 4, 50, seed=seed, shard=(1, 2))
    if mode == "train":
        assert rebuilt.state_dict() == expected.state_dict()
    assert flat(rebuilt) == flat(expected)
    assert loader.stats().batches == len(expected)


def test_accelerate_shards_it_and_skips_in_it():
    accelerate = pytest.importorskip("accelerate")
    accelerate.PartialState(cpu=True)
    loader = loader_of(DATASET, 4, 50)
    prepared = accelerate.data_loader.prepare_data_loader(loader, num_processes=2, process_index=1)
    expected = flat(loader_of(DATASET, 4, 50, shard=InBlocks((1, 2))))
    assert flat(accelerate.skip_first_batches(prepared, 3)) == expected[12:]


def test_it_replaces_the_shuffle_of_a_trainers_own_loader():
    ours = from_torch(data.DataLoader(DATASET, 4, True), shuffle="blocks", shuffle_window=50 * SAMPLE)
    assert flat(ours) == flat(loader_of(DATASET, 4, 50))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_fresh_loader_takes_its_distributed_checkpoint(tmp_path):
    check_resume(lambda: loader_of(DATASET, 4, 50, shard=(1, 2)), tmp_path)
