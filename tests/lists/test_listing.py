import os
import random
import subprocess
import sys
import unicodedata

import numpy as np
import pytest

from batchwell import DataError
from batchwell.images import List, decode
from testdata.images import write_files
from tests.lists.samples import LABELS, NAMES, lines


@pytest.mark.parametrize("start", range(4))
@pytest.mark.parametrize(
    ("header", "form"),
    [
        *(("", f"{{0}}{separator}{{1}}") for separator in (" ", "   ", "\t", ",", ", ", ";", " | ")),
        *(("", form) for form in ('"{0}" {1}', '"{0}","{1}"', "  {0} {1}  ", '"{0}",{1},,', "{1} {0}")),
        ("path,label\n", '"{0}",{1}'),
        ("0,1\n", '"{0}",{1}'),
        ("Bild;Klasse\n", "{0};{1}"),
        ("image label\n", "{0} {1}"),
        ("sep=;\nExported 01/02/2024;\n;\nfile;class\n", "{0};{1}"),
        ("# the training set\n#old.jpg 4\n\n", "{0} {1}\n"),
        (",path,label\n", '{2},"{0}",{1}'),
        (",0,1\n", '{2},"{0}",{1}'),
        ("label\tsize\tfile\n", "{1}\t99\t{0}"),
    ],
)
def test_the_usual_layouts_give_the_same_samples(read, header, form, start):
    expected = list(zip(NAMES, LABELS, strict=True))
    assert read(header + lines(form, start)) == expected[start:] + expected[:start]


@pytest.mark.parametrize("start", range(4))
@pytest.mark.parametrize(
    ("header", "form"),
    [("", "{0}"), ("", '"{0}"'), ("filename\n", "{0} "), (",path\n", '{2},"{0}"'), (",0\n", '{2},"{0}"')],
)
def test_lists_without_labels_give_bare_images(read, header, form, start):
    assert read(header + lines(form, start)) == NAMES[start:] + NAMES[:start]


def test_names_from_other_systems_are_found(read):
    assert read("x.jpg\ne\u0301.jpg\n") == ["x.jpg", "é.jpg"]
    assert read("a\\1.jpg\n" + unicodedata.normalize("NFD", NAMES[2])) == [NAMES[0], NAMES[2]]


def test_odd_names_are_settled_by_what_exists(read):
    assert read("#1.jpg 1\nx.jpg copy.jpg 2\nscan 7 3\n") == [
        ("#1.jpg", 1),
        ("x.jpg copy.jpg", 2),
        ("scan 7", 3),
    ]
    assert read("scan 7\nplain\n") == ["scan 7", "plain"]


def test_the_header_chooses_between_two_columns_of_images(read):
    assert read("mask,image,label\ny.jpg,x.jpg,4\n") == [("x.jpg", 4)]
    assert read("name,photo\nAnn,x.jpg\n") == [("x.jpg", 0)]


def test_columns_choose_from_a_wide_table(read):
    table = "file,age,height\nx.jpg,31,1.5\n"
    assert read(table, columns=("file", "height")) == read(table, columns=(0, 2)) == [("x.jpg", 1.5)]
    assert read(table, columns=["file"]) == ["x.jpg"]
    assert read("x.jpg 4 5\ny.jpg 6 7\n", columns=(0, 2)) == [("x.jpg", 5), ("y.jpg", 7)]
    with pytest.raises(DataError, match="no column 'weight'"):
        read(table, columns=("file", "weight"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x.jpg 1\n\ny.jpg\n", "line 3.*no label"),
        ("x.jpg\ny.jpg 1\n", "line 2.*ambiguous"),
        ("x.jpg 1\ny.jpg 1 2\n", "line 2.*ambiguous"),
        ("x.jpg 1 2\n", "line 1.*ambiguous"),
        ("x.jpg,1\ny.jpg,1,2\n", "line 2.*ambiguous"),
        ("x.jpg,1,2\n", "line 1.*columns="),
        ("x.jpg y.jpg\n", "line 1.*ambiguous"),
        ("x.jpg,y.jpg\n", "line 1.*ambiguous"),
        ("left,right,label\nx.jpg,y.jpg,1\n", "line 2.*'left' and 'right'.*columns="),
        ("1,x.jpg\n#DIV/0!,y.jpg\n", "line 2.*missing value"),
        ("plain 2\n", "line 1.*ambiguous"),
        ("x.jpg 1\nscan 7\n", "line 2.*ambiguous"),
        ("x.jpg,1\nTotal,1\n", "line 2.*ambiguous"),
        ("x.jpg;1\ny.jpg;1.200\n", "line 2.*thousands"),
        ('x.jpg,cat\ny.jpg,"sea lion\nx.jpg,seal\n', "line 2.*not valid CSV"),
        ('x.jpg,cat\ny.jpg,"\nx.jpg,"\n', "line 2.*closing quote"),
        ("x.jpg 5.0e-01 2.5e+00\n", "line 1.*columns="),
        ('"x.jpg" "1" "2"\n', "line 1.*columns="),
        ("x.jpg;1\ny.jpg;0,5\n", "line 2.*ambiguous"),
        ("x.jpg,1\ny.jpg,NaN\n", "line 2.*missing value"),
        ("x.jpg,1\ny.jpg,cat\n", "line 2.*mix names and numbers"),
        ("x.jpg 1\ny.jpg " + "9" * 30, "line 2.*too large"),
        (b"x.jpg 1\n\xfe\xfd.jpg 2\n", "line 2.*encoding="),
        ("nothing\nhere\n", "line 1.*names no image"),
        ("\n\n", "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
    ],
)
def test_a_doubtful_list_is_an_error_with_the_line(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def test_line_numbers_hold_in_long_lists(read):
    text = "".join(f"folder/{number}.jpg {number % 7}\n" for number in range(120_000))
    assert read(text)[-1] == ("folder/119999.jpg", 119_999 % 7)
    with pytest.raises(DataError, match="line 120001"):
        read(text + "x.jpg\n")


def test_paths_start_at_the_folder_of_the_list(tmp_path, root):
    write_files(tmp_path, ["z.jpg"])
    (tmp_path / "list.txt").write_text(f"z.jpg\n{root}/y.jpg\ngone.jpg\n")
    listed = List(tmp_path / "list.txt")
    assert np.array_equal(listed[0], decode(tmp_path / "z.jpg"))
    assert np.array_equal(listed[1], decode(root / "y.jpg"))
    with pytest.raises(DataError, match=r"gone\.jpg"):
        listed[2]


def test_an_ascii_locale_finds_names_with_accents(root, tmp_path):
    (tmp_path / "list").write_bytes(f"{NAMES[2]} 5".encode())
    script = "import sys, batchwell; print(batchwell.images.List(*sys.argv[1:])[0][1])"
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert (
        subprocess.check_output([sys.executable, "-c", script, tmp_path / "list", root], env=ascii_only)
        == b"5\n"
    )


@pytest.mark.parametrize(
    "options", [{}, {"header": True}, {"header": False}, {"delimiter": " "}, {"columns": (0, [1])}]
)
def test_any_text_is_read_or_refused_clearly(read, options):
    generator = random.Random(0)
    pieces = ["x.jpg", "plain", "path", "label", "1", "2.5", "é", *" ,;|\t\"'#\\\n\n\r"]
    outcomes = set()
    for _ in range(400):
        text = "".join(generator.choices(pieces, k=generator.randint(1, 12))) + generator.choice(
            ["", "\nx.jpg 1"]
        )
        try:
            outcomes.add(bool(read(text, **options)))
        except DataError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
