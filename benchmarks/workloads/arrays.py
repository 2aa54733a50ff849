"""Windows of tokens, against the `np.memmap` dataset that training scripts for language models have."""

import itertools
import os

import numpy as np

from benchmarks.peers import ours, peers
from benchmarks.workload import Workload

TOKENS, LENGTH, BATCH = 100_000_000, 1025, 64


class MemmapTokens:
    """Maps its file once in each process."""

    def __init__(self, folder):
        self.path, self.pid = folder / "tokens.bin", None

    def __len__(self):
        return TOKENS // LENGTH

    def __getitem__(self, index):
        if self.pid != os.getpid():
            self.tokens, self.pid = np.memmap(self.path, np.uint16, "r"), os.getpid()
        return self.tokens[index * LENGTH : (index + 1) * LENGTH].astype(np.int64)


def tokens(folder):
    from batchwell import arrays

    return arrays.Tokens(folder / "tokens.bin", LENGTH, np.uint16)


def widening(folder):
    """From an array that is in memory already."""
    windows = np.fromfile(folder / "tokens.bin", np.uint16, TOKENS - TOKENS % LENGTH).reshape(-1, LENGTH)
    batches = itertools.cycle(np.random.default_rng().integers(len(windows), size=(2000, BATCH)))
    return lambda: len(windows[next(batches)].astype(np.int64))


def write_tokens(folder):
    np.random.default_rng(0).integers(0, 50_257, TOKENS, np.uint16).tofile(folder / "tokens.bin")


WORKLOADS = [
    Workload(
        "tokens",
        BATCH,
        5,
        {**ours(tokens, BATCH), **peers(MemmapTokens, BATCH)},
        against="torch",
        floor=widening,
        prepare=write_tokens,
    )
]
