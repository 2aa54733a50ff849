"""A few cases of `make fuzz`."""

import pytest

from benchmarks import fuzz


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_damaged_input_gives_data_or_a_clear_error(target):
    assert fuzz.fuzz(target, range(40))


@pytest.mark.parametrize("fault", [lambda draws: [][0], lambda draws: bytearray(3 << 30)])
def test_the_fuzzer_notices_a_fault(fault):
    assert not fuzz.fuzz(lambda folder: fault, range(1))
