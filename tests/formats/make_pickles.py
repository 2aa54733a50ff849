"""Made `pickles-v1.json`: `python -m tests.formats.make_pickles`, with the first release installed."""

import base64
import io
import json
import os
import pickle
import tempfile
import threading
import zlib
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pytest
import torch

import batchwell
from batchwell import augment as A
from batchwell import events, hdf5, images, integrations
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
    loader = batchwell.DataLoader({0: 5, 1: 6, 3: 7}, 3, on_error="skip")
    with pytest.warns(batchwell.BatchwellWarning):
        list(loader)
    train = A.Compose([A.RandomResizedCrop(4), A.RandAugment(), A.RandAugment(variant="dali")])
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
        "Views": A.Views([train, A.CenterCrop(2)]),
        "Batched": A.Batched([A.RandomHorizontalFlip(1.0), A.Normalize(0.0, 1.0)]),
        "Stats": loader.stats(),
        "BatchInfo": loader.last_batch,
        "errors": (
            batchwell.DataError("cut"),
            batchwell.WorkerCrashed("dead", 3),
            batchwell.WorkerHung("", 4),
        ),
        "a missing file's error": raised_by(lambda: hdf5.File(f"{HERE}/gone.h5")),
        "a worker's error": raised_by(lambda: list(batchwell.DataLoader({1: 5}, num_workers=1))),
        "classes and functions": public_names(),
    }


def loaders():
    plain = batchwell.DataLoader(list(range(6)), 4)
    seeded = batchwell.DataLoader(list(range(6)), 4, shuffle=True, seed=3)
    list(seeded)
    budgeted = batchwell.DataLoader(list(range(6)), shuffle=True, sizes=[1, 2, 3, 1, 2, 3], batch_budget=4)
    return {
        "plain": plain,
        "seeded, after an epoch": seeded,
        "sharded": batchwell.DataLoader(list(range(6)), 2, shuffle=True, shard=(1, 2)),
        "budgeted": budgeted,
        "Mix": batchwell.Mix({"a": plain, "b": seeded}, steps=5),
    }


def next_pass(loader):
    return json.dumps(list(loader), default=torch.Tensor.tolist)


def handles():
    """What a user's dataset may hold, and a failure report pickles by path."""
    with h5py.File("a.h5") as closed_hdf5, open("list.txt") as closed_file:
        pass
    return {
        "hdf5": h5py.File(f"{HERE}/a.h5")["plain"],
        "lmdb": lmdb.open(f"{HERE}/db", subdir=False, readonly=True, lock=False),
        "lock": threading.Lock(),
        "closed": (closed_hdf5, closed_file),
    }


def public_names():
    packages = batchwell, A, events, hdf5, images, integrations, batchwell.lmdb
    return {
        f"{package.__name__}:{name}": getattr(package, name)
        for package in packages
        for name in package.__all__
        if name != "__version__"
    }


def raised_by(call):
    with pytest.raises((KeyError, OSError)) as caught:
        call()
    return caught.value


def names_in(pickled):
    """The classes and functions of ours that a pickle refers to."""
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}:{name}")
            return super().find_class(module, name)

    Noting(io.BytesIO(pickled)).load()
    return {name for name in names if name.startswith("batchwell")}


def all_modules():
    root = Path(batchwell.__file__).parent
    return sorted(f"batchwell.{path.parent.name}.{path.stem}" for path in root.glob("*/[!_]*.py"))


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
            str(path): {"content": as_text(path.read_bytes()), "modified_ns": path.stat().st_mtime_ns}
            for path in sorted(Path().rglob("*"))
            if path.is_file()
        }
        pickles = {name: pickle.dumps(item) for name, item in public_objects().items()}
        pickles["handles in a report"] = base64.b64decode(_bounded_pickle(handles()))
        names = set().union(*map(names_in, pickles.values()))
        pickled_loaders = {name: pickle.dumps(loader) for name, loader in loaders().items()}
    stored = {
        "modules": " ".join(all_modules()),
        "names": sorted(names),
        "files": files,
        "pickles": {name: as_text(content) for name, content in pickles.items()},
        "loaders": {
            name: {"pickle": as_text(content), "next pass": next_pass(pickle.loads(content))}
            for name, content in pickled_loaders.items()
        },
    }
    FIXTURE.write_text(json.dumps(stored, indent=1) + "\n")


if __name__ == "__main__":
    main()
