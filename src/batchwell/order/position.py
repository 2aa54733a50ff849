"""How far an order has come within one epoch."""

from __future__ import annotations

from typing import Any, NamedTuple

from batchwell.order.budget import Limits
from batchwell.order.coverage import Coverage
from batchwell.order.leg import Leg
from batchwell.order.own_state import OwnState
from batchwell.order.shard import Step

CHECKSUM_MODULUS = 1 << 61


class Position(NamedTuple):
    """What has been delivered, and all that is needed to draw the epoch's order again."""

    done: Coverage = Coverage()
    sampler_batches: int = 0
    """How many of a batch sampler's batches all ranks together have delivered."""
    checksum: int | None = 0
    """Of a sampler's output. None where every rank has other indices."""
    sampler_epoch: int | None = None
    snapshots: dict[str, Any] | None = None
    """Without a seed: the generators as the sampler found them. Its first draw fills this in."""
    packed_for: Limits | None = None
    sampler_start: OwnState | None = None
    """The sampler's own state before the epoch."""
    sampler_state: OwnState | None = None
    """The sampler's own state after the newest step."""
    sampler_ended: bool = False
    has_begun: bool = False
    legs: tuple[Leg, ...] = ()
    """Under `shuffle="blocks"`: the ranks that the epoch has had so far."""

    def after(self, step: Step) -> Position:
        """With this step delivered."""
        checksum = self.checksum
        if checksum is not None:
            checksum = (checksum + step.checksum) % CHECKSUM_MODULUS
        return Position(  # three times faster than `_replace`, and this runs for each batch
            self.done.after(step.covers),
            self.sampler_batches + len(step.covers),
            checksum,
            self.sampler_epoch,
            self.snapshots,
            self.packed_for,
            self.sampler_start,
            step.sampler_state,
            self.sampler_ended or step.ends_sampler,
            self.has_begun,
            self.legs,
        )
