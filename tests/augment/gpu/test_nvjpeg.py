"""The binding against the header and the library in NVIDIA's wheel."""

import ctypes
import re
import sys
from pathlib import Path

import pytest
import torch

from batchwell.augment.gpu import nvjpeg

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def header():
    found = [path for folder in sys.path for path in Path(folder).glob("nvidia/*/include/nvjpeg.h")]
    if not found:
        pytest.skip("needs nvJPEG's wheel")
    return re.sub(r"//.*?$|/\*.*?\*/", "", found[0].read_text(), flags=re.DOTALL | re.MULTILINE)


def parameters_of(header, function):
    (listed,) = re.findall(rf"nvjpegStatus_t\s+NVJPEGAPI\s+{function}\s*\((.*?)\)", header, re.DOTALL)
    return [re.fullmatch(r"\s*(.*?)\s*(\w+)\s*", each, re.DOTALL).groups() for each in listed.split(",")]


def as_ctypes(header, kind):
    is_handle = kind == "cudaStream_t" or re.search(rf"typedef struct \w+\s*\*\s*{re.escape(kind)};", header)
    if "*" in kind or is_handle:
        return ctypes.c_void_p
    if re.search(rf"typedef enum[^;]*}}\s*{kind};", header):
        return ctypes.c_int
    return {"int": ctypes.c_int, "unsigned int": ctypes.c_uint, "size_t": ctypes.c_size_t}[kind]


@pytest.mark.parametrize("function", nvjpeg.PROTOTYPES)
def test_each_prototype_is_the_headers(header, function):
    ours = [ctypes.c_void_p if hasattr(kind, "contents") else kind for kind in nvjpeg.PROTOTYPES[function]]
    assert ours == [as_ctypes(header, kind) for kind, _ in parameters_of(header, function)]


@pytest.mark.parametrize(
    ("function", "names"),
    [
        ("nvjpegDecodeParamsSetROI", "decode_params offset_x offset_y roi_width roi_height"),
        ("nvjpegJpegStreamParseHeader", "handle data length jpeg_stream"),
        ("nvjpegDecodeBatchedSupportedEx", "handle jpeg_stream decode_params is_supported"),
        ("nvjpegDecodeBatchedInitialize", "handle jpeg_handle batch_size max_cpu_threads output_format"),
        ("nvjpegDecodeBatchedEx", "handle jpeg_handle data lengths destinations decode_params stream"),
    ],
)
def test_arguments_come_in_the_order_that_the_stand_in_takes_them(header, function, names):
    assert [name for _, name in parameters_of(header, function)] == names.split()


def test_constants_and_the_image_structure_are_the_headers(header):
    values = {name: int(value) for name, value in re.findall(r"NVJPEG_(\w+)\s*=\s*(\d+)", header)}
    assert (values["BACKEND_HARDWARE"], values["OUTPUT_RGBI"]) == (
        nvjpeg.BACKEND_HARDWARE,
        nvjpeg.OUTPUT_RGBI,
    )
    assert all(values[f"STATUS_{status.name}"] == status for status in nvjpeg.Status)
    fields = "".join(re.search(r"{([^{]*)}\s*nvjpegImage_t;", header)[1].split())
    assert fields == "unsignedchar*channel[NVJPEG_MAX_COMPONENT];size_tpitch[NVJPEG_MAX_COMPONENT];"
    assert "#define NVJPEG_MAX_COMPONENT 4" in header
    assert nvjpeg.IMAGE.names == ("channel", "pitch") and nvjpeg.IMAGE.itemsize == 64


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the other tests call it")
def test_the_real_library_has_every_function_and_answers_with_a_status(header):
    assert set(nvjpeg.library()) == set(nvjpeg.PROTOTYPES)
    with pytest.raises(nvjpeg.NvjpegError, match=r"nvjpegCreateEx failed with [A-Z]"):
        nvjpeg.Decoder()
