"""`transform_on=` under a real training loop: the example's, and those of frameworks."""

import re

import pytest
import torch

from batchwell import DataLoader, images
from batchwell import augment as A
from batchwell.augment.gpu import torch_kernels
from testdata.images import MEAN, STD, write_folder
from tests.support import ROOT, torchrun

TRAIN = A.Compose([A.RandomResizedCrop(16), A.RandomHorizontalFlip(), A.Normalize(MEAN, STD)])


@pytest.mark.gpu
def test_the_example_learns_from_a_list_and_from_an_lmdb_on_two_ranks():
    options = ["--size=32", "--pictures=96", "--epochs=3"]
    output = torchrun(ROOT / "examples/resnet_training.py", *options).stdout
    for source in ("list", "LMDB"):
        losses = [float(loss) for loss in re.findall(rf"{source}, epoch \d: loss (\S+)", output)]
        assert len(losses) == 3 and losses[-1] < 0.8 * losses[0], output
    expected = "worker, 0 on the CPU" if torch.cuda.is_available() else "worker, 288 on the CPU"
    assert output.count(expected) == 2, output


def make_loader(root, **options):
    dataset = images.Folder(write_folder(root, size=(81, 100)), transform=TRAIN)
    return DataLoader(dataset, 4, shuffle=True, seed=0, num_workers=1, **options)


def assert_made_on_gpu(gpu, loader, batches, root):
    assert loader.stats().pictures.cpu == 0 and len(batches) == 3
    for batch, (expected, _) in zip(batches, make_loader(root), strict=True):
        assert (batch.cpu() - expected).abs().mean() * 255 * max(STD) <= gpu.mean_error


def test_lightning_trains_on_pictures_from_the_gpu(gpu, tmp_path):
    lightning = pytest.importorskip("lightning")
    gpu.kernels, batches = torch_kernels.run, []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Conv2d(3, 1, 1)

        def training_step(self, batch):
            batches.append(batch[0])
            return self.layer(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    loader = make_loader(tmp_path / "ours", device=gpu.device, transform_on="gpu")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    lightning.Trainer(max_epochs=1, devices=1, **quiet).fit(Model(), loader)
    assert_made_on_gpu(gpu, loader, batches, tmp_path / "expected")


def test_accelerate_gives_the_loader_its_device(gpu, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    gpu.kernels, loader = torch_kernels.run, make_loader(tmp_path / "ours", transform_on="gpu")
    prepared = accelerate.data_loader.prepare_data_loader(
        loader, torch.device(gpu.device), put_on_device=True
    )
    assert_made_on_gpu(gpu, prepared, [pictures for pictures, _ in prepared], tmp_path / "expected")
