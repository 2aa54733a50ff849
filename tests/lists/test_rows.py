import csv
import io

import pytest

from batchwell import DataError
from batchwell.images import List
from testdata.images import write_files

NAMES = ['5" disk, old.jpg', "a;b|c.jpg", "tab\there.jpg", "two\nlines.jpg", "#2 it's.jpg", "x.jpg"]
NOTES = ["one\ntwo", 'said "hi", twice', "", "\n\n# no comment\nx.jpg,9\n", "\r\n", '"']


@pytest.mark.parametrize("start", range(len(NAMES)))
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_what_the_csv_module_writes_is_read(tmp_path, delimiter, quoting, start):
    write_files(tmp_path, NAMES)
    table = list(zip(NAMES, NOTES, range(len(NAMES)), strict=True))
    table = table[start:] + table[:start]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("file", "the\nnote", "label"), *table])
    (tmp_path / "list").write_bytes(text.getvalue().encode())
    expected = [(f"{tmp_path}/{name}", label) for name, _, label in table]
    assert list(List(tmp_path / "list").samples) == expected
    assert list(List(tmp_path / "list", delimiter=delimiter, header=True, columns=(0, 2)).samples) == expected


def test_line_numbers_count_the_lines_within_cells(read):
    with pytest.raises(DataError, match=r"line 5.*no label"):
        read('file,note,label\nx.jpg,"one\n\nthree",1\ny.jpg,,\n')


def test_cells_of_several_lines_may_stand_anywhere_in_a_long_list(read):
    rows = "".join(f'x.jpg,"one\n\n#three",{number}\n' for number in range(1000))
    assert read("file,note,label\n" + rows) == [("x.jpg", number) for number in range(1000)]


def test_quotes_are_doubled_between_spaces_too(read):
    assert read('x.jpg 1\n"5"" disk.jpg" 2\n') == [("x.jpg", 1), ('5" disk.jpg', 2)]


@pytest.mark.parametrize("delimiter", ":=§")
def test_any_character_may_be_the_delimiter(read, delimiter):
    text = f"my dog 2.jpg{delimiter}sea lion\nx.jpg{delimiter}ant, red\n"
    assert read(text, delimiter=delimiter) == [("my dog 2.jpg", 1), ("x.jpg", 0)]


def test_the_delimiter_settles_a_line_that_can_be_read_in_two_ways(read):
    with pytest.raises(DataError, match=r"line 1.*delimiter="):
        read("plain 2\n")
    assert read("plain 2\n", delimiter=" ") == [("plain", 2)]
    assert read("plain 2\n", delimiter="\t") == ["plain 2"]


@pytest.mark.parametrize("delimiter", ["", ", ", '"', "\n"])
def test_a_delimiter_is_one_plain_character(read, delimiter):
    with pytest.raises(ValueError, match="one character"):
        read("x.jpg\n", delimiter=delimiter)


def test_text_may_follow_a_closing_quote(read):
    assert read('"x.jpg" , "0.5"\n"y.jpg" ,2\n') == [("x.jpg", 0.5), ("y.jpg", 2)]
    captions = '"Hi" said he\tx.jpg\t7\nA "big" dog\ty.jpg\t5\n'
    assert read(captions, columns=(1, 2)) == [("x.jpg", 7), ("y.jpg", 5)]


def test_two_stray_quotes_do_not_hide_the_rows_between_them(read):
    text = 'file\tlabel\tcaption\nx.jpg\t1\t"Long live\ny.jpg\t2\ta dog\nx.jpg\t3\tthe king"\n'
    with pytest.raises(DataError, match=r"line 2.*'y\.jpg'"):
        read(text)


def test_a_row_number_is_no_part_of_a_missing_files_name(read):
    assert read("\tpath\tlabel\n0\tgone.jpg\t7\n1\tlost.jpg\t5\n") == [("gone.jpg", 7), ("lost.jpg", 5)]
