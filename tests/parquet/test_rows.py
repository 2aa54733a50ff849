"""`parquet.Rows`. The expected values are pyarrow's."""

import datetime
import decimal
import math
import os
import random
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate

from batchwell import BatchwellWarning, DataError, DataLoader, parquet, rng
from batchwell.parquet import Rows, reader, row_groups
from batchwell.parquet.row_groups import RowGroups
from testdata import third_party
from testdata.images import encoded, photo
from testdata.shards import image_column, write_parquet
from tests.support import assert_same


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.parquet"


@pytest.fixture
def cache_of():
    before = parquet.cache_size()
    yield parquet.set_cache_size
    parquet.set_cache_size(before)


@pytest.fixture
def decodings(tmp_path, monkeypatch):
    """A function that gives the row groups that any process has decoded."""
    log, decoded = tmp_path / "log", RowGroups.decoded

    def logged(self, group):
        with open(log, "a") as file:
            file.write(f"{group}\n")
        return decoded(self, group)

    monkeypatch.setattr(RowGroups, "decoded", logged)
    return lambda: sorted(map(int, log.read_text().split()))


def comparable(value):
    """In pyarrow's terms, and with NaN equal to itself."""
    if isinstance(value, np.ndarray | np.generic):
        return comparable(value.tolist())
    if isinstance(value, dict):
        return {name: comparable(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(part) for part in value]
    if isinstance(value, uuid.UUID):
        return value.bytes
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


def nullable(kind, values):
    return st.sampled_from([(kind, values), (kind, st.none() | values)])


def nested(inner):
    def within(kind, values):
        return (
            nullable(pa.list_(kind), st.lists(values, max_size=3))
            | nullable(pa.large_list(kind), st.lists(values, max_size=3))
            | nullable(pa.struct({"a": kind, "b": kind}), st.fixed_dictionaries({"a": values, "b": values}))
            | st.just((pa.list_(kind, 2), st.lists(values, min_size=2, max_size=2)))
        )

    return inner.flatmap(lambda pair: within(*pair))


LEAVES = st.sampled_from(
    [
        (pa.bool_(), st.booleans()),
        (pa.int8(), st.integers(-128, 127)),
        (pa.uint64(), st.integers(0, 2**64 - 1)),
        (pa.float32(), st.floats(width=32)),
        (pa.float64(), st.floats()),
        (pa.string(), st.text(max_size=4)),
        (pa.large_binary(), st.binary(max_size=9)),
        (pa.binary(2), st.binary(min_size=2, max_size=2)),
        (pa.date32(), st.dates()),
    ]
).flatmap(lambda pair: nullable(*pair))


@settings(max_examples=80)
@given(st.recursive(LEAVES, nested, max_leaves=3), st.data())
def test_any_column_gives_pyarrows_values(tmp_path_factory, column, data):
    kind, values = column
    array = pa.array(data.draw(st.lists(values, min_size=1, max_size=7)), kind)
    path = write_parquet(tmp_path_factory.mktemp("parquet") / "a.parquet", {"x": array}, 3)
    os.utime(path, (0, 0))  # or each new file is waited for
    expected = comparable(pq.read_table(path)["x"].to_pylist())
    rows = Rows(path, "x")
    assert comparable(list(rows)) == expected
    assert comparable(rows._columns_of(np.arange(len(rows))[::-1])[0]) == expected[::-1]


TENSORS = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
TURNED = np.arange(48.0).reshape(2, 2, 3, 4).transpose(0, 3, 2, 1)
DAY = datetime.datetime(2024, 2, 29)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([1, 2], pa.int8()), [1, 2]),
        (pa.array([0.5, None], pa.float32()), [np.float32(0.5), None]),
        (pa.array(["a", "a"]).dictionary_encode(), ["a", "a"]),
        (pa.array([[1], []], pa.list_(pa.int32())), [np.int32([1]), np.int32([])]),
        (pa.array([[1.5], None, [None]], pa.list_(pa.float32())), [np.float32([1.5]), None, [None]]),
        (pa.array([[[1], [2]], [[1], []]]), [np.array([[1], [2]]), [np.array([1]), np.int64([])]]),
        (pa.array([{"box": [1.0], "name": "a"}]), [{"box": np.array([1.0]), "name": "a"}]),
        (pa.array([*image_column([b"x"]), None]), [b"x", None]),
        (pa.array([image_column([b"x", b"y"])]), [[b"x", b"y"]]),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS), list(TENSORS)),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(TURNED), list(TURNED)),
        (
            pa.array([[], [[1, 2]]], pa.list_(pa.list_(pa.int8(), 2))),
            [np.zeros((0, 2), "i1"), np.int8([[1, 2]])],
        ),
        (pa.array([["a", None], None], pa.list_(pa.string_view())), [["a", None], None]),
        (pa.array([[1], None], pa.list_view(pa.int8())), [np.int8([1]), None]),
        (pa.array([{"bytes": 123, "path": "a"}]), [{"bytes": 123, "path": "a"}]),
        (pa.array([DAY]), [DAY]),
        (pa.array([decimal.Decimal("1.10")]), [decimal.Decimal("1.10")]),
        (pa.array([None, None]), [None, None]),
    ],
)
def test_values_have_the_types_that_training_needs(path, column, expected):
    assert_same(list(Rows(write_parquet(path, {"x": column}), "x")), expected)


