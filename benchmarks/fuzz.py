"""`make fuzz`: damaged input to each parser of ours must give data or a clear error, quickly.

Each case runs under a cap on time and on memory. Cases are seeded, so a failure's number repeats it.
"""

import argparse
import contextlib
import copy
import io
import os
import random
import resource
import signal
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import batchwell
from batchwell import augment
from batchwell.cli.main import main as command
from testdata.hdf5 import write as write_hdf5
from testdata.lmdb import write_lmdb
from testdata.shards import write_tar

MOST_CPU_SECONDS = 5
MOST_BYTES = 2 << 30  # of address space, above that of the imports
_MOST_SAMPLES = 64
_CLEAR_ERRORS = (batchwell.DataError, ValueError)
_ODD_BYTES = [b"\0", b"\xff", b"\x7f", b"\x80", b"7", b"9", b"-", b" ", b"\n", b'"', b",", b"\t", b"/"]
_ODD_VALUES = [
    None,
    -1,
    0,
    1,
    2**40,
    2**70,
    0.5,
    float("nan"),
    "",
    "x",
    b"x",
    [],
    [[5, 1]],
    [0] * 9,
    {},
    True,
]


def damaged(data, draws):
    """With a few bytes changed, repeated or cut off. Changes aim at what is not padding."""
    data = bytearray(data)
    filled = np.flatnonzero(np.frombuffer(bytes(data), np.uint8)).tolist()
    for _ in range(draws.choice([1, 1, 2, 4, 16])):
        at = draws.choice(filled) + draws.choice([0, 0, 1, 2])
        length = draws.choice([1, 1, 1, 2, 4, 8])
        data[at : at + length] = draws.choice([draws.randbytes(length), draws.choice(_ODD_BYTES) * length])
    at = draws.randrange(len(data))
    return bytes(draws.choice([data] * 8 + [data[:at], data[:at] + data[at // 2 :]]))


def with_checksums_mended(shard):
    """Or nearly every change to a header would stop at its checksum."""
    blocks = [bytearray(shard[at : at + 512]) for at in range(0, len(shard), 512)]
    for block in blocks:
        if block[257:262] == b"ustar":
            block[148:156] = b" " * 8
            block[148:156] = b"%06o\0 " % sum(block)
    return b"".join(blocks)


def read_some(dataset):
    for index in range(min(len(dataset), _MOST_SAMPLES)):
        with contextlib.suppress(*_CLEAR_ERRORS):
            dataset[index]


def replace(path, data):
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    os.utime(path, (0, 0))  # or a file this new is waited for
    return path


def jpeg(**options):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
    exif, stream = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(stream, "JPEG", exif=exif, **options)
    return stream.getvalue()


def shard_at(path):
    names = ["a", "folder/b", "long" * 40, "ü"]
    write_tar(path, {f"{name}.{ending}": b"12" for name in names for ending in ("cls", "json", "txt")})
    return replace(path, path.read_bytes())


# Each of these writes its files, and gives a function that tries one case.


def tar_shards(folder):
    whole = shard_at(folder / "a.tar").read_bytes()

    def case(draws):
        path = replace(folder / f"{draws.random()}.tar", with_checksums_mended(damaged(whole, draws)))
        read_some(batchwell.tar.Samples(path))

    return case


def tar_indexes(folder):
    shard, index = shard_at(folder / "a.tar"), folder / "a.index"
    with contextlib.redirect_stdout(io.StringIO()):
        command(["index", str(shard), "-o", str(index)])
    whole = index.read_bytes()
    return lambda draws: read_some(batchwell.tar.Samples(shard, index=replace(index, damaged(whole, draws))))


def cached_indexes(folder):
    """They are disposable, so here even an error is a failure."""
    values = np.arange(400).reshape(40, 10)
    path = write_hdf5(folder / "a.h5", {f"{n}": row for n, row in enumerate(values)}, compression="gzip")
    shard = shard_at(folder / "a.tar")
    os.utime(path, (0, 0))

    def read_all():
        return [
            [repr(sample) for sample in each]
            for each in (batchwell.hdf5.Keyed(path), batchwell.tar.Samples(shard))
        ]

    expected = read_all()
    indexes = {each: each.read_bytes() for each in (folder / "cache").rglob("*") if each.is_file()}
    indexes = {each: whole for each, whole in indexes.items() if any(whole)}

    def case(draws):
        for each, whole in indexes.items():
            each.write_bytes(damaged(whole, draws))
        try:
            assert read_all() == expected
        except _CLEAR_ERRORS as error:
            raise AssertionError("a damaged index was not made anew") from error

    assert indexes
    return case


def list_files(folder):
    (folder / "a b.jpg").write_bytes(jpeg())
    (folder / "ü.jpg").write_bytes(jpeg())
    texts = [
        "a b.jpg 1\nü.jpg 2\n" * 4,
        'path,label\r\n"a b.jpg",cat\r\nü.jpg,dog\r\n',
        "ü.jpg\t0.5\t1\n" * 3,
    ]
    wholes = [text.encode(encoding) for text in texts for encoding in ("utf-8", "utf-16", "cp1252")]
    listing = folder / "list.txt"
    return lambda draws: read_some(
        batchwell.images.List(replace(listing, damaged(draws.choice(wholes), draws)))
    )


def lmdb_pages(folder):
    records = {b"%08d" % number: b"v" * (5000 if number % 100 == 0 else 3) for number in range(400)}
    write_lmdb(folder / "db", records, subdir=False)
    whole = (folder / "db").read_bytes().replace(b"v", b"\0")  # so that changes aim at the structure

    def case(draws):
        path = replace(folder / f"{draws.random()}.mdb", damaged(whole, draws))
        try:
            read_some(batchwell.lmdb.Records(path))
        finally:
            path.unlink()

    return case


def jpeg_structure(folder):
    from batchwell.images import baseline

    wholes = [jpeg(), jpeg(progressive=True), jpeg(subsampling=0, restart_marker_blocks=2)]
    crop = augment.Compose([augment.RandomResizedCrop(8)])

    def case(draws):
        whole = draws.choice(wholes)
        head = draws.choice([700, len(whole)])  # the segments before the scan, or all
        data = damaged(whole[:head], draws) + whole[head:]
        baseline.is_whole_baseline(data)
        crop(data)

    crop(wholes[0])
    return case


def npy_headers(folder):
    np.save(folder / "a.npy", np.zeros((5, 3), ">f4"))
    whole = (folder / "a.npy").read_bytes()
    return lambda draws: read_some(batchwell.arrays.Rows(replace(folder / "a.npy", damaged(whole, draws))))


def saved_state(folder):
    budget = {"sizes": range(1, 41), "batch_budget": 99, "shuffle": True}
    kinds = [{"shuffle": True, "seed": 0}, {"shuffle": True}, {"shuffle": "blocks"}, {"repeats": 2}, budget]

    def case(draws):
        options = draws.choice(kinds)
        loader = batchwell.DataLoader(range(40), 4, **options)
        next(iter(loader))
        resumed = batchwell.DataLoader(range(40), 4, **options)
        resumed.load_state_dict(_with_an_odd_value(loader.state_dict(), draws))
        assert all(0 <= index < 40 for batch in resumed for index in batch.tolist())

    return case


def _with_an_odd_value(state, draws):
    if isinstance(state, str) and state and draws.random() < 0.8:
        return damaged(state.encode(), draws).decode("latin-1")
    if not isinstance(state, dict | list | tuple) or not state or draws.random() < 0.1:
        return draws.choice(_ODD_VALUES)
    changed = copy.copy(state) if isinstance(state, dict) else list(state)
    key = draws.choice(list(state) if isinstance(state, dict) else range(len(state)))
    if draws.random() < 0.1:
        del changed[key]
    else:
        changed[key] = _with_an_odd_value(state[key], draws)
    return changed


TARGETS = [
    tar_shards,
    tar_indexes,
    cached_indexes,
    list_files,
    lmdb_pages,
    jpeg_structure,
    npy_headers,
    saved_state,
]


def fuzz(target, numbers):
    """Whether all cases passed. They run in a child, which a crash or a cap may end."""
    with tempfile.TemporaryDirectory() as name:
        if (pid := os.fork()) == 0:
            try:
                os._exit(_run_cases(target, Path(name), numbers))
            finally:
                traceback.print_exc()
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code < 0:
            print(f"{target.__name__}: case {Path(name, 'case').read_text()}: {signal.Signals(-code).name}")
    return code == 0


def _run_cases(target, folder, numbers):
    warnings.simplefilter("ignore")
    os.environ["BATCHWELL_CACHE"] = str(folder / "cache")
    case, failures, accepted = target(folder), set(), 0
    most = psutil.Process().memory_info().vms + MOST_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    for number in numbers:
        (folder / "case").write_text(str(number))
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)  # whose signal ends the process
        try:
            with contextlib.suppress(*_CLEAR_ERRORS):
                case(random.Random(number))
                accepted += 1
        except Exception as error:
            where = str(traceback.extract_tb(error.__traceback__)[-1])
            if where not in failures:
                print(f"{target.__name__}: case {number}:\n{traceback.format_exc(-3)}", flush=True)
            failures.add(where)
    print(f"{target.__name__}: {accepted:,} of {len(numbers):,} cases got past the first checks", flush=True)
    return int(bool(failures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=", ".join(each.__name__ for each in TARGETS))
    parser.add_argument("--cases", type=int, default=5000, help="for each target")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    arguments = parser.parse_args()
    chosen = [each for each in TARGETS if each.__name__ in (arguments.targets or [each.__name__])]
    numbers = range(arguments.first, arguments.first + arguments.cases)
    failed = [target.__name__ for target in chosen if not fuzz(target, numbers)]
    print(f"{len(numbers):,} cases for each of {len(chosen)} targets. Failed: {', '.join(failed) or 'none'}")
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
