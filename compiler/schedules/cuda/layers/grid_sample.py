"""Sampling at coordinates. A thread locates a point once, and blends several of its channels."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import tirx

from ....ir.formulas import GridSample
from ....ir.kernel import item_bytes
from ....ir.layers import LayerKernel
from ....target import CudaTarget
from ....te_ops.sampling import first_tap, linear_shares, position
from ....te_ops.stages import Expr
from ...template import ceil_div
from ..cost import Cost, view_bytes
from ..warps.estimate import L2_LATENCY, MEMORY_LATENCY
from ..warps.statements import Code, Condition, all_of, below, unravel
from ..warps.tensors import Arguments, Position, Tensor, run_length
from .family import OfLayer, arithmetic_of, up_to, write_result

_AXIS_INSTRUCTIONS = 25  # to locate a point along one axis
_REGISTERS = 64


@dataclass(frozen=True)
class Sampling(OfLayer):
    name = "grid_sample"
    computes = GridSample

    team: int  # threads that share a point's channels
    threads: int

    @classmethod
    def space(cls, kernel: LayerKernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        return {"team": up_to((1, 2, 4, 8, 16, 32), kernel.result.shape[1] // _run(kernel)), "threads": (128, 256)}

    def costs(self, kernel: LayerKernel, target: CudaTarget) -> list[Cost]:
        assert isinstance(layer := kernel.operator, GridSample)
        (samples, channels, points), source, run = kernel.result.shape, kernel.inputs[0], _run(kernel)
        axes, turns = len(source.shape) - 2, ceil_div(channels, run * self.team)
        # The first cache serves a warp's load a sector at a time, unless a team's sectors are one line.
        apart = 32 / min(self.team, 128 // (run * item_bytes(source.dtype))) if source.is_channels_last else 2
        instructions = axes * _AXIS_INSTRUCTIONS + turns * layer.taps**axes * (4 * apart + 3 * run)
        blocks, moved = ceil_div(samples * points * self.team, self.threads), view_bytes(*kernel.inputs, kernel.result)
        return [Cost(blocks, self.threads, _REGISTERS, instructions, moved, waits=MEMORY_LATENCY + turns * L2_LATENCY)]

    def schedule(self, kernel: LayerKernel, target: CudaTarget) -> Any:
        code, (samples, _, points) = Code(), kernel.result.shape
        arguments, parts = Arguments(code, kernel), ceil_div(points * self.team, self.threads)
        with code.launch(samples * parts, self.threads) as (block, thread):
            (sample, part), together = unravel(block, [samples, parts]), self.threads // self.team
            if kernel.inputs[0].is_channels_last:
                point, member = unravel(thread, [together, self.team])
            else:
                member, point = unravel(thread, [self.team, together])
            point = code.named(part * together + point, "point")
            with code.when(points % together == 0 or below(point, points)):
                self._blend(code, arguments, kernel, code.named(sample, "sample"), point, member)
        return arguments.function()

    def _blend(
        self, code: Code, arguments: Arguments, kernel: LayerKernel, sample: Expr, point: Expr, member: Expr
    ) -> None:
        assert isinstance(layer := kernel.operator, GridSample)
        channels, run = kernel.result.shape[1], _run(kernel)
        taps = _taps(code, layer, arguments["input1"], kernel, sample, point)
        with code.loop(ceil_div(channels, run * self.team), "turn", unrolled=False) as turn:
            channel = code.named((turn * self.team + member) * run, "channel")
            with code.when(channels % (run * self.team) == 0 or below(channel, channels)):
                reads = [arguments["input0"].read([sample, channel, *tap.voxel], run, tap.is_read) for tap in taps]
                terms = ([value * tap.weight for value, tap in zip(values, taps)] for values in zip(*reads))
                blends = [functools.reduce(tirx.Add, each) for each in terms]
                write_result(code, arguments, kernel, [sample, channel, point], blends, 1)


class _Tap(NamedTuple):
    voxel: Position
    is_read: Condition
    weight: Expr


def _taps(code: Code, layer: GridSample, grid: Tensor, kernel: LayerKernel, sample: Expr, point: Expr) -> list[_Tap]:
    """A point's taps, with the weights of all axes multiplied once for all channels."""
    dtype = arithmetic_of(kernel)
    zero, one = (tirx.const(number, dtype) for number in (0, 1))
    taps = [_Tap([], True, one)]
    for coordinate, size in enumerate(reversed(kernel.inputs[0].shape[2:])):
        place = code.value(position(layer, grid[sample, point, coordinate], size))
        first = code.value(first_tap(layer, place, size), "first")
        distance = code.value(place.astype(dtype) - first.astype(dtype))
        shares = [(tirx.NE(distance, zero), one)] if layer.is_nearest else linear_shares(distance, size)
        taps = [
            _Tap(
                [first + step, *tap.voxel],
                code.value(all_of(tirx.Not(is_far), tap.is_read), "is_read"),
                code.value(tirx.Select(is_far, zero, tap.weight * weight), "weight"),
            )
            for step, (is_far, weight) in enumerate(shares)
            for tap in taps
        ]
    return taps


def _run(kernel: LayerKernel) -> int:
    """The channels of one access."""
    return run_length(kernel.inputs[0], kernel.result.shape[1])
