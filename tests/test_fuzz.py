"""A few cases of `make fuzz`."""

import pytest

from batchwell import DataError
from benchmarks.fuzz.runner import fuzz
from benchmarks.fuzz.targets import TARGETS


@pytest.mark.parametrize("target", TARGETS)
def test_damaged_input_gives_data_or_a_clear_error(target):
    assert fuzz(TARGETS[target], range(40))


def name_no_file(draws):
    raise DataError("it is damaged")


@pytest.mark.parametrize("fault", [lambda draws: [][0], lambda draws: bytearray(3 << 30), name_no_file])
def test_the_fuzzer_notices_a_fault(fault):
    assert not fuzz(lambda folder: fault, range(1))
