"""`python -m benchmarks.image_costs`: where an image's time goes, and what ten million entries cost."""

import argparse
import io
import itertools
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch

from benchmarks.harness import in_fresh_process
from benchmarks.workloads.images import MEAN, STD, missing_photos, our_photos, our_steps, photo_paths


def main(argv=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="stages, libjpeg, memory; default: all")
    parser.add_argument("--entries", type=int, default=10_000_000)
    arguments = parser.parse_args(argv)
    if "stages" in (arguments.parts or ["stages"]):
        if reason := missing_photos():
            print(f"stages: skipped, {reason}")
        else:
            print("milliseconds of CPU per photograph, on one core")
            for stage, milliseconds in in_fresh_process(stage_times).items():
                print(f"  {stage:48} {milliseconds:6.3f}")
    if "libjpeg" in (arguments.parts or ["libjpeg"]):
        print_libjpeg_gain()
    if "memory" in (arguments.parts or ["memory"]):
        print_memory(arguments.entries)


def stage_times():
    import simplejpeg
    from PIL import Image

    from batchwell import augment as A
    from batchwell.augment.cpu.execution import final_planes
    from batchwell.augment.cpu.normalization import write_normalized
    from batchwell.augment.cpu.resampling import resized
    from batchwell.augment.picture import as_picture, cropped, pixels_of, planes_of
    from batchwell.augment.plan import Plan, Scale
    from batchwell.base.scope import WHOLE_BATCH, BatchScope
    from batchwell.base.source import BatchRequest
    from batchwell.images.decoding import read_file

    torch.set_num_threads(1)
    paths = photo_paths()
    files, known = ([read_file(path) for path in paths] for _ in range(2))
    for data in known:
        data.cell = np.array([data.version], np.uint32)
    slot = np.zeros((len(paths), 3, 224, 224), np.float32)
    rows = itertools.cycle(slot)
    normalize, rand_augment = A.Normalize(MEAN, STD), A.RandAugment(2, 9)
    cursor = [WHOLE_BATCH]
    with BatchScope((0,), range(len(paths)), cursor) as scope, tempfile.TemporaryDirectory() as folder:
        boxes = [A.RandomResizedCrop(224)._draw(*as_picture(data).shape[:2]) for data in files]
        first, later = (
            [cropped(as_picture(data), box) for data, box in zip(each, boxes, strict=True)]
            for each in (files, known)
        )
        crops = [pixels_of(part) for part in first]
        small = [resized(crop, Scale((224, 224), "bilinear")) for crop in crops]
        output = normalize._extend(Plan.of(small[0])).output
        dataset = our_photos(Path(folder), our_steps(False))
        augmented = our_photos(Path(folder), our_steps(True))
        request = BatchRequest(np.arange(len(paths)), lambda shape, dtype: slot, cursor)
        opened = [Plan.of(data) for data in files]

        def plan_all(steps):
            return [steps._extend(opened[row]) for row, _ in request.samples()]

        stages = {
            "read the file": (read_file, paths),
            "read the header": (as_picture, files),
            "draw and plan, images": (plan_all, [dataset.transform]),
            "draw and plan, images-ra": (plan_all, [augmented.transform]),
            "decode the crop, first time (check to the end)": (
                lambda part: pixels_of(part, borrow=True),
                first,
            ),
            "decode the crop, later": (lambda part: pixels_of(part, borrow=True), later),
            "resize": (lambda crop: resized(crop, Scale((224, 224), "bilinear")), crops),
            "RandAugment(2, 9)": (lambda image: final_planes(rand_augment._extend(Plan.of(image))), small),
            "normalize into the batch": (
                lambda image: write_normalized(planes_of(image), output, next(rows)),
                small,
            ),
            "all of images, later": (dataset.read_batch, [request]),
            "all of images-ra, later": (augmented.read_batch, [request]),
            # Grey at one eighth of the size leaves little but the Huffman decoding.
            "floor: entropy decoding of the whole file": (
                lambda data: simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1),
                files,
            ),
            "for comparison: Pillow's decoding": (lambda data: Image.open(io.BytesIO(data)).load(), files),
            "for comparison: Pillow's resize": (
                lambda image: image.resize((224, 224), Image.Resampling.BILINEAR),
                [Image.fromarray(crop) for crop in crops],
            ),
        }
        seconds = {name: [] for name in stages}
        for _, name in itertools.product(range(5), stages):  # in turns, so that a slow spell strikes all
            scope.rewind()
            seconds[name].append(_cpu_seconds(*stages[name]))
        return {name: min(rounds) / len(paths) * 1e3 for name, rounds in seconds.items()}


