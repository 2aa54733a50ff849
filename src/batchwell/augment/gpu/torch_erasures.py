"""`cpu.erasures` in torch operations. The noise is made on the device that it is for."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from batchwell.augment.cpu.erasures import HASH_FACTORS, NOISE_BITS, normal_quantiles
from batchwell.augment.plan import Erase

_LOW_32_BITS = 0xFFFFFFFF


@functools.cache
def quantiles_on(device: torch.device) -> Tensor:
    """The copy is complete when this returns, so any stream may read it."""
    return torch.from_numpy(normal_quantiles()).to(device)


def erase_pictures(pictures: Tensor, erase: Erase) -> None:
    """In place, for a tensor whose last axes are channels x height x width."""
    top, left, height, width = erase.box
    part = pictures[..., top : top + height, left : left + width]
    if erase.noise_seed is None:
        for channel, value in enumerate(erase.values):
            part[..., channel, :, :].fill_(value)
        return
    places = torch.arange(part.shape[-3:].numel(), device=part.device)
    bits = (erase.noise_seed + places) & _LOW_32_BITS
    bits = ((bits ^ (bits >> 16)) * HASH_FACTORS[0]) & _LOW_32_BITS
    bits = ((bits ^ (bits >> 15)) * HASH_FACTORS[1]) & _LOW_32_BITS
    part.copy_(quantiles_on(part.device)[bits >> (32 - NOISE_BITS)].view(part.shape[-3:]))
