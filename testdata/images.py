"""Pictures, and folders and lists of them."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from testdata import third_party

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photo(height=96, width=128, seed=0):
    """RGB with detail at every scale, as a photograph has, and no symmetry."""
    generator = np.random.default_rng(seed)
    total = np.zeros((height, width, 3))
    for cells in (3, 9, 27, 81):
        noise = generator.integers(0, 256, (cells, cells, 3), np.uint8)
        total += (np.asarray(Image.fromarray(noise).resize((width, height))) - 127.5) / cells**0.45
    return (total + 120).clip(12, 235).astype(np.uint8)


def encoded(pixels, format="JPEG", mode=None, orientation=None, **options):
    image = Image.fromarray(pixels)
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    (image.convert(mode) if mode else image).save(file, format, **options)
    return file.getvalue()


def deep_png(pixels, claimed_size=None):
    """A 16-bit PNG of 1 to 4 channels, which Pillow cannot write."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBB3x", *(claimed_size or (width, height)), 16, (0, 4, 2, 6)[channels - 1])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def write_files(root, names, size=(24, 32)):
    """A different picture under each relative name. All are JPEGs, whatever they are called."""
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(photo(*size, seed)))
    return root


def write_folder(root, classes=("ant", "bee", "cat"), per_class=4, size=(48, 64)):
    return write_files(
        root, [f"{name}/{number}.jpg" for name in classes for number in range(per_class)], size
    )


def real_photos():
    """The paths of the third-party photographs, or an empty list where they are not at hand."""
    folder = third_party("photos")
    return sorted(folder.iterdir()) if folder else []
