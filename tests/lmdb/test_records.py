import hashlib
import os
import pickle
import random
import shutil
import struct

import lmdb
import numpy as np
import pytest
import torch

from batchwell import BatchwellWarning, DataError, augment, images
from batchwell.lmdb import Records
from testdata.images import encoded, photo
from testdata.lmdb import FORMATS, write_lmdb

NUMBERED = {b"%d" % number: b"value %d" % number * (1 + number % 3 * 400) for number in range(120)}
TITLES = ("key", "frame", "id"), ("label", "target")


@pytest.fixture
def numbered(tmp_path):
    return write_lmdb(tmp_path / "db", NUMBERED)


@pytest.mark.parametrize("major_version", FORMATS)
@pytest.mark.parametrize("subdir", [True, False])
def test_records_are_what_the_lmdb_library_reads(tmp_path, major_version, subdir):
    generator = random.Random(0)

    def some(count):
        sizes = generator.choices([0, 1, 7, 300, 1900, 2030, 4080, 9000], k=count)
        return {generator.randbytes(generator.randint(1, 200)): generator.randbytes(size) for size in sizes}

    path = write_lmdb(tmp_path / "db", some(3000), subdir=subdir, major_version=major_version)
    with lmdb.open(str(path), 1 << 30, subdir=subdir, sync=False) as environment:
        for _ in range(5):  # later commits reuse freed pages and alternate between the meta pages
            with environment.begin(write=True) as transaction:
                for key in generator.sample(list(transaction.cursor().iternext(values=False)), 300):
                    transaction.delete(key)
                transaction.cursor().putmulti(some(200).items())
            with environment.begin() as transaction:
                expected = dict(transaction.cursor())
            records = Records(path)
            assert {records.key(index): records[index] for index in range(len(records))} == expected
        assert environment.stat()["depth"] >= 3
    assert [records.key(index) for index in range(len(records))] == list(expected)
    assert list(Records(path, keys=reversed(expected))) == list(expected.values())[::-1]
    for absent in (b"", b"\0" * 300, b"\xff" * 300, next(iter(expected)) + b"\0"):
        with pytest.raises(KeyError):
            records.read(absent)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("key_form", "first", "others"),
    [
        (b"%08d", 0, {}),
        (b"%08d_cat.jpg", 0, {}),
        (b"%d", 0, {b"__keys__": b"not even a pickle", b"__len__": pickle.dumps(25)}),
        (b"%d", 0, {b"__len__": b"25"}),
        (b"%d", 1, {b"length": b"25"}),
        (b"256-%05d", 0, {b"length": b"25"}),
        (b"image-%09d", 1, {b"num-samples": b"25", **{b"label-%09d" % n: b"word" for n in range(1, 26)}}),
    ],
)
def test_common_layouts_come_in_order_without_their_metadata(tmp_path, key_form, first, others):
    samples = {key_form % (first + number): b"value %d" % number for number in range(25)}
    records = Records(write_lmdb(tmp_path / "db", samples | others))
    assert list(records) == list(samples.values())
    assert all(records.read(key) == value for key, value in others.items())


@pytest.mark.parametrize(("key_form", "first"), [(b"%d", 0), (b"%d", 1), (b"%08d", 500)])
@pytest.mark.parametrize("strays", [[b"schema"], [b"\x00version", b"mean", b"std"]])
def test_a_few_keys_beside_a_run_of_numbers_are_left_out_with_a_warning(tmp_path, key_form, first, strays):
    samples = {key_form % (first + number): b"value %d" % number for number in range(12)}
    path = write_lmdb(tmp_path / "db", samples | dict.fromkeys(strays, b"other") | {b"length": b"12"})
    with pytest.warns(BatchwellWarning, match=f"12 numbered.*'{strays[-1].decode()}'.*keys=") as caught:
        records = Records(path)
    assert list(records) == list(samples.values())
    assert len(caught) == 1 and "\0" not in str(caught[0].message)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize(
    "keys",
    [
        *(
            [form % number for number in range(count)]
            for form in (b"%x", b"%08X")
            for count in (11, 16, 26, 42, 300)
        ),
        *(
            [hashlib.md5(b"%d" % number).hexdigest()[:size].encode() for number in range(9)]
            for size in (3, 32)
        ),
        [*(b"%x" % number for number in range(12)), b"schema"],
        [b"1", b"2", b"4", b"5", b"cat"],
        [b"1", b"2", b"cat", b"dog"],
        [b"3d", b"length", b"width"],
        [form % number for number in range(40) for form in (b"%d", b"%d_mask")][:-1],
    ],
)
def test_keys_that_are_no_run_of_numbers_are_all_samples(tmp_path, keys):
    assert list(Records(write_lmdb(tmp_path / "db", {key: key for key in keys}))) == sorted(keys)


def test_a_stated_count_that_is_wrong_warns(tmp_path):
    with pytest.warns(BatchwellWarning, match="is 7, but 120"):
        Records(write_lmdb(tmp_path / "db", NUMBERED | {b"__len__": b"7"}))


