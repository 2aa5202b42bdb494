"""A volume as a batch of square images, and back. Planes and tiles go into the batch, depth taps into the channels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ..ir.graph import Tensor
from ..ir.operators import Shape, Window
from ..te_ops.formulas import Input, Result
from ..te_ops.functions import let, like
from ..te_ops.stages import VOXEL, Expr, Index, Stage, at_most, choose, index, unravel, within
from .limits import MOST_ELEMENTS, U16
from .offers import Draft

_CALL_PIXELS = 256  # what a call is taken to cost, so that tiles are not cut smaller for a slight gain


@dataclass(frozen=True)
class Planes:
    """Tap j of plane i is the input's plane `start + i * step + j * gap`, or zeros if there is none."""

    count: int = 1
    start: int = 0
    step: int = 1
    taps: int = 1
    gap: int = 1


@dataclass(frozen=True)
class Cut:
    """The tiles along H or W. Tile i reads from `start + i * step`.

    Output o is in tile (o + crop) // outputs, at (o + crop) % outputs + skip.
    """

    count: int
    start: int
    step: int
    outputs: int
    crop: int = 0
    skip: int = 0


@dataclass(frozen=True)
class Tiles:
    side: int
    cuts: tuple[Cut, ...]
    padding: int = 0  # left to the routine

    @property
    def counts(self) -> Shape:
        return tuple(cut.count for cut in self.cuts)


