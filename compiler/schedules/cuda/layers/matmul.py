"""A product of matrices that both vary. A block multiplies one pair of panels while it fills the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ....ir.layers import LayerKernel, MatMul
from ....ir.sizes import common_divisor
from ....target import CudaTarget
from ....te_ops.stages import Expr
from ...template import ceil_div
from ..cost import WARP, Cost, view_bytes
from ..warps.atom import MMA
from ..warps.estimate import SCHEDULERS, with_phases
from ..warps.statements import Code, all_of, below, unravel
from ..warps.tensors import Arguments
from .family import OfLayer, up_to, write_result
from .multipliers import Multiplier, Share, multiplier_of, tensor_precision_of
from .panels import Factor, Panel, transposed

_SPARE_REGISTERS = 64  # addresses, and a filling's numbers on their way


@dataclass(frozen=True)
class PanelMatMul(OfLayer):
    name = "matmul"
    computes = MatMul

    tensor_cores: bool
    rows: int  # of a warp
    columns: int
    warps: tuple[int, ...]  # of a block, along the rows and the columns
    terms: int  # of a panel

    @classmethod
    def space(cls, kernel: LayerKernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        (rows, columns), terms = _oriented(kernel).result.shape[-2:], kernel.inputs[0].shape[-1]
        warps = [up_to((1, 2, 4), ceil_div(size, MMA.rows)) for size in (rows, columns)]
        return {
            "tensor_cores": (True, False) if tensor_precision_of(kernel, kernel.inputs, target) else (False,),
            "rows": up_to((16, 32, 64), rows),
            "columns": up_to((16, 32, 64), columns),
            "warps": [(down, across) for down in warps[0] for across in warps[1] if down * across <= 8],
            "terms": up_to((16, 32, 64), terms),
        }

    def costs(self, kernel: LayerKernel, target: CudaTarget) -> list[Cost]:
        warps = math.prod(self.warps)
        multiplier, panels, rounds = (
            self._multiplier(kernel, target),
            self._panels(kernel, target),
            self._rounds(kernel),
        )
        sums = multiplier.sum_registers
        partials = sums * (multiplier.is_wide and rounds > 1)
        launch = Cost(
            math.prod(self._grid(kernel)),
            warps * WARP,
            sums + partials + multiplier.factor_registers + _SPARE_REGISTERS,
            0,
            view_bytes(*kernel.inputs, kernel.result),
            min(rounds, 2) * sum(panel.bytes for panel in panels),
        )
        a_round = multiplier.cycles(target, partials, sum(panel.source_bytes for panel in panels) / warps)
        filling = sum(panel.filling_instructions(launch.threads) for panel in panels)
        waits = sum(panel.waits(launch.threads, SCHEDULERS * a_round) for panel in panels)
        ending = sums * (3 + len(kernel.epilogue))
        return [with_phases(launch, target, rounds * a_round, rounds * filling + ending, rounds * waits)]

    def schedule(self, kernel: LayerKernel, target: CudaTarget) -> Any:
        code, names = Code(), ["input1", "input0"] if _is_swapped(kernel) else ["input0", "input1"]
        arguments = Arguments(code, oriented := _oriented(kernel))
        multiplier, panels = self._multiplier(kernel, target), self._panels(kernel, target)
        grid, rounds, threads = self._grid(kernel), self._rounds(kernel), math.prod(self.warps) * WARP
        with code.launch(math.prod(grid), threads) as (block, thread):
            *batch, down, across = map(code.named, unravel(block, grid))
            *warp, lane = map(code.named, unravel(thread, [*self.warps, WARP]))
            factors = [
                Factor(code, panel, arguments[name], batch, thread, threads, min(rounds, 2))
                for name, panel in zip(names, panels)
            ]
            origins = [code.named(at * panel.side, "origin") for at, panel in zip((down, across), panels)]

            def fill(stage: Expr, number: Expr) -> None:
                for factor, origin in zip(factors, origins):
                    factor.fill(stage, origin, number * self.terms)

            left, right = (
                Share(*each) for each in zip(factors, (warp[0] * (self.rows // 8), warp[1] * (self.columns // 8)))
            )
            total = multiplier.whole_sum(code, lane, left, right, rounds, fill)
            first_row, pair = MMA.sums_of(lane)
            height, width = oriented.result.shape[-2:]
            length = common_divisor(2, width)
            with (
                code.loop(multiplier.patches, "patch") as patch,
                code.loop(2, "lower") as lower,
                code.loop(multiplier.tiles, "tile") as tile,
                code.loop(2 // length, "odd") as odd,
            ):
                row = code.named(origins[0] + 8 * (left.first + 2 * patch + lower) + first_row, "row")
                column = code.named(origins[1] + 8 * (right.first + tile) + 2 * pair + odd, "column")
                axes = zip((row, column), (height, width), panels)
                with code.when(all_of(*(size % panel.side == 0 or below(at, size) for at, size, panel in axes))):
                    values = [total[patch, tile, 2 * lower + odd + step] for step in range(length)]
                    write_result(code, arguments, kernel, [*batch, row, column], values, len(batch) + 1)
        return arguments.function()

    def _multiplier(self, kernel: LayerKernel, target: CudaTarget) -> Multiplier:
        precision = tensor_precision_of(kernel, kernel.inputs, target) if self.tensor_cores else None
        return multiplier_of(kernel, precision, self.rows, self.columns, self.terms)

    def _panels(self, kernel: LayerKernel, target: CudaTarget) -> list[Panel]:
        """The left one, and the right one."""
        views, precision = [kernel.inputs[0], transposed(kernel.inputs[1])], self._multiplier(kernel, target).precision
        sides = zip(views[::-1] if _is_swapped(kernel) else views, (self.rows, self.columns), self.warps)
        return [
            Panel(view, size * count, self.terms, precision, target.has_async_copies) for view, size, count in sides
        ]

    def _rounds(self, kernel: LayerKernel) -> int:
        return ceil_div(kernel.inputs[0].shape[-1], self.terms)

    def _grid(self, kernel: LayerKernel) -> list[int]:
        *batch, rows, columns = _oriented(kernel).result.shape
        return [*batch, ceil_div(rows, self.rows * self.warps[0]), ceil_div(columns, self.columns * self.warps[1])]


def _is_swapped(kernel: LayerKernel) -> bool:
    """Whether it computes the transposed result, so that a lane's two columns are neighbours in memory."""
    return kernel.result.innermost == len(kernel.result.shape) - 2


def _oriented(kernel: LayerKernel) -> LayerKernel:
    return kernel.with_views(transposed) if _is_swapped(kernel) else kernel
