"""`python -m benchmarks.list_costs`: the CPU time and memory that opening a long list file takes."""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import in_fresh_process

CLASSES = 1000
# The header, the form of a line and the encoding of each kind of list.
KINDS = {
    "spaces": ("", "{path} {label}\n", "ascii"),
    "csv": ("path,class\n", "{path},n{label:03}\n", "ascii"),
    "quoted": ('"path","label"\r\n', '"{path}",{label}\r\n', "utf-16"),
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
            _write(path, kind, arguments.lines)
            seconds, growth = in_fresh_process(_costs, path, arguments.lines)
            size = path.stat().st_size
        print(
            f"  {kind:8} {size / 1e6:4.0f} MB   {seconds:5.1f} s of CPU   peak growth {growth / 1e9:.2f} GB"
        )


def _path(number):
    return f"train/n{number % CLASSES:08}/{number:07}.jpg"


def _write(path, kind, count):
    """Only the first image exists, since the reader looks for no other."""
    header, form, encoding = KINDS[kind]
    (path.parent / _path(0)).parent.mkdir(parents=True)
    (path.parent / _path(0)).touch()
    with open(path, "w", encoding=encoding, newline="") as file:
        file.write(header)
        file.writelines(form.format(path=_path(number), label=number % CLASSES) for number in range(count))


def _costs(path, count):
    """The CPU's seconds, and how far the peak of resident memory rises above that of the imports."""
    from batchwell.images import List

    peak_before, start = _peak_bytes(), time.process_time()
    listed = List(path)
    seconds, growth = time.process_time() - start, _peak_bytes() - peak_before
    assert np.array_equal(listed.targets, np.arange(count) % CLASSES)
    for number in (*range(0, count, 997), count - 1):
        assert listed.sample_name(number) == str(path.parent / _path(number))
    return seconds, growth


def _peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


if __name__ == "__main__":
    main(None)
