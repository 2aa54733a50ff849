import multiprocessing
import pickle

import numpy as np
import pytest

from batchwell.memory.flat_arrays import FlatArray, StringTable, packed


def test_a_table_reads_like_its_list_of_strings():
    strings = [b"", b"a\0", b"\xff" * 300, b"", b"last"]
    table = StringTable([packed(strings[:2]), packed([]), packed(strings[2:])])
    for each in (table, pickle.loads(pickle.dumps(table))):
        assert [each[index] for index in range(-5, 5)] == strings * 2
        with pytest.raises(IndexError):
            each[5]


@pytest.mark.parametrize("length", [1, 1 << 20], ids=["anonymous", "in a file"])
def test_a_forked_process_shares_an_array_and_a_pickle_does_not(length):
    array = FlatArray([np.zeros(length)], np.uint8)
    copy = pickle.loads(pickle.dumps(array))
    child = multiprocessing.get_context("fork").Process(target=array.values.fill, args=(7,))
    child.start()
    child.join()
    assert (array.values == 7).all() and not copy.values.any()