def test_keys_come_from_a_list_file_with_or_without_labels(tmp_path):
    path = write_lmdb(tmp_path / "db", {b"a/my dog.jpg": b"dog", b"frame 2": b"frame", "é".encode(): b"e"})
    (tmp_path / "keys.txt").write_text("frame 2\r\né\r\na/my dog.jpg\r\n")
    assert list(Records(path, keys=tmp_path / "keys.txt")) == [b"frame", b"e", b"dog"]
    (tmp_path / "keys.csv").write_text("key,label\nframe 2,5\né,6\n")
    assert list(Records(path, keys=str(tmp_path / "keys.csv"))) == [(b"frame", 5), (b"e", 6)]


def test_labels_may_stand_before_padded_keys(tmp_path):
    path = write_lmdb(tmp_path / "db", {b"0000": b"first", b"0001": b"second"})
    (tmp_path / "keys").write_text("7,0001\n1,0000\n")
    assert list(Records(path, keys=tmp_path / "keys")) == [(b"second", 7), (b"first", 1)]


@pytest.mark.parametrize("first", [70, 700])
@pytest.mark.parametrize(
    "header",
    ["key,label", "label,key", "label key", ",key,label", "id,key,label", ",frame,target", "id,label"],
)
def test_the_header_tells_numbered_keys_from_labels_and_row_numbers(numbered, tmp_path, header, first):
    separator = "," if "," in header else " "
    titles = header.split(separator)
    key, label = (next(title for title in titles[::-1] if title in names) for names in TITLES)
    rows = [{key: first, label: 1}, {key: 50, label: 0}]
    lines = [separator.join(str(row.get(title, n)) for title in titles) for n, row in enumerate(rows)]
    (tmp_path / "keys").write_text("\n".join([header, *lines]))
    records = Records(numbered, keys=tmp_path / "keys")
    assert [records.key(0), records.key(1), *records.targets] == [b"%d" % first, b"50", 1, 0]


def test_keys_without_a_header_stand_before_labels_even_if_the_first_is_missing(numbered, tmp_path):
    (tmp_path / "keys").write_text("700 1\n50 0\n")
    records = Records(numbered, keys=tmp_path / "keys")
    assert [records.key(0), records.key(1), *records.targets] == [b"700", b"50", 1, 0]


def test_labels_are_not_taken_for_keys_where_all_keys_are_missing(numbered, tmp_path):
    (tmp_path / "keys").write_text("700 1\n701 0\n")
    with pytest.raises(DataError, match=r"line 1.*ambiguous.*columns="):
        Records(numbered, keys=tmp_path / "keys")


def test_a_list_of_keys_takes_the_options_of_a_list_of_images(numbered, tmp_path):
    (tmp_path / "keys").write_bytes("0:1:2\n4:7:5\n6:8:3\n".encode("cp500"))
    options = {"encoding": "cp500", "delimiter": ":", "header": True, "columns": (1, 0, 2)}
    samples = [(value, label.tolist()) for value, label in Records(numbered, tmp_path / "keys", **options)]
    assert samples == [(NUMBERED[b"7"], [4, 5]), (NUMBERED[b"8"], [6, 3])]
    for option, value in options.items():
        with pytest.raises(ValueError, match=f"{option}= describes a list file"):
            Records(numbered, ["7"], **{option: value})


def test_a_header_is_no_class(numbered, tmp_path):
    (tmp_path / "keys").write_text("frame,category\n7,dog\n8,ant\n")
    assert Records(numbered, keys=tmp_path / "keys").targets.tolist() == [1, 0]


def test_sets_are_refused_since_ranks_would_disagree_on_their_order(numbered, tmp_path):
    (tmp_path / "keys").write_text("7 dog\n")
    for options in ({"keys": {"7"}}, {"keys": tmp_path / "keys", "classes": {"dog"}}):
        with pytest.raises(TypeError, match="sorted"):
            Records(numbered, **options)


def test_a_missing_key_is_named(numbered):
    with pytest.raises(DataError, match="key 'gone': there is no such record"):
        Records(numbered, keys=["3", "gone"])[1]


def test_decode_comes_before_transform_and_both_get_plain_values(numbered):
    assert Records(numbered, decode=bytes.upper, transform=bytes.split)[0] == [b"VALUE", b"0"]
    assert Records(numbered, transform=type)[-1] is bytes


@pytest.mark.parametrize(
    "options", [{"decode": images.decode}, {"transform": augment.Resize(8)}, {"transform": images.decode}]
)
def test_a_bad_image_is_named_by_its_key(tmp_path, options):
    records = Records(
        write_lmdb(tmp_path / "db", {b"good": encoded(photo()), b"cut": encoded(photo())[:-9]}), **options
    )
    assert records[1].shape[2] == 3
    with pytest.raises(DataError, match="db, key 'cut': truncated"):
        records[0]


