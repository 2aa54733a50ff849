"""DeiT's recipe: RandAugment, erasing, Mixup, CutMix and repeated augmentation.

    python examples/deit_training.py FOLDER

FOLDER has a subfolder of pictures for each class. It needs timm and batchwell's `images` extra.
"""

import sys

import timm
import torch

import batchwell
from batchwell import augment as A

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def deit_loader(folder, size, batch_size, device):
    fill = [round(255 * mean) for mean in MEAN]
    steps = [
        A.RandomResizedCrop(size, interpolation="bicubic"),
        A.RandomHorizontalFlip(),
        A.RandAugment.from_timm("rand-m9-mstd0.5-inc1", fill=fill, interpolation="bicubic"),
        A.Normalize(MEAN, STD),
        A.RandomErasing(0.25, mode="pixel"),
    ]
    dataset = batchwell.images.Folder(folder, transform=A.Compose(steps))
    return batchwell.DataLoader(
        dataset,
        batch_size,
        shuffle=True,
        seed=0,
        repeats=3,
        num_workers="auto",
        device=device,
        batch_transform=A.MixUpCutMix(len(dataset.classes), label_smoothing=0.1),
    )


def main(folder, epochs=3, size=224, batch_size=64):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = deit_loader(folder, size, batch_size, device)
    classes = len(loader.dataset.classes)
    model = timm.create_model("deit_tiny_patch16_224", img_size=size, num_classes=classes).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.05)
    for epoch in range(epochs):
        for images, probabilities in loader:
            loss = torch.nn.functional.cross_entropy(model(images), probabilities)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
