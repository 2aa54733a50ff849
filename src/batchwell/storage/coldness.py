"""Noticing that local files are not in the page cache, so that reading ahead is worth its cost."""

from __future__ import annotations

_SHORTEST_WAIT = 0.001  # seconds in one batch
_SHARE_OF_THE_WORK = 0.1
_FIRST_SPELL, _LONGEST_SPELL = 4, 256  # batches
_RELAPSE_WITHIN = 8  # batches, of which the first few may still have been read ahead


class Coldness:
    """A batch that waits begins a cold spell.

    Reading ahead hides the waits that called for it, so a spell ends by count. If the waits then come back,
    the next spell is twice as long.
    """

    def __init__(self) -> None:
        self.is_cold = False
        self._spell = _FIRST_SPELL
        self._batches_left = -_RELAPSE_WITHIN  # negative once a spell is over

    def changes_with(self, blocked_seconds: float, work_seconds: float) -> bool:
        """Take note of a batch. True if that begins or ends a spell."""
        self._batches_left -= 1
        if self.is_cold:
            self.is_cold = self._batches_left > 0
            return not self.is_cold
        if blocked_seconds < _SHORTEST_WAIT or blocked_seconds < _SHARE_OF_THE_WORK * work_seconds:
            return False
        if self._batches_left >= -_RELAPSE_WITHIN:
            self._spell = min(2 * self._spell, _LONGEST_SPELL)
        else:
            self._spell = _FIRST_SPELL
        self._batches_left, self.is_cold = self._spell, True
        return True
