"""The weight gradient of depthwise, stem and narrow layers: a thread sums a few weights over a share of the boxes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.operators import WeightGradient
from ....target import CudaTarget
from ....te_ops.operands import Operands, Position
from ....te_ops.stages import ALWAYS, TAPS, Expr, Index, at_most, compute, reduce, unravel, within
from ...layouts import along_channels
from ...template import ceil_div, element_bytes
from ..cost import WARP, Cost, CostedTemplate, view_bytes, words
from ..steps.boxes import BOXES, OUTPUTS, Box, box_choices
from ..steps.grid import Total, coordinates
from .direct import filter_choices, shares_little

_MOST_UNROLLED = 2500  # multiply-adds
_SPARE_REGISTERS = 48


@dataclass(frozen=True)
class DirectGradient(CostedTemplate):
    name = "gradient_direct"
    computes = WeightGradient
    layouts = staticmethod(along_channels)

    box: tuple[int, ...]  # voxels of one step; a thread has every tap of the axes with more than one
    filters: int  # of a thread
    steps: int

    @classmethod
    def suits(cls, kernel: Kernel, target: CudaTarget) -> bool:
        return shares_little(kernel.convolution)

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        filters = filter_choices(kernel.convolution.group_filters)
        return {"box": box_choices(kernel.convolution), "filters": filters, "steps": (2, 4, 8, 16, 32, 64, 128)}

    @classmethod
    def default(cls, kernel: Kernel, target: CudaTarget) -> Self:
        return cls.best(itertools.starmap(cls, itertools.product(*cls.space(kernel, target).values())), kernel, target)

    def is_legal(self, kernel: Kernel, target: CudaTarget) -> bool:
        taps = math.prod(Box(kernel.convolution, self.box).unrolled.values())
        return taps * math.prod(self.box) * self.filters <= _MOST_UNROLLED and super().is_legal(kernel, target)

    def costs(self, kernel: Kernel, target: CudaTarget) -> list[Cost]:
        assert kernel.source and kernel.gradient
        convolution, box = kernel.convolution, Box(kernel.convolution, self.box)
        threads = self._threads(kernel, box)
        sums, gradients = math.prod(box.unrolled.values()) * self.filters, math.prod(self.box) * self.filters
        planes, columns = convolution.channels, convolution.groups * threads["part"]
        together = planes * threads["part"] if threads["lane"] == 1 else 1
        loading = 4 * box.window_size * box.lines(kernel.source, together, min(planes, together), 1)
        loading += 4 * gradients * box.lines(kernel.gradient, together, min(columns, together), self.filters)
        step = math.hypot(sums * math.prod(self.box) * words(kernel) + 3 * (box.window_size + gradients) + 40, loading)
        count = math.prod(threads.values())
        stored = count * sums * element_bytes(kernel)
        registers = (sums + box.window_size + gradients) * words(kernel) + _SPARE_REGISTERS
        moved = view_bytes(kernel.source, kernel.gradient) + stored
        main = Cost.of_threads(count, registers, self.steps * step + 8 * sums + 60, moved)
        return [main, Cost.of_threads(count * sums // 32 + 1, 32, 300, stored)]

    def schedule(self, kernel: Kernel, target: CudaTarget) -> Any:
        convolution, operands, box = kernel.convolution, Operands(kernel), Box(kernel.convolution, self.box)
        threads, filters = self._threads(kernel, box), convolution.group_filters
        boxes, lanes, gradient = [convolution.batch, *box.boxes.values()], threads["lane"], operands.gradient
        assert gradient

        def number(at: Index) -> Expr:
            return (at.share * self.steps + at.step) * lanes + at.lane

        def place(at: Index) -> Index:
            """Boxes past the last one repeat it."""
            kept = at_most(number(at), math.prod(boxes) - 1)
            return at.but(**dict(zip(("sample", *BOXES), coordinates(kept, boxes))))

        def exists(at: Index) -> Expr:
            return tirx.all(number(at) < math.prod(boxes), within(box.voxel(place(at)), convolution.out_volume))

        def read_gradient(at: Index) -> Expr:
            channel = at.group * filters + at_most(at.part * self.filters + at.filter, filters - 1)
            value = gradient[(place(at).sample, channel, *box.voxel(place(at)))]
            return tirx.if_then_else(exists(at), value, operands.constant(0))

        def term(at: Index) -> Expr:
            """An input that no output reads stays out, since it may be infinite."""
            return tirx.Select(exists(at), box.input(window, at) * held(at), operands.constant(0))

        def share(at: Index, number: Expr) -> Expr:
            part, filter_ = unravel(at.column, [threads["part"], self.filters])
            return shares(at, share=number // lanes, lane=number % lanes, part=part, filter=filter_)

        def locate(at: Index) -> tuple[Position, Expr]:
            return (at.group * filters + at.column, at.channel, *at.on(TAPS)), ALWAYS

        walk = {"share": threads["share"], "lane": lanes, "step": self.steps, "group": convolution.groups}
        window = box.window(operands, {**walk, "channel": convolution.group_channels}, place)
        held = compute("held", {**walk, "part": threads["part"], "filter": self.filters, **box.outputs}, read_gradient)
        # Stored so that the threads of a warp write side by side.
        axes = {"share": threads["share"], **box.unrolled, "filter": self.filters, **threads}
        sums = reduce("sums", axes, {"step": self.steps, **box.outputs}, term)
        shares = compute("shares", axes, sums)
        weights = {**dict(zip(TAPS, convolution.kernel)), "group": convolution.groups}
        weights |= {"channel": convolution.group_channels, "column": filters}
        total = Total(operands, weights, threads["share"] * lanes, share, locate)

        grid = total.output.grid()
        total.schedule(grid)
        grid.launch(shares, list(threads), [*box.unrolled, "filter"])
        grid.in_registers(sums, shares, "lane", ["step"], [*OUTPUTS, *box.unrolled, "filter"])
        grid.in_registers(window, sums, "step", unrolled=list(box.unrolled))
        grid.in_registers(held, sums, "step", unrolled=["filter", *OUTPUTS])
        return total.output.function(grid)

    def _threads(self, kernel: Kernel, box: Box) -> dict[str, int]:
        """In planar tensors the lanes of a warp take neighbouring boxes, and otherwise neighbouring channels."""
        assert kernel.source and kernel.gradient
        convolution = kernel.convolution
        lanes = 1 if kernel.source.is_channels_last or kernel.gradient.is_channels_last else WARP
        return {
            "share": ceil_div(convolution.batch * math.prod(box.boxes.values()), self.steps * lanes),
            **box.rolled,
            "group": convolution.groups,
            "channel": convolution.group_channels,
            "part": ceil_div(convolution.group_filters, self.filters),
            "lane": lanes,
        }
