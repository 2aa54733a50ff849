"""One store of precomputed features feeds several tasks, each with its own labels and loader.

python examples/keyed_tasks.py
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch

import batchwell

WIDTH = 16
CLASSES = {"scene": 4, "outdoors": 2}


class Task(torch.utils.data.Dataset):
    """The clips that have a label for one task."""

    def __init__(self, store, labels):
        self.store = store
        self.labels = batchwell.SharedList(list(labels.items()))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        key, label = self.labels[index]
        return self.store[key].mean(axis=0), label  # clips differ in length, so pool over time


def write_features(path, clips=240):
    """Synthetic clips of 5 to 20 frames. Returns each task's labels; "outdoors" has only half."""
    random, labels = np.random.default_rng(0), {task: {} for task in CLASSES}
    with h5py.File(path, "w") as file:
        for number in range(clips):
            key, scene, outdoors = f"clip{number:04}", int(random.integers(4)), int(random.integers(2))
            frames = random.normal(size=(random.integers(5, 21), WIDTH))
            frames[:, [scene, 4 + outdoors]] += 2
            file.create_dataset(key, data=frames, compression="gzip")
            labels["scene"][key] = scene
            if number % 2:
                labels["outdoors"][key] = outdoors
    return labels


def main(folder):
    labels = write_features(folder / "features.h5")
    store = batchwell.hdf5.Keyed(folder / "features.h5", dtype=np.float32)
    loaders = {
        task: batchwell.DataLoader(Task(store, labels[task]), batch_size=16, shuffle=True, seed=0)
        for task in CLASSES
    }
    torch.manual_seed(0)
    trunk = torch.nn.Sequential(torch.nn.Linear(WIDTH, 32), torch.nn.ReLU())
    heads = torch.nn.ModuleDict({task: torch.nn.Linear(32, count) for task, count in CLASSES.items()})
    optimizer = torch.optim.SGD([*trunk.parameters(), *heads.parameters()], lr=0.3)

    hits = {task: [] for task in CLASSES}
    for task, (features, label) in batchwell.Mix(
        loaders, weights={"scene": 2, "outdoors": 1}, seed=0, steps=120
    ):
        scores = heads[task](trunk(features))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, label).backward()
        optimizer.step()
        hits[task].append((scores.argmax(1) == label).float().mean().item())

    accuracy = {task: float(np.mean(steps[-10:])) for task, steps in hits.items()}
    for task, steps in hits.items():
        print(f"{task}: {len(steps)} steps, accuracy {accuracy[task]:.0%} over the last ten")
    return accuracy


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
