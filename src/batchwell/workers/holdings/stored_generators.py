"""Random generators that a dataset or its transforms hold, which the loader can neither seed nor save."""

from __future__ import annotations

import random
from typing import Any, get_args

from batchwell.order import held_generators
from batchwell.order.held_generators import Generator
from batchwell.workers.holdings.walk import held_objects


def stored_generators(dataset: Any) -> dict[str, Generator]:
    """Each by the expression that leads to it. The global ones are not among them."""
    found = {}
    for place, item in held_objects(dataset):
        is_generator = issubclass(type(item), get_args(Generator)) and type(item) is not random.SystemRandom
        if is_generator and held_generators.private([item]):
            found[place] = item
    return found


def holds_generator(dataset: Any) -> bool:
    """If so, a batch may depend on which batches its worker has made before."""
    return bool(stored_generators(dataset))
