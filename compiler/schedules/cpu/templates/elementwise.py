"""An epilogue with no operator before it: elementwise chains, copies, and changes of layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Copy, Kernel
from ....ir.sizes import typical
from ....target import CpuTarget
from ....te_ops.operands import Operands, Position
from ....te_ops.stages import Index, at_most, compute
from ...template import Template, ceil_div, element_bytes, even_part, lanes_along, lanes_of
from ..steps.result import MOST_TRANSPOSED_LANES, Result, element_of

_SHORT_ROW, _MOST_SHORT_ROWS = 1024, 1024  # handing out a task takes as long as mapping such a row


@dataclass(frozen=True)
class Map(Template[CpuTarget]):
    name = "elementwise"
    computes = Copy

    voxels: int  # of a row, in one task

    @classmethod
    def suits(cls, kernel: Kernel, target: CpuTarget) -> bool:
        """Its lanes run along the channels or a row, and each row of a planar tensor is a task."""
        assert kernel.result
        if not kernel.source:
            return True
        if not all(view.is_channels_last or view.strides[4] == 1 for view in kernel.views.values()):
            return False
        *rows, width = kernel.result.shape
        return any(_channels_last(kernel)) or math.prod(rows) <= _MOST_SHORT_ROWS or width >= _SHORT_ROW

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        return {"voxels": (16, 64, 256, 1024, 4096, 16384)}

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        assert kernel.result
        together = kernel.result.shape[1] if any(_channels_last(kernel)) else 1
        return cls(max(4 * target.l1_bytes // (together * element_bytes(kernel)), 64))

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.result
        operands, widest = Operands(kernel), min(lanes_of(kernel, target), MOST_TRANSPOSED_LANES)
        batch, channels, depth, height, width = kernel.result.shape
        reads_channels, writes_channels = layouts = _channels_last(kernel)
        # A tile is one vector, or a square of them where the layout changes.
        high = lanes_along(channels, widest) if any(layouts) else 1
        wide = 1 if all(layouts) else lanes_along(width, widest)
        lines, columns = ceil_div(channels, high), ceil_div(width, wide)
        in_block = even_part(typical(columns), self.voxels // wide)
        row = {"d": depth, "h": height, "block": ceil_div(columns, in_block)}
        task = {"sample": batch, **row} if any(layouts) else {"sample": batch, "line": lines, **row}
        axes = {**task, "line": lines, "column": in_block, "c": high, "w": wide}

        def position(at: Index) -> Position:
            column = at_most(at.block * in_block + at.column, columns - 1)
            channel, w = element_of(at.line, at.c, channels, high), element_of(column, at.w, width, wide)
            return at.sample, channel, at.d, at.h, w

        tile = compute("tile", axes, lambda at: operands.read(position(at)))
        result = Result(operands, axes, tile, lambda at: (position(at), at.block * in_block + at.column < columns))

        nest = result.nest()
        tiles = [axis for axis in (("column", "line") if all(layouts) else ("line", "column")) if axis not in task]
        nest.arrange(result.stage, tiles, *((["w"], "c") if writes_channels else (["c"], "w")))
        nest.compute_at(tile, result.stage, tiles[-1])
        nest.arrange(tile, [], *((["w"], "c") if reads_channels else (["c"], "w")))
        nest.parallel(result.stage, list(task))
        return result.function(nest)


def _channels_last(kernel: Kernel) -> tuple[bool, bool]:
    assert kernel.result
    return (kernel.source or kernel.result).is_channels_last, kernel.result.is_channels_last
