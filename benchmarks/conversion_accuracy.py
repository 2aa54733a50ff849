"""Does a model learn as well from a converted pipeline as from timm's own?

    python -m benchmarks.conversion_accuracy [--seeds 0 1 2] [--pipelines timm converted]

Each of 30 photographs is a class. It is cut into tiles like a chessboard: a small network trains on the white
ones, and is tested on the black ones, which share no pixel with them. The pipeline without augmentation shows
how much the result can depend on it.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import timm.data
import timm.utils
import torch
from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder

import batchwell
from batchwell import augment as A
from testdata.images import real_photos

CLASSES, TILE, SIDE = 30, 64, 32
EPOCHS, BATCH = 20, 32
DEIT = {
    "is_training": True,
    "auto_augment": "rand-m9-mstd0.5-inc1",
    "interpolation": "bicubic",
    "re_prob": 0.25,
    "re_mode": "pixel",
}


def timms_loader(folder, **options):
    dataset = ImageFolder(folder, timm.data.create_transform(SIDE, **options))
    return torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, drop_last=True)


def converted_loader(folder):
    pipeline = A.convert(timm.data.create_transform(SIDE, **DEIT))
    dataset = batchwell.images.Folder(folder, transform=pipeline)
    return batchwell.DataLoader(dataset, BATCH, shuffle=True, drop_last=True)


LOADERS = {
    "timm": lambda folder: timms_loader(folder, **DEIT),
    "converted": converted_loader,
    "none": timms_loader,
}


def write_tiles(root):
    photos = [path for path in real_photos() if min(Image.open(path).size) >= 5 * TILE]
    if not photos:
        raise SystemExit("This needs the photographs in $BATCHWELL_TEST_DATA: see CONTRIBUTING.md.")
    for path in photos[:: len(photos) // CLASSES][:CLASSES]:
        photo = Image.open(path).convert("RGB")
        for row in range(min(photo.height // TILE, 8)):
            for column in range(min(photo.width // TILE, 8)):
                folder = root / ("train", "test")[(row + column) % 2] / path.stem
                folder.mkdir(parents=True, exist_ok=True)
                box = column * TILE, row * TILE, (column + 1) * TILE, (row + 1) * TILE
                photo.crop(box).save(folder / f"{row}-{column}.jpg", quality=95)


def network():
    layers = []
    for before, after in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))


def accuracy_after(loader, test_images, test_labels):
    """In percent."""
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=EPOCHS * len(loader))
    for _ in range(EPOCHS):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        return 100 * (model.eval()(test_images).argmax(1) == test_labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--pipelines", choices=LOADERS, nargs="+", default=LOADERS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_tiles(root)
        tests = ImageFolder(root / "test", timm.data.create_transform(SIDE))
        test_batch = torch.utils.data.default_collate(list(tests))
        print(f"{len(ImageFolder(root / 'train'))} tiles to train on, {len(tests)} to test on")
        for name in arguments.pipelines:
            accuracies = []
            for seed in arguments.seeds:
                timm.utils.random_seed(seed)
                accuracies.append(accuracy_after(LOADERS[name](root / "train"), *test_batch))
                print(f"{name}, seed {seed}: {accuracies[-1]:.1f} %", flush=True)
            if len(accuracies) > 1:
                print(f"{name}: {statistics.mean(accuracies):.1f} ± {statistics.stdev(accuracies):.1f} %")


if __name__ == "__main__":
    main()
