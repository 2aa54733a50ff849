"""uint8 planes to the tensor that a model takes, written straight into the batch."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from batchwell.augment.cpu import loops
from batchwell.augment.cpu.erasures import erase_planes
from batchwell.augment.plan import Output
from batchwell.images.pixels import Pixels
from batchwell.libraries.compiled import compiled, helper, numba, pointer_at, read_only

STORED_AS = {
    torch.float32: np.float32,
    torch.float16: np.float16,
    torch.bfloat16: np.int16,
    torch.uint8: np.uint8,
}
"""NumPy has no bfloat16, so its bits are held as integers."""


def normalized(planes: Pixels, output: Output) -> torch.Tensor:
    """A tensor of its own."""
    memory = np.empty(stored_shape(planes.shape[1:], output), STORED_AS[output.dtype])
    write_normalized(planes, output, memory)
    result = as_tensor(memory, output)
    if output.channels_last:
        result.stacks_channels_last = True  # type: ignore[attr-defined]  # collation would undo the layout
    return result


def stored_shape(size: tuple[int, ...], output: Output) -> tuple[int, ...]:
    """That of the memory for one picture. A grey one is repeated to as many channels as `output` has."""
    if output.channels_last:
        return (*size, len(output.scale))
    return (len(output.scale), *size)


def write_normalized(planes: Pixels, output: Output, memory: Pixels) -> None:
    """Into contiguous memory of `stored_shape`, and of the type in `STORED_AS`."""
    if output.dtype is torch.float32 and not output.channels_last:
        _write(planes, output, memory)
    elif output.dtype is torch.uint8 and not output.channels_last:
        _copy_levels(planes, output, memory)
    else:
        values = np.empty((len(output.scale), *planes.shape[1:]), np.float32)
        _write(planes, output, values)
        as_tensor(memory, output).copy_(torch.from_numpy(values))


def as_tensor(memory: Pixels, output: Output) -> torch.Tensor:
    """What `write_normalized` has written, for one picture or for a batch of them."""
    tensor = torch.from_numpy(memory)
    if tensor.dtype is not output.dtype:
        tensor = tensor.view(output.dtype)
    if output.channels_last:
        return tensor.movedim(-1, -3)
    return tensor


def _write(planes: Pixels, output: Output, values: Pixels) -> None:
    scale, offset = np.array([output.scale, output.offset], np.float32)
    _fill(planes, scale, offset, values)
    for erase in output.erasures:
        erase_planes(values, erase)


def _copy_levels(planes: Pixels, output: Output, levels: Pixels) -> None:
    loops.copy(np.broadcast_to(planes, levels.shape), levels)
    for erase in output.erasures:
        erase_planes(levels, erase)


@helper
def _fill_row(address: int, step: int, scale: float, offset: float, row: Any) -> None:
    pixels = pointer_at(address)
    for x in range(len(row)):
        row[x] = np.float32(pixels[x * step]) * scale + offset


@compiled(
    numba.void(read_only(numba.uint8, 3, "A"), *[read_only(numba.float32, 1)] * 2, numba.float32[:, :, ::1])
)
def _fill(planes: Any, scales: Any, offsets: Any, result: Any) -> None:
    plane, line, step = planes.strides
    for channel in range(len(result)):
        scale, offset = scales[channel], offsets[channel]
        for y in range(result.shape[1]):
            address = np.intp(planes.ctypes.data) + channel % len(planes) * plane + y * line
            # A constant step lets the compiler use vector instructions.
            if step == 1:
                _fill_row(address, 1, scale, offset, result[channel, y])
            elif step == -1:
                _fill_row(address, -1, scale, offset, result[channel, y])
            elif step == 3:
                _fill_row(address, 3, scale, offset, result[channel, y])
            else:
                _fill_row(address, step, scale, offset, result[channel, y])
