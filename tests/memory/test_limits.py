import os

import pytest

from batchwell import DataLoader
from batchwell.memory import limits
from tests.support import Counter, run_python, write_script

LAYOUTS = {
    "v2": {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/step/memory.events": "low 0\noom 9\noom_kill 4\n",
        "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
        "sys/fs/cgroup/job/memory.max": "1000000\n",
        "sys/fs/cgroup/job/cpu.max": "50000 100000\n",
    },
    "v1 in a container": {
        "proc/self/cgroup": "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n0::/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000\n",
        "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 4\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    },
}


def lay_out(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


@pytest.fixture
def launched(monkeypatch):
    """Pretends a machine of 64 cores and 64 GiB, and a launcher that left these variables and this mask."""

    def launch(variables, mask=64):
        monkeypatch.setattr(os, "environ", dict(each.split("=") for each in variables.split()))
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(mask)))
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(limits, "_machines_memory", lambda: 64 << 30)

    return launch


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cgroup_limits_are_found_on_the_way_to_the_root(tmp_path, layout):
    lay_out(tmp_path, LAYOUTS[layout])
    assert (limits.memory_limit(tmp_path), limits.usable_cores(tmp_path), limits.oom_kills(tmp_path)) == (
        10**6,
        1,
        4,
    )


def test_automatic_workers_share_the_cores_between_local_ranks(monkeypatch):
    assert DataLoader(range(4), num_workers="auto").num_workers == min(limits.usable_cores(), 32)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(4 * limits.usable_cores()))
    assert DataLoader(range(4), num_workers="auto").num_workers == 1
    with pytest.raises(ValueError, match="IterableDataset"):
        DataLoader(Counter(4), num_workers="auto")


STEP = "SLURM_STEP_ID=0 SLURM_CPUS_ON_NODE=32"


@pytest.mark.parametrize(
    ("variables", "mask", "ranks", "cores"),
    [
        ("", 64, 1, 64),
        ("LOCAL_WORLD_SIZE=8 WORLD_SIZE=16", 64, 8, 8),
        ("MASTER_ADDR=127.0.0.1 WORLD_SIZE=4 LOCAL_RANK=0", 64, 4, 16),
        ("MASTER_ADDR=node7 WORLD_SIZE=4", 64, 1, 64),
        ("BATCHWELL_LOCAL_RANKS=2 LOCAL_WORLD_SIZE=8", 64, 2, 32),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_MCA_orte_bound_at_launch=1", 32, 4, 16),
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=4", 8, 4, 8),  # a mask for each task
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=4", 16, 4, 8),  # for each socket
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=4", 32, 4, 8),  # for the job
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=4", 64, 4, 8),  # none
        (f"{STEP} SLURM_TASKS_PER_NODE=4(x2),2,1 SLURM_NODEID=1", 32, 4, 8),
        (f"{STEP} SLURM_TASKS_PER_NODE=4(x2),2,1 SLURM_NODEID=2", 32, 2, 16),
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_NTASKS_PER_NODE=8", 32, 1, 32),
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=1 LOCAL_WORLD_SIZE=4", 32, 4, 8),  # torchrun within srun
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=4 LOCAL_WORLD_SIZE=4", 8, 4, 8),
        ("SLURM_NTASKS_PER_NODE=4 SLURM_CPUS_PER_TASK=8", 8, 4, 8),
        ("SLURM_TASKS_PER_NODE=16 SLURM_CPUS_ON_NODE=16", 16, 1, 16),  # a batch script without srun
        ("SLURM_STEP_ID=4294967290 SLURM_TASKS_PER_NODE=16", 16, 1, 16),  # salloc's shell
    ],
)
def test_each_rank_gets_its_share_under_every_launcher(tmp_path, launched, variables, mask, ranks, cores):
    launched(variables, mask)
    assert limits.cores_of_rank(tmp_path) == cores
    assert limits.memory_of_rank(tmp_path) == (64 << 30) // ranks


@pytest.mark.parametrize(("level", "share"), [("job_1", 2), ("job_1/step_0/user/task_3", 8)])
def test_a_limit_of_one_task_is_not_divided_again(tmp_path, launched, level, share):
    launched("SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=4")
    files = {
        "proc/self/cgroup": "0::/job_1/step_0/user/task_3",
        f"sys/fs/cgroup/{level}/memory.max": "8000",
        f"sys/fs/cgroup/{level}/cpu.max": "800000 100000",
    }
    lay_out(tmp_path, files)
    assert (limits.cores_of_rank(tmp_path), limits.memory_of_rank(tmp_path)) == (share, 1000 * share)


LIGHTNING = """
    import sys, lightning, torch, batchwell, batchwell.hdf5
    from batchwell.memory import limits

    limits._allowed_cores, limits._core_quotas = lambda: 2, lambda root: []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
        def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
        def training_step(self, batch):
            shares = round(limits.memory_limit() / batchwell.hdf5.cache_size())
            sys.stdout.write(f"<{self.global_rank} {self.trainer.train_dataloader.num_workers} {shares}>")
            sys.stdout.flush()
            return self.weight.sum()

    if __name__ == "__main__":
        loader = batchwell.DataLoader(range(8), num_workers="auto")
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", max_steps=1, **quiet)
        trainer.fit(Model(), loader)
"""


def test_ranks_that_lightning_starts_share_the_machine(tmp_path):
    pytest.importorskip("lightning")
    told = run_python(write_script(tmp_path, LIGHTNING), cwd=tmp_path, GLOO_SOCKET_IFNAME="lo").stdout
    assert "<0 1 8>" in told and "<1 1 8>" in told
