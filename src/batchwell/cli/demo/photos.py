"""The demo's races on photographs: from a folder, and from a slow server on this machine."""

from __future__ import annotations

import contextlib
import functools
import http.client
import http.server
import multiprocessing
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data

import batchwell
from batchwell.cli.demo.race import Entrant, race
from batchwell.libraries.extras import require

_CROPS, _FILES = 128, 4096
_WIDTH, _HEIGHT = 500, 375  # as is usual in ImageNet
_DELAY = 0.03
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class TorchvisionPhotos(data.Dataset[Any]):
    """What a careful user writes today: torchvision's own decoder, uint8 steps, and one open connection."""

    def __init__(self, folder: Path, port: int | None) -> None:
        v2 = require("torchvision.transforms.v2", "demo")
        to_float = v2.ToDtype(torch.float32, scale=True)
        self.transform = v2.Compose([*_steps_of(v2), to_float, v2.Normalize(_MEAN, _DEVIATION)])
        self.folder, self.port = folder, port
        self.connection: http.client.HTTPConnection | None = None

    def __len__(self) -> int:
        return _FILES

    def __getitem__(self, index: int) -> tuple[Any, int]:
        encoded = torch.frombuffer(bytearray(self._read(f"{index}.jpg")), dtype=torch.uint8)
        return self.transform(require("torchvision.io", "demo").decode_jpeg(encoded)), index % 2

    def _read(self, name: str) -> bytes:
        if self.port is None:
            return (self.folder / name).read_bytes()
        self.connection = self.connection or http.client.HTTPConnection("127.0.0.1", self.port)
        self.connection.request("GET", f"/{name}")
        return self.connection.getresponse().read()


def race_twice(folder: Path, seconds: float) -> None:
    """Both loaders decode, crop, flip, apply RandAugment and normalize."""
    print("\nCutting JPEGs from scikit-learn's two photographs (danielbuechele, vultilion; CC BY 2.0).")
    print("The first run on a machine also compiles the image kernels.", flush=True)
    listing = _write_photos(folder)
    augment = batchwell.augment
    steps = augment.Compose([*_steps_of(augment), augment.Normalize(_MEAN, _DEVIATION)])
    ours = Entrant("batchwell", batchwell.images.List(listing, transform=steps), (2,))
    theirs = Entrant("torch + torchvision", TorchvisionPhotos(folder, None), (2,))
    race("Photographs with RandAugment", ours, theirs, seconds)
    with _slow_server(folder) as port:
        ours = ours._replace(dataset=batchwell.images.List(listing, f"http://127.0.0.1:{port}", steps))
        theirs = theirs._replace(dataset=TorchvisionPhotos(folder, port), workers=(2, 16))
        race(f"The same from a server that takes {_DELAY * 1000:.0f} ms to answer", ours, theirs, seconds)


def _steps_of(library: Any) -> list[Any]:
    return [library.RandomResizedCrop(224), library.RandomHorizontalFlip(), library.RandAugment()]


def _write_photos(folder: Path) -> Path:
    """Returns their list. Most are links, which saves time and disk."""
    photos = require("sklearn.datasets", "demo").load_sample_images().images
    draws = np.random.default_rng(0)
    for number in range(_CROPS):
        photo = photos[number % 2]
        top, left = draws.integers(len(photo) - _HEIGHT), draws.integers(photo.shape[1] - _WIDTH)
        crop = photo[top : top + _HEIGHT, left : left + _WIDTH]
        require("PIL.Image", "demo").fromarray(crop).save(folder / f"{number}.jpg", quality=90)
    for number in range(_CROPS, _FILES):
        os.link(folder / f"{number % _CROPS}.jpg", folder / f"{number}.jpg")
    listing = folder / "photos.txt"
    listing.write_text("".join(f"{number}.jpg {number % 2}\n" for number in range(_FILES)))
    return listing


@contextlib.contextmanager
def _slow_server(folder: Path) -> Iterator[int]:
    """Gives its port. It has a process of its own, so that it does not hold up the loop."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.Process(target=_serve, args=(folder, sender), daemon=True)
    process.start()
    sender.close()
    try:
        yield receiver.recv()
    finally:
        process.kill()
        process.join()


def _serve(folder: Path, sender: Any) -> None:
    server = _Server(("127.0.0.1", 0), functools.partial(_SlowHandler, directory=folder))
    sender.send(server.server_port)
    server.serve_forever()


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


class _SlowHandler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a loader hangs up when its time is over
            super().handle()

    def do_GET(self) -> None:
        time.sleep(_DELAY)
        super().do_GET()

    def log_message(self, *message: Any) -> None:
        """Thousands of requests are not worth a line each."""
