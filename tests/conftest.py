import multiprocessing
import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
multiprocessing.set_start_method("fork", force=True)  # tests of the other methods name them


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["BATCHWELL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
