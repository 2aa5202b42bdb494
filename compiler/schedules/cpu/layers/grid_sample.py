"""Sampling at coordinates. A block of points is located once, in vectors, and then serves every channel."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import tirx

from ....ir.formulas import GridSample
from ....ir.layers import LayerKernel
from ....ir.sizes import Size, bounds, smaller
from ....target import CpuTarget
from ....te_ops.sampling import blended, first_tap, position
from ....te_ops.stages import Expr, index
from ...loops import Statement, grid, lanes, loop, pieces, tasks
from ...scratch import Scratch, using
from ..families import OfLayer
from ..steps.result import element_of
from .memory import Arguments


@dataclass(frozen=True)
class Sampling(OfLayer):
    name = "grid_sample"
    computes = GridSample
    choices: ClassVar = {"points": (16, 32, 64, 128, 256, 512)}

    points: int = 64  # of a block, so that the stores which gather a vector have left the core before it is loaded

    def schedule(self, kernel: LayerKernel, target: CpuTarget) -> Any:
        assert isinstance(layer := kernel.operator, GridSample)
        arguments = Arguments(kernel, target)
        (source, coordinates), dtype = arguments.inputs, arguments.dtype
        samples, channels, points = kernel.result.shape
        volume, strides = source.view.shape[2:], source.view.strides[2:]
        width = arguments.lanes if isinstance(points, Size) else min(arguments.lanes, points)
        vectors = self.points // width if isinstance(points, Size) else min(self.points // width, pieces(points, width))
        whole = "int32" if bounds(source.view.span)[1] < 1 << 31 else "int64"
        offsets = Scratch("offsets", [vectors, width], whole)
        distances = Scratch("distances", [len(volume), vectors, width], dtype)
        rows = list(itertools.product(*(range(1 if size == 1 else layer.taps) for size in volume[:-1])))
        pairs = Scratch("pairs", [len(rows), vectors, width, layer.taps], dtype)

        def block(numbers: Sequence[Expr]) -> Statement:
            sample, number = numbers

            def point(vector: Expr, lane: Expr) -> Expr:
                return element_of(number * vectors + vector, lane, points, width)

            def locate(vector: Expr) -> Statement:
                first = Scratch("first", [width], "int32")

                def along(axis: int) -> Statement:
                    def place(lane: Expr) -> Expr:
                        return position(layer, coordinates(sample, point(vector, lane), len(volume) - 1 - axis), size)

                    size, row, stride = volume[axis], [axis, vector], index(strides[axis]).astype(whole)
                    return tirx.stmt_seq(
                        distances.fill(row, place),
                        first.fill([], lambda lane: first_tap(layer, distances(*row, lane), size)),
                        distances.fill(row, lambda lane: distances(*row, lane) - first(lane).astype(dtype)),
                        offsets.fill([vector], lambda lane: offsets(vector, lane) + first(lane).astype(whole) * stride),
                    )

                return using([first], offsets.cleared(vector), *map(along, range(len(volume))))

            def read(channel: Expr, first: Expr, steps: Sequence[Expr]) -> Expr:
                voxel = [step * smaller(size - 1, 1) for size, step in zip(volume, steps)]
                return source.at(first.astype("int64") + source.offset([sample, channel, *voxel]))

            def write(channel: Expr, vector: Expr, lane: Expr, tap: Callable[[Sequence[int]], Expr]) -> Statement:
                value = blended(layer, volume, [distances(axis, vector, lane) for axis in range(len(volume))], tap)
                return arguments.write([sample, channel, point(vector, lane)], value)

            def with_first(at: Sequence[Expr], body: Callable[[Expr], Statement]) -> Statement:
                first = Scratch("first", [1], whole)
                return using([first], first.store([0], offsets(*at)), body(first(0)))

            def one_channel(channel: Expr) -> Statement:
                """The two taps of a row are one load. That beats a gather, which LLVM would make of scalar loads."""

                def gather(at: Sequence[Expr], first: Expr) -> Statement:
                    def copy(number: int, row: Sequence[int]) -> Statement:
                        return pairs.fill([number, *at], lambda step: read(channel, first, [*row, step]))

                    return tirx.stmt_seq(*itertools.starmap(copy, enumerate(rows)))

                def blend(vector: Expr) -> Statement:
                    taps = {(*row, step): Scratch("tap", [width], dtype) for row in rows for step in range(layer.taps)}
                    parting = (_part(pairs, [rows.index(at[:-1]), vector], at[-1], own) for at, own in taps.items())
                    last = lanes(width, lambda lane: write(channel, vector, lane, lambda at: taps[tuple(at)](lane)))
                    return using(list(taps.values()), *parting, last)

                gathering = grid([vectors, width], lambda at: with_first(at, lambda first: gather(at, first)))
                return using([pairs], gathering, loop(vectors, blend))

            def one_point(at: Sequence[Expr]) -> Statement:
                count = min(arguments.lanes, channels)

                def blend(first: Expr, channel: Expr) -> Statement:
                    return write(channel, at[0], at[1], lambda steps: read(channel, first, steps))

                def vector(first: Expr, number: Expr) -> Statement:
                    return lanes(count, lambda lane: blend(first, element_of(number, lane, channels, count)))

                return with_first(at, lambda first: loop(pieces(channels, count), lambda number: vector(first, number)))

            has_vectors = source.view.is_channels_last and bounds(2 * channels - arguments.lanes)[0] >= 0
            along_channels = has_vectors and not isinstance(channels, Size)
            rest = grid([vectors, width], one_point) if along_channels else loop(channels, one_channel)
            return using([offsets, distances], loop(vectors, locate), rest)

        work = vectors * width * (channels + 1) * len(rows)
        return arguments.function(tasks([samples, pieces(points, vectors * width)], work, block))


def _part(pairs: Scratch, row: Sequence[Expr], step: int, result: Scratch) -> Statement:
    """One of each pair, by a shuffle. TVM would load a strided vector a lane at a time."""
    width, taps = pairs.view.shape[-2:]
    if 1 in (width, taps):
        return result.fill([], lambda lane: pairs(*row, lane, step))
    both = tirx.BufferLoad(pairs.buffer, [tirx.Ramp(pairs.offset([*row, 0, 0]), index(1), taps * width)])
    picked = tirx.Shuffle([both], list(range(step, taps * width, taps)))
    return tirx.BufferStore(result.buffer, picked, [tirx.Ramp(index(0), index(1), width)])
