"""`python -m benchmarks.block_quality`: how well `shuffle="blocks"` mixes data that is sorted by class.

The data is 20,000 noisy points in 100 classes, in an HDF5 file with chunks of 25 rows. A small network trains
on it for two epochs, once with a learning rate that falls to zero and once with a constant one. The buffer is
that of streaming loaders. It holds as many samples as the window, and reads 20 shards in a shuffled order.
"""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

import batchwell
from benchmarks.publish import DOCS
from testdata.hdf5 import write

CLASSES, PER_CLASS, FEATURES, CHUNK, SHARDS = 100, 200, 32, 25, 20
SAMPLES, BATCH, EPOCHS, SEEDS = CLASSES * PER_CLASS, 64, 2, 5
SHARES = (0.02, 0.05, 0.1, 0.25)  # of the data, in the window or the buffer
TITLES = (f"Classes in a batch of {BATCH}", "Accuracy in %, falling rate", "Accuracy in %, constant rate")


def points(per_class, seed):
    """Each class is a cloud round a centre of its own. The clouds overlap."""
    centres = np.random.default_rng(0).normal(size=(CLASSES, FEATURES))
    labels = np.repeat(np.arange(CLASSES), per_class)
    values = centres[labels] + 1.5 * np.random.default_rng(seed).normal(size=(len(labels), FEATURES))
    return torch.from_numpy(values.astype(np.float32)), torch.from_numpy(labels)


def from_loader(rows, seed, **options):
    loader = batchwell.DataLoader(rows, BATCH, seed=seed, **options)
    for epoch in range(EPOCHS):
        loader.set_epoch(epoch)
        yield from loader.batch_sampler


def from_buffer(size, seed):
    """Each sample that comes in takes the place of one that is drawn from the buffer."""
    random = np.random.default_rng(seed)
    for _ in range(EPOCHS):
        stream = random.permutation(np.arange(SAMPLES).reshape(SHARDS, -1)).reshape(-1).tolist()
        buffer, order = stream[:size], []
        for index, place in zip(stream[size:], random.integers(size, size=SAMPLES - size), strict=True):
            order.append(buffer[place])
            buffer[place] = index
        order += random.permutation(buffer).tolist()
        yield from (order[start : start + BATCH] for start in range(0, SAMPLES, BATCH))


def accuracy(batches, seed, train, test, last_rate):
    """In percent, on other points. The learning rate goes in a line to `last_rate` times the first."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(FEATURES, 64), torch.nn.ReLU(), torch.nn.Linear(64, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, last_rate, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(train[0][batch]), train[1][batch]).backward()
        optimizer.step()
        schedule.step()
    return 100 * (model(test[0]).argmax(1) == test[1]).float().mean().item()


def figures(batches, seed, train, test):
    """One for each of `TITLES`."""
    batches = [torch.tensor(batch) for batch in batches]
    classes = np.mean([len(train[1][batch].unique()) for batch in batches])
    return classes, *(accuracy(batches, seed, train, test, last_rate) for last_rate in (0, 1))


def measure(rows, train, test):
    """For each shuffle, an array by share, seed and figure."""
    shuffles = {
        'shuffle="blocks"': lambda size, seed: from_loader(
            rows, seed, shuffle="blocks", shuffle_window=size * FEATURES * 4
        ),
        "a shuffle buffer": from_buffer,
    }
    full = [figures(from_loader(rows, seed, shuffle=True), seed, train, test) for seed in range(SEEDS)]
    results = {"shuffle=True": np.array([full] * len(SHARES))}
    for name, batches in shuffles.items():
        sizes = [int(share * SAMPLES) for share in SHARES]
        results[name] = np.array(
            [[figures(batches(size, seed), seed, train, test) for seed in range(SEEDS)] for size in sizes]
        )
    return results


def draw(results):
    plot, panels = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
    for figure, (panel, title) in enumerate(zip(panels, TITLES, strict=True)):
        for (name, values), colour in zip(results.items(), ("#444", "#2a7ab0", "#d9822b"), strict=True):
            by_seed = values[..., figure]
            panel.plot(SHARES, by_seed.mean(1), "o-", color=colour, label=name, markersize=4)
            panel.fill_between(SHARES, by_seed.min(1), by_seed.max(1), color=colour, alpha=0.15, linewidth=0)
        panel.set(xscale="log", ylim=(0, None), xlabel="window or buffer, of the data")
        panel.set_xticks(SHARES, [f"{share:.0%}" for share in SHARES])
        panel.minorticks_off()
        panel.set_title(title, fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
    plot.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    plot.savefig(DOCS / "blocks.png", dpi=110)


def main():
    torch.set_num_threads(1)
    train, test = points(PER_CLASS, seed=1), points(50, seed=2)
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder, "data.h5"), {"data": train[0].numpy()}, chunks=(CHUNK, FEATURES))
        results = measure(batchwell.hdf5.Rows(path, "data"), train, test)
    for name, values in results.items():
        cells = ["{:4.1f} classes, {:4.1f}%, {:4.1f}%".format(*each) for each in values.mean(1)]
        print(f"{name:18}", " | ".join(cells))
    draw(results)


if __name__ == "__main__":
    main()
