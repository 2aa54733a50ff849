"""`arrays.Tokens` gives slices of each file."""

import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch

from batchwell import BatchwellWarning, DataError, DataLoader, arrays
from tests.arrays.test_rows import batch_of, saved


@pytest.mark.parametrize("seed", range(30))
def test_windows_are_slices_that_stay_within_their_file(tmp_path, seed):
    choices = random.Random(seed)
    dtype, offset = choices.choice(["u1", "<u2", ">u2", "i4", "u4", "i8"]), choices.choice([0, 0, 3, 1024])
    length, stride = choices.choice([1, 5, 16]), choices.choice([None, 1, 4, 20])
    expected = []
    for number, count in enumerate([60, *choices.choices([0, 4, 16, 33], k=choices.choice([0, 5]))]):
        tokens = np.random.default_rng([seed, number]).integers(0, np.iinfo(dtype).max, count).astype(dtype)
        if not offset and choices.random() < 0.3:
            saved(tmp_path / f"{number}.npy", tokens.reshape(choices.choice([(count,), (1, count)])))
        else:  # OLMo's raw files are named .npy
            name = f"{number}.{choices.choice(['bin', 'npy'])}"
            (tmp_path / name).write_bytes(b"h" * offset + tokens.tobytes())
        expected += [tokens[at : at + length] for at in range(0, count - length + 1, stride or length)]
    expected = np.array(expected, np.int64)
    source = arrays.Tokens(tmp_path / "*", length, dtype, stride, offset)
    np.testing.assert_array_equal(np.array(list(source)), expected, strict=True)
    for count in (1, 3, 20):
        indices = choices.choices(range(len(source)), k=count)
        np.testing.assert_array_equal(batch_of(source, indices).numpy(), expected[indices], strict=True)


def test_npy_files_tell_their_types_and_a_window_is_named_by_its_token(tmp_path):
    paths = [saved(tmp_path / "a.npy", np.arange(6, dtype="u2")), saved(tmp_path / "b.npy", [70_000] * 5)]
    source = arrays.Tokens(paths, 3, stride=2)
    assert next(iter(DataLoader(source, 3))).tolist() == [[0, 1, 2], [2, 3, 4], [70_000] * 3]
    assert source.sample_name(-1) == f"{paths[1]}, token 2"
    assert arrays.Tokens(paths[0], 3, torch.uint16)[1].tolist() == [3, 4, 5]


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("stride", [1, 1024])
def test_a_trillion_tokens_start_and_resume_in_little_memory(tmp_path, shuffle, stride):
    with open(tmp_path / "a.bin", "wb") as file:  # sparse
        file.seek(2 * 10**10 - 2)
        file.write(b"\7\0")
    tracemalloc.start()
    try:
        source = arrays.Tokens([tmp_path / "a.bin"] * 100, 1025, "uint16", stride)
        assert len(source) == 100 * ((10**10 - 1025) // stride + 1) and len(pickle.dumps(source)) < 100_000
        assert source[-1][-1] == (7 if stride == 1 else 0)
        loader, resumed = (DataLoader(source, 4, shuffle, seed=1) for _ in range(2))
        next(iter(loader))
        resumed.load_state_dict({**loader.state_dict(), "done": [[0, len(source) - 5]]})
        assert [batch.shape for batch in resumed] == [(4, 1025), (1, 1025)]
        assert tracemalloc.get_traced_memory()[1] < 300e6
    finally:
        tracemalloc.stop()


def test_an_unseeded_shuffle_of_very_many_samples_gets_a_warning():
    with pytest.warns(BatchwellWarning, match="Without seed=, shuffling 1,000,000,000"):
        DataLoader(range(10**9), shuffle=True)


def llm_c(magic, version, dtype):
    return np.array([magic, version, 10, *[0] * 253], "<i4").tobytes() + np.arange(10, dtype=dtype).tobytes()


@pytest.mark.parametrize("header", [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_files_of_llm_c_tell_their_type_and_offset(tmp_path, header):
    (tmp_path / "a.bin").write_bytes(llm_c(*header))
    for options in ({}, {"dtype": header[2], "offset": 1024}):
        assert np.array(list(arrays.Tokens(tmp_path / "a.bin", 5, **options))).ravel().tolist() == [
            *range(10)
        ]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.bin", bytes(20), {"dtype": None}, "does not tell its type"),
        ("a.bin", bytes(21), {}, "not a whole number of uint16"),
        ("a.bin", bytes(20), {"offset": 22}, "offset is 22"),
        ("a.bin", bytes(6), {}, "has 3"),
        ("a.bin", llm_c(20240801, 7, "<u4"), {"offset": 1024}, "header says uint32"),
        ("a.bin", llm_c(20240801, 7, "<u4")[:-20], {}, "counts 10 tokens, but 20 bytes"),
        ("a.bin", llm_c(20240520, 1, "<u2"), {"offset": 256}, "header has 1,024 bytes"),
        ("a.bin", b"PK\3\4" * 5, {}, "zip archive"),
        ("a.bin.zst", bytes(20), {}, "unpack it first"),
        ("a.idx", bytes(20), {}, "an index"),
        ("a.npy", np.ones(9, "i4"), {}, "header says int32"),
        ("a.npy", np.ones(9), {}, "tokens are integers"),
        ("a.npy", np.ones(9, "u2"), {"offset": 128}, "offset is for raw files"),
        ("a.npy", np.ones((9, 2), "u2", order="F"), {}, "Fortran"),
    ],
)
def test_what_would_give_wrong_tokens_is_refused_by_name(tmp_path, name, content, options, message):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        saved(tmp_path / name, content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        arrays.Tokens(tmp_path / name, **{"length": 4, "dtype": "uint16", **options})


@pytest.mark.parametrize(
    "options",
    [{"length": 0}, {"length": 2.0}, {"stride": 0}, {"stride": True}, {"offset": -1}, {"dtype": "f4"}],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))} .*must be"):
        arrays.Tokens("a.bin", **{"length": 4, **options})
