"""Max and average pooling, with the lanes along whichever axis is contiguous."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.operators import Pooling
from ....target import CpuTarget
from ....te_ops.operands import Operands, Position
from ....te_ops.pooling import window as pooling
from ....te_ops.stages import TAPS, Expr, Index, index, reduce
from ...layouts import as_the_source
from ...template import Template, ceil_div, even_part, lanes_along, lanes_of
from ..steps.result import Result, element_of

_UNROLLED_TAPS = 27


@dataclass(frozen=True)
class Pool(Template[CpuTarget]):
    name = "pool"
    computes = Pooling
    layouts = staticmethod(as_the_source)

    rows: int  # output rows in one task

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        return {"rows": (1, 2, 4, 8, 16, 32)}

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        assert kernel.source
        _, height, width = kernel.pooling.out_volume
        row = (
            width * math.prod(kernel.pooling.kernel) * (kernel.source.shape[1] if kernel.source.is_channels_last else 1)
        )
        return cls(even_part(height, target.l1_bytes // row))

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.source
        window, operands = kernel.pooling, Operands(kernel)
        (depth, height, width), channels = window.out_volume, window.channels
        across_channels = kernel.source.is_channels_last
        lanes = lanes_along(channels if across_channels else width, lanes_of(kernel, target))
        rows = {"d": depth, "block": ceil_div(height, self.rows)}
        if across_channels:
            task, row = {"sample": window.batch, **rows}, {"w": width, "channel": ceil_div(channels, lanes)}
        else:
            task, row = {"sample": window.batch, "channel": channels, **rows}, {"w": ceil_div(width, lanes)}

        def position(at: Index) -> Position:
            h = tirx.min(at.block * self.rows + at.h, index(height - 1))
            if across_channels:
                return at.sample, element_of(at.channel, at.lane, channels, lanes), at.d, h, at.w
            return at.sample, at.channel, at.d, h, element_of(at.w, at.lane, width, lanes)

        def tap(at: Index) -> Expr:
            return pooling.tap(operands, position(at), at.on(TAPS), lanes_differ=not across_channels)

        axes = {**task, "h": self.rows, **row, "lane": lanes}
        total = reduce("total", axes, dict(zip(TAPS, window.kernel)), tap, pooling.reducer(window))
        result = Result(
            operands,
            axes,
            lambda at: pooling.value(operands, total(at), position(at)),
            lambda at: (position(at), at.block * self.rows + at.h < height),
        )

        nest = result.nest()
        nest.arrange(result.stage)
        nest.compute_at(total, result.stage, list(row)[-1])
        nest.arrange(total, *(([], TAPS) if math.prod(window.kernel) <= _UNROLLED_TAPS else (TAPS, [])))
        nest.zero_before(total, TAPS[0])
        nest.parallel(result.stage, list(task))
        return result.function(nest)
