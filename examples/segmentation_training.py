"""Semantic segmentation: each mask goes through the same crop, flip and rotation as its picture.

    python examples/segmentation_training.py IMAGES MASKS CLASSES

IMAGES and MASKS are folders of files with the same names, and CLASSES is the number of classes. It needs
batchwell's `images` extra.
"""

import sys

import torch
from torch import nn

import batchwell
from batchwell import augment as A

IGNORED = 255


def segmentation_loader(images, masks, size, device):
    steps = [
        A.RandomResizedCrop(size, scale=(0.25, 1.0)),
        A.RandomHorizontalFlip(),
        A.RandomAffine(10),
        A.ColorJitter(0.4, 0.4, 0.4, 0.1),
        A.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    pipeline = A.Compose(steps, mask_fill=IGNORED)  # the corners that a rotation uncovers have no class
    dataset = batchwell.images.Pairs(images, masks, pipeline)
    return batchwell.DataLoader(dataset, 16, shuffle=True, seed=0, num_workers="auto", device=device)


def main(images, masks, classes, epochs=3, size=384):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = segmentation_loader(images, masks, size, device)
    model = nn.Sequential(
        nn.Conv2d(3, 32, 8, stride=8),
        nn.ReLU(),
        nn.Conv2d(32, classes, 3, padding=1),
        nn.Upsample(scale_factor=8, mode="bilinear"),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for epoch in range(epochs):
        for pictures, targets in loader:
            loss = nn.functional.cross_entropy(model(pictures), targets.long(), ignore_index=IGNORED)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
