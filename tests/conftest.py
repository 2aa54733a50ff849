import gc
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.fork_costs import prepare_for_forks
from tests.stand_in_gpu import RealGpu, StandInGpu

# Triton reads this when it is imported. Counting devices does not start CUDA.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.device_count() else "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
multiprocessing.set_start_method("fork", force=True)  # tests of the other methods name them


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["BATCHWELL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _quick_interpreters():
    """Through the environment, which also reaches spawned workers and the ranks of a launcher."""
    paths = [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@pytest.fixture(scope="module", autouse=True)
def _quick_forks():
    prepare_for_forks()


@pytest.fixture
def stand_in(monkeypatch):
    """A pretended GPU with JPEG engines, on every machine."""
    pretended = StandInGpu(monkeypatch)
    yield pretended
    assert not pretended.broken_rules


@pytest.fixture
def gpu(request):
    """The real one if there is one."""
    return RealGpu() if torch.cuda.is_available() else request.getfixturevalue("stand_in")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Finding the tests imports the frameworks, which takes half as long without the garbage collector."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()
