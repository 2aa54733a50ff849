"""The three global random generators: `random`, `numpy.random` and torch's on the CPU."""

from __future__ import annotations

import base64
import contextlib
import pickle
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

ALL = frozenset({"random", "numpy", "torch"})
_TWISTER_WORDS = 624
_MOST_WORDS_DRAWN = 64 * _TWISTER_WORDS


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
    """Whatever is drawn within it, the generators go on afterwards as if nothing had been."""
    before = GeneratorStates.capture()
    try:
        yield
    finally:
        before.restore()


@dataclass(frozen=True, slots=True)
class GeneratorStates:
    """All three generators at one moment."""

    python: tuple[Any, ...]
    numpy: Any
    """The dict of `np.random.get_state`. It has a "key" if the generator is a Mersenne twister."""
    torch: torch.Tensor

    @classmethod
    def capture(cls) -> GeneratorStates:
        """As they are now."""
        return cls(random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state())

    def restore(self) -> None:
        """Put the generators back to this moment."""
        random.setstate(self.python)
        state = self.numpy["state"]
        if "key" in state:  # NumPy reads a list 20 times faster than an array here
            np.random.set_state({**self.numpy, "state": {**state, "key": state["key"].tolist()}})
        else:
            np.random.set_state(self.numpy)
        torch.set_rng_state(self.torch)

    def differing_from(self, other: GeneratorStates) -> list[str]:
        """The generators that were drawn from or seeded between the two moments."""
        is_same = {
            "random": self.python == other.python,
            "numpy": pickle.dumps(self.numpy) == pickle.dumps(other.numpy),
            "torch": torch.equal(self.torch, other.torch),
        }
        return [name for name in is_same if not is_same[name]]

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
        version, words, gauss = self.python
        python = [version, _to_text(np.array(words, "<u4")), gauss]
        return {"random": python, "numpy": numpy, "torch": torch_state_to_text(self.torch)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> GeneratorStates:
        """The inverse of `to_plain`. Raises if `plain` is damaged."""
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
        if "key" not in state:
            return ()
        return (*state["key"].tolist(), state["pos"])


def torch_state_to_text(state: torch.Tensor) -> str:
    """The state of a `torch.Generator`, for saved state."""
    return _to_text(state.numpy())


def torch_state_from_text(text: str) -> torch.Tensor:
    """The inverse of `torch_state_to_text`."""
    return torch.from_numpy(_from_text(text, "u1"))


def _continues(earlier: tuple[int, ...], later: tuple[int, ...]) -> bool:
    """Whether a twister in state `earlier` gets to `later` within some thousands of draws."""
    if earlier == later or not earlier or not later:
        return earlier == later

    def output(state: tuple[int, ...], words: int) -> bytes:
        twister = random.Random()
        twister.setstate((3, state, None))
        return twister.randbytes(4 * words)

    return output(later, 4) in output(earlier, _MOST_WORDS_DRAWN)


def _to_text(array: npt.NDArray[Any]) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _from_text(text: str, dtype: str) -> npt.NDArray[Any]:
    return np.frombuffer(base64.b64decode(text, validate=True), dtype).copy()
