"""A round draws a dataset and the loader's options, suffers faults, and is compared with a calm run."""

import itertools
import random
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field

import torch
from tqdm import tqdm

import batchwell
from benchmarks.chaos import datasets
from benchmarks.chaos.hazard import SAMPLE_TIMEOUT, Hazard
from benchmarks.workload import leaves
from testdata.servers import FileServer

_FAULTS_IN_A_ROUND = 12
_PATIENCE = {"num_workers": 2, "persistent_workers": True, "retries": 50, "sample_timeout": SAMPLE_TIMEOUT}


@dataclass
class Outcome:
    faults: Counter = field(default_factory=Counter)
    restarts: int = 0
    batches: int = 0


def run_chaos(folder, faults, choices, seconds=0):
    """Raises at the first batch that differs."""
    outcome, deadline = Outcome(), time.monotonic() + seconds
    (folder / "data").mkdir()
    kinds = itertools.cycle(datasets.write_all(folder / "data"))
    server = FileServer(folder / "data")
    try:
        with warnings.catch_warnings(), tqdm(total=faults, unit=" faults") as bar:
            warnings.simplefilter("ignore", batchwell.BatchwellWarning)
            while outcome.faults.total() < faults or time.monotonic() < deadline:
                Round(next(kinds), folder, server, random.Random(choices.random()), outcome).run()
                bar.update(outcome.faults.total() - bar.n)
    finally:
        server.close()
        batchwell.storage.configure(cache_size=0)
    return outcome


class Round:
    def __init__(self, kind, folder, server, choices, outcome):
        self.kind, self.choices, self.outcome = kind, choices, outcome
        self.local = kind.make(folder / "data")
        self.server = server if kind.is_served and choices.random() < 0.5 else None
        self.cache = folder / "cache" if self.server and choices.random() < 0.5 else None
        batchwell.storage.configure(cache_size="100M" if self.cache else 0, cache_folder=folder / "cache")
        self.dataset = kind.make(server.url if self.server else folder / "data")
        self.is_stream = isinstance(self.dataset, torch.utils.data.IterableDataset)
        self.options = {"batch_size": choices.choice([4, 8]), "seed": choices.randrange(1000)}
        self.rough_options = dict(_PATIENCE)
        if not self.is_stream:
            world_size = choices.choice([1, 2, 3])
            self.options |= {"shuffle": True, "shard": (choices.randrange(world_size), world_size)}
            self.rough_options["prefetch_epochs"] = choices.random() < 0.5
        if kind.is_source:
            self.rough_options["threads"] = choices.choice([1, 1, 4])
        if kind.is_source and choices.random() < 0.4:
            self.options |= {"shuffle": "blocks", "shuffle_window": "1M"}

    def run(self):
        try:
            self._compare_with_calm_run()
            if self.kind.is_source and self.choices.random() < 0.25:
                self._change_ranks()
        except Exception as error:
            settings = (
                f"{self.options | self.rough_options}, served: {bool(self.server)}, cache: {self.cache}"
            )
            raise AssertionError(f"{self.kind.name} with {settings}") from error

    def _compare_with_calm_run(self):
        seen, state = [], None
        for _ in range(2):  # the second loader resumes the first
            with batchwell.DataLoader(self.dataset, **self.options, **self.rough_options) as loader:
                if state is not None:
                    loader.load_state_dict(state)
                    self.outcome.faults["resume"] += 1
                batches = Batches(loader)
                goal = self.outcome.faults.total() + _FAULTS_IN_A_ROUND // 2
                with self._hazard(loader):
                    while self.outcome.faults.total() < goal:
                        seen.append(fingerprint(next(batches)))
                        time.sleep(
                            self.choices.choice([0, 0, 0.005])
                        )  # so that some faults find a worker idle
                seen += map(fingerprint, itertools.islice(batches, 8))
                state = loader.state_dict()
            self.outcome.restarts += loader.stats().restarts
        workers = {"num_workers": 2, "persistent_workers": True} if self.is_stream else {}
        with batchwell.DataLoader(self.local, **self.options, **workers) as calm:
            assert seen == list(map(fingerprint, itertools.islice(Batches(calm), len(seen)))), (
                "batches differ"
            )
        self.outcome.batches += len(seen)

    def _change_ranks(self):
        """One epoch goes from one number of ranks to another, twice. Each sample must come once."""
        indices, state = [], None
        for steps in (2, 1, None):
            world_size, state_before = self.choices.choice([1, 2, 3]), state
            for rank in range(world_size):
                options = self.options | {"shard": (rank, world_size), "tail": "exact"}
                options |= self.rough_options | {"prefetch_epochs": False}
                with batchwell.DataLoader(self.dataset, **options) as loader, self._hazard(loader):
                    if state_before is not None:
                        loader.load_state_dict(state_before)
                    for _ in itertools.islice(Batches(loader, is_one_pass=True), steps):
                        indices += loader.last_batch.indices
                    state = loader.state_dict()
                self.outcome.restarts += loader.stats().restarts
        self.outcome.faults["resume on other ranks"] += 2
        assert sorted(indices) == list(range(len(self.dataset))), "samples were lost or repeated"

    def _hazard(self, loader):
        choices = random.Random(self.choices.random())
        return Hazard(loader, choices, self.outcome.faults, self.server, self.cache)


class Batches:
    """Pass after pass. After Ctrl-C it goes on with the same iterator."""

    def __init__(self, loader, is_one_pass=False):
        self._loader, self._is_one_pass = loader, is_one_pass
        self._iterator = iter(loader)

    def __iter__(self):
        return self

    def __next__(self):
        while True:
            try:
                return next(self._iterator)
            except KeyboardInterrupt:
                continue
            except StopIteration:
                if self._is_one_pass:
                    raise
                self._iterator = iter(self._loader)


def fingerprint(batch):
    return hash(tuple(array.tobytes() for array in leaves(batch)))