def print_libjpeg_gain():
    if reason := missing_photos():
        print(f"libjpeg: skipped, {reason}")
        return
    print("milliseconds of CPU per photograph from file to batch, on one core")
    print(f"  {'':24} {'crop by libjpeg':>16} {'whole by simplejpeg':>20} {'gain':>6}")
    for case, (part, whole) in in_fresh_process(libjpeg_times).items():
        print(f"  {case:24} {part:16.3f} {whole:20.3f} {whole / part:5.2f}x")


def libjpeg_times(rounds=7):
    """The training transform, decoding only the crop and decoding everything. The two take turns."""
    from batchwell.base.scope import WHOLE_BATCH, BatchScope
    from batchwell.base.source import BatchRequest
    from batchwell.images import jpeg

    torch.set_num_threads(1)
    count = len(photo_paths())
    slot = np.zeros((count, 3, 224, 224), np.float32)
    request = BatchRequest(np.arange(count), lambda shape, dtype: slot)
    ways = [jpeg.pillows_libjpeg(), None]
    times = np.zeros((rounds, 2, len(ways)))
    with tempfile.TemporaryDirectory() as folder:
        for turn, (way, libjpeg) in itertools.product(range(rounds), enumerate(ways)):
            dataset = our_photos(Path(folder), our_steps(False))  # no file is known to be sound yet
            with mock.patch.object(jpeg, "pillows_libjpeg", lambda libjpeg=libjpeg: libjpeg):
                for epoch in range(2):
                    with BatchScope((turn, epoch), range(count), [WHOLE_BATCH]):
                        times[turn, epoch, way] = _cpu_seconds(dataset.read_batch, [request])
    first, later = (np.median(times, axis=0) / count * 1e3).tolist()
    return {"first epoch": first, "later epochs": later}


def _cpu_seconds(function, inputs):
    start = time.process_time()
    for each in inputs:
        function(each)
    return time.process_time() - start


def print_memory(entries):
    print("private MiB of one worker: after its first batch, and after reading all over the index")
    for kind in ("List", "Records", "Folder"):
        # A real file for each entry would exhaust the inodes of many disks. Folder's index is List's.
        largest = entries // 50 if kind == "Folder" else entries
        for count in (largest // 10, largest):
            with tempfile.TemporaryDirectory() as folder:
                in_fresh_process(_write, kind, Path(folder), count)
                seconds, growth = in_fresh_process(_worker_memory, kind, Path(folder))
            figures = "   ".join(
                f"{method} {start:6.1f} to {end:6.1f}" for method, (start, end) in growth.items()
            )
            print(f"  {kind:8} {count:11,} entries, indexed in {seconds:5.1f} s   {figures}", flush=True)


def _write(kind, folder, count):
    from testdata.images import encoded, photo, write_files
    from testdata.lmdb import write_lmdb

    if kind == "Records":
        write_lmdb(folder / "db", ((b"%09d" % number, b"value") for number in range(count)))
    elif kind == "List":
        names = [f"train/n{number:08}/n{number:08}_10026.JPEG" for number in range(1000)]
        write_files(folder, names, (8, 8))
        with open(folder / "list.txt", "w") as file:
            file.writelines(f"{names[number % 1000]} {number % 1000}\n" for number in range(count))
    else:
        for label in range(100):
            (folder / f"n{label}").mkdir()
            (folder / f"n{label}/0.jpg").write_bytes(encoded(photo(8, 8)))
            for number in range(1, count // 100):
                os.link(folder / f"n{label}/0.jpg", folder / f"n{label}/{number}.jpg")


def _worker_memory(kind, folder):
    import batchwell

    source = {
        "Records": lambda: batchwell.lmdb.Records(folder / "db", decode=len),
        "List": lambda: batchwell.images.List(folder / "list.txt"),
        "Folder": lambda: batchwell.images.Folder(folder),
    }
    start = time.perf_counter()
    dataset = source[kind]()
    seconds = time.perf_counter() - start
    # Close enough together to touch every page of every array of the index.
    spread = range(0, len(dataset), max(1, min(250, len(dataset) // 4000)))
    growth = {}
    for method in ("fork", "spawn"):
        options = {"multiprocessing_context": method, "collate_fn": _private_mebibytes}
        with batchwell.DataLoader(dataset, 500, sampler=spread, num_workers=1, **options) as loader:
            readings = list(loader)
        growth[method] = readings[0], readings[-1]
    return seconds, growth


def _private_mebibytes(samples):
    return psutil.Process().memory_full_info().uss / 2**20


if __name__ == "__main__":
    main(None)
