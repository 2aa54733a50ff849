"""The seeded shuffle. It is a stored format: no change here may alter a single result."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.base.scope import derive_seed

MAX_LENGTH = 1 << 62
_SORTED_UP_TO = 1 << 16  # a Feistel network is visibly uneven on a few bits; sorting random keys is exact
_ROUNDS = 8


class Permutation:
    """A shuffle of `range(length)`, of which any part can be had in time and memory that fit that part."""

    def __init__(self, length: int, *key: int | str) -> None:
        if length > MAX_LENGTH:
            raise ValueError(f"cannot shuffle {length:,} samples; the limit is {MAX_LENGTH:,}")
        self.length = length
        self._keys = [np.uint64(derive_seed("order", *key, turn) >> 64) for turn in range(_ROUNDS)]
        small = length <= _SORTED_UP_TO
        self._table = np.argsort(random_words(length, "order", *key), kind="stable") if small else None

    def __getitem__(self, positions: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
        if self._table is not None:
            return self._table[positions]
        values: npt.NDArray[np.uint64] = self._encipher(positions.astype(np.uint64))
        outside = np.flatnonzero(values >= np.uint64(self.length))
        while outside.size:  # cycle walking: the network permutes the next power of two
            values[outside] = again = self._encipher(values[outside])
            outside = outside[again >= np.uint64(self.length)]
        return values.view(np.int64)

    def _encipher(self, values: Any) -> Any:
        bits = (self.length - 1).bit_length()
        low_bits, high_bits = bits // 2, bits - bits // 2
        high, low = values >> np.uint64(low_bits), values & np.uint64((1 << low_bits) - 1)
        for first, second in zip(self._keys[::2], self._keys[1::2], strict=True):
            high ^= _mix_top(low + first) >> np.uint64(64 - high_bits)
            low ^= _mix_top(high + second) >> np.uint64(64 - low_bits)
        return high << np.uint64(low_bits) | low


def random_words(count: int, *key: int | str) -> npt.NDArray[np.uint64]:
    """Distinct 64-bit numbers that depend on `key` and on no library's generator."""
    start = np.uint64(derive_seed(*key) >> 64)
    return _mix(np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + start)


def hashed(numbers: npt.NDArray[np.int64], keys: Any) -> npt.NDArray[np.uint64]:
    """A 64-bit number for each of `numbers`. `keys` is one such number, or one for each."""
    return _mix(numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + keys)


def shuffled_within(
    positions: npt.NDArray[np.int64], lengths: npt.NDArray[np.int64], keys: npt.NDArray[np.uint64]
) -> npt.NDArray[np.int64]:
    """Many shuffles at once: what lies at each position in the shuffle of `range(length)` that its key picks.

    The Feistel network's halves are the two digits of a number in a base near sqrt(length), so that few
    values fall outside. The base is even, since with an odd one the network makes only half of all orders.
    """
    bases = (np.sqrt(lengths).astype(np.uint64) | np.uint64(1)) + np.uint64(1)
    values = _enciphered(positions.astype(np.uint64), bases, keys).view(np.int64)
    outside = np.flatnonzero(values >= lengths)
    while outside.size:
        values[outside] = again = _enciphered(values[outside].view(np.uint64), bases[outside], keys[outside])
        outside = outside[again.view(np.int64) >= lengths[outside]]
    return values


def _enciphered(values: Any, bases: Any, keys: Any) -> npt.NDArray[np.uint64]:
    high, low = np.divmod(values, bases)
    for turn in range(_ROUNDS):
        chance = _mix_top(low + keys + np.uint64(turn << 32)) >> np.uint64(32)
        high += chance * bases >> np.uint64(32)
        high, low = low, np.minimum(high, high - bases)  # modulo the base: what falls below 0 is huge
    return high * bases + low  # type: ignore[no-any-return]


def _mix(words: Any) -> npt.NDArray[np.uint64]:
    """SplitMix64's finalizer, in place."""
    words = _mix_top(words)
    words ^= words >> np.uint64(31)
    return words  # type: ignore[no-any-return]


def _mix_top(words: Any) -> npt.NDArray[np.uint64]:
    """The same but for its last step, which leaves the top 31 bits as they are."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    return words  # type: ignore[no-any-return]
