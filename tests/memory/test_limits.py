import pytest

from batchwell import DataLoader
from batchwell.memory import limits
from tests.support import Counter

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


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cgroup_limits_are_found_on_the_way_to_the_root(tmp_path, layout):
    for name, content in LAYOUTS[layout].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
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
