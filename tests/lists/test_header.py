import pytest

from batchwell import DataError

BOTH = [("x.jpg", 1), ("y.jpg", 2)]


def test_a_missing_first_file_is_a_sample_and_not_a_header(read):
    assert read("gone.jpg 1\nx.jpg 2\n") == [("gone.jpg", 1), ("x.jpg", 2)]
    assert read("gone 1\nplain 3\n") == [("gone", 1), ("plain", 3)]
    assert read("gone.heic\nx.jpg\n") == ["gone.heic", "x.jpg"]


def test_joined_lists_may_repeat_their_header(read):
    assert read("\ufeffpath,label\nx.jpg,1\n" * 2) == [("x.jpg", 1)] * 2


def test_titles_may_stand_above_names_without_endings(read):
    assert read("sep=,\nExport 3,\nname,label\ngone,1\nplain,2\n") == [("gone", 1), ("plain", 2)]


@pytest.mark.parametrize("header", ["", "file{0}class\n", "Bild{0}Klasse\n"])
@pytest.mark.parametrize("delimiter", ", \t")
@pytest.mark.parametrize("name", ["gone.jpg", "gone.heic", "old/gone"])
def test_a_missing_first_file_keeps_its_class(read, header, delimiter, name):
    text = (header + name + "{0}ant\nx.jpg{0}cat\ny.jpg{0}dog\n").format(delimiter)
    assert read(text) == [(name, 0), ("x.jpg", 1), ("y.jpg", 2)]


def test_a_row_that_may_be_either_needs_the_option(read):
    text = "# a comment\n\nspecimen,kind\nplain,cat\n"
    with pytest.raises(DataError, match=r"line 3.*header=True or header=False"):
        read(text)
    assert read(text, header=True) == [("plain", 0)]
    assert read(text, header=False) == [("specimen", 1), ("plain", 0)]


def test_header_false_keeps_a_row_that_looks_like_one(read):
    assert read("name,label\nplain,cat\n", header=False) == [("name", 1), ("plain", 0)]


@pytest.mark.parametrize(
    "header",
    [
        "y.jpg,2",
        "a.jpg,7",
        "y.jpg,7",
        "2023,2024",
        "# path,label",
        "# a comment\nfile,n",
        "My list\n\nfile,n",
        '"a\nb",c',
    ],
)
def test_header_true_takes_the_header_and_no_sample(read, header):
    assert read(header + "\nx.jpg,1\ny.jpg,2\n", header=True) == BOTH


def test_header_true_reads_a_header_that_starts_like_a_comment(read):
    assert read("#,file,n\n7,x.jpg,1\n8,y.jpg,2\n", header=True, columns=("file", "n")) == BOTH


def test_a_count_may_stand_above_the_samples(read):
    assert read("2\nx.jpg\ny.jpg\n") == ["x.jpg", "y.jpg"]
    assert read("2\nimage_name category_label\nx.jpg 1\ny.jpg 2\n") == BOTH


def test_a_header_alone_is_no_list(read):
    for text in ("x.jpg,1\n", "file,label\n"):
        with pytest.raises(DataError):
            read(text, header=True)


def test_header_is_not_the_number_of_a_row_as_in_pandas(read):
    with pytest.raises(TypeError, match="True, False or None"):
        read("x.jpg\n", header=0)


@pytest.mark.parametrize("header", ["V1,V2", "_c0,_c1", "md5hash,tone", "s3_path,kind", "path/to/img,label"])
def test_titles_above_images_may_hold_digits_and_slashes(read, header):
    assert read(header + "\nx.jpg,cat\ny.jpg,dog\n") == [("x.jpg", 0), ("y.jpg", 1)]


def test_a_first_name_that_lost_its_ending_is_not_taken_for_a_header(read):
    with pytest.raises(DataError, match=r"line 1.*header="):
        read("IMG_1,ant\nIMG_2.jpg,cat\n")