@pytest.mark.parametrize("major_version", FORMATS)
def test_named_databases_must_be_chosen(tmp_path, major_version):
    numbers = {struct.pack("=Q", number): b"%d" % number for number in range(700)}
    path = write_lmdb(
        tmp_path / "db", numbers, major_version=major_version, database=b"train", integerkey=True
    )
    write_lmdb(
        path, [(b"k", b"1"), (b"k", b"2")], major_version=major_version, database=b"tags", dupsort=True
    )
    assert list(Records(path, database="train")) == list(numbers.values())
    assert list(Records(path, numbers, database="train")) == list(numbers.values())
    for database, message in {
        None: r"\['tags', 'train'\].*database=",
        "test": "no database named",
        "tags": "dupsort",
    }.items():
        with pytest.raises(DataError, match=message):
            Records(path, database=database)


def test_readers_take_no_locks_and_do_not_stand_in_the_way_of_the_library(numbered):
    os.unlink(numbered / "lock.mdb")
    readers = [Records(numbered) for _ in range(200)]
    assert {reader[7] for reader in readers} == {NUMBERED[b"7"]}
    assert os.listdir(numbered) == ["data.mdb"]
    with lmdb.open(str(numbered), readonly=True) as environment, environment.begin() as transaction:
        assert transaction.get(b"7") == Records(numbered / "data.mdb")[7] == readers[0][7]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_torchs_workers_read_a_database_that_the_parent_has_read(numbered, start_method):
    records = Records(numbered)
    assert records[0] == NUMBERED[b"0"]
    loader = torch.utils.data.DataLoader(records, None, num_workers=1, multiprocessing_context=start_method)
    assert list(loader) == list(NUMBERED.values())


@pytest.mark.parametrize("keys", [None, [b"0"]])
@pytest.mark.parametrize("kept", [0, 0.00002, 0.005, 0.5, 0.98])
def test_a_truncated_file_is_a_data_error(numbered, kept, keys):
    os.truncate(numbered / "data.mdb", int(os.path.getsize(numbered / "data.mdb") * kept))
    with pytest.raises(DataError, match=r"data\.mdb"):
        Records(numbered, keys)


def test_a_file_truncated_while_in_use_is_a_data_error(numbered):
    records = Records(numbered)
    os.truncate(numbered / "data.mdb", 20_000)
    with pytest.raises(DataError, match=r"truncated.*key '119'"):
        records[119]


def test_a_database_written_to_while_in_use_is_an_error_and_not_wrong_data(numbered):
    records = Records(numbered)
    os.utime(numbered / "data.mdb", (1, 1))
    assert records[5] == NUMBERED[b"5"]
    write_lmdb(numbered, {b"5": b"new"})
    with pytest.raises(DataError, match="written to"):
        records[5]


def test_a_file_replaced_by_one_of_the_same_outline_is_an_error(tmp_path):
    old = write_lmdb(tmp_path / "old", {b"a": b"1", b"b": b"22"}, subdir=False)
    records = Records(old)
    shutil.copyfile(write_lmdb(tmp_path / "new", {b"a": b"333", b"b": b"4444"}, subdir=False), old)
    with pytest.raises(DataError, match="has changed since it was opened"):
        records[0]
    assert list(Records(old)) == [b"333", b"4444"]


def test_what_is_no_usable_database_says_so(tmp_path):
    (tmp_path / "text").write_text("hello" * 100)
    write_lmdb(tmp_path / "empty", {})
    for name, message in {"text": "not an LMDB", "gone": "no LMDB here", "empty": "no records"}.items():
        with pytest.raises(DataError, match=message):
            Records(tmp_path / name)


@pytest.mark.parametrize("major_version", FORMATS)
def test_a_mutated_file_is_read_or_refused_clearly(tmp_path, major_version):
    samples = {b"%040d" % number: b"x" * (5000 if number == 9 else 60) for number in range(90)}
    path = write_lmdb(tmp_path / "db", samples, subdir=False, major_version=major_version)
    whole, generator, outcomes = np.fromfile(path, np.uint8), np.random.default_rng(0), set()
    for _ in range(250):
        mutant = whole.copy()
        places = generator.integers(0, len(whole) // 4096, 3) * 4096 + generator.integers(-60, 150, 3)
        mutant[places] = generator.integers(0, 256, 3)
        mutant.tofile(path)
        for keys in (None, samples):
            try:
                outcomes.add(bool(list(Records(path, keys))))
            except DataError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize("major_version", FORMATS)
@pytest.mark.parametrize("keys", [None, [b"long", b"tiny"]])
@pytest.mark.parametrize(
    ("key", "at", "change"),
    [(b"tiny", -8, -2), (b"tiny", -8, 2), (b"long", -7, 16), (b"long", 4, 1)],
    ids=["shorter", "longer", "longer than its pages", "in another page"],
)
def test_a_value_of_the_wrong_size_or_place_is_refused(tmp_path, major_version, keys, key, at, change):
    records = {b"long": b"x" * 9000, b"tiny": b"y" * 10, b"zzzz": b"z" * 9000}
    path = write_lmdb(tmp_path / "db", records, subdir=False, major_version=major_version)
    content = bytearray(path.read_bytes())
    content[content.index(key) + at] += change  # a node is a size, four more bytes, the key and the value
    path.write_bytes(content)
    with pytest.raises(DataError, match="db: truncated or damaged LMDB"):
        list(Records(path, keys))