def test_tensors_whose_order_of_axes_is_in_doubt_are_refused(path):
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(TURNED.transpose(0, 1, 3, 2))
    with pytest.raises(DataError, match="arrays in C order"):
        Rows(write_parquet(path, {"x": column}), "x")[0]


def test_batches_are_those_of_default_collation_across_files_and_widths(tmp_path):
    for number, (text, whole) in enumerate([(pa.string(), pa.int32()), (pa.large_string(), pa.int64())]):
        columns = {"n": pa.array(range(5), whole), "text": pa.array(list("abcde"), text)}
        columns |= {"v": list(np.float32(np.random.rand(5, 3))), "f": np.float32(range(5))}
        write_parquet(tmp_path / f"{number}.parquet", columns, 2)
    write_parquet(tmp_path / "2.parquet", pa.table(columns).slice(0, 0))
    rows = Rows(tmp_path / "*.parquet", ["v", "text", "n", "f"])
    order = [9, 0, 4, 5, 0]
    (batch,) = DataLoader(rows, batch_sampler=[order])
    assert_same(batch, default_collate([rows[index] for index in order]))
    assert [batch[0].dtype, batch[2].dtype, batch[3].dtype] == [torch.float32, torch.int64, torch.float32]
    assert rows.sample_name(8) == f"{tmp_path}/1.parquet, row 3"


def test_transformed_batches_are_those_of_reading_sample_by_sample(path):
    def noisy(value):
        return value + random.random() + rng().random()

    rows = Rows(write_parquet(path, {"a": range(9), "b": range(9)}, 4), ["a", "b"], {"a": noisy, "b": noisy})
    singly = DataLoader(rows, 4, shuffle=True, seed=1, collate_fn=lambda samples: default_collate(samples))
    assert_same(list(DataLoader(rows, 4, shuffle=True, seed=1)), list(singly))


def test_a_sample_may_be_changed_without_changing_the_next(path):
    rows = Rows(write_parquet(path, {"x": [[1, 2]], "y": [{"z": [1]}]}), ["x", "y"])
    rows[0][0][:] = rows[0][1]["z"][:] = 0
    assert comparable(rows[0]) == [[1, 2], {"z": [1]}]
    twice = Rows(path, {"a": "x", "b": "x"}, {"b": lambda array: array.fill(0)})
    assert twice[0]["a"].tolist() == [1, 2]


def test_a_dataset_of_hugging_face(path):
    datasets = pytest.importorskip("datasets")
    pictures = [encoded(photo(8, 8, seed)) for seed in range(2)]
    label, grid = datasets.ClassLabel(names=["ant", "bee"]), datasets.Array2D((3, 4), "int16")
    features = datasets.Features(image=datasets.Image(), label=label, grid=grid)
    columns = {"image": image_column(pictures), "label": [1, 0], "grid": TENSORS}
    datasets.Dataset.from_dict(columns, features).to_parquet(path)
    rows = Rows(path, ["image", "label", "grid"])
    assert_same(list(rows), list(zip(pictures, [1, 0], TENSORS, strict=True)))
    assert rows.classes == ["ant", "bee"]


