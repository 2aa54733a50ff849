"""DINO's recipe: two large and eight small views of each picture, from one decoding.

    python examples/dino_training.py FOLDER

FOLDER has subfolders of pictures. It needs torchvision and batchwell's `images` extra.
"""

import copy
import sys

import torch
from torchvision.models import resnet18

import batchwell
from batchwell import augment as A

PROTOTYPES = 256


def view(size, scale, blur, solarize=0.0):
    return A.Compose(
        [
            A.RandomResizedCrop(size, scale, interpolation="bicubic"),
            A.RandomHorizontalFlip(),
            A.RandomApply([A.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
            A.RandomGrayscale(0.2),
            A.RandomApply([A.GaussianBlur(15)], p=blur),
            A.RandomSolarize(128, p=solarize),
            A.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )


def dino_views(large, small):
    large_views = [view(large, (0.4, 1), blur=1.0), view(large, (0.4, 1), blur=0.1, solarize=0.2)]
    return A.Views(large_views + [view(small, (0.05, 0.4), blur=0.5)] * 8)


def distillation_loss(student, teacher, views):
    """The student predicts, from each view, what the teacher makes of each other large view."""
    with torch.no_grad():
        scores = teacher(torch.cat(views[:2]))
        targets = ((scores - scores.mean(0)) / 0.04).softmax(1).chunk(2)
    predictions = torch.cat([student(torch.cat(views[:2])), student(torch.cat(views[2:]))]).chunk(len(views))
    losses = [
        torch.nn.functional.cross_entropy(prediction / 0.1, target)
        for taught, target in enumerate(targets)
        for seen, prediction in enumerate(predictions)
        if seen != taught
    ]
    return torch.stack(losses).mean()


def main(folder, epochs=3, large=224, small=96):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dataset = batchwell.images.Folder(folder, transform=dino_views(large, small))
    loader = batchwell.DataLoader(dataset, 16, shuffle=True, seed=0, num_workers="auto", device=device)
    student = resnet18(num_classes=PROTOTYPES).to(device)
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-4)
    for epoch in range(epochs):
        for views, _ in loader:
            loss = distillation_loss(student, teacher, views)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            for slow, quick in zip(teacher.parameters(), student.parameters(), strict=True):
                slow.lerp_(quick.detach(), 0.004)
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
