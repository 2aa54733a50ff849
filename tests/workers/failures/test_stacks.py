"""faulthandler's dump reads as Python's own traceback would."""

import faulthandler
import traceback

from batchwell.workers.failures.stacks import readable_stack


def test_the_frames_are_those_that_traceback_prints(tmp_path):
    with open(tmp_path / "dump", "w") as file:
        _, frames = faulthandler.dump_traceback(file, all_threads=False), traceback.extract_stack()
    expected = "".join(traceback.format_list(frames[-2:])).rstrip()
    assert readable_stack((tmp_path / "dump").read_text()).endswith(expected)
