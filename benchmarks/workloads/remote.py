"""The photographs as a list of URLs, from a server on loopback that waits 30 ms before each reply."""

import atexit
import http.client
import multiprocessing
import threading
from functools import partial

import torch

from benchmarks.peers import batchwell_loader, contender, torch_loader
from benchmarks.workload import Workload
from benchmarks.workloads import images
from testdata.servers import FileServer

DELAY = 0.03
PASSES = 32


def serve(root):
    """The URL of a new server for this folder. It is a child process, so its CPU time is counted."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run():
        sender.send(FileServer(root, DELAY).url)
        threading.Event().wait()

    server = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    server.start()
    atexit.register(server.kill)
    return receiver.recv()


def link_photos(folder):
    """Each sample has a name of its own, or the loader would fetch a picture once for several."""
    paths, lines = images.photo_paths(), []
    for number, path in enumerate(paths * PASSES):
        (folder / f"{number}.jpg").unlink(missing_ok=True)
        (folder / f"{number}.jpg").symlink_to(path)
        lines.append(f"{number}.jpg\t{number % len(paths)}\n")
    (folder / "list.txt").write_text("".join(lines))


def our_photos(is_remote, folder):
    from batchwell import augment
    from batchwell.images import List

    transform = augment.Compose(images.our_steps(rand_augment=False))
    return List(folder / "list.txt", serve(folder) if is_remote else folder, transform)


class TorchvisionUrls(images.TorchvisionPhotos):
    """Each worker keeps one connection open."""

    def __init__(self, folder):
        super().__init__(False, folder)
        self.server = serve(folder).removeprefix("http://")
        self.connection = None

    def __len__(self):
        return len(self.paths) * PASSES

    def __getitem__(self, index):
        from torchvision.io import decode_jpeg

        self.connection = self.connection or http.client.HTTPConnection(self.server)
        self.connection.request("GET", f"/{index}.jpg")
        data = torch.frombuffer(bytearray(self.connection.getresponse().read()), dtype=torch.uint8)
        return self.transform(decode_jpeg(data, "RGB")), index % len(self.paths)


def _ours(is_remote):
    return contender(partial(our_photos, is_remote), images.BATCH, batchwell_loader, 2, seed=0)


WORKLOADS = [
    Workload(
        "remote-files",
        images.BATCH,
        0.7,
        {
            "batchwell/2 workers": _ours(is_remote=True),
            "local/2 workers": _ours(is_remote=False),
            "torch/32 workers": contender(TorchvisionUrls, images.BATCH, torch_loader, 32, prefetch_factor=1),
        },
        against="local",
        prepare=link_photos,
        missing=images.missing_photos,
        fingerprint=images.picture_statistics,
        checked_batches=9,
        tolerance=0.08,
        seconds=3.0,
        whole_epochs=True,
    )
]
