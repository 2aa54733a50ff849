import errno
import pickle
import random

from batchwell import DataError


def test_binary_data_is_left_out_of_a_message():
    for seed in range(50):
        mistaken_path = random.Random(seed).randbytes(5000).decode(errors="surrogateescape")
        message = str(DataError(f"a.h5: {mistaken_path}: cannot be read"))
        assert message.startswith("a.h5: ") and message.endswith(": cannot be read")
        assert "<binary data>" in message and len(message.encode()) < 100


def test_any_other_message_and_an_error_number_are_kept():
    message = "caf\udce9/größe.jpg:\n\tcut"
    assert str(pickle.loads(pickle.dumps(DataError(message)))) == message
    assert DataError(errno.EIO, "failed").errno == errno.EIO
