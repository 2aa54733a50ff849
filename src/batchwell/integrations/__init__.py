"""batchwell inside other frameworks. Lightning and Accelerate need no call from here."""

from batchwell.integrations.huggingface import use_in_trainer
from batchwell.integrations.ray_train import prepare_for_ray
from batchwell.integrations.stock import from_torch

__all__ = ["from_torch", "prepare_for_ray", "use_in_trainer"]