def sliding_tiles(window: Window, channels: int, *, may_pad: bool = True) -> Tiles:
    """For a convolution or a pooling. `channels` is the most that a call reads or writes."""
    sizes, outputs, strides, reach = window.volume[1:], window.out_volume[1:], window.stride[1:], window.reach[1:]
    padding, widest = window.before[1], _widest(channels, max(strides))
    floor_formula = tuple((size + 2 * padding - r) // stride + 1 for size, r, stride in zip(sizes, reach, strides))
    pads = {*window.before[1:], *window.after[1:]} == {padding} and 2 * padding <= min(reach) * may_pad
    if pads and sizes[0] == sizes[1] and floor_formula == outputs and sizes[0] + 2 * padding + 1 <= widest:
        return Tiles(sizes[0], tuple(Cut(1, 0, 0, size) for size in outputs), padding)

    def side(tile: int) -> int:
        return max((tile - 1) * stride + r for stride, r in zip(strides, reach))

    tile = _cheapest_tile(outputs, (widest - max(reach)) // max(strides) + 1, side)
    axes = zip(outputs, window.before[1:], strides)
    return Tiles(side(tile), tuple(Cut(-(-size // tile), -before, tile * s, tile) for size, before, s in axes))


def transposed_tiles(window: Window, channels: int) -> Tiles:
    """The routine gives the uncropped result. Zeros after the input make it reach over any output padding."""
    strides, reach, crops = window.stride[1:], window.reach[1:], window.before[1:]
    ends = [crop + size for crop, size in zip(crops, window.out_volume[1:])]
    widest = (_widest(channels, max(strides)) - max(reach)) // max(strides) + 1
    whole = max(*window.volume[1:], *(-(-(end - r) // s) + 1 for end, r, s in zip(ends, reach, strides)))
    # A tile's outputs also hear from the inputs just before it. A kernel shorter than its stride ends early.
    halo = max((r - 1) // s for r, s in zip(reach, strides))
    extra = halo + any(r < s for r, s in zip(reach, strides))
    inputs = [-(-end // stride) for end, stride in zip(ends, strides)]
    tile = _cheapest_tile(inputs, widest - extra, lambda tile: tile + extra)
    if whole <= widest and _cost(inputs, max(inputs), whole) <= _cost(inputs, tile, tile + extra):
        return Tiles(whole, tuple(Cut(1, 0, 0, end, crop) for end, crop in zip(ends, crops)))
    axes = zip(inputs, strides, crops)
    return Tiles(tile + extra, tuple(Cut(-(-n // tile), -halo, tile, tile * s, crop, halo * s) for n, s, crop in axes))


def _widest(channels: int, stride: int) -> int:
    return min(U16 - stride, math.isqrt(MOST_ELEMENTS // channels))


def _cheapest_tile(sizes: Sequence[int], most: int, side: Callable[[int], int]) -> int:
    tiles = {max(1, min(-(-size // parts), most)) for size in sizes for parts in range(1, 9)}
    return min(sorted(tiles), key=lambda tile: _cost(sizes, tile, side(tile)))


def _cost(sizes: Sequence[int], tile: int, side: int) -> int:
    return math.prod(-(-size // tile) for size in sizes) * (side**2 + _CALL_PIXELS)


def to_images(draft: Draft, x: Tensor, channels: range, planes: Planes, tiles: Tiles, fill: int = 0) -> Tensor:
    """From (N, C, D, H, W) to (N * planes * tiles, channels * taps, side, side)."""
    shape = (x.shape[0], planes.count, *tiles.counts, len(channels), planes.taps, tiles.side, tiles.side)
    images = (math.prod(shape[:4]), len(channels) * planes.taps, tiles.side, tiles.side)
    is_whole = (len(channels), planes.taps, tiles.side, tiles.side) == x.shape[1:] and math.prod(shape[1:4]) == 1
    in_order = planes.taps == 1 or planes.gap == 1
    if not (is_whole and in_order) or planes.start or any(cut.start for cut in tiles.cuts):
        x = draft.formula(gather, [x], shape, channels.start, planes, tiles, fill)
    return draft.reshaped(x, images)


def from_images(draft: Draft, phases: Sequence[Tensor], samples: int, volume: Shape, tiles: Tiles) -> Tensor:
    """Back to (N, C, D, H, W). The planes of `phases` take turns along the depth."""
    images, channels, *sides = phases[0].shape
    shape = (samples, channels, *volume)
    is_whole = len(phases) == 1 and images == samples and (1, *sides) == volume
    if is_whole and not any(cut.crop or cut.skip for cut in tiles.cuts):
        return draft.reshaped(phases[0], shape)
    apart = (samples, images // samples // math.prod(tiles.counts), *tiles.counts, channels, *sides)
    return draft.formula(crop, [draft.reshaped(phase, apart) for phase in phases], shape, tiles)


def gather(first_channel: int, planes: Planes, tiles: Tiles, fill: int, result: Result, x: Input) -> Stage:
    def element(at: Index) -> Expr:
        voxel = [at.plane * planes.step + at.tap * planes.gap + planes.start]
        voxel += [at[f"tile_{axis}"] * cut.step + at[axis] + cut.start for axis, cut in zip("hw", tiles.cuts)]
        nearest = {axis: tirx.max(at_most(own, x.axes[axis] - 1), index(0)) for axis, own in zip(VOXEL, voxel)}
        inside, loaded = within(voxel, x.shape[2:]), x(at, channel=at.channel + first_channel, **nearest)
        # Loaded outside the select: inside it, the simplifier would drop the clamps.
        return let(loaded, lambda own: tirx.Select(inside, own, like(own, fill)))

    return result.named("sample", "plane", "tile_h", "tile_w", "channel", "tap", "h", "w")(element)


def crop(tiles: Tiles, result: Result, *phases: Input) -> Stage:
    def element(at: Index) -> Expr:
        place = {"plane": at.d // len(phases)}
        for axis, cut in zip("hw", tiles.cuts):
            tile, own = (0, at[axis] + cut.crop) if cut.count == 1 else unravel(at[axis] + cut.crop, (0, cut.outputs))
            place |= {f"tile_{axis}": tile, axis: own + cut.skip}
        names = ("sample", "plane", "tile_h", "tile_w", "channel", "h", "w")
        return choose(at.d % len(phases), [phase.named(*names)(at, **place) for phase in phases])

    return result(element)
