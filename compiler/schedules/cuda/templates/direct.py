"""Direct convolution for depthwise, stem and narrow layers: a thread sums a box of voxels for a few filters.

Such layers have too little to share for shared memory to pay, so threads read through the first cache.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from ....codegen.cuda import THREADS
from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....target import CudaTarget
from ....te_ops.operands import Array, Operands, Position
from ....te_ops.stages import TAPS, Expr, Index, compute, reduce
from ...columns import column_count, output_place
from ...layouts import along_width
from ...template import ceil_div
from ..cost import Cost, CostedTemplate, channel_lanes, vector_lanes, view_bytes, words
from ..steps.boxes import BOXES, OUTPUTS, Box, box_choices
from ..steps.grid import Output
from ..steps.windows import Columns

_MOST_UNROLLED = 2500  # multiply-adds; more would not stay in the instruction cache
_SPARE_REGISTERS = 40
_NARROW_CHANNELS = 16  # a wider layer shares enough to gain from shared memory


def shares_little(convolution: Convolution) -> bool:
    channels = convolution.group_channels
    return min(channels, convolution.group_filters) <= _NARROW_CHANNELS and channels <= 4 * _NARROW_CHANNELS


def filter_choices(filters: int) -> list[int]:
    return sorted({min(count, filters) for count in (1, 2, 4, 8, 16)})


@dataclass(frozen=True)
class Direct(CostedTemplate):
    name = "direct"
    computes = Convolution
    layouts = staticmethod(along_width)
    extends_padding = True

    box: tuple[int, ...]  # outputs of a thread along D, H and W
    filters: int  # of a thread
    threads: int  # of a block

    @classmethod
    def suits(cls, kernel: Kernel, target: CudaTarget) -> bool:
        return shares_little(kernel.convolution)

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        filters = filter_choices(column_count(kernel))
        return {"box": box_choices(kernel.convolution), "filters": filters, "threads": (64, 128, 256)}

    @classmethod
    def default(cls, kernel: Kernel, target: CudaTarget) -> Self:
        space = cls.space(kernel, target)
        knobs = itertools.product(space["box"], space["filters"])
        return cls.best((cls(box, filters, THREADS) for box, filters in knobs), kernel, target)

    def is_legal(self, kernel: Kernel, target: CudaTarget) -> bool:
        taps = math.prod(Box(kernel.convolution, self.box).unrolled.values())
        return taps * math.prod(self.box) * self.filters <= _MOST_UNROLLED and super().is_legal(kernel, target)

    def costs(self, kernel: Kernel, target: CudaTarget) -> list[Cost]:
        assert kernel.source and kernel.result
        convolution, box, columns = kernel.convolution, Box(kernel.convolution, self.box), self._columns(kernel)
        sums, taps = math.prod(self.box) * self.filters, math.prod(box.unrolled.values())
        together = columns["group"] * columns["part"] if _across_channels(kernel) else 1
        reads = box.lines(kernel.source, together, min(columns["group"], together), convolution.group_channels)
        writes = box.lines(kernel.result, together, together, self.filters)
        if columns["lane"] == channel_lanes(kernel.result, convolution.group_filters):
            writes /= columns["lane"]
        # The first cache serves a line in the time of four multiply-adds.
        loading = box.window_size * (4 * reads + 2 * len(kernel.prologue)) + 5 * taps * columns["vector"]
        step = math.hypot(sums * taps * words(kernel) + 3 * box.window_size + 10, loading)
        steps = convolution.group_channels * math.prod(box.rolled.values())
        threads = convolution.batch * math.prod(box.boxes.values()) * columns["group"] * columns["part"]
        registers = (sums + box.window_size + 2 * self.filters) * words(kernel) + _SPARE_REGISTERS
        instructions = steps * step + sums * (4 + 8 * writes) + 60
        moved = view_bytes(kernel.source, kernel.result)
        return [Cost.of_threads(threads, registers, instructions, moved, self.threads)]

    def schedule(self, kernel: Kernel, target: CudaTarget) -> Any:
        convolution, operands, box = kernel.convolution, Operands(kernel), Box(kernel.convolution, self.box)
        columns, channels = self._columns(kernel), {"channel": convolution.group_channels}
        place = {"sample": convolution.batch, **box.boxes}
        order = ("sample", *BOXES, "group", "part") if _across_channels(kernel) else ("sample", "group", "part", *BOXES)
        axes, taps = {**place, **box.outputs, **columns}, dict(zip(TAPS, convolution.kernel))

        def locate(at: Index) -> tuple[Position, Expr]:
            own = at.vector * columns["lane"] + at.lane
            position, exists = output_place(kernel, at.sample, at.group, at.part * self.filters + own, box.voxel(at))
            return position, tirx.all(own < self.filters, exists)

        weights = self.packed_format(kernel, target).placeholder()
        window = box.window(operands, {**place, "group": convolution.groups, **channels})
        held = compute("held", weights.axes, weights)
        sums = reduce("sums", axes, {**channels, **taps}, lambda at: box.input(window, at) * held(at))
        is_whole = self.filters % columns["lane"] == 0
        output = Output(operands, axes, sums, locate, convolution.group_filters if is_whole else None)

        grid = output.grid(weights)
        output.launch(grid, order, [*OUTPUTS, "vector"])
        rolled = ["channel", *box.rolled]
        grid.in_registers(sums, output.stage, order[-1], rolled, [*box.unrolled, *OUTPUTS, "vector", "lane"])
        grid.in_registers(window, sums, rolled[-1], unrolled=list(box.unrolled))
        lanes = (["vector"], "lane") if columns["lane"] > 1 else (["vector", "lane"], None)
        grid.in_registers(held, sums, [*rolled, *box.unrolled][-1], (), *lanes)
        return output.function(grid, self.threads)

    def packed_format(self, kernel: Kernel, target: CudaTarget) -> "_Parts":
        over = {"channel": kernel.convolution.group_channels, **dict(zip(TAPS, kernel.convolution.kernel))}
        return _Parts.of(kernel, over | self._columns(kernel), filters=self.filters)

    def _columns(self, kernel: Kernel) -> dict[str, int]:
        """A thread's filters are padded to whole vectors. What the padding computes is never stored."""
        lanes = vector_lanes(kernel) if self.filters > 2 else self.filters
        parts = ceil_div(column_count(kernel), self.filters)
        return {
            "group": kernel.convolution.groups,
            "part": parts,
            "vector": ceil_div(self.filters, lanes),
            "lane": lanes,
        }


@dataclass(frozen=True)
class _Parts(Columns):
    filters: int  # of a part

    def schedule(self) -> Any:
        def element(given: Array, at: Index) -> Expr:
            column = at.part * self.filters + at.vector * self.axes["lane"] + at.lane
            return self.element(given, at.group, column, at.channel, at.on(TAPS))

        return self.moved(element)


def _across_channels(kernel: Kernel) -> bool:
    """Whether neighbouring threads take neighbouring channels, rather than voxels."""
    followed = kernel.source if kernel.convolution.groups > 1 else kernel.result
    return bool(followed and followed.is_channels_last)
