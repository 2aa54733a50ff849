"""Two real ranks under each framework: our workers load, options survive, and a checkpoint resumes."""

import importlib.util
import subprocess
import sys

import pytest

from tests.integrations.scenario import check_records
from tests.support import ROOT, run_python, torchrun, write_script

LEARNED = "weights: [[1.0, 1.0, 1.0, 1.0]]"


def needs(*packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


LIGHTNING = """
    import lightning, numpy, torch, batchwell
    from lightning.pytorch.callbacks import ModelCheckpoint
    from tests.integrations.scenario import *

    class Model(lightning.LightningModule):
        def __init__(self, name):
            super().__init__()
            self.name, self.layer = name, torch.nn.Linear(1, 1)
        def training_step(self, batch):
            record(self.name, batch)
            return self.layer(batch["draw"][:, None].float()).sum()
        def predict_step(self, batch):
            return batch["index"]
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Hooked(Model):
        def train_dataloader(self):
            return make_loader()

    def trainer(*callbacks, **options):
        quiet = dict(logger=False, enable_progress_bar=False, enable_checkpointing=bool(callbacks))
        ranks = dict(accelerator="cpu", devices=2, strategy="ddp")
        return lightning.Trainer(callbacks=list(callbacks), **ranks, **quiet, **options)

    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=STOP, save_top_k=-1)
    trainer(saver, max_epochs=EPOCHS).fit(Model("whole"), make_loader())
    trainer(max_epochs=EPOCHS).fit(Hooked("resumed"), ckpt_path=f"step={STOP}.ckpt")

    rank = torch.distributed.get_rank()
    for options in ({}, {"seed": 1}, {"shard": True, "tail": "exact"}):
        loader = batchwell.DataLoader(Samples(9, False), 2, num_workers=1, **options)
        assert torch.cat(trainer().predict(Model(""), loader)).tolist() == list(range(rank, 9, 2)), options
    for number, options in enumerate([
        {"shuffle": True},
        {"shuffle": True, "shard": True},
        {"shuffle": True, "sizes": [1] * 16, "batch_budget": 4, "batch_size": 1},
        {"sampler": torch.utils.data.WeightedRandomSampler([1] * 16, 16, False), "seed": 1},
    ]):
        loader = batchwell.DataLoader(Samples(16, False), **{"batch_size": 4, **options}, num_workers=1)
        trainer(max_epochs=1).fit(Model(f"other{number}"), loader)
        torch.distributed.barrier()
        lines = [line for each in (0, 1) for line in open(f"other{number}.{each}.jsonl")]
        assert sorted(index for line in lines for index in json.loads(line)[0]) == list(range(16)), options

    # With these sizes and this seed, the second epoch packs into more batches than the first.
    sizes = numpy.random.default_rng(0).integers(1, 100, 300)
    loader = batchwell.DataLoader(Samples(300, False), 1, True, num_workers=1, sizes=sizes, batch_budget=160)
    trainer(max_epochs=2).fit(Model("budget"), loader)
    torch.distributed.barrier()
    lines = [line for each in (0, 1) for line in open(f"budget.{each}.jsonl")]
    seen = numpy.bincount([index for line in lines for index in json.loads(line)[0]], minlength=300)
    assert seen.min() == 2 and seen.sum() <= 602  # an epoch may end with one sample of padding
"""

ACCELERATE = """
    import torch
    from accelerate import Accelerator, skip_first_batches
    import batchwell
    from tests.integrations.scenario import *

    accelerator = Accelerator(cpu=True)
    loader, step = accelerator.prepare(make_loader()), 0
    for epoch in range(EPOCHS):
        for batch in loader:
            record("whole", batch)
            step += 1
            assert loader.end_of_dataloader == (step % len(loader) == 0)
            assert batch["index"].tolist() == loader.last_batch.indices
            if step == STOP:
                accelerator.save_state("saved")
    accelerator.wait_for_everyone()

    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(make_loader())
    accelerator.load_state("saved")
    for batch in [*loader, *loader]:
        record("resumed", batch)
    accelerator.load_state("saved")
    for batch in [*skip_first_batches(loader, STOP % len(loader)), *loader]:
        record("skipped", batch)
    rank = accelerator.process_index
    assert open(f"skipped.{rank}.jsonl").read() == open(f"resumed.{rank}.jsonl").read()

    for length in (1, 13, 14, 16):
        evaluation = accelerator.prepare(make_loader(Samples(length, False), False))
        gathered = [accelerator.gather_for_metrics(batch["index"]) for batch in evaluation]
        assert torch.cat(gathered).tolist() == list(range(length))

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (Samples(16, False)[index] for index in range(16))

    stream = accelerator.prepare(batchwell.DataLoader(Stream(), 2, num_workers=1))
    assert torch.cat([accelerator.gather(batch["index"]) for batch in stream]).tolist() == list(range(16))
    assert not isinstance(accelerator.prepare(torch.utils.data.DataLoader(range(4))), batchwell.DataLoader)
"""

TRAINER = """
    import torch
    from transformers import Trainer, TrainingArguments
    from batchwell.integrations import use_in_trainer
    from tests.integrations.scenario import *

    class Model(torch.nn.Linear):
        def forward(self, index, draw):
            if self.training:
                record(self.name, {"index": index, "draw": draw})
                return {"loss": super().forward(draw[:, None].float()).sum()}
            return {"logits": index}

    def make(name):
        model = Model(1, 1)
        model.name = name
        arguments = TrainingArguments(
            name, per_device_train_batch_size=BATCH_SIZE, num_train_epochs=EPOCHS, save_steps=STOP,
            use_cpu=True, dataloader_num_workers=1, report_to=[], disable_tqdm=True, ddp_backend="gloo",
        )
        return use_in_trainer(Trainer(model, arguments, train_dataset=Samples()), **OPTIONS)

    make("whole").train()
    trainer = make("resumed")
    trainer.train(resume_from_checkpoint=f"whole/checkpoint-{STOP}")
    assert trainer.predict(Samples(21, False)).predictions.tolist() == list(range(21))
"""

RAY = """
    import os, runpy, sys, warnings, ray, ray.train.torch

    def train(folder):
        import torch
        from batchwell.integrations import prepare_for_ray
        from tests.integrations import scenario

        os.chdir(folder)
        loader, states = prepare_for_ray(scenario.make_loader()), []
        for epoch in range(scenario.EPOCHS):
            for batch in loader:
                scenario.record("whole", batch)
                states.append(loader.state_dict())
        torch.distributed.broadcast_object_list(states)
        loader = prepare_for_ray(scenario.make_loader())
        loader.load_state_dict(states[scenario.STOP - 1])
        for batch in [*loader, *loader]:
            scenario.record("resumed", batch)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ray.train.torch.prepare_data_loader(scenario.make_loader())
        assert any("prepare_for_ray" in str(each.message) for each in caught)

    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100 << 20)
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config=os.getcwd(),
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=os.getcwd()),
    ).fit()
    runpy.run_path(sys.argv[1], run_name="__main__")
"""

# Ray asks cloud metadata services what machine it is on, even with usage reports turned off. So it runs in a
# network namespace of its own, which has a loopback interface and nothing else.
LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running
os.execv(sys.argv[1], sys.argv[1:])
"""
OFFLINE = ["unshare", "--net", sys.executable, "-c", LOOPBACK_UP]
RAY_ON_LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": 0,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
    "GLOO_SOCKET_IFNAME": "lo",
}


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(LIGHTNING, marks=needs("lightning"), id="lightning"),
        pytest.param(ACCELERATE, marks=needs("accelerate"), id="accelerate"),
        pytest.param(TRAINER, marks=needs("transformers", "accelerate"), id="trainer"),
    ],
)
def test_two_ranks_train_survive_and_resume(tmp_path, script):
    torchrun(write_script(tmp_path, script), cwd=tmp_path)
    check_records(tmp_path)


@needs("ray")
def test_two_ranks_of_ray_train_survive_and_resume_and_its_example_learns(tmp_path):
    if subprocess.run(["sh", "-c", "unshare --net true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a network namespace")
    script, example = write_script(tmp_path, RAY), ROOT / "examples/ray_training.py"
    done = run_python(script, example, cwd=tmp_path, prefix=OFFLINE, **RAY_ON_LOOPBACK)
    check_records(tmp_path)
    assert LEARNED in done.stdout + done.stderr


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("lightning", marks=needs("lightning")),
        pytest.param("accelerate", marks=needs("accelerate")),
        pytest.param("huggingface", marks=needs("transformers", "datasets")),
    ],
)
def test_the_example_learns(tmp_path, name):
    assert LEARNED in run_python(ROOT / f"examples/{name}_training.py", cwd=tmp_path).stdout
