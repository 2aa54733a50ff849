"""Accelerate and Hugging Face's Trainer give the numbers that they give with torch's loader."""

import itertools

import pytest
import torch
from torch.utils import data

import batchwell
from tests.resumable import CountsReads, Stateless, plain
from tests.support import run_python, torchrun, write_script

accelerate = pytest.importorskip("accelerate")


class Varying:
    def __init__(self, length):
        self.batches = [
            list(range(start, min(start + 1 + start % 3, length))) for start in range(0, length, 3)
        ]

    def __iter__(self):
        return map(list, self.batches)

    def __len__(self):
        return len(self.batches)


class Backwards(data.BatchSampler):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


ORDERS = {
    "plain": lambda n, drop: {"batch_size": 4, "drop_last": drop},
    "sampler": lambda n, drop: {"batch_size": 2, "drop_last": drop, "sampler": range(n)[::-1]},
    "batch sampler": lambda n, drop: {"batch_sampler": data.BatchSampler(range(n), 4, drop)},
    "subclass": lambda n, drop: {"batch_sampler": Backwards(range(n), 4, drop)},
    "batches as samples": lambda n, drop: {
        "sampler": data.BatchSampler(range(n), 4, drop),
        "batch_size": None,
    },
    "varying": lambda n, drop: {"batch_sampler": Varying(n)},
}


def record(kind, length, arguments, **sharing):
    """All that Accelerate and Trainer ask of a prepared loader."""
    loader = accelerate.data_loader.prepare_data_loader(kind(torch.arange(length), **arguments), **sharing)
    steps = [(batch.tolist(), loader.end_of_dataloader) for batch in loader]
    return steps, len(loader), loader.remainder if steps else None


@pytest.mark.parametrize("world_size", [1, 2, 4])
@pytest.mark.parametrize("order", ORDERS)
def test_each_rank_gets_the_batches_that_it_gets_with_torchs_loader(order, world_size):
    if (order, world_size) == ("batches as samples", 1):
        pytest.skip("Accelerate drops this sampler from torch's loader")
    accelerate.PartialState(cpu=True)
    both = (False, True)
    for length, drop, split, even in itertools.product([1, 3, 8, 9, 14, 21], both, both, both):
        if split and (order in ("varying", "batches as samples") or (order, world_size) == ("sampler", 4)):
            continue  # Accelerate refuses these
        for rank in range(world_size):
            sharing = {
                "num_processes": world_size,
                "process_index": rank,
                "split_batches": split,
                "even_batches": even,
            }
            ours, theirs = (
                record(kind, length, ORDERS[order](length, drop), **sharing)
                for kind in (batchwell.DataLoader, data.DataLoader)
            )
            assert (ours[0], ours[2]) == (theirs[0], theirs[2]), (length, drop, sharing)
            if theirs[1] == len(theirs[0]):  # Accelerate's own length is off at some uneven ends
                assert ours[1] == theirs[1], (length, drop, sharing)


def test_a_seedable_sampler_shuffles_as_with_torchs_loader():
    def epochs(kind):
        torch.manual_seed(3)
        loader = accelerate.data_loader.prepare_data_loader(
            kind(range(9), 2, True), use_seedable_sampler=True
        )
        return plain([*loader, *loader])

    accelerate.PartialState(cpu=True)
    assert epochs(batchwell.DataLoader) == epochs(data.DataLoader)


@pytest.mark.filterwarnings("ignore:The loader resumes by itself")
@pytest.mark.parametrize("dataset", [CountsReads, Stateless])
def test_the_state_of_a_prepared_loader_does_not_run_ahead(dataset):
    def make():
        return accelerate.data_loader.prepare_data_loader(batchwell.DataLoader(dataset(), 4, seed=0))

    accelerate.PartialState(cpu=True)
    loader = make()
    steps = [(batch.tolist(), loader.state_dict()) for _ in range(3) for batch in loader]
    for stop, (_, state) in enumerate(steps[:5], 1):
        resumed = make()
        resumed.load_state_dict(state)
        rest = plain([*resumed, *resumed])
        assert rest == [batch for batch, _ in steps[stop : stop + len(rest)]]


