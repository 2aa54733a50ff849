"""Made `pickles-v1.json`: `python -m tests.formats.make_pickles`, with the first release installed."""

import base64
import json
import os
import pickle
import tempfile
import threading
import zlib
from pathlib import Path

import h5py
import numpy as np
import torch

import batchwell
from batchwell import augment as A
from batchwell import events, hdf5, images
from batchwell.lmdb import Records
from testdata.events import write_recording
from testdata.images import encoded, photo
from testdata.lmdb import write_lmdb

FIXTURE = Path(__file__).with_name("pickles-v1.json")
HERE = "/proc/self/cwd"  # pickles hold absolute paths, and this one leads to the folder of whoever reads them
VALUES = np.arange(24, dtype=np.int16).reshape(6, 4)
PIXELS = [photo(8, 8, seed) for seed in range(2)]
EVENTS = {"x": [0, 1, 2, 3], "y": [1, 0, 1, 0], "p": [1, 0, 1, 1], "t": [0, 500, 1500, 1999]}


def write_files():
    with h5py.File("a.h5", "w") as file:
        file["plain"], file["names"] = VALUES, list("abcdef")
        file.create_dataset("packed", data=VALUES, compression="gzip")
        file["table"] = np.array([(1, 2.5)], [("a", "i2"), ("b", "f4")])
        file["keys/one"], file["keys/two"] = VALUES[:2]
        file["keys"].attrs["unit"] = "mm"
    write_recording("events.h5", {name: np.array(column) for name, column in EVENTS.items()})
    write_lmdb("db", {b"0": b"zero", b"1": b"one"}, subdir=False)
    for name, pixels in zip(("ant", "bee"), PIXELS, strict=True):
        os.makedirs(f"photos/{name}")
        Path(f"photos/{name}/0.png").write_bytes(encoded(pixels, "PNG"))
    Path("list.txt").write_text("ant/0.png 5\nbee/0.png 7\n")
    Path("keys.txt").write_text("1 5\n0 7\n")


def public_objects():
    file = hdf5.File(f"{HERE}/a.h5")
    keyed = hdf5.Keyed(f"{HERE}/a.h5", "keys")
    folder = images.Folder(f"{HERE}/photos")
    loader = batchwell.DataLoader(images.Folder(f"{HERE}/photos", transform=np.array), 2)
    list(loader)
    return {
        "SharedList": batchwell.SharedList(["a", torch.tensor([1, 2])]),
        "SharedDict": batchwell.SharedDict({"a": 1, (2, "b"): [3]}),
        "Indexed": batchwell.Indexed(batchwell.SharedList("xy")),
        "Rows of one field": hdf5.Rows(f"{HERE}/a.h5", "plain"),
        "Rows of a tuple": hdf5.Rows([f"{HERE}/a.h5"] * 2, ["packed", "names"], dtype="f4"),
        "Rows of a dict": hdf5.Rows(f"{HERE}/a.h5", {"x": "plain"}),
        "Keyed": keyed,
        "Keys": keyed.keys(),
        "File": file,
        "Group": file["keys"],
        "Dataset": file["packed"],
        "attrs": file["keys"].attrs,
        "views": (file["names"].asstr(), file["plain"].astype("f4"), file["table"].fields("b")),
        "Recording": events.Recording(f"{HERE}/events.h5"),
        "Windows": events.Windows(f"{HERE}/events.h5", 1000, transform=events.VoxelGrid(1, 2, 4, False)),
        "Records": Records(f"{HERE}/db"),
        "Records of a list": Records(f"{HERE}/db", "keys.txt", decode=bytes.upper),
        "Folder": folder,
        "samples": folder.samples,
        "List": images.List("list.txt", root=f"{HERE}/photos", transform=A.CenterCrop(4)),
        "Compose": A.Compose([A.Resize(8), A.RandomHorizontalFlip(1.0), A.Normalize(0.0, 1.0)]),
        "Stats": loader.stats(),
        "BatchInfo": loader.last_batch,
        "errors": (batchwell.DataError("cut"), batchwell.WorkerCrashed("dead", 3), missing_file_error()),
        "functions": (batchwell.rng, images.decode, hdf5.read_waste, hdf5.cache_size),
    }


def missing_file_error():
    try:
        hdf5.File(f"{HERE}/gone.h5")
    except FileNotFoundError as error:
        return error


def as_text(content):
    return base64.b64encode(zlib.compress(content, 9)).decode()


def from_text(text):
    return zlib.decompress(base64.b64decode(text))


def main():
    from batchwell.workers.report import _bounded_pickle

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["BATCHWELL_CACHE"] = tempfile.mkdtemp(dir=folder)
        write_files()
        files = {
            str(path): {
                "content": as_text(path.read_bytes()),
                "inode": path.stat().st_ino,
                "modified_ns": path.stat().st_mtime_ns,
            }
            for path in sorted(Path().rglob("*"))
            if path.is_file()
        }
        pickles = {name: as_text(pickle.dumps(item)) for name, item in public_objects().items()}
        handles = h5py.File(f"{HERE}/a.h5")["plain"], threading.Lock()
        pickles["handles in a report"] = as_text(base64.b64decode(_bounded_pickle(handles)))
    FIXTURE.write_text(json.dumps({"files": files, "pickles": pickles}, indent=1) + "\n")


if __name__ == "__main__":
    main()
