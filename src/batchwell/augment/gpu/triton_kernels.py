"""The Triton kernels that run a program's table: `lookups`, `operations`, `outputs` and `erasures`.

A kernel's programs each take one block of one row. The arithmetic is that of the `cpu` package, in the same
order, so that most results are equal to the bit. A compiled `/` of float32 is only approximate, so that is
written as `tl.div_rn`.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# Triton reads annotations as types of its own, so the kernels' arguments have none.

import threading
from typing import Any

import torch
import triton
import triton.language as tl

from batchwell.augment.cpu.adjustments import GREY_WEIGHTS, HUE_STRETCH
from batchwell.augment.cpu.erasures import HASH_FACTORS, NOISE_BITS
from batchwell.augment.gpu import program as layout
from batchwell.augment.gpu.form import Form
from batchwell.augment.gpu.program import Kind, Launch, Round
from batchwell.augment.gpu.torch_erasures import quantiles_on
from batchwell.augment.plan import PAD_MODES

BLOCK = 512
COUNTING_BLOCK = 2048
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}  # a fused multiply-add would round unlike the CPU's
_MOST_PLACES = 1 << 31  # within a picture, they are 32-bit numbers
_launching = threading.Lock()  # a first launch compiles, which two threads must not do at once

# Kernels can read only such globals.
_VIEW, _TARGET = tl.constexpr(layout.VIEW), tl.constexpr(layout.TARGET)
_NEW_HEIGHT, _NEW_WIDTH = tl.constexpr(layout.NEW_HEIGHT), tl.constexpr(layout.NEW_WIDTH)
_PARAMETERS, _COLUMNS = tl.constexpr(layout.PARAMETERS), tl.constexpr(layout.COLUMNS)
_MOST_CHANNELS, _LOOKUP_BYTES = tl.constexpr(layout.MOST_CHANNELS), tl.constexpr(layout.LOOKUP_BYTES)
_RED, _GREEN, _BLUE = map(tl.constexpr, GREY_WEIGHTS)
_RED_MILLS, _GREEN_MILLS, _BLUE_MILLS = (tl.constexpr(round(1000 * weight)) for weight in GREY_WEIGHTS)
_HUE_STRETCH, _NO_NOISE = tl.constexpr(HUE_STRETCH), tl.constexpr(layout.NO_NOISE)
_FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, HASH_FACTORS)
_SPARE_BITS = tl.constexpr(32 - NOISE_BITS)
_REFLECT, _SYMMETRIC = tl.constexpr(PAD_MODES.index("reflect")), tl.constexpr(PAD_MODES.index("symmetric"))
_SCALE_NEAREST = tl.constexpr(Kind.SCALE_NEAREST.value)
_SCALE_BILINEAR = tl.constexpr(Kind.SCALE_BILINEAR.value)
_SCALE_BICUBIC = tl.constexpr(Kind.SCALE_BICUBIC.value)
_PLAIN_BICUBIC = tl.constexpr(Kind.PLAIN_BICUBIC.value)
_WARP_NEAREST = tl.constexpr(Kind.WARP_NEAREST.value)
_WARP_BILINEAR = tl.constexpr(Kind.WARP_BILINEAR.value)
_WARP_BILINEAR_AS_PILLOW = tl.constexpr(Kind.WARP_BILINEAR_AS_PILLOW.value)
_WARP_BICUBIC = tl.constexpr(Kind.WARP_BICUBIC.value)
_PAD = tl.constexpr(Kind.PAD.value)
_BLUR = tl.constexpr(Kind.BLUR.value)
_ERASE = tl.constexpr(Kind.ERASE.value)
_COLOR = tl.constexpr(Kind.COLOR.value)
_HUE = tl.constexpr(Kind.HUE.value)
_SHARPEN_INSIDE = tl.constexpr(Kind.SHARPEN_INSIDE.value)
_FIRST_LOOKUP = tl.constexpr(layout.FIRST_LOOKUP.value)
_BRIGHTNESS = tl.constexpr(Kind.BRIGHTNESS.value)
_POSTERIZE = tl.constexpr(Kind.POSTERIZE.value)
_SOLARIZE = tl.constexpr(Kind.SOLARIZE.value)
_SOLARIZE_ADD = tl.constexpr(Kind.SOLARIZE_ADD.value)
_CONTRAST = tl.constexpr(Kind.CONTRAST.value)
_AUTO_CONTRAST = tl.constexpr(Kind.AUTO_CONTRAST.value)
_EQUALIZE_AS_PILLOW = tl.constexpr(Kind.EQUALIZE_AS_PILLOW.value)


def run(round_: Round, arena: torch.Tensor, forms: list[Form], tensors: list[torch.Tensor]) -> None:
    """Queue a round's work on the current stream. Its sources are in the arena already."""
    _check_sizes(round_, forms)
    table = torch.from_numpy(round_.table)
    if arena.is_cuda:  # the interpreter's is not
        # A copy from unpinned memory could wait for all the work that is queued on the stream.
        table = table.pin_memory().to(arena.device, non_blocking=True)
    with _launching, torch.cuda.device_of(arena):
        for launch in round_.passes:
            rows, blocks = launch.end - launch.first, triton.cdiv(launch.most_pixels, BLOCK)
            grid: Any = (rows, launch.most_channels)
            if launch.has_lookups:
                lookups[grid](arena, table, launch.first, COUNTING_BLOCK, **OPTIONS)
            grid = (rows * blocks, launch.most_channels)
            operations[grid](arena, table, launch.first, blocks, BLOCK, **OPTIONS)
        for number, launch in round_.outputs.items():
            _write_tensor(outputs, arena, table, launch, forms[number], tensors[number])
        for number, launch in round_.erasures:
            _write_tensor(erasures, quantiles_on(arena.device), table, launch, forms[number], tensors[number])