def test_the_test_files_of_apache_parquet_give_pyarrows_values_or_are_refused_as_there():
    folder = third_party("parquet")
    if folder is None:
        pytest.skip("needs the third-party Parquet files")
    for path in sorted(folder.glob("*.parquet")):
        if path.name.startswith("large_string_map"):  # 2 GiB when it is decoded
            continue
        names = ["any"]
        try:
            names = pq.read_schema(path).names
            table = pq.ParquetFile(path, page_checksum_verification=True).read()
            expected = [comparable(column.to_pylist()) for column in table.columns]
        except (pa.ArrowException, OSError, ValueError, OverflowError):
            with pytest.raises(DataError, match=path.name):
                list(DataLoader(Rows(path, names), 4096, collate_fn=len))
            continue
        rows = Rows(path, names)
        assert len(rows) == len(table), path
        if len(rows):
            assert comparable(rows._columns_of(np.arange(len(rows)))) == expected, path


def test_a_row_group_is_decoded_once_for_all_workers(path, decodings):
    rows = Rows(write_parquet(path, {"x": range(600)}, 50), "x")
    for _ in range(2):
        batches = list(DataLoader(rows, 20, shuffle=True, num_workers=2))
        assert sorted(torch.cat(batches).tolist()) == list(range(600))
    assert decodings() == list(range(12))


def noise(path, groups=40, rows=20, size=1000):
    values = [os.urandom(size) for _ in range(groups * rows)]
    return Rows(write_parquet(path, {"x": values, "n": range(len(values))}, rows), ["x", "n"]), values


def test_a_shuffle_that_does_not_fit_the_cache_is_right_and_is_told_of_blocks(path, cache_of):
    cache_of("128K")
    rows, values = noise(path, groups=20)
    with pytest.warns(BatchwellWarning, match=r'a\.parquet: .* do not fit the cache.*shuffle="blocks"'):
        loader = DataLoader(rows, 16, shuffle=True, num_workers=2)
        for data, numbers in loader:
            assert list(data) == [values[number] for number in numbers]


def test_the_warning_comes_under_any_loader(path, cache_of, monkeypatch):
    cache_of("64K")
    monkeypatch.setattr(reader, "_FEWEST_BYTES", 0)
    rows, _ = noise(path, rows=40, size=500)
    with pytest.warns(BatchwellWarning, match='shuffle="blocks"'):
        for index in range(0, len(rows), 40):
            rows[index]


@pytest.mark.filterwarnings("error::batchwell.BatchwellWarning")
def test_blocks_need_a_cache_of_little_more_than_their_window(path, cache_of, decodings):
    cache_of("256K")
    rows, _ = noise(path)
    batches = list(DataLoader(rows, 8, shuffle="blocks", shuffle_window="160K"))
    assert sorted(number for _, numbers in batches for number in numbers.tolist()) == list(range(800))
    assert decodings() == list(range(40))


@pytest.mark.parametrize("cache", [0, "64K"])
def test_row_groups_that_the_cache_cannot_hold_are_decoded_once_when_read_in_order(
    path, cache_of, decodings, cache, monkeypatch
):
    cache_of(cache)
    monkeypatch.setattr(row_groups, "_PIECE_BYTES", 30_000)  # and in pieces, as very large ones are
    rows, values = noise(path, groups=3, size=5000)
    assert [data for data, _ in rows] == values
    assert decodings() == [0, 1, 2]


def test_a_block_that_is_overwritten_while_it_is_read_is_read_again(path, cache_of, monkeypatch):
    cache_of("64K")
    rows, values = noise(path, groups=2)
    rows[3]
    unpacked = reader.unpacked

    def overwritten_first(*arguments):
        monkeypatch.setattr(reader, "unpacked", unpacked)
        for number in range(9):
            reader.shared_cache().put((1, 1), number, b"\x7f" * 45_000)
        return unpacked(*arguments)

    monkeypatch.setattr(reader, "unpacked", overwritten_first)
    assert rows[4] == (values[4], 4)


def test_text_that_repeats_is_not_decoded_past_the_memory(path, monkeypatch):
    monkeypatch.setattr(row_groups, "memory_limit", lambda: 1 << 20)
    monkeypatch.setattr(row_groups, "_SURELY_FITS", 0)
    rows = Rows(write_parquet(path, {"x": ["prompt" * 100] * 4000}), "x")
    with pytest.raises(DataError, match=r"row group 0 .* takes more than half of the memory"):
        rows[0]


