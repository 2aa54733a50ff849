"""The demo's training: real data from a compressed HDF5 file, with and without a killed worker."""

from __future__ import annotations

import os
import signal
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data
from tqdm import tqdm

import batchwell
from batchwell.base.source import Source
from batchwell.cli.demo.race import Entrant, race
from batchwell.libraries.extras import require

_EPOCHS, _BATCH_SIZE, _WORKERS = 20, 64, 2


class H5pyDigits(data.Dataset[Any]):
    """What a careful user writes today: the file opened once in each process, its datasets kept."""

    def __init__(self, path: Path, length: int) -> None:
        self.path = path
        self.length = length
        self.columns: tuple[Any, Any] | None = None

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if self.columns is None:
            file = require("h5py", "demo").File(self.path, "r")
            self.columns = file["train/images"], file["train/labels"]
        images, labels = self.columns
        return images[index], labels[index]


def train_twice(folder: Path, seconds: float) -> bool:
    """Once calmly and once losing a worker, and then race torch. False if the weights differ."""
    path = folder / "digits.h5"
    _write_digits(path)
    train = batchwell.hdf5.Rows(path, ["train/images", "train/labels"])
    test = batchwell.hdf5.Rows(path, ["test/images", "test/labels"])
    print(f"Wrote {len(train) + len(test):,} digits (UCI, from scikit-learn) to a gzip HDF5 file.")
    calm, _ = _train(train, "Training", kill_at=None)
    rough, restarts = _train(train, "Again, killing a worker", kill_at=_EPOCHS // 2)
    same = all(map(torch.equal, calm.parameters(), rough.parameters()))
    print(f"Test accuracy: {_accuracy(rough, test):.1%} on {len(test)} digits")
    verdict = "yes" if same else "NO"
    print(f"Workers killed and replaced: {restarts}. Weights identical to the calm run: {verdict}")
    # Workers first, so that none inherits an open file.
    theirs = Entrant("torch + h5py", H5pyDigits(path, len(train)), (_WORKERS, 0), _BATCH_SIZE)
    race("Loading the digits", Entrant("batchwell", train, (_WORKERS, 0), _BATCH_SIZE), theirs, seconds)
    return same


def _write_digits(path: Path) -> None:
    digits = require("sklearn.datasets", "demo").load_digits()
    is_test = np.arange(len(digits.target)) % 5 == 0
    with require("h5py", "demo").File(path, "w") as file:
        for part, chosen in (("train", ~is_test), ("test", is_test)):
            images = digits.images[chosen].astype(np.uint8)
            file.create_dataset(f"{part}/images", data=images, chunks=(1, 8, 8), compression="gzip")
            file.create_dataset(f"{part}/labels", data=digits.target[chosen].astype(np.int64))


def _train(dataset: Source, title: str, kill_at: int | None) -> tuple[torch.nn.Module, int]:
    """The model, and how many workers were replaced. One is killed in the epoch `kill_at`."""
    torch.manual_seed(0)
    layers = torch.nn.Flatten(), torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    loader: batchwell.DataLoader[Any] = batchwell.DataLoader(
        dataset, _BATCH_SIZE, shuffle=True, num_workers=_WORKERS, persistent_workers=True, seed=0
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
                    pid = min(loader.stats().worker_memory)
                    os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images / 16), labels).backward()
                optimizer.step()
                bar.update()
        return model, loader.stats().restarts


def _accuracy(model: torch.nn.Module, dataset: Source) -> float:
    correct = 0
    with torch.no_grad():
        for images, labels in batchwell.DataLoader(dataset, 256):
            guesses = model(images / 16).argmax(1)
            correct += int((guesses == labels).sum())
    return correct / len(dataset)
