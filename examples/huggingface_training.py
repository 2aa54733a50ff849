"""Hugging Face's Trainer takes one line. Run: python examples/huggingface_training.py"""

import tempfile

import datasets
import torch
from transformers import Trainer, TrainingArguments

from batchwell.integrations import use_in_trainer


class Regression(torch.nn.Linear):
    def forward(self, inputs, labels):
        return {"loss": torch.nn.functional.mse_loss(super().forward(inputs), labels)}


if __name__ == "__main__":
    inputs = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
    dataset = datasets.Dataset.from_dict({"inputs": inputs, "labels": inputs.sum(1, keepdim=True)})
    model = Regression(4, 1)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, learning_rate=0.1, dataloader_num_workers=2, report_to=[])
        trainer = Trainer(model, arguments, train_dataset=dataset)
        use_in_trainer(trainer, on_error="replace")
        trainer.train()
    print("weights:", model.weight.detach().round().tolist())