@pytest.mark.filterwarnings("ignore:The loader resumes by itself")
@pytest.mark.parametrize("options", [{"seed": 0}, {}], ids=["seeded", "seedable sampler"])
@pytest.mark.parametrize("stop", [1, 3, 4, 6])
def test_skipping_after_a_loaded_state_skips_nothing_twice(options, stop):
    def make():
        torch.manual_seed(0)
        loader = batchwell.DataLoader(range(9), 3, True, **options)
        return accelerate.data_loader.prepare_data_loader(loader, use_seedable_sampler=True)

    accelerate.PartialState(cpu=True)
    loader, resumed = make(), make()
    steps = [(batch.tolist(), loader.state_dict()) for _ in range(3) for batch in loader]
    resumed.load_state_dict(steps[stop - 1][1])
    rest = plain([*accelerate.skip_first_batches(resumed, (stop - 1) % 3 + 1), *resumed])
    assert rest == [batch for batch, _ in steps[stop:]][: 3 + -stop % 3]


def test_skipping_more_than_a_stream_has_gets_a_warning():
    accelerate.PartialState(cpu=True)
    with pytest.warns(batchwell.BatchwellWarning, match="ended before all the batches"):
        assert not list(accelerate.skip_first_batches(batchwell.DataLoader(Stateless(8), 2), 5))


METRICS = """
    import itertools, torch, batchwell
    from accelerate import Accelerator, skip_first_batches
    from transformers import Trainer, TrainingArguments
    from tests.integrations.test_accelerate import ORDERS, data

    class Rows(data.Dataset):
        def __init__(self, length):
            self.length = length
        def __len__(self):
            return self.length
        def __getitem__(self, index):
            return {"x": float(index), "labels": index}

    class Stream(data.IterableDataset):
        def __init__(self, length):
            self.length = length
        def __iter__(self):
            return (Rows(self.length)[index] for index in range(self.length))

    class Mean(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": x.mean() + 0 * self.bias.sum(), "logits": x}

    def numbers(is_ours, dataset, drop, config):
        arguments = TrainingArguments(
            "out", per_device_eval_batch_size=4, use_cpu=True, report_to=[], disable_tqdm=True,
            dataloader_drop_last=drop, accelerator_config=dict(config), ddp_backend=BACKEND,
        )
        trainer = Trainer(Mean(1, 1), arguments)
        if is_ours:
            batchwell.integrations.use_in_trainer(trainer)
        result = trainer.predict(dataset)
        return result.predictions.tolist(), result.label_ids.tolist(), result.metrics["test_loss"]

    configs = [{}, {"split_batches": True}, {"dispatch_batches": True}, {"dispatch_batches": False}]
    for kind, length, drop, config in itertools.product([Rows, Stream], [9, 14, 16], [False, True], configs):
        ours, theirs = (numbers(is_ours, kind(length), drop, config) for is_ours in (True, False))
        assert ours == theirs, (kind, length, drop, config, ours, theirs)

    accelerator = Accelerator(cpu=True)
    for name, length in itertools.product(["plain", "subclass", "batches as samples"], [3, 10, 16]):
        order = ORDERS[name](length, False)
        loader = accelerator.prepare(batchwell.DataLoader(torch.arange(length), **order))
        gathered = torch.cat([accelerator.gather_for_metrics(batch) for batch in loader])
        assert sorted(gathered.tolist()) == list(range(length)), (name, length)

    from tests.resumable import Stateless, plain
    whole, resumed = (accelerator.prepare(batchwell.DataLoader(Stateless(16), 2, seed=0)) for _ in range(2))
    epochs = [plain(whole) for _ in range(2)]
    resumed = skip_first_batches(resumed, 1)
    resumed.set_epoch(1)
    assert plain(resumed) == epochs[1][1:]
    assert not list(skip_first_batches(whole, 100))
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_trainer_reports_the_metrics_that_it_reports_with_torchs_loader(tmp_path, ranks):
    pytest.importorskip("transformers")
    script = write_script(tmp_path, METRICS.replace("BACKEND", '"gloo"' if ranks > 1 else "None"))
    torchrun(script, cwd=tmp_path) if ranks > 1 else run_python(script, cwd=tmp_path)
