"""Every function of another library that batchwell wraps, where that library has no extension point.

Each wrapper is called with the original and its arguments, and only passes them on unless a batchwell loader
is among them. It is put in place when its library is imported.
"""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from batchwell.integrations import (
    accelerate,
    distributed_checkpoint,
    fabric,
    huggingface,
    lightning,
    ray_train,
)
from batchwell.libraries.after_import import after_import

_log = logging.getLogger("batchwell")
_Wrapper = Callable[..., Any]

_IN_LIGHTNING: dict[str, dict[str, _Wrapper]] = {
    "utilities.data": {"_update_dataloader": lightning.update_dataloader},
    "trainer.connectors.data_connector": {"_process_dataloader": lightning.process_dataloader},
    "trainer.connectors.callback_connector": {
        "_CallbackConnector.on_trainer_init": lightning.on_trainer_init
    },
    "loops.training_epoch_loop": {"_TrainingEpochLoop.on_run_start": lightning.on_run_start},
}
_IN_FABRIC: dict[str, dict[str, _Wrapper]] = {
    "utilities.data": {"_update_dataloader": fabric.update_dataloader},
    "wrappers": {"_FabricDataLoader.__iter__": fabric.iterate},
    "fabric": {"Fabric.save": fabric.save},
}
PATCHES: dict[str, dict[str, _Wrapper]] = {
    **{f"{top}.{name}": each for name, each in _IN_LIGHTNING.items() for top in lightning.PACKAGES},
    **{f"{top}.{name}": each for name, each in _IN_FABRIC.items() for top in fabric.PACKAGES},
    "accelerate.data_loader": {
        "prepare_data_loader": accelerate.prepare_data_loader,
        "skip_first_batches": accelerate.skip_first_batches,
        "DataLoaderShard.set_epoch": accelerate.set_epoch_of_wrapper,
        "DataLoaderDispatcher.set_epoch": accelerate.set_epoch_of_wrapper,
    },
    "transformers.trainer": {"Trainer.set_initial_training_values": huggingface.set_initial_training_values},
    "ray.train.torch.train_loop_utils": {"prepare_data_loader": ray_train.prepare_data_loader},
    "ray.train.v2.torch.train_loop_utils": {"prepare_data_loader": ray_train.prepare_data_loader},
    "torch.distributed.checkpoint.default_planner": {
        "DefaultLoadPlanner.create_local_plan": distributed_checkpoint.create_local_plan
    },
}
"""By module, then by the function's name within it."""


def install() -> None:
    """Called once, when batchwell is imported."""
    for module in PATCHES:
        after_import(module, functools.partial(_patch_module, module))


def _patch_module(module: str) -> None:
    for path, wrapper in PATCHES[module].items():
        class_name, _, name = path.rpartition(".")
        owner: object = sys.modules[module]
        if class_name:
            owner = getattr(owner, class_name, None)
        original = getattr(owner, name, None)
        if original is None:
            _log.info("This version of %s has no %s, so batchwell does not adapt it.", module, path)
            continue
        wrapped = _wrapped(original, wrapper)
        setattr(owner, name, wrapped)
        if not class_name:
            for other in _modules_that_hold(name, original):
                setattr(other, name, wrapped)


def _wrapped(original: Callable[..., Any], wrapper: _Wrapper) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    return wrapped


def _modules_that_hold(name: str, function: object) -> list[Any]:
    """Some have imported it by name already."""
    return [
        each for each in list(sys.modules.values()) if getattr(each, "__dict__", {}).get(name) is function
    ]
