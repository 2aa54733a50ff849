"""An image on its way through a pipeline, with its targets.

Steps know nothing of targets. They extend a plan whose source is `Annotated`, and the operations that they
have added are afterwards read off as moves.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from batchwell.augment.foreign import is_pixels
from batchwell.augment.picture import JpegPart
from batchwell.augment.plan import Plan, Shared, Size
from batchwell.augment.targets.moves import Move, Rules, moves_of
from batchwell.augment.targets.reading import read_targets
from batchwell.augment.targets.targets import Targets
from batchwell.base.scope import transforming
from batchwell.images.decoding import open_stored
from batchwell.images.jpeg import Jpeg
from batchwell.images.masks import Frame, check_drawn_on
from batchwell.images.pillow_formats import Image
from batchwell.images.pixels import Box
from batchwell.storage.encoded import Encoded, as_encoded, is_encoded


class Sample(NamedTuple):
    """An image, and targets that have yet to catch up with it."""

    image: Any
    """A plan, or what a foreign step has given."""
    targets: Targets
    moves: tuple[Move, ...] = ()
    """What has been done to the image and not yet to the targets."""
    rules: Rules = Rules()
    """For the moves to come."""

    @classmethod
    def of(cls, carried: Any) -> Sample | None:
        """The opposite of `carried`, with the operations added since. None for an image without targets."""
        if isinstance(carried, Sample):
            return carried
        if not isinstance(carried, Plan) or not isinstance(carried.source, Annotated):
            return None
        sample, plan = carried.source.sample, carried.source.plan
        moves = moves_of(carried.operations, plan.size, sample.rules)
        for operation in carried.operations:
            plan = plan.then(operation)
        return Sample(plan.ending_in(carried.output), sample.targets, sample.moves + moves, sample.rules)

    @property
    def size(self) -> Size:
        """That of the image now."""
        if self.moves:
            return self.moves[-1].new_size
        return self.targets.size

    def carried(self) -> Any:
        """As a plan that any step can extend. Where the image is a tensor, there is none."""
        plan = self.image
        if is_pixels(plan) or isinstance(plan, Image.Image):
            plan = Plan.of(plan)
        if not isinstance(plan, Plan):
            return self
        return Plan(Annotated(plan.ending_in(None), self), plan.shape, (), plan.output)

    def under(self, rules: Rules) -> Sample:
        """With other rules. If they do not suit the targets, it raises now and not when a draw needs them."""
        self.targets.check(rules)
        return self._replace(rules=rules)

    def caught_up(self) -> Targets:
        """The targets where they lie on the image now."""
        return self.targets.moved(self.moves)


class Annotated(Shared):
    """A source with targets. As on any shared source, a plan keeps every operation that is added."""

    def __init__(self, plan: Plan, sample: Sample) -> None:
        super().__init__(plan)
        self.sample = sample


def with_targets(image: Any, keywords: dict[str, Any]) -> Any:
    """What a step's `_apply` takes for a call with these keywords besides `image`."""
    if not keywords:
        return image
    given = dict(keywords)
    drawn_on = given.pop("drawn_on", None)
    check_drawn_on(drawn_on)
    with transforming():
        plan, frame = _opened(image)
        return Sample(plan, read_targets(given, frame, drawn_on)).carried()


def _opened(image: Any) -> tuple[Plan, Frame]:
    if not is_encoded(image):
        plan = Plan.of(image)
        return plan, Frame(getattr(image, "filename", "") or "the image", plan.size)
    if not isinstance(image, Encoded):
        image = as_encoded(image)
        image.name = "the image"
    opened, orientation = open_stored(image)
    if isinstance(opened, Jpeg):
        plan = Plan.of(JpegPart(opened, Box(0, 0, *orientation.turned(opened.size))))
    else:
        plan = Plan.of(orientation.upright(opened))
    return plan, Frame(image.name, plan.size, orientation)
