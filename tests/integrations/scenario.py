"""What every framework's script trains on, and what its record must show."""

import json
import multiprocessing
import os
from pathlib import Path

import torch

import batchwell
from tests.support import first_time, misbehave

LENGTH, BATCH_SIZE, EPOCHS = 32, 4, 3
STOP = 6  # steps: two into the second epoch
BAD = 11


class Samples(torch.utils.data.Dataset):
    """One sample always raises, and one kills a worker once. Only our workers can read it."""

    def __init__(self, length=LENGTH, rough=True):
        self.length, self.rough, self.folder = length, rough, os.getcwd()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        assert multiprocessing.current_process().name.startswith("batchwell-worker")
        if self.rough and index == BAD:
            misbehave("raise")
        if self.rough and index == 20 and first_time(self.folder, "killed"):
            misbehave("kill")
        return {
            "index": torch.tensor(index),
            "draw": torch.tensor(batchwell.rng().random() + torch.rand(()).item()),
        }


OPTIONS = {"seed": 5, "on_error": "replace"}


def make_loader(dataset=None, shuffle=True):
    return batchwell.DataLoader(dataset or Samples(), BATCH_SIZE, shuffle=shuffle, num_workers=1, **OPTIONS)


def record(name, batch, folder="."):
    with Path(folder, f"{name}.{torch.distributed.get_rank()}.jsonl").open("a") as file:
        print(json.dumps([batch["index"].tolist(), batch["draw"].tolist()]), file=file)


def check_records(folder):
    def read(name, rank):
        return [json.loads(line) for line in Path(folder, f"{name}.{rank}.jsonl").read_text().splitlines()]

    ranks, steps = [read("whole", rank) for rank in range(2)], LENGTH // BATCH_SIZE // 2
    epochs = [
        [index for batches in ranks for indices, _ in batches[start : start + steps] for index in indices]
        for start in range(0, EPOCHS * steps, steps)
    ]
    for epoch in epochs:
        assert len(epoch) == LENGTH
        assert set(epoch) == set(range(LENGTH)) - {BAD}
    assert len({tuple(epoch) for epoch in epochs}) == EPOCHS
    assert Path(folder, "killed").exists()
    for rank in range(2):
        assert read("resumed", rank) == ranks[rank][STOP:]