def _write_tensor(
    kernel: Any, source: torch.Tensor, table: torch.Tensor, launch: Launch, form: Form, tensor: torch.Tensor
) -> None:
    blocks = triton.cdiv(launch.most_pixels * form.channels, BLOCK)
    grid = ((launch.end - launch.first) * blocks,)
    kernel[grid](
        source, table, launch.first, blocks, tensor, form.channels, form.is_interleaved, BLOCK, **OPTIONS
    )


def _check_sizes(round_: Round, forms: list[Form]) -> None:
    # An output can be the larger, as grey is repeated for each of its channels.
    output_sizes = [launch.most_pixels * forms[number].channels for number, launch in round_.outputs.items()]
    if max(round_.arena_bytes, *output_sizes) >= _MOST_PLACES:
        raise ValueError("a picture that needs 2 GiB of GPU memory or more cannot be transformed there")


# Triton would compile again for each argument that is 1 or a multiple of 16, but for `do_not_specialize`.
@triton.jit(do_not_specialize=["first", "blocks"])
def operations(arena, table, first, blocks, BLOCK: tl.constexpr):
    """One operation of any kind on each picture. The second axis of the grid is the channel."""
    row = table + (first + tl.program_id(0) // blocks) * _COLUMNS
    start, channel = tl.program_id(0) % blocks * BLOCK, tl.program_id(1)
    picture, row_step, pixel_step, channel_step, height, width, channels = _view(arena, row)
    new_height, new_width = _integer(row + _NEW_HEIGHT), _integer(row + _NEW_WIDTH)
    count = new_height * new_width
    if (start < count) & (channel < channels):
        kind, parameters = _integer(row), row + _PARAMETERS
        target = arena + tl.load(row + _TARGET).to(tl.int64)
        plane = picture + channel * channel_step
        places = start + tl.arange(0, BLOCK)
        at = tl.minimum(places, count - 1)  # spare lanes repeat the last pixel, so that loads need no mask
        y, x = at // new_width, at % new_width
        if kind == _SCALE_NEAREST:
            from_y, from_x = _nearest(y, height, new_height), _nearest(x, width, new_width)
            value = _level(plane + from_y * row_step + from_x * pixel_step)
        elif kind == _SCALE_BILINEAR:
            value = _scaled(plane, row_step, pixel_step, height, width, y, x, new_height, new_width, 1)
        elif kind == _SCALE_BICUBIC:
            value = _scaled(plane, row_step, pixel_step, height, width, y, x, new_height, new_width, 2)
        elif kind <= _PLAIN_BICUBIC:
            value = _scaled_plainly(
                plane, row_step, pixel_step, height, width, y, x, new_height, new_width, kind
            )
        elif kind <= _WARP_BICUBIC:
            value = _warped(plane, row_step, pixel_step, height, width, y, x, parameters, channel, kind)
        elif kind == _PAD:
            mode = _integer(parameters + 2)
            from_y = _inside(y - _integer(parameters), height, mode)
            from_x = _inside(x - _integer(parameters + 1), width, mode)
            value = _level(plane + from_y * row_step + from_x * pixel_step)
        elif kind == _BLUR:
            if _integer(parameters) == 0:
                value = _blurred(plane + x * pixel_step, row_step, y, height, parameters)
            else:
                value = _blurred(plane + y * row_step, pixel_step, x, width, parameters)
        elif kind == _ERASE:
            value = _erased(_level(plane + y * row_step + x * pixel_step), y, x, parameters, channel)
        elif kind == _HUE:
            value = _turned(picture + y * row_step + x * pixel_step, channel_step, channel, parameters)
        elif kind == _COLOR:
            value = _saturated(picture + y * row_step + x * pixel_step, channel_step, channel, parameters)
        elif kind <= _SHARPEN_INSIDE:
            value = _sharpened(plane, row_step, pixel_step, height, width, y, x, parameters, kind)
        else:
            level = tl.load(plane + y * row_step + x * pixel_step).to(tl.int32)
            value = _level(target - _LOOKUP_BYTES + 256 * channel + level)
        tl.store(target + channel * count + places, _to_byte(value), places < count)


@triton.jit(do_not_specialize=["first"])
def lookups(arena, table, first, BLOCK: tl.constexpr):
    """For the rows that look levels up: each channel's table, written in front of the row's target."""
    row = table + (first + tl.program_id(0)) * _COLUMNS
    kind, channel = _integer(row), tl.program_id(1)
    picture, row_step, pixel_step, channel_step, height, width, channels = _view(arena, row)
    if (kind >= _FIRST_LOOKUP) & (channel < channels):
        amount, rounding = tl.load(row + _PARAMETERS), tl.load(row + _PARAMETERS + 1)
        levels = tl.arange(0, 256)
        scaled = levels.to(tl.float32) * (1 + amount).to(tl.float32)
        if kind == _BRIGHTNESS:
            result = scaled + rounding.to(tl.float32)
        elif kind == _POSTERIZE:
            kept_bits = tl.maximum(amount.to(tl.int32), 1)
            result = (levels & (0xFF00 >> kept_bits)).to(tl.float32)
        elif kind == _SOLARIZE:
            result = tl.where(levels.to(tl.float64) >= amount, 255 - levels, levels).to(tl.float32)
        elif kind == _SOLARIZE_ADD:
            result = tl.where(levels < 128, levels + amount.to(tl.int32), levels).to(tl.float32)
        elif kind == _CONTRAST:
            mean = _mean_grey(picture, row_step, pixel_step, channel_step, height, width, channels, BLOCK)
            result = scaled + (rounding - amount * mean).to(tl.float32)
        else:
            counts = _histogram(picture + channel * channel_step, row_step, pixel_step, height, width, BLOCK)
            result = _spread(counts, levels, rounding, kind).to(tl.float32)
        target = arena + tl.load(row + _TARGET).to(tl.int64)
        tl.store(target - _LOOKUP_BYTES + 256 * channel + levels, _to_byte(result))


@triton.jit(do_not_specialize=["first", "blocks"])
def outputs(
    arena,
    table,
    first,
    blocks,
    tensor,
    CHANNELS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each picture scaled, offset and cast into its place in `tensor`, in the order of that one's memory."""
    row = table + (first + tl.program_id(0) // blocks) * _COLUMNS
    picture, row_step, pixel_step, channel_step, height, width, channels = _view(arena, row)
    count = height * width * CHANNELS
    places = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    at = tl.minimum(places, count - 1)
    if INTERLEAVED:
        channel, pixel = at % CHANNELS, at // CHANNELS
    else:
        channel, pixel = at // (height * width), at % (height * width)
    plane = picture + tl.minimum(channel, channels - 1) * channel_step  # grey is repeated
    level = _level(plane + pixel // width * row_step + pixel % width * pixel_step)
    value = level
    for each in tl.static_range(CHANNELS):
        scale, offset = _real(row + _PARAMETERS + each), _real(row + _PARAMETERS + _MOST_CHANNELS + each)
        value = tl.where(channel == each, level * scale + offset, value)
    target = tensor + tl.load(row + _TARGET).to(tl.int64) * count
    tl.store(target + places, value.to(tensor.dtype.element_ty), places < count)


@triton.jit(do_not_specialize=["first", "blocks"])
def erasures(
    quantiles,
    table,
    first,
    blocks,
    tensor,
    CHANNELS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A box of each picture in `tensor` is overwritten, with values or with the noise of `cpu.erasures`."""
    row = table + (first + tl.program_id(0) // blocks) * _COLUMNS
    parameters = row + _PARAMETERS
    height, width = _integer(row + _VIEW + 4), _integer(row + _VIEW + 5)
    box_width = _integer(row + _NEW_WIDTH)
    area = _integer(row + _NEW_HEIGHT) * box_width
    places = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    at = tl.minimum(places, area * CHANNELS - 1)
    channel = at // area
    y, x = _integer(parameters) + at % area // box_width, _integer(parameters + 1) + at % box_width
    seed = tl.load(parameters + 4).to(tl.int64)
    if seed == _NO_NOISE:
        value = _real(parameters + 5 + channel)
    else:
        bits = (seed + at).to(tl.uint32)
        bits = (bits ^ (bits >> 16)) * _FIRST_FACTOR
        bits = (bits ^ (bits >> 15)) * _SECOND_FACTOR
        value = tl.load(quantiles + (bits >> _SPARE_BITS).to(tl.int32))
    target = tensor + tl.load(row + _TARGET).to(tl.int64) * (height * width * CHANNELS)
    if INTERLEAVED:
        cells = target + (y * width + x) * CHANNELS + channel
    else:
        cells = target + (channel * height + y) * width + x
    tl.store(cells, value.to(tensor.dtype.element_ty), places < area * CHANNELS)


@triton.jit
def _view(arena, row):
    """A row's `ArenaView`, with its start as a pointer."""
    view = row + _VIEW
    picture = arena + tl.load(view).to(tl.int64)
    row_step, pixel_step, channel_step = _integer(view + 1), _integer(view + 2), _integer(view + 3)
    return (
        picture,
        row_step,
        pixel_step,
        channel_step,
        _integer(view + 4),
        _integer(view + 5),
        _integer(view + 6),
    )


@triton.jit
def _integer(cell):
    return tl.load(cell).to(tl.int32)


@triton.jit
def _real(cell):
    return tl.load(cell).to(tl.float32)


@triton.jit
def _level(pixel):
    return tl.load(pixel).to(tl.float32)


@triton.jit
def _to_byte(value):
    return tl.minimum(tl.maximum(value, 0.0), 255.0).to(tl.int32).to(tl.uint8)


@triton.jit
def _nearest(place, length, new_length):
    """The input that lies under the centre of the output at `place`."""
    return ((2 * place.to(tl.int64) + 1) * length // (2 * new_length)).to(tl.int32)


@triton.jit
def _scaled(plane, row_step, pixel_step, height, width, y, x, new_height, new_width, RADIUS: tl.constexpr):
    """A weighted mean of the inputs that the filter covers, plus the half that rounds it."""
    top, above, row_spacing, rows = _taps(y, height, new_height, RADIUS)
    left, before, column_spacing, columns = _taps(x, width, new_width, RADIUS)
    total, weights = tl.zeros(y.shape, tl.float32), tl.zeros(y.shape, tl.float32)
    for down in range(rows):
        row_weight = _filter(above + down * row_spacing, RADIUS)
        line = plane + (top + down) * row_step
        for across in range(columns):
            inside = (top + down < height) & (left + across < width)
            weight = tl.where(inside, row_weight * _filter(before + across * column_spacing, RADIUS), 0.0)
            total += weight * tl.load(line + (left + across) * pixel_step, inside, 0).to(tl.float32)
            weights += weight
    return tl.div_rn(total, weights) + 0.5


@triton.jit
def _taps(place, length, new_length, RADIUS: tl.constexpr):
    """An output's inputs: the first, its distance and their spacing in the filter's units, and how many."""
    step = tl.div_rn(length.to(tl.float32), new_length.to(tl.float32))
    stretch = tl.maximum(step, 1.0)
    centre = (place.to(tl.float32) + 0.5) * step
    first = tl.maximum(centre - RADIUS * stretch + 0.5, 0.0).to(tl.int32)
    count = (2 * RADIUS * stretch).to(tl.int32) + 1
    distance = tl.div_rn(first.to(tl.float32) + 0.5 - centre, stretch)
    return first, distance, tl.div_rn(1.0, stretch), tl.minimum(count, length)


@triton.jit
def _filter(distance, RADIUS: tl.constexpr):
    distance = tl.abs(distance)
    if RADIUS == 1:
        weight = tl.maximum(1 - distance, 0.0)
    else:  # Keys' kernel with a = -0.5
        near = (1.5 * distance - 2.5) * distance * distance + 1
        far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
        weight = tl.where(distance < 1, near, tl.where(distance < 2, far, 0.0))
    return weight


@triton.jit
def _scaled_plainly(plane, row_step, pixel_step, height, width, y, x, new_height, new_width, kind):
    """Without antialiasing: the nearest four by four pixels, of which the outermost are repeated."""
    from_y = (y.to(tl.float32) + 0.5) * tl.div_rn(height.to(tl.float32), new_height.to(tl.float32)) - 0.5
    from_x = (x.to(tl.float32) + 0.5) * tl.div_rn(width.to(tl.float32), new_width.to(tl.float32)) - 0.5
    total = tl.full(y.shape, 0.5, tl.float32)
    for down in range(-1, 3):
        tap_y = tl.floor(from_y) + down
        line, row_weight = plane + _clamped(tap_y, height) * row_step, _plain_filter(tap_y - from_y, kind)
        for across in range(-1, 3):
            tap_x = tl.floor(from_x) + across
            weight = row_weight * _plain_filter(tap_x - from_x, kind)
            total += weight * _level(line + _clamped(tap_x, width) * pixel_step)
    return total


@triton.jit
def _plain_filter(distance, kind):
    """A triangle, or Keys' kernel with a = -0.75."""
    distance = tl.abs(distance)
    near = (1.25 * distance - 2.25) * distance * distance + 1
    far = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
    return tl.where(kind == _PLAIN_BICUBIC, tl.where(distance < 1, near, far), tl.maximum(1 - distance, 0.0))


@triton.jit
def _clamped(place, length):
    """A whole number that is a float, as the nearest place within `length`."""
    return tl.minimum(tl.maximum(place, 0.0), (length - 1).to(tl.float32)).to(tl.int32)


@triton.jit
def _warped(plane, row_step, pixel_step, height, width, y, x, parameters, channel, kind):
    """`parameters` are a `plan.Matrix`, and then each channel's fill."""
    centre_y, centre_x = y.to(tl.float32) + 0.5, x.to(tl.float32) + 0.5
    from_x = _real(parameters) * centre_x + (_real(parameters + 1) * centre_y + _real(parameters + 2))
    from_y = _real(parameters + 3) * centre_x + (_real(parameters + 4) * centre_y + _real(parameters + 5))
    fill = _real(parameters + 6 + channel)
    if kind == _WARP_NEAREST:
        value = _sample(plane, row_step, pixel_step, height, width, tl.floor(from_y), tl.floor(from_x), fill)
    elif kind >= _WARP_BILINEAR_AS_PILLOW:
        value = _sample_as_pillow(
            plane, row_step, pixel_step, height, width, from_y - 0.5, from_x - 0.5, kind
        )
        value = tl.where((from_y >= 0) & (from_y < height) & (from_x >= 0) & (from_x < width), value, fill)
    else:
        top, left = tl.floor(from_y - 0.5), tl.floor(from_x - 0.5)
        value = tl.full(y.shape, 0.5, tl.float32)
        for down in tl.static_range(2):
            for across in tl.static_range(2):
                share = (1 - tl.abs(from_y - 0.5 - top - down)) * (1 - tl.abs(from_x - 0.5 - left - across))
                value += share * _sample(
                    plane, row_step, pixel_step, height, width, top + down, left + across, fill
                )
    return value


@triton.jit
def _sample(plane, row_step, pixel_step, height, width, y, x, fill):
    """At whole numbers `y` and `x`, which are floats and may lie outside."""
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    level = tl.load(plane + y.to(tl.int32) * row_step + x.to(tl.int32) * pixel_step, inside, 0)
    return tl.where(inside, level.to(tl.float32), fill)


@triton.jit
def _sample_as_pillow(plane, row_step, pixel_step, height, width, y, x, kind):
    """Between pixels, whose centres are the whole numbers. The outermost are repeated."""
    top = tl.floor(y)
    first = _along(plane + _clamped(top, height) * row_step, pixel_step, width, x, kind)
    second = _along(plane + _clamped(top + 1, height) * row_step, pixel_step, width, x, kind)
    if kind == _WARP_BICUBIC:
        before = _along(plane + _clamped(top - 1, height) * row_step, pixel_step, width, x, kind)
        after = _along(plane + _clamped(top + 2, height) * row_step, pixel_step, width, x, kind)
        value = _cubic(before, first, second, after, y - top)
    else:
        value = first + (second - first) * (y - top)
    return value


@triton.jit
def _along(line, pixel_step, width, x, kind):
    left = tl.floor(x)
    first = _level(line + _clamped(left, width) * pixel_step)
    second = _level(line + _clamped(left + 1, width) * pixel_step)
    if kind == _WARP_BICUBIC:
        before = _level(line + _clamped(left - 1, width) * pixel_step)
        after = _level(line + _clamped(left + 2, width) * pixel_step)
        value = _cubic(before, first, second, after, x - left)
    else:
        value = first + (second - first) * (x - left)
    return value


@triton.jit
def _cubic(before, first, second, after, share):
    """Keys' kernel with a = -1."""
    third_power = (first - before) + (after - second)
    second_power = (before - first) - third_power
    return first + share * ((second - before) + share * (second_power + share * third_power))


@triton.jit
def _inside(place, length, mode):
    """The place that stands for one beyond the edge, as `np.pad` chooses it in the mode of this number."""
    if mode == _SYMMETRIC:
        place = tl.maximum(place, -1 - place) % (2 * length)
        place = tl.minimum(place, 2 * length - 1 - place)
    elif (mode == _REFLECT) & (length > 1):
        place = tl.abs(place) % (2 * length - 2)
        place = tl.minimum(place, 2 * length - 2 - place)
    return tl.minimum(tl.maximum(place, 0), length - 1)


@triton.jit
def _blurred(line, step, place, length, parameters):
    """Along one axis. Each weight follows from the last, as a compiled power would be approximate."""
    radius, decay, outermost = _integer(parameters + 1), _real(parameters + 2), _real(parameters + 3)
    mode = _integer(parameters + 4)
    total = _level(line + place * step)
    weights = tl.full([], 1.0, tl.float32)
    weight, factor = decay, decay
    for distance in range(1, radius + 1):
        share = tl.where(distance == radius, weight * outermost, weight)
        before = _level(line + _inside(place - distance, length, mode) * step)
        after = _level(line + _inside(place + distance, length, mode) * step)
        total += share * (before + after)
        weights += 2 * share
        factor *= decay * decay
        weight *= factor
    return tl.div_rn(total, weights) + 0.5


@triton.jit
def _erased(level, y, x, parameters, channel):
    down, across = y - _integer(parameters), x - _integer(parameters + 1)
    in_rows = (down >= 0) & (down < _integer(parameters + 2))
    in_columns = (across >= 0) & (across < _integer(parameters + 3))
    return tl.where(in_rows & in_columns, _real(parameters + 5 + channel), level)


@triton.jit
def _turned(pixel, channel_step, channel, parameters):
    """With its hue turned, as in `cpu.adjustments`."""
    red, green, blue = _level(pixel), _level(pixel + channel_step), _level(pixel + 2 * channel_step)
    high = tl.maximum(red, tl.maximum(green, blue))
    span = high - tl.minimum(red, tl.minimum(green, blue))
    hue = tl.where(high == green, blue - red + 2 * span, red - green + 4 * span)
    turns = tl.load(parameters)
    sixths = (6 * (turns - tl.floor(turns))).to(tl.float32)
    hue = _wrapped(tl.where(high == red, green - blue, hue) + sixths * span, span)
    hue = _wrapped(hue + (5 - 2 * channel).to(tl.float32) * span, span)
    return (high - tl.minimum(tl.maximum(tl.minimum(hue, 4 * span - hue), 0.0), span)) * _HUE_STRETCH


@triton.jit
def _wrapped(hue, span):
    return tl.where(hue >= 6 * span, hue - 6 * span, hue)


@triton.jit
def _saturated(pixel, channel_step, channel, parameters):
    """Away from the pixel's grey."""
    grey = (
        _level(pixel) * _RED
        + _level(pixel + channel_step) * _GREEN
        + _level(pixel + 2 * channel_step) * _BLUE
    )
    factor = (1 + tl.load(parameters)).to(tl.float32)
    amount, rounding = _real(parameters), _real(parameters + 1)
    return _level(pixel + channel * channel_step) * factor + (rounding - amount * grey)


@triton.jit
def _sharpened(plane, row_step, pixel_step, height, width, y, x, parameters, kind):
    """Away from a 3 x 3 average whose centre counts five times, mirrored about the outermost pixels."""
    centre = _level(plane + y * row_step + x * pixel_step)
    detail = 9 * centre
    for down in tl.static_range(-1, 2):
        line = plane + _reflected(y + down, height) * row_step
        for across in tl.static_range(-1, 2):
            detail -= _level(line + _reflected(x + across, width) * pixel_step)
    value = detail * (tl.load(parameters) / 13).to(tl.float32) + centre + _real(parameters + 1)
    is_border = (y == 0) | (y == height - 1) | (x == 0) | (x == width - 1)
    return tl.where(is_border & (kind == _SHARPEN_INSIDE), centre, value)


@triton.jit
def _reflected(place, length):
    """-1 becomes 1, and `length` becomes `length - 2`. In a picture of one pixel, both become 0."""
    last = length - 1
    return tl.maximum(last - tl.abs(last - tl.abs(place)), 0)


@triton.jit
def _mean_grey(picture, row_step, pixel_step, channel_step, height, width, channels, BLOCK: tl.constexpr):
    """In float64, from exact sums. In thousandths, the weights are whole numbers."""
    count = height * width
    if channels == 1:
        channel_step = 0
    totals = tl.zeros([BLOCK], tl.int64)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        pixel = picture + at // width * row_step + at % width * pixel_step
        red = tl.load(pixel, at < count, 0).to(tl.int32)
        green = tl.load(pixel + channel_step, at < count, 0).to(tl.int32)
        blue = tl.load(pixel + 2 * channel_step, at < count, 0).to(tl.int32)
        totals += (red * _RED_MILLS + green * _GREEN_MILLS + blue * _BLUE_MILLS).to(tl.int64)
    return tl.sum(totals, 0).to(tl.float64) / (1000 * count.to(tl.float64))


@triton.jit
def _histogram(plane, row_step, pixel_step, height, width, BLOCK: tl.constexpr):
    """How many pixels have each level."""
    count = height * width
    counts = tl.zeros([256], tl.int32)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        level = tl.load(plane + at // width * row_step + at % width * pixel_step, at < count, 0)
        counts += tl.histogram(level.to(tl.int32), 256)
    spare_lanes = tl.cdiv(count, BLOCK) * BLOCK - count  # they were counted as black
    return (counts - tl.where(tl.arange(0, 256) == 0, spare_lanes, 0)).to(tl.int64)


@triton.jit
def _spread(counts, levels, rounding, kind):
    """The table of auto-contrast or of an equalization, as a quotient of integers. A flat channel stays."""
    darkest = tl.min(tl.where(counts > 0, levels, 255), 0)
    brightest = tl.max(tl.where(counts > 0, levels, 0), 0)
    up_to = tl.cumsum(counts, 0)
    if kind == _AUTO_CONTRAST:
        span = (brightest - darkest).to(tl.int64)
        # (level - darkest) * 255 / span + rounding, with both sides doubled, as rounding may be a half.
        dividend = (levels - darkest) * 510 + (2 * rounding).to(tl.int64) * span
        divisor = 2 * span
    elif kind == _EQUALIZE_AS_PILLOW:
        divisor = tl.sum(tl.where(levels < brightest, counts, 0), 0) // 255
        dividend = up_to - counts + divisor // 2
    else:  # as OpenCV
        divisor = tl.sum(tl.where(levels > darkest, counts, 0), 0)
        dividend = (up_to - (tl.sum(counts, 0) - divisor)) * 255 + divisor // 2
    return tl.where(divisor > 0, dividend // tl.maximum(divisor, 1), levels)