def test_a_damaged_row_group_is_named_and_spares_the_others(path):
    write_parquet(path, {"x": range(20)}, 10, write_page_checksum=True, compression="none")
    content = bytearray(path.read_bytes())
    content[pq.read_metadata(path).row_group(1).column(0).data_page_offset - 3] ^= 1
    path.write_bytes(content)
    rows = Rows(path, "x")
    assert rows[9] == 9
    with pytest.raises(DataError, match=r"a\.parquet: row group 1 cannot be read: .*CRC"):
        rows[10]


def test_an_image_that_is_only_a_path_fails_alone(path):
    rows = Rows(write_parquet(path, {"image": image_column([b"x", None])}), "image")
    assert rows[0] == b"x"
    with pytest.raises(DataError, match=r"row 1, column image: the file holds only the path .* 1\.jpg"):
        rows[1]


@pytest.mark.parametrize("value", [None, 2**63 + 5])
def test_a_value_that_cannot_be_collated_is_named(path, value):
    rows = Rows(write_parquet(path, {"x": pa.array([1, value], pa.uint64())}), "x")
    with pytest.raises(TypeError, match=rf"a\.parquet, row 1: the field x is {value}"):
        list(DataLoader(rows, 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:4], "cut short"),
        (lambda data: data[:-60] + b"\xff" * 52 + data[-8:], "the footer cannot be read"),
        (lambda data: data[:-4] + b"PARE", "encrypted"),
        (lambda data: b"", "not a Parquet file: it is empty"),
        (lambda data: b"x,y\n1,2\n", "not a Parquet file"),
    ],
)
def test_what_is_no_sound_parquet_file_is_refused_with_the_cause(path, change, message):
    path.write_bytes(change(write_parquet(path, {"x": [1]}).read_bytes()))
    with pytest.raises(DataError, match=rf"a\.parquet: .*{message}"):
        Rows(path, "x")


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([1], [1.5], "x holds float64, but integers"),
        (np.float32([1.5]), [1.5], "x holds float64, but float32"),
        ([{"v": 1}], [{"v": 1.5}], r"x\.v holds float64, but integers"),
        ([np.int8([1])], [[1]], r"x\[\] holds int64, but int8"),
        (["a"], [b"a"], "x holds bytes, but text"),
    ],
)
def test_files_whose_values_would_not_fit_one_batch_are_refused(path, tmp_path, first, second, message):
    write_parquet(path, {"x": first, "y": [{"z": None}]})
    other = write_parquet(tmp_path / "b.parquet", {"x": second, "y": [{"z": "text"}]})
    assert list(Rows([path, other], "y")) == [{"z": None}, {"z": "text"}]
    with pytest.raises(DataError, match=rf"b\.parquet: the column {message} in .*a\.parquet"):
        Rows([path, other], "x")


def test_a_missing_column_and_a_folder_are_explained(path):
    with pytest.raises(DataError, match=r"a\.parquet: there is no column 'z'\. The columns are: x, y"):
        Rows(write_parquet(path, {"x": [1], "y": [2]}), "z")
    with pytest.raises(DataError, match=r"a folder\. Give a pattern"):
        Rows(path.parent, "x")


def test_a_footer_whose_parts_disagree_is_refused_and_does_not_abort_the_process(path):
    content = write_parquet(path, {"x": range(20)}, 10, store_schema=False).read_bytes()
    optional, required = b"\x25\x02\x18\x01x", b"\x25\x00\x18\x01x"
    assert content.count(optional) == 1
    path.write_bytes(content.replace(optional, required))  # while each chunk still counts its nulls
    with pytest.raises(DataError, match=r"a\.parquet: the footer cannot be read: .*histogram"):
        Rows(path, "x")


def test_a_row_group_that_is_said_to_be_shorter_does_not_lose_rows_in_silence(path):
    content = bytearray(write_parquet(path, {"x": range(20)}, 10, store_schema=False).read_bytes())
    content[content.rindex(b"\x16\x14\x26") + 1] = 0x12
    path.write_bytes(content)
    assert pq.read_metadata(path).row_group(1).num_rows == 9
    with pytest.raises(DataError, match=r"a\.parquet: the footer .* 20 rows, but 19"):
        Rows(path, "x")
