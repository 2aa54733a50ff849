"""The three global random generators: `random`, `numpy.random` and torch's on the CPU."""

from __future__ import annotations

import base64
import contextlib
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

ALL = frozenset({"random", "numpy", "torch"})
_TWISTER_WORDS = 624


def seed_generators(seed: int, which: Collection[str] = ALL) -> None:
    """Seed from 128 bits. The three are all Mersenne twisters, so each gets other bits."""
    if "random" in which:
        random.seed(seed)
    if "numpy" in which:
        np.random.seed(seed & 0xFFFFFFFF)  # all that torch's takes, too; more words cost six times as much
    if "torch" in which:
        torch.default_generator.manual_seed(seed >> 65)  # torch.manual_seed is 100 times slower


@contextlib.contextmanager
def generators_put_back() -> Iterator[None]:
    before = GeneratorStates.capture()
    try:
        yield
    finally:
        before.restore()


@dataclass(frozen=True, slots=True)
class GeneratorStates:
    python: tuple[Any, ...]
    numpy: Any
    torch: torch.Tensor

    @classmethod
    def capture(cls) -> GeneratorStates:
        return cls(random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state())

    def restore(self) -> None:
        random.setstate(self.python)
        state = self.numpy["state"]
        if "key" in state:  # NumPy reads a list 20 times faster than an array here
            np.random.set_state({**self.numpy, "state": {**state, "key": state["key"].tolist()}})
        else:
            np.random.set_state(self.numpy)
        torch.set_rng_state(self.torch)

    def reseeded_since(self, earlier: GeneratorStates) -> frozenset[str]:
        """The generators that were seeded anew, and not just drawn from."""
        seeds = [torch.Generator().set_state(states.torch).initial_seed() for states in (earlier, self)]
        continued = {
            "random": _continues(earlier.python[1], self.python[1]),
            "numpy": _continues(earlier._numpy_twister(), self._numpy_twister()),
            "torch": seeds[0] == seeds[1],
        }
        return frozenset(name for name, same in continued.items() if not same)

    def to_plain(self) -> dict[str, Any]:
        """Strings and numbers only, for saved state."""
        numpy = {**self.numpy, "state": dict(self.numpy["state"])}
        if "key" in numpy["state"]:
            numpy["state"]["key"] = _to_text(numpy["state"]["key"].astype("<u4"))
        python = [self.python[0], _to_text(np.array(self.python[1], "<u4")), self.python[2]]
        return {"random": python, "numpy": numpy, "torch": torch_state_to_text(self.torch)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> GeneratorStates:
        version, words, gauss = plain["random"]
        numpy = {**plain["numpy"], "state": dict(plain["numpy"]["state"])}
        if "key" in numpy["state"]:
            numpy["state"]["key"] = _from_text(numpy["state"]["key"], "<u4")
        python = (version, tuple(_from_text(words, "<u4").tolist()), gauss)
        states = cls(python, numpy, torch_state_from_text(plain["torch"]))
        with generators_put_back():
            states.restore()  # damage shows now, and not in the middle of a pass
        return states

    def _numpy_twister(self) -> tuple[int, ...]:
        state = self.numpy["state"]
        return (*state["key"].tolist(), state["pos"]) if "key" in state else ()


def torch_state_to_text(state: torch.Tensor) -> str:
    return _to_text(state.numpy())


def torch_state_from_text(text: str) -> torch.Tensor:
    return torch.from_numpy(_from_text(text, "u1"))


def _continues(earlier: tuple[int, ...], later: tuple[int, ...]) -> bool:
    """Whether a twister in state `earlier` gets to `later` within some thousands of draws."""
    if earlier == later or not earlier or not later:
        return earlier == later

    def output(state: tuple[int, ...], words: int) -> bytes:
        twister = random.Random()
        twister.setstate((3, state, None))
        return twister.randbytes(4 * words)

    return output(later, 4) in output(earlier, 64 * _TWISTER_WORDS)


def _to_text(array: Any) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _from_text(text: str, dtype: str) -> Any:
    return np.frombuffer(base64.b64decode(text, validate=True), dtype).copy()
