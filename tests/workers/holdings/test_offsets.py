"""Which handles threads are refused, and by which name."""

import functools
import gzip
import io
import logging
import mmap
import os
import tarfile
import tempfile
import threading
import wave
import weakref
import zipfile

import h5py
import numpy as np
import pytest
from PIL import Image
from torch.utils.data import Subset

from batchwell import augment, hdf5, images, lmdb
from batchwell.workers.holdings.offsets import shared_offset
from testdata.hdf5 import numbers, write
from testdata.images import write_folder
from testdata.lmdb import write_lmdb

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def method(self, sample):
        return sample


class Slotted:
    __slots__ = ("file", "unset")

    def __init__(self, file):
        self.file = file


class ByOffset(Holder):
    def __getitem__(self, index):
        return os.pread(self.file.fileno(), 1, index)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("handles")
    (folder / "a.bin").write_bytes(bytes(64))
    (folder / "a.gz").write_bytes(gzip.compress(bytes(64)))
    with tarfile.open(folder / "a.tar", "w") as archive:
        archive.add(folder / "a.bin")
    with wave.open(str(folder / "a.wav"), "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
    np.savez(folder / "a.npz", x=np.zeros(3))
    write(folder / "a.h5", {"x": numbers(9)})
    write_lmdb(folder / "db", {b"key": b"value"})
    write_folder(folder / "pictures", per_class=1)
    return folder


@pytest.fixture(autouse=True)
def _in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def file(mode="rb", read=0):
    opened = open("a.bin", mode)  # noqa: SIM115
    if read:
        opened.read(read)
    return opened


def mapped(read=0):
    with file() as opened:
        memory = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    memory.read(read)
    return memory


def closure_over(index):
    return lambda sample: index.read()


def local_with(handle):
    local = threading.local()
    local.file = handle
    return local


def closed(handle):
    handle.close()
    return handle


def after_a_read(source):
    source[0]
    return source


REFUSED = {
    "dataset.file": lambda: Holder(file=file()),
    "dataset.text": lambda: Holder(text=file("r")),
    "dataset.both": lambda: Holder(both=file("r+b")),
    "dataset.gz": lambda: Holder(gz=gzip.GzipFile("a.gz")),
    "dataset.tar": lambda: Holder(tar=tarfile.TarFile("a.tar")),
    "dataset.wav": lambda: Holder(wav=wave.Wave_read("a.wav")),
    "dataset.bytes": lambda: Holder(bytes=io.BytesIO(b"12")),
    "dataset.map": lambda: Holder(map=mapped(read=1)),
    "dataset.temporary.file": lambda: Holder(temporary=tempfile.NamedTemporaryFile()),  # noqa: SIM115
    "dataset.picture.fp": lambda: Holder(picture=Image.open("pictures/ant/0.jpg")),
    f"dataset.files[{os.getpid()}]": lambda: Holder(files={os.getpid(): file()}),
    "dataset.dataset.shards[1].file": lambda: Subset(Holder(shards=[None, Slotted(file())]), [0]),
    "dataset.transform.__self__.file": lambda: Holder(transform=Holder(file=file()).method),
    "dataset.transform.keywords['file']": lambda: Holder(transform=functools.partial(print, file=file())),
    "dataset.transform.<closure>.index": lambda: Holder(transform=closure_over(file())),
    "dataset.transform.steps[0].<closure>.index": lambda: images.Folder(
        "pictures", transform=augment.Compose([closure_over(file())])
    ),
    "dataset.shared": lambda: type("Shared", (), {"shared": file()})(),
    "dataset.unguarded": lambda: Holder(unguarded=file(), other=Holder(lock=threading.Lock())),
    "dataset.reader.file": lambda: Holder(reader=ByOffset(file=file(read=1))),
}
ALLOWED = {
    "log": lambda: Holder(log=file("ab"), handler=logging.StreamHandler(io.StringIO())),
    "closed": lambda: Holder(file=closed(file()), tar=closed(tarfile.TarFile("a.tar"))),
    "h5py": lambda: Holder(file=h5py.File("a.h5"), rows=h5py.File("a.h5")["x"]),
    "zip": lambda: Holder(zip=zipfile.ZipFile("a.npz"), arrays=np.load("a.npz")),
    "maps": lambda: Holder(map=mapped(), array=np.memmap("a.bin", mode="r")),
    "pread": lambda: ByOffset(file=file()),
    "local": lambda: Holder(local=local_with(file())),
    "by thread": lambda: Holder(files={threading.get_ident(): [file()]}),
    "by process and thread": lambda: Holder(files={(os.getpid(), threading.get_ident()): file()}),
    "unread bytes": lambda: Holder(samples=[io.BytesIO(b"abc")]),
    "dead proxy": lambda: Holder(proxy=weakref.proxy(Holder())),
    "rows": lambda: after_a_read(hdf5.Rows("a.h5", "x")),
    "stand-in": lambda: Holder(rows=after_a_read(hdf5.File("a.h5")["x"])),
    "records": lambda: lmdb.Records("db"),
    "pictures": lambda: after_a_read(images.Folder("pictures")),
}


@pytest.mark.parametrize("place", REFUSED, ids=lambda place: place.partition("[")[0])
def test_a_handle_with_one_position_is_refused_by_name(place):
    found = shared_offset(REFUSED[place]())
    assert (found.place, found.lock) == (place, None)


def test_a_lock_on_the_way_to_a_handle_is_named():
    assert shared_offset(Holder(files=[file()], lock=threading.Lock())).lock == "dataset.lock"
    assert shared_offset(Holder(reader=Holder(file=file()), lock=threading.RLock())).lock == "dataset.lock"


def test_fsspecs_own_lock_guards_nothing():
    fsspec = pytest.importorskip("fsspec")
    assert (
        shared_offset(Holder(fs=fsspec.filesystem("tar", fo="a.tar", skip_instance_cache=True))).lock is None
    )


@pytest.mark.parametrize("case", ALLOWED)
def test_what_threads_can_share_is_not_refused(case):
    assert shared_offset(ALLOWED[case]()) is None
