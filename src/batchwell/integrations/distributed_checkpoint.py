"""`torch.distributed.checkpoint`, which demands every key of a fresh loader's state from a checkpoint."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from batchwell.progress.state import RANK_KEY


def create_local_plan(original: Callable[..., Any], planner: Any) -> Any:
    """A checkpoint of version 1, or of fewer ranks, has no part for this rank. The common one then serves."""
    for flat_key, path in list(planner.mappings.items()):
        if str(path[-1]).startswith(RANK_KEY) and flat_key not in planner.metadata.state_dict_metadata:
            del planner.state_dict[flat_key], planner.mappings[flat_key]
            del functools.reduce(operator.getitem, path[:-1], planner.original_state_dict)[path[-1]]
    return original(planner)
