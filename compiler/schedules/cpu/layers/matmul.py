"""A product of matrices that both vary. A task copies a panel of one into cache, and takes rows through it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import tirx

from ....ir.layers import LayerKernel, MatMul
from ....ir.sizes import Size, typical
from ....target import CpuTarget
from ....te_ops.stages import Expr, at_most, index
from ...loops import FLOAT32_TERMS, Statement, grid, lanes, loop, pieces, tasks
from ...scratch import Scratch, using
from ...template import even_part
from ..estimate import ENOUGH_TASKS
from ..steps.result import element_of
from .memory import Arguments, regroup
from .pairs import WORD, Factor, takes_pairs
from .tile import TILE_CHOICES, Tiled, register_tile

_FEWEST_TILES = 8


@dataclass(frozen=True)
class PanelMatMul(Tiled):
    name = "matmul"
    computes = MatMul
    choices: ClassVar = {**TILE_CHOICES, "tiles": (8, 16, 32, 64, 128)}

    tiles: int = 32  # in a task at the most, beside which copying its panel costs little

    def schedule(self, kernel: LayerKernel, target: CpuTarget) -> Any:
        arguments = Arguments(kernel, target)
        (left, right), result, rank = arguments.inputs, arguments.result, len(kernel.result.shape)
        for factor in (left, right):
            factor.view = factor.view.broadcast_to((*kernel.result.shape[:-2], *factor.view.shape[-2:]))
        if kernel.result.innermost == rank - 2:  # the lanes run along what is contiguous in the result
            swapped = [[axis] for axis in (*range(rank - 2), rank - 1, rank - 2)]
            regroup([left, right, *arguments.operands, result], swapped)
            left, right = right, left
        (*batch, height, columns), terms = result.view.shape, left.view.shape[-1]
        rows, width = (
            most if isinstance(size, Size) else min(most, size)
            for most, size in ((self.most_rows(target), height), (self.vectors * arguments.lanes, columns))
        )
        # Every strip would round the rows again, which costs as much as the dot products save.
        paired = takes_pairs(kernel, 2, target) and left.view.dtype == "bfloat16"
        steps = pieces(terms, 1 + paired)
        tiles, strips, run = pieces(height, rows), pieces(columns, width), even_part(steps, FLOAT32_TERMS)
        share = typical(math.prod(batch) * tiles * strips) // ENOUGH_TASKS
        together = even_part(typical(tiles), min(max(share, _FEWEST_TILES), self.tiles))
        panel = Scratch("panel", [steps, width], WORD if paired else arguments.dtype)

        def task(numbers: Sequence[Expr]) -> Statement:
            *sample, part, strip = numbers

            def column(lane: Expr) -> Expr:
                return element_of(strip, lane, columns, width)

            def copy(lane: Expr, term: Expr) -> Statement:
                return panel.store([term, lane], right(*sample, term, column(lane)))

            def tile(number: Expr) -> Statement:
                totals = [Scratch("total", [width], arguments.dtype) for _ in range(rows)]

                def line(row: Expr) -> Expr:
                    return element_of(part * together + number, index(row), height, rows)

                factor = Factor(left, -1, lambda row, term: [*sample, line(row), term])
                packing, scalar = factor.as_words(rows, terms, (rows, terms)) if paired else factor.as_it_is()

                def add(first: Expr) -> Statement:
                    return register_tile(
                        [rows, width],
                        run if steps % run == 0 else at_most(steps - first, run),
                        lambda row, term: scalar(index(row), first + term),
                        lambda term, lane: panel(first + term, lane),
                        lambda row, own: totals[row].fill([], lambda lane: totals[row](lane) + own(lane)),
                    )

                def write(row: int, total: Callable[[Expr], Expr]) -> Statement:
                    return lanes(width, lambda lane: arguments.write([*sample, line(row), column(lane)], total(lane)))

                runs = loop(pieces(steps, run), lambda number: add(number * run))
                clearing = (total.cleared() for total in totals)
                return using(totals, packing, *clearing, runs, *map(write, range(rows), totals))

            if paired:
                factor = Factor(right, -2, lambda lane, term: [*sample, term, column(lane)])
                packing = factor.packing(width, terms, lambda lane, step, word: panel.store([step, lane], word))
            elif right.view.strides[-1] == 1:
                packing = loop(terms, lambda term: lanes(width, lambda lane: copy(lane, term)))
            else:
                packing = grid([width, terms], lambda at: copy(*at))
            count = together if tiles % together == 0 else tirx.min(index(tiles) - part * together, index(together))
            return using([panel], packing, loop(count, tile))

        work = together * rows * terms * self.vectors
        return arguments.function(tasks([*batch, pieces(tiles, together), strips], work, task))
