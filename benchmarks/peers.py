"""The loaders that we measure, each over a map-style dataset, in the settings worth trying."""

import importlib.util
from functools import partial

import torch
from torch.utils.data import DataLoader, default_collate


def torch_loader(dataset, batch_size, shuffle, workers, collate=None, kind=DataLoader, **options):
    options.update(num_workers=workers, persistent_workers=workers > 0, collate_fn=collate)
    return kind(dataset, batch_size, shuffle, **options)


def batchwell_loader(*arguments, **options):
    import batchwell

    return torch_loader(*arguments, kind=batchwell.DataLoader, **options)


def grain_loader(dataset, batch_size, shuffle, workers, collate=None):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    samples = grain.MapDataset.source(_AsNumpy(dataset))
    samples = samples.shuffle(seed=0) if shuffle else samples
    batches = samples.repeat().batch(batch_size, batch_fn=collate)
    if not workers:
        return batches.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4))
    stream = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    return stream.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2))


def spdl_loader(dataset, batch_size, shuffle, workers, collate=None):
    from spdl.pipeline import PipelineBuilder

    torch.set_num_threads(1)  # its own threads fill the cores

    def index_batches():
        while True:
            order = torch.randperm(len(dataset)) if shuffle else torch.arange(len(dataset))
            yield from (indices.tolist() for indices in order.split(batch_size))

    def read(indices):
        return (collate or default_collate)([dataset[index] for index in indices])

    builder = PipelineBuilder().add_source(index_batches())
    pipeline = builder.pipe(read, concurrency=workers, output_order="input").add_sink(4)
    pipeline = pipeline.build(num_threads=workers)
    with pipeline.auto_stop():
        yield from pipeline


def peers(make_dataset, batch_size, collate=None, prefetch_factor=4):
    """Contenders for torch, Grain and SPDL over `make_dataset(folder)`, as far as they are installed."""
    settings = {
        "torch/0 workers": (torch_loader, 0),
        "torch/2 workers": (partial(torch_loader, prefetch_factor=prefetch_factor), 2),
        "grain/2 threads": (grain_loader, 0),
        "grain/2 workers": (grain_loader, 2),
        "spdl/1 thread": (spdl_loader, 1),
        "spdl/2 threads": (spdl_loader, 2),
    }
    return {
        name: contender(make_dataset, batch_size, loader, workers, collate=collate)
        for name, (loader, workers) in settings.items()
        if importlib.util.find_spec(name.partition("/")[0])
    }


def ours(make_dataset, batch_size, collate=None):
    """Contenders for batchwell's loader over `make_dataset(folder)`, with `seed=` set."""
    return {
        f"batchwell/{workers} workers": contender(
            make_dataset, batch_size, batchwell_loader, workers, collate=collate, seed=0, **options
        )
        for workers, options in ((0, {}), (2, {"prefetch_factor": 4}))
    }


def contender(make_dataset, batch_size, loader, workers, **options):
    return partial(_build, make_dataset, batch_size, partial(loader, workers=workers, **options))


def _build(make_dataset, batch_size, loader, folder, shuffle):
    return loader(make_dataset(folder), batch_size, shuffle)


class _AsNumpy:
    """Grain moves NumPy arrays through shared memory, so that is what it gets."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return _to_numpy(self.dataset[index])


def _to_numpy(sample):
    if isinstance(sample, tuple):
        return tuple(map(_to_numpy, sample))
    if isinstance(sample, dict):
        return {key: _to_numpy(value) for key, value in sample.items()}
    return sample.numpy() if isinstance(sample, torch.Tensor) else sample
