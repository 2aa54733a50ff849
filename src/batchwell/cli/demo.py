"""`batchwell demo`: train on real data from a compressed HDF5 file, lose a worker, and compare with torch."""

from __future__ import annotations

import argparse
import itertools
import os
import signal
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data
from tqdm import tqdm

import batchwell
from batchwell.libraries.extras import require

_EPOCHS, _BATCH_SIZE, _WORKERS = 20, 64, 2
_TIMED_SECONDS = 1.5


class H5pyDigits(data.Dataset[Any]):
    """What a careful user writes today: the file opened once in each process, its datasets kept."""

    def __init__(self, path: Path, length: int) -> None:
        self.path, self.length, self.columns = path, length, None

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if self.columns is None:
            file = require("h5py", "demo").File(self.path, "r")
            self.columns = file["train/images"], file["train/labels"]  # type: ignore[assignment]
        return self.columns[0][index], self.columns[1][index]  # type: ignore[index]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    torch.set_num_threads(1)  # the network is tiny, and the workers need the other cores
    with tempfile.TemporaryDirectory(prefix="batchwell-demo-") as folder:
        path = Path(folder, "digits.h5")
        _write_digits(path)
        train, test = (
            batchwell.hdf5.Rows(path, [f"{part}/images", f"{part}/labels"]) for part in ("train", "test")
        )
        print(f"Wrote {len(train) + len(test):,} digits (UCI, from scikit-learn) to a gzip HDF5 file.")
        calm, _ = _train(train, "Training", kill_at=None)
        rough, restarts = _train(train, "Again, killing a worker", kill_at=_EPOCHS // 2)
        same = all(map(torch.equal, calm.parameters(), rough.parameters()))
        print(f"Test accuracy: {_accuracy(rough, test):.1%} on {len(test)} digits")
        print(
            f"Workers killed and replaced: {restarts}. "
            f"Weights identical to the calm run: {'yes' if same else 'NO'}"
        )
        _compare_rates(train, H5pyDigits(path, len(train)))
    return 0 if same else 1


def _write_digits(path: Path) -> None:
    digits = require("sklearn.datasets", "demo").load_digits()
    is_test = np.arange(len(digits.target)) % 5 == 0
    with require("h5py", "demo").File(path, "w") as file:
        for part, chosen in (("train", ~is_test), ("test", is_test)):
            images = digits.images[chosen].astype(np.uint8)
            file.create_dataset(f"{part}/images", data=images, chunks=(1, 8, 8), compression="gzip")
            file.create_dataset(f"{part}/labels", data=digits.target[chosen].astype(np.int64))


def _train(dataset: Any, title: str, kill_at: int | None) -> tuple[torch.nn.Module, int]:
    torch.manual_seed(0)
    layers = torch.nn.Flatten(), torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    loader = batchwell.DataLoader(
        dataset, _BATCH_SIZE, True, num_workers=_WORKERS, persistent_workers=True, seed=0
    )
    with (
        loader,
        tqdm(desc=title, total=_EPOCHS * len(loader), unit=" batches") as bar,
        warnings.catch_warnings(),
    ):
        warnings.showwarning = lambda message, *details: bar.write(f"Warning: {message}")
        for epoch in range(_EPOCHS):
            for step, (images, labels) in enumerate(loader):
                if (epoch, step) == (kill_at, 3):
                    os.kill(min(loader.stats().worker_memory), getattr(signal, "SIGKILL", signal.SIGTERM))
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images / 16), labels).backward()
                optimizer.step()
                bar.update()
        return model, loader.stats().restarts


def _accuracy(model: torch.nn.Module, dataset: Any) -> float:
    with torch.no_grad():
        batches = batchwell.DataLoader(dataset, 256)
        return sum(int((model(images / 16).argmax(1) == labels).sum()) for images, labels in batches) / len(
            dataset
        )


def _compare_rates(ours: Any, theirs: Any) -> None:
    print(f"Loading rate, shuffled, each at the better of 0 and {_WORKERS} workers:")
    rates = []
    for name, loader_class, dataset in (
        ("batchwell", batchwell.DataLoader, ours),
        ("torch + h5py", data.DataLoader, theirs),
    ):
        loaders = (
            loader_class(dataset, _BATCH_SIZE, True, num_workers=workers, persistent_workers=workers > 0)
            for workers in (_WORKERS, 0)  # in this order, so that no worker inherits an open file
        )
        rates.append(max(map(_rate, loaders)))
        print(f"  {name:13} {rates[-1]:10,.0f} samples/s")
    print(f"  ratio         {rates[0] / rates[1]:10.1f}x")


def _rate(loader: Any) -> float:
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    next(batches)
    start, samples = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < _TIMED_SECONDS:
        samples += len(next(batches)[1])
    return samples / seconds
