"""`python -m benchmarks.list_costs`: the CPU time and memory that opening a long list file takes."""

import argparse
import resource
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import in_fresh_process

CLASSES = 1000


@dataclass(frozen=True)
class Kind:
    """A way to write a list: `path` and `line` are formats."""

    line: str = "{path} {label}\n"
    path: str = "train/n{label:08}/{number:07}.jpg"
    header: str = ""
    encoding: str = "ascii"


KINDS = {
    "plain": Kind(),
    "spaces": Kind(path="train/n{label:06}/a {number:07}.jpg"),
    "classes": Kind("{path},n{label:03}\n", header="path,class\n"),
    "floats": Kind("{path}\t{label}.{number:07}\n"),
    "utf-16": Kind('"{path}",{label}\r\n', header='"path","label"\r\n', encoding="utf-16"),
}


def main(argv=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"{', '.join(KINDS)}; default: all")
    parser.add_argument("--lines", type=int, default=5_000_000)
    arguments = parser.parse_args(argv)
    print(f"images.List of {arguments.lines:,} lines; the target for 5 million is 10 s and 0.5 GB")
    for kind in arguments.kinds or KINDS:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "list"
            _write(path, KINDS[kind], arguments.lines)
            seconds, growth = in_fresh_process(_costs, path, KINDS[kind], arguments.lines)
            size = path.stat().st_size
        print(
            f"  {kind:8} {size / 1e6:4.0f} MB   {seconds:5.1f} s of CPU   peak growth {growth / 1e9:.2f} GB"
        )


def _path(kind, number):
    return kind.path.format(number=number, label=number % CLASSES)


def _write(path, kind, count):
    """Only the first image exists, since the reader looks for no other."""
    first = path.parent / _path(kind, 0)
    first.parent.mkdir(parents=True)
    first.touch()
    with open(path, "w", encoding=kind.encoding, newline="") as file:
        file.write(kind.header)
        for number in range(count):
            file.write(kind.line.format(path=_path(kind, number), label=number % CLASSES, number=number))


def _costs(path, kind, count):
    """The CPU's seconds, and how far the peak of resident memory rises above that of the imports."""
    from batchwell.images import List

    peak_before, start = _peak_bytes(), time.process_time()
    listed = List(path)
    seconds, growth = time.process_time() - start, _peak_bytes() - peak_before
    assert np.array_equal(listed.targets.astype(int), np.arange(count) % CLASSES)
    for number in (*range(0, count, 997), count - 1):
        assert listed.sample_name(number) == str(path.parent / _path(kind, number))
    return seconds, growth


def _peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


if __name__ == "__main__":
    main(None)
