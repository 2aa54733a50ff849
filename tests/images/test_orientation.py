"""A picture is turned wherever Pillow's `exif_transpose` finds its orientation."""

import io
import struct
import zlib

import numpy as np
import PIL
import pytest
from PIL import Image, ImageOps, TiffImagePlugin

from batchwell import augment
from batchwell.images import decode
from testdata.images import encoded, photo

PHOTO = photo(61, 83)
JPEG, PNG = encoded(PHOTO), encoded(PHOTO, "PNG")
PILLOW_READS_ALL_XMP = int(PIL.__version__.split(".")[0]) >= 12


def exif(value, kind=3, layout="H", order=">", count=1, gap=0):
    """A block whose one entry is the orientation, `gap` bytes further in than usual."""
    values = struct.pack(order + layout, *np.atleast_1d(value).tolist())
    field = values.ljust(4, b"\0") if len(values) <= 4 else struct.pack(order + "I", 26 + gap)
    header = {">": b"MM", "<": b"II"}[order] + struct.pack(order + "HI", 42, 8 + gap)
    return (
        header + bytes(gap) + struct.pack(order + "HHHI", 1, 0x0112, kind, count) + field + bytes(4) + values
    )


def xmp(value):
    return b'<x:xmpmeta><rdf:Description tiff:Orientation="%d"/></x:xmpmeta>' % value


def xmp_element(value):
    return b"<x:xmpmeta><tiff:Orientation>%d</tiff:Orientation></x:xmpmeta>" % value


def jpeg_with(*blocks, packet=None, data=JPEG):
    segments = [b"Exif\0\0" + block for block in blocks]
    if packet:
        segments.insert(0, b"http://ns.adobe.com/xap/1.0/\0" + packet)
    marked = (b"\xff\xe1" + struct.pack(">H", len(segment) + 2) + segment for segment in segments)
    return data[:2] + b"".join(marked) + data[2:]


def png_with(chunk, before=b"IDAT"):
    at = PNG.index(before) - 4
    return (
        PNG[:at] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + PNG[at:]
    )


def raw_profile(value):
    block = b"Exif\0\0" + exif(value)
    return b"\nexif\n%8d\n%s\n" % (len(block), block.hex("\n", -12).encode())


def tiff_with(packet, kind, **options):
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.tagtype[700] = kind
    tags[700] = packet
    return encoded(PHOTO, "TIFF", tiffinfo=tags, **options)


ODD_JPEG = JPEG.replace(b"\xff\xdb", b"junk\xff\xdb", 1)  # which Pillow decodes in simplejpeg's place
PLACES = {
    "jpeg, little-endian": lambda n: jpeg_with(exif(n, order="<")),
    "jpeg, long": lambda n: jpeg_with(exif(n, 4, "I")),
    "jpeg, signed long": lambda n: jpeg_with(exif(n, 9, "i")),
    "jpeg, float": lambda n: jpeg_with(exif(n, 11, "f")),
    "jpeg, fraction": lambda n: jpeg_with(exif([2 * n, 2], 5, "II")),
    "jpeg, three values": lambda n: jpeg_with(exif([n, 1, 1], 3, "3H", count=3)),
    "jpeg, doubled prefix": lambda n: jpeg_with(b"Exif\0\0" + exif(n)),
    "jpeg, two segments": lambda n: jpeg_with(exif(n, gap=99)[:50], exif(n, gap=99)[50:]),
    "jpeg, xmp": lambda n: jpeg_with(packet=xmp(n)),
    "jpeg, xmp element": lambda n: jpeg_with(packet=xmp_element(n)),
    "jpeg, xmp beside other exif": lambda n: jpeg_with(Image.Exif().tobytes()[6:], packet=xmp(n)),
    "jpeg, exif against xmp": lambda n: jpeg_with(exif(n), packet=xmp(3)),
    "odd jpeg": lambda n: jpeg_with(exif(n), data=ODD_JPEG),
    "odd jpeg, xmp": lambda n: jpeg_with(packet=xmp(n), data=ODD_JPEG),
    "png, after the pixels": lambda n: png_with(b"eXIf" + exif(n), b"IEND"),
    "png, text": lambda n: png_with(b"tEXtRaw profile type exif\0" + raw_profile(n)),
    "png, compressed text after the pixels": lambda n: png_with(
        b"zTXtRaw profile type exif\0\0" + zlib.compress(raw_profile(n)), b"IEND"
    ),
    "png, xmp": lambda n: png_with(b"iTXtXML:com.adobe.xmp" + bytes(5) + xmp(n)),
    "png, xmp as plain text": lambda n: png_with(b"tEXtXML:com.adobe.xmp\0" + xmp_element(n)),
    "webp, xmp": lambda n: encoded(PHOTO, "WEBP", lossless=True, xmp=xmp(n)),
    "tiff, xmp": lambda n: tiff_with(xmp(n), 1),
    "tiff, xmp of undefined type": lambda n: tiff_with(xmp(n), 7),
    "compressed tiff, xmp": lambda n: tiff_with(xmp(n), 1, compression="tiff_lzw"),
}


def turned(stored, orientation):
    image = Image.fromarray(stored)
    image.getexif()[0x0112] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.filterwarnings("ignore:Metadata Warning")  # Pillow's, about three values
@pytest.mark.parametrize("place", PLACES)
def test_the_orientation_is_found_in_every_place(place):
    stored = decode(JPEG) if "jpeg" in place else PHOTO
    for orientation in range(1, 9):
        data, upright = PLACES[place](orientation), turned(stored, orientation)
        if PILLOW_READS_ALL_XMP:
            assert np.array_equal(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), upright)
        assert np.array_equal(decode(data), upright)
        assert np.array_equal(decode(data, "unchanged"), upright)
        assert np.array_equal(augment.CenterCrop(upright.shape[:2])(data), upright)
        assert np.array_equal(decode(data, exif_orientation=False), stored)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_unless_turned_off(format, orientation):
    stored, data = decode(encoded(PHOTO, format)), encoded(PHOTO, format, orientation=orientation)
    assert np.array_equal(decode(data), turned(stored, orientation))
    assert np.array_equal(decode(data, exif_orientation=False), stored)


@pytest.mark.parametrize(
    "block", [b"", b"II*\0\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\xff\xff", exif([6, 0], 5, "II")]
)
def test_a_broken_exif_block_means_upright(block):
    assert np.array_equal(decode(jpeg_with(block)), decode(JPEG))


def test_a_broken_text_chunk_means_upright():
    assert np.array_equal(decode(png_with(b"tEXtRaw profile type exif\0\nexif\n9\nnot hex")), PHOTO)
