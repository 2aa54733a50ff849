"""faulthandler's dump reads as Python's own traceback would."""

import faulthandler
import traceback

import pytest

from batchwell.workers.failures.stacks import readable_stack, waits_for_lock


def test_the_frames_are_those_that_traceback_prints(tmp_path):
    with open(tmp_path / "dump", "w") as file:
        _, frames = faulthandler.dump_traceback(file, all_threads=False), traceback.extract_stack()
    expected = "".join(traceback.format_list(frames[-2:])).rstrip()
    assert readable_stack((tmp_path / "dump").read_text()).endswith(expected)


@pytest.mark.parametrize(
    ("line", "is_lock"),
    [("with self.lock:", True), ("gate.acquire()", True), ("read_block()", False), ("clock.sleep()", False)],
)
def test_only_the_innermost_line_tells_of_a_lock(line, is_lock, tmp_path):
    (tmp_path / "locks").mkdir()
    path = tmp_path / "locks/data.py"
    path.write_text(f"with lock: read()\n{line}\n")
    dump = f'Stack (most recent call first):\n  File "{path}", line 2 in unlock\n  File "{path}", line 1 in f'
    assert waits_for_lock(dump) == is_lock
