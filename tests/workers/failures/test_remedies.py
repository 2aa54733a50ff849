"""An error offers only remedies that apply."""

import shlex
import threading
import traceback

import pytest

from batchwell import DataLoader
from tests.support import Counter, Noise, misbehave

pytestmark = pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
BAD = Noise(4, [1], "raise")


class OnTheGpu(Noise):
    def __getitem__(self, index):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")


def message_of(dataset, **options):
    with pytest.raises((ValueError, TypeError, RuntimeError)) as caught:
        list(DataLoader(dataset, 2, **{"num_workers": 1, "retries": 0, **options}))
    return "".join(traceback.format_exception_only(caught.value))


@pytest.mark.parametrize(
    ("dataset", "options", "offers_replay", "offers_skip"),
    [
        (BAD, {}, True, True),
        (BAD, {"on_error": "skip", "max_errors": 0}, True, False),
        (Noise(4, range(4), "raise"), {"on_error": "replace", "max_errors": None}, True, False),
        (range(4), {"collate_fn": lambda _: misbehave("raise")}, True, False),
        (range(4), {"collate_fn": lambda _: threading.Lock()}, False, False),
        (range(4), {"worker_init_fn": lambda _: misbehave("exit")}, False, False),
        (Counter(4, [1]), {}, False, False),
        (OnTheGpu(4), {}, False, False),
    ],
)
def test_replay_and_skip_are_offered_where_they_can_help(dataset, options, offers_replay, offers_skip):
    message = message_of(dataset, **options)
    assert ("batchwell replay" in message, "Train past it" in message) == (offers_replay, offers_skip)


def test_skipping_is_offered_with_the_limit_that_would_forbid_it():
    assert 'on_error="skip", max_errors=None' in message_of(BAD, max_errors=0)


def test_a_sample_that_hangs_by_itself_is_not_put_down_to_a_lock():
    assert "held a lock" not in message_of(Noise(4, [0], "sleep"), sample_timeout=0.2, retries=1)


def test_the_replay_command_can_be_pasted(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE", str(tmp_path / "my cache"))
    command = message_of(BAD).partition("Rerun it alone:")[2].splitlines()[0]
    assert shlex.split(command) == ["batchwell", "replay", *map(str, tmp_path.glob("my cache/reports/*"))]


def test_a_spawned_worker_names_the_file_of_a_function_that_came_by_value():
    message = message_of(range(4), collate_fn=lambda _: int("bad"), multiprocessing_context="spawn")
    assert f'File "{__file__}"' in message
