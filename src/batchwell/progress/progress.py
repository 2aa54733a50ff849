"""`Progress`: the one owner of where a loader stands."""

from __future__ import annotations

from typing import NamedTuple

from batchwell.progress.place import BatchInfo, Place

_STEPS_REMEMBERED = 2  # a framework may hold one batch that it trains on, and one that it has fetched ahead


class Ticket(NamedTuple):
    """Tells one pass from the others, and what it began from."""

    number: int
    beginnings: int
    choices: int


class Moment(NamedTuple):
    """All that `Progress` knows. Each event puts a new one in its place, so none is ever half done."""

    current: Place = Place()
    next_epoch: int = 0
    loaded: Place | None = None
    """Waits for a pass to deliver a batch from it."""
    before_steps: tuple[Place, ...] = ()
    """The places before the last batches, newest first."""
    last_batch: BatchInfo | None = None
    unfinished: Place | None = None
    """Where the newest pass stands, from its first batch to its end."""
    is_epoch_chosen: bool = False
    """Since the last pass used up its own."""
    passes: int = 0
    beginnings: int = 0
    """Counts the changes of where the next pass begins."""
    choices: int = 0
    """Counts those that the user made."""


class Progress:
    """Five events change it. Only the newest pass moves the place that is saved."""

    def __init__(self) -> None:
        self._now = Moment()

    @property
    def now(self) -> Moment:
        """All of it, for reading or for `undo`."""
        return self._now

    @property
    def upcoming(self) -> Place:
        """Where the next pass begins."""
        return self._now.loaded or self._now.current.start_of(self._now.next_epoch)

    def place(self, steps_back: int = 0) -> Place:
        """Where the loader stands, or stood before its last few batches."""
        return (self._now.current, *self._now.before_steps)[min(steps_back, len(self._now.before_steps))]

    def is_newest(self, ticket: Ticket) -> bool:
        """Whether no pass has begun since this one."""
        return ticket.number == self._now.passes

    def was_used_up(self, ticket: Ticket) -> bool:
        """Whether the next pass would no longer begin where this one did."""
        return ticket.beginnings != self._now.beginnings

    def was_redirected(self, ticket: Ticket) -> bool:
        """Whether the user has chosen another beginning for this pass."""
        return self.is_newest(ticket) and ticket.choices != self._now.choices

    def epoch_chosen(self, epoch: int) -> None:
        """Choosing the epoch that comes anyway keeps a loaded place within it."""
        now = self._now._replace(is_epoch_chosen=True)
        if epoch != now.next_epoch:
            now = _redirected(now, self.upcoming.start_of(epoch), loaded=None)
        elif epoch != now.current.epoch:
            now = now._replace(current=self.upcoming, before_steps=())
        self._now = now

    def state_loaded(self, place: Place) -> None:
        """The next pass begins at `place`."""
        self._now = _redirected(
            self._now._replace(is_epoch_chosen=True, unfinished=None), place, loaded=place
        )

    def pass_begun(self, place: Place, again: Ticket | None = None) -> Ticket:
        """`again` is the ticket of a pass that begins anew, having delivered nothing."""
        now = self._now
        number = now.passes + 1 if again is None else again.number
        if number >= now.passes:
            self._now = now._replace(current=place, passes=number, unfinished=None)
        return Ticket(number, now.beginnings, now.choices)

    def batch_delivered(self, ticket: Ticket, place: Place, batch: BatchInfo) -> None:
        """`place` is the one after that batch."""
        now = self._with_epoch_used_up(ticket, place)
        if ticket.number == now.passes:
            before_steps = (now.current, *now.before_steps[: _STEPS_REMEMBERED - 1])
            now = Moment(  # three times faster than `_replace`
                place,
                now.next_epoch,
                now.loaded,
                before_steps,
                batch,
                place,
                now.is_epoch_chosen,
                now.passes,
                now.beginnings,
                now.choices,
            )
        self._now = now

    def pass_ended(self, ticket: Ticket, place: Place) -> None:
        """The pass has given its last batch."""
        now = self._with_epoch_used_up(ticket, place)
        if ticket.number == now.passes:
            now = now._replace(current=now.loaded or place.start_of(now.next_epoch), unfinished=None)
        self._now = now

    def undo(self, moment: Moment) -> None:
        """Take back an event that was interrupted before the user saw its outcome."""
        self._now = moment

    def _with_epoch_used_up(self, ticket: Ticket, place: Place) -> Moment:
        """A pass uses up its epoch once, and not at all if another beginning has been set since."""
        now = self._now
        if ticket.beginnings != now.beginnings:
            return now
        return now._replace(
            next_epoch=place.epoch + 1, loaded=None, is_epoch_chosen=False, beginnings=now.beginnings + 1
        )


def _redirected(now: Moment, place: Place, loaded: Place | None) -> Moment:
    return now._replace(
        current=place,
        next_epoch=place.epoch,
        loaded=loaded,
        before_steps=(),
        beginnings=now.beginnings + 1,
        choices=now.choices + 1,
    )
