"""The shape, type and layout of a tensor that is made of pictures."""

from __future__ import annotations

from typing import NamedTuple

import torch

from batchwell.augment.plan import Plan


class Form(NamedTuple):
    """All that is known of such a tensor before its values are."""

    batch_shape: tuple[int, ...]
    """Empty for a single picture."""
    picture_shape: tuple[int, ...]
    dtype: torch.dtype
    channels_first: bool
    """In `picture_shape`. Otherwise they come last, or have no axis."""
    is_interleaved: bool
    """Whether a pixel's channels lie side by side in memory."""

    @classmethod
    def of(cls, plan: Plan) -> Form:
        """That of what the CPU gives for `plan`."""
        output = plan.output
        if output is None:
            return cls((), plan.shape, torch.uint8, channels_first=False, is_interleaved=True)
        shape = (len(output.scale), *plan.size)
        return cls((), shape, output.dtype, channels_first=True, is_interleaved=output.channels_last)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole tensor."""
        return self.batch_shape + self.picture_shape

    @property
    def channels(self) -> int:
        """Of one picture."""
        if self.channels_first:
            return self.picture_shape[0]
        if len(self.picture_shape) == 2:
            return 1
        return self.picture_shape[2]

    def empty(self, device: torch.device) -> torch.Tensor:
        """A new tensor of this form."""
        if not (self.channels_first and self.is_interleaved):
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        channels, height, width = self.picture_shape
        memory = torch.empty((*self.batch_shape, height, width, channels), dtype=self.dtype, device=device)
        return memory.movedim(-1, -3).detach()  # autograd treats views differently

    def as_planes(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of a tensor of this form as pictures x channels x height x width."""
        if self.channels_first:
            return tensor.view(-1, *self.picture_shape)
        return tensor.view(-1, *self.picture_shape[:2], self.channels).movedim(-1, 1)
