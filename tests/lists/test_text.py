import os

import pytest

from batchwell import DataError
from batchwell.images import List
from testdata.images import write_files
from tests.lists.samples import LABELS, NAMES, lines

LEGACY = {
    "cp1251": "кошка собака птица лошадь",
    "shift_jis": "写真 ねこ 画像 りんご カメラ 自動車",
    "gbk": "小鸟 图片 苹果 汽车 飞机 玫瑰",
    "cp949": "고양이 강아지 사진 사과 자동차",
}
HARD_TO_TELL = {"cp1250": "żółw", "mac_roman": "Löwe", "big5": "蘋果"}


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends_do_not_matter(read, encoding, ending):
    text = lines("{0} {1}").strip().replace("\n", ending)
    assert read(text.encode(encoding)) == list(zip(NAMES, LABELS, strict=True))


@pytest.mark.parametrize("name", ["Müller", "façade", "ÄÖÜ", "20°C", "€5", "Éléphant", "smørbrød", "niño"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_one_accent_at_the_end_of_a_long_list_decides_its_encoding(tmp_path, name, encoding):
    write_files(tmp_path, ["x.jpg", f"{name}.jpg"])
    (tmp_path / "list").write_text("x.jpg 0\n" * 30_000 + f"{name}.jpg 1\n", encoding)
    assert List(tmp_path / "list").samples[-1] == (f"{tmp_path}/{name}.jpg", 1)


@pytest.mark.parametrize("name", ["it\u2019s", "5µm", "forêt", "maçã", "Noël", "œuf"])
def test_a_short_list_in_windows_1252_is_not_taken_for_another_encoding(tmp_path, name):
    write_files(tmp_path, [f"{name}.jpg"])
    (tmp_path / "list").write_text(f"{name}.jpg\n", "cp1252")
    assert List(tmp_path / "list").sample_name(0) == f"{tmp_path}/{name}.jpg"


@pytest.mark.parametrize(("encoding", "text"), LEGACY.items())
def test_a_few_words_tell_the_legacy_encodings_of_other_scripts(tmp_path, encoding, text):
    words = sorted(text.split())
    write_files(tmp_path, [f"{word}/1.jpg" for word in words])
    (tmp_path / "list").write_text("".join(f"{word}/1.jpg,{word}\n" for word in words), encoding)
    listed = List(tmp_path / "list")
    assert list(listed.samples) == [(f"{tmp_path}/{word}/1.jpg", label) for label, word in enumerate(words)]
    assert listed.classes == words


@pytest.mark.parametrize(("encoding", "word"), HARD_TO_TELL.items())
def test_a_legacy_encoding_that_cannot_be_told_must_be_named(tmp_path, encoding, word):
    write_files(tmp_path, ["x.jpg", f"{word}.jpg"])
    (tmp_path / "list").write_text(f"x.jpg,ant\n{word}.jpg,{word}\n", encoding)
    with pytest.raises(DataError, match=r"line 2.*encoding="):
        List(tmp_path / "list")
    listed = List(tmp_path / "list", encoding=encoding)
    assert listed.sample_name(1) == f"{tmp_path}/{word}.jpg" and listed.classes == sorted(["ant", word])


@pytest.mark.parametrize(
    ("written", "named"), [("utf-8", "cp1252"), ("cp1252", "utf-8"), ("utf-8", "utf-16"), ("utf-16", "utf-8")]
)
def test_a_wrong_encoding_is_pointed_out(read, written, named):
    with pytest.raises(DataError, match="encoding="):
        read("x.jpg 1\né.jpg 2\n".encode(written), encoding=named)


def test_a_nearly_right_encoding_is_pointed_out_by_the_name_that_it_spoils(tmp_path):
    write_files(tmp_path, ["é.jpg", "€.jpg"])
    (tmp_path / "list").write_text("é.jpg\n€.jpg\ngone.jpg\n", "cp1252")
    listed = List(tmp_path / "list", encoding="latin-1")
    with pytest.raises(DataError, match=r"No such file.*encoding="):
        listed[1]
    with pytest.raises(DataError, match=r"No such file or directory$"):
        listed[2]


def test_class_names_in_a_legacy_encoding_need_a_path_or_an_option_to_confirm_it(read):
    text = "x.jpg,Bär\ny.jpg,Ant\n".encode("cp1252")
    with pytest.raises(DataError, match=r"line 1.*encoding="):
        read(text)
    assert read(text, encoding="cp1252") == read(text, classes=["Ant", "Bär"]) == [("x.jpg", 1), ("y.jpg", 0)]
    assert read(text + b"\xe9.jpg,Ant\n") == [("x.jpg", 1), ("y.jpg", 0), ("é.jpg", 0)]


def test_names_that_are_not_utf_8_on_disk_either_are_taken_as_they_are(tmp_path):
    write_files(tmp_path, [os.fsdecode(b"\xe9.jpg")])
    (tmp_path / "list").write_bytes(b"\xe9.jpg 4\n")
    assert List(tmp_path / "list", encoding="utf-8")[0][1] == 4


def test_a_long_list_of_accented_names_keeps_each_one_whole(read):
    assert read("é.jpg 1\nx.jpg 2\n" * 2000) == [("é.jpg", 1), ("x.jpg", 2)] * 2000


@pytest.mark.parametrize("name", ["BMW/1.jpg", "ID3.jpg", "MZ/1.jpg", "OTTO.jpg", "a+AOk-b.jpg"])
def test_a_list_that_starts_like_another_format_is_still_text(read, name):
    assert read(f"{name} 1\nx.jpg 2\n") == [(name, 1), ("x.jpg", 2)]
