"""`convert`, and the pipeline that it returns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchwell.augment.conversion.holders import only_calls_its_attributes
from batchwell.augment.conversion.kinds import Kind, kind_of, plan_of
from batchwell.augment.conversion.names import flattened, library_name, pipelines_held_by, shown_name
from batchwell.augment.conversion.stretch import Stretch
from batchwell.augment.cpu.execution import result_of
from batchwell.augment.foreign import as_pil, checked, is_pixels
from batchwell.augment.plan import Plan
from batchwell.augment.step import Ending, Step, is_ours
from batchwell.augment.targets.foreign_steps import through_foreign
from batchwell.augment.targets.sample import Sample
from batchwell.storage.encoded import Encoded, as_encoded, is_encoded


def convert(transform: Callable[[Any], Any]) -> Step:
    """A pipeline of torchvision (v1 or v2) or timm as ours, with the same kinds of input and output.

    A step that has no equal among ours stays as it is. Print the result to see which, and why. It also takes
    a file's bytes, and turns those upright as all our steps do. After a change to `transform`, convert again.
    """
    if isinstance(transform, Step) and is_ours(transform):
        return transform
    return Converted(checked(transform))


class Converted(Step):
    """Runs ours in place of each stretch of `original`'s steps that gets an 8-bit RGB picture.

    Nobody knows what an unknown step returns, so that is decided as the picture comes by.
    """

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self._theirs = [_with_held_pipelines_converted(step) for step in flattened(original)]
        self._stretches: dict[tuple[int, Kind], Stretch] = {}
        self._obstacles = self._expected_obstacles()

    def __call__(self, image: Any, *others: Any, **targets: Any) -> Any:
        if others:  # as torchvision v2 takes masks and boxes
            return self.original(self._beside_others(image), *others, **targets)
        return super().__call__(image, **targets)

    def __repr__(self) -> str:
        lines = [f"{len(self._theirs) - len(self._obstacles)} of {len(self._theirs)} steps converted"]
        for position, step in enumerate(self._theirs):
            if position in self._obstacles:
                lines.append(f"  left       {shown_name(step)}: {_remark(step, self._obstacles[position])}")
            else:
                lines.append(f"  converted  {shown_name(step)}")
        return "\n".join(lines)

    @property
    def left(self) -> list[Any]:
        """The steps that stay as they are."""
        return [self._theirs[position] for position in self._obstacles]

    @property
    def steps(self) -> list[Any]:
        """What runs: our steps, and among them those that are left."""
        steps: list[Any] = []
        for position, stretch in self._expected_stretches():
            steps += stretch.steps if stretch.length else [self._theirs[position]]
        return steps

    @property
    def takes_encoded(self) -> bool:
        """A first step that is left gets from a source what it would have got without us."""
        return bool(self._theirs) and self._stretch_at(0, Kind.PIL).length > 0

    def _apply(self, image: Any, ending: Ending) -> Any:
        sample = Sample.of(image)
        if sample is not None:
            return self._with_targets(sample, ending).carried()
        image, position = self._opened(image), 0
        while position < len(self._theirs):
            stretch = self._stretch_for(image, position)
            if stretch is None:
                image = self._theirs[position](image)
                position += 1
            else:
                position += stretch.length
                plan = stretch.extended(plan_of(image))
                image = stretch.result(plan, self._ending_at(position, ending))
        return image

    def _extend(self, plan: Plan) -> Plan:
        """For `Batched`, which takes it only if no step is left."""
        return self._stretch_at(0, Kind.PIL).extended(plan)

    def _with_targets(self, sample: Sample, ending: Ending) -> Sample:
        """As `_apply`. Steps that are left treat targets as they do in `Compose`."""
        sample, position = sample._replace(image=self._opened(sample.image)), 0
        while position < len(self._theirs):
            stretch = self._stretch_for(sample.image, position)
            if stretch is None:
                sample = through_foreign(self._theirs[position], sample)
                position += 1
            else:
                position += stretch.length
                moved = Sample.of(stretch.extended(sample._replace(image=plan_of(sample.image)).carried()))
                assert moved is not None
                sample = moved._replace(image=stretch.result(moved.image, self._ending_at(position, ending)))
        return sample

    def _stretch_for(self, image: Any, position: int) -> Stretch | None:
        """None where their own step must run."""
        kind = kind_of(image)
        if kind is None or not self._stretch_at(position, kind).length:
            return None
        return self._stretch_at(position, kind)

    def _ending_at(self, position: int, ending: Ending) -> Ending:
        """A step that follows needs the picture now."""
        if position < len(self._theirs):
            return result_of
        return ending

    def _beside_others(self, image: Any) -> Any:
        """v2 would move the others, and pass a file's bytes by in silence."""
        if not is_encoded(image) or not self._stands_for_pil(image):
            return image
        data = as_encoded(image)
        data.exif_orientation = False  # v2's targets lie on the picture as Pillow opens it
        return as_pil(np.asarray(result_of(Plan.of(data))))

    def _opened(self, image: Any) -> Any:
        """What our sources and steps give, as the first step takes it."""
        if not self._stands_for_pil(image):
            return image
        if isinstance(image, Plan) and image.output is not None:
            return result_of(image)
        plan = Plan.of(image)
        if self.takes_encoded and plan.channels == 3:
            return plan
        return as_pil(np.asarray(result_of(plan)))

    def _stands_for_pil(self, image: Any) -> bool:
        if isinstance(image, Plan | Encoded):
            return True
        if is_encoded(image):
            return not self._begins_with_users_step()
        takes_arrays = self._stretch_at(0, Kind.ARRAY).length > 0
        return is_pixels(image) and self.takes_encoded and not takes_arrays

    def _begins_with_users_step(self) -> bool:
        """Such a step may be the one that decodes."""
        if not self._theirs or _conversions_held_by(self._theirs[0]):
            return False
        return library_name(self._theirs[0]) in (None, "torchvision.Lambda")

    def _ends_in_tensors(self) -> bool:
        whole = self._stretch_at(0, Kind.PIL)
        return whole.length == len(self._theirs) and whole.gives_tensor

    def _foreign_steps(self) -> Iterator[Any]:
        return iter(self.left)

    def _stretch_at(self, position: int, kind: Kind) -> Stretch:
        if (position, kind) not in self._stretches:
            self._stretches[position, kind] = Stretch.longest(self._theirs[position:], kind)
        return self._stretches[position, kind]

    def _expected_stretches(self) -> Iterator[tuple[int, Stretch]]:
        """By position, for a PIL image, if unknown steps return the kind they get. An empty one is left."""
        position, kind, obstacle = 0, Kind.PIL, ""
        while position < len(self._theirs):
            stretch = Stretch(kind, obstacle=obstacle) if obstacle else self._stretch_at(position, kind)
            yield position, stretch
            position += max(stretch.length, 1)
            kind = stretch.kind
            if stretch.gives_floats:
                obstacle = stretch.obstacle
            elif obstacle:
                obstacle = "it gets floats from a step that is left"

    def _expected_obstacles(self) -> dict[int, str]:
        return {position: each.obstacle for position, each in self._expected_stretches() if not each.length}


def _with_held_pipelines_converted(step: Any) -> Any:
    """A copy of a user's object that only calls the pipelines it holds. Any other step itself."""
    held = pipelines_held_by(step)
    if not held or not only_calls_its_attributes(step):
        return step
    holder = copy.copy(step)
    for name, value in held.items():
        vars(holder)[name] = list(map(Converted, value)) if isinstance(value, list) else Converted(value)
    return holder


def _conversions_held_by(step: Any) -> dict[str, Converted]:
    held = {}
    for name, value in getattr(step, "__dict__", {}).items():
        if isinstance(value, Converted):
            held[name] = value
        elif type(value) is list and value and isinstance(value[0], Converted):
            held |= {f"{name}[{number}]": each for number, each in enumerate(value)}
    return held


def _remark(step: Any, obstacle: str) -> str:
    """Why a step is left, and what has become of the pipelines within it."""
    if conversions := _conversions_held_by(step):
        reports = "".join(f"\n.{name}: {each}" for name, each in conversions.items())
        return "it runs the pipelines that it holds" + reports.replace("\n", "\n    ")
    if held := pipelines_held_by(step):
        return f"it may do more than call its pipelines. Convert those yourself: {', '.join(held)}"
    return obstacle
