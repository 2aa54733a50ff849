"""batchwell inside other frameworks. Lightning needs nothing from here, and Accelerate sets itself up."""

from batchwell.integrations.huggingface import use_in_trainer
from batchwell.integrations.ray_train import prepare_for_ray
from batchwell.integrations.stock import from_torch

__all__ = ["from_torch", "prepare_for_ray", "use_in_trainer"]
