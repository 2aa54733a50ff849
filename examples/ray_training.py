"""Ray Train takes one line. Run: python examples/ray_training.py"""

import tempfile

import ray.train.torch
import torch

from batchwell import DataLoader
from batchwell.integrations import prepare_for_ray


def train():
    inputs = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
    dataset = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = prepare_for_ray(DataLoader(dataset, batch_size=16, shuffle=True, num_workers=1, seed=0))
    layer = torch.nn.Linear(4, 1)
    model = ray.train.torch.prepare_model(layer)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    print("weights:", layer.weight.detach().round().tolist())


def main():
    with tempfile.TemporaryDirectory() as folder:
        configs = {
            "scaling_config": ray.train.ScalingConfig(num_workers=2),
            "run_config": ray.train.RunConfig(storage_path=folder),
        }
        ray.train.torch.TorchTrainer(train, **configs).fit()


if __name__ == "__main__":
    main()
