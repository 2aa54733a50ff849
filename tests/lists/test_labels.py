import pickle

import numpy as np
import pytest
import torch

from batchwell import BatchwellWarning, DataError, DataLoader, augment
from batchwell.images import List

TABLE = "file,smiles,hat,age\nx.jpg,1,0,31.5\ny.jpg,-1,1,4\n"


def test_labels_may_be_floats_or_names(read):
    assert read("x.jpg 0.5\ny.jpg 2\n") == [("x.jpg", 0.5), ("y.jpg", 2.0)]
    assert read("x.jpg,sea\xa0lion\ny.jpg,sea lion\n") == [("x.jpg", 0), ("y.jpg", 0)]
    assert read("x.jpg sea lion\ny.jpg cat\n") == [("x.jpg", 1), ("y.jpg", 0)]
    assert read("x.jpg,7\ny.jpg,cat\n", classes=["ant", "cat", "7"]) == [("x.jpg", 2), ("y.jpg", 1)]


@pytest.mark.parametrize("twin", ["Café", "cafe\u0301", "café."])
def test_classes_that_look_alike_warn(read, twin):
    with pytest.warns(BatchwellWarning, match="line 2.*looks like 'café'"):
        read(f"x.jpg,café\ny.jpg,{twin}\n")


@pytest.mark.parametrize("last", ["7", "-0.25", "1e-3", "+4", "9007199254740993"])
def test_numbers_far_down_a_list_are_read_as_python_reads_them(read, last):
    cells = [*map(str, range(-300, 300)), last, *map(str, range(600))]
    number = float if set(last) & set(".e") else int
    labels = [label for _, label in read("".join(f"x.jpg {cell}\n" for cell in cells))]
    assert labels == list(map(number, cells)) and {type(label) for label in labels} == {number}


@pytest.mark.parametrize("bad", ["nan", "1e999", "1_000", "9" * 19])
def test_a_bad_number_far_down_a_list_is_an_error(read, bad):
    with pytest.raises(DataError, match="line 601"):
        read("x.jpg 0.5\n" * 600 + f"x.jpg {bad}\n")


def test_several_columns_make_a_vector(read):
    expected = [("x.jpg", [0, 1]), ("y.jpg", [1, -1])]
    assert read(TABLE, columns=("file", "hat", "smiles")) == read(TABLE, columns=(0, [2, 1])) == expected
    assert read(TABLE, columns=(0, range(1, 4))) == [("x.jpg", [1, 0, 31.5]), ("y.jpg", [-1, 1, 4])]
    assert read(TABLE, columns=("file", ["age"])) == [("x.jpg", [31.5]), ("y.jpg", [4])]


def test_celebas_attributes_are_read_by_position(read):
    text = "2\nBald Smiling \nx.jpg -1  1\ny.jpg  1 -1\n"
    assert read(text, columns=(0, range(1, 3))) == [("x.jpg", [-1, 1]), ("y.jpg", [1, -1])]
    with pytest.raises(DataError, match="by position"):
        read(text, columns=(0, "Smiling"))


def test_words_in_several_columns_need_classes(read):
    text = "x.jpg,no,yes\ny.jpg,yes,yes\n"
    with pytest.raises(DataError, match=r"line 1.*classes="):
        read(text, columns=(0, 1, 2))
    assert read(text, columns=(0, 1, 2), classes=["no", "yes"]) == [("x.jpg", [0, 1]), ("y.jpg", [1, 1])]


@pytest.mark.parametrize("row", ["x.jpg,1,,3", "x.jpg,1", "x.jpg,1,NaN,3", "x.jpg,1,yes,3"])
def test_a_gap_in_a_vector_is_an_error_with_the_line(read, row):
    with pytest.raises(DataError, match="line 4"):
        read(TABLE + row, columns=(0, 1, 2))


@pytest.mark.parametrize(
    "transform", [None, augment.Compose([augment.Resize((8, 8)), augment.Normalize(0, 1)])]
)
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_vectors_are_batched_as_rows(root, tmp_path, transform, options):
    (tmp_path / "list").write_text(TABLE)
    listed = List(tmp_path / "list", root, transform, columns=(0, 1, 2))
    ((_, labels),) = DataLoader(listed, batch_size=2, sampler=[1, 0], **options)
    assert labels.dtype == torch.int64 and labels.tolist() == [[-1, 1], [1, 0]]


def test_changing_a_vector_changes_no_later_epoch(root, tmp_path):
    (tmp_path / "list").write_text(TABLE)
    listed = pickle.loads(pickle.dumps(List(tmp_path / "list", root, columns=(0, 1, 2))))
    listed[0][1][:] = 9
    assert np.array_equal(listed[0][1], [1, 0])


@pytest.mark.parametrize(
    "text", ["x.jpg 2 train\ny.jpg 10 val\n", "image label split\nx.jpg cat train\ny.jpg cat val\n"]
)
def test_two_columns_between_spaces_are_not_taken_for_one_class_name(read, text):
    with pytest.raises(DataError, match=r"line \d.*columns="):
        read(text)


def test_class_names_between_spaces_may_have_several_words(read):
    expected = [("x.jpg", 0), ("y.jpg", 1)]
    assert read("x.jpg 747 jet\ny.jpg glider\n") == expected
    assert read("image class name\nx.jpg sea lion\ny.jpg seal\n") == expected
    assert read("x.jpg 5 euro\ny.jpg 10 euro\n", classes=["5 euro", "10 euro"]) == expected


@pytest.mark.filterwarnings("error::batchwell.BatchwellWarning")
def test_a_point_that_may_group_thousands_warns_only_among_integers(read):
    assert read("x.jpg\t1.200\n" * 600 + "y.jpg\t2.500\n")[-1] == ("y.jpg", 2.5)
    assert read("x.jpg\t7\t1.200\n", columns=(0, 1, 2)) == [("x.jpg", [7, 1.2])]
    with pytest.warns(BatchwellWarning, match="line 1.*thousands separator"):
        assert read("x.jpg\t1.200\n" * 600 + "y.jpg\t7\n")[-2:] == [("x.jpg", 1.2), ("y.jpg", 7)]
