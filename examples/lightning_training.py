"""Lightning needs only the import. Run: python examples/lightning_training.py"""

import lightning
import torch

from batchwell import DataLoader


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        inputs, targets = batch
        return torch.nn.functional.mse_loss(self.layer(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    inputs = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
    dataset = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = DataLoader(dataset, batch_size=16, shuffle=True, num_workers=2, seed=0)
    model = Regression()
    lightning.Trainer(max_epochs=3, logger=False, enable_checkpointing=False).fit(model, loader)
    print("weights:", model.layer.weight.detach().round().tolist())
