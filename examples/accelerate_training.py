"""Accelerate needs only the import. Run: accelerate launch examples/accelerate_training.py"""

import torch
from accelerate import Accelerator

from batchwell import DataLoader

if __name__ == "__main__":
    inputs = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
    dataset = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = DataLoader(dataset, batch_size=16, shuffle=True, num_workers=2, seed=0)
    layer = torch.nn.Linear(4, 1)
    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), 0.1), loader)
    for _ in range(3):
        for inputs, targets in loader:
            optimizer.zero_grad()
            accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
    accelerator.print("weights:", layer.weight.detach().round().tolist())
