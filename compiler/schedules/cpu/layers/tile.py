"""The innermost step of a product: rows of sums in registers, each a scalar times a vector that they share."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ....ir.layers import LayerKernel
from ....target import CpuTarget
from ....te_ops.dots import dot
from ....te_ops.functions import dtype_of
from ....te_ops.stages import Expr, index
from ...loops import Statement, loop
from ...scratch import Scratch, using
from ..estimate import most_scalars
from ..families import OfLayer
from .pairs import WORD

TILE_CHOICES = {"rows": (2, 3, 4, 5, 6, 8, 12), "vectors": (1, 2, 4)}


@dataclass(frozen=True)
class Tiled(OfLayer):
    rows: int = 8  # at the most; each reads a line of its own, and they may all fall on one set of the first cache
    vectors: int = 2  # in a row

    def is_legal(self, kernel: LayerKernel, target: CpuTarget) -> bool:
        return self.rows <= max(most_scalars(self.vectors, target), Tiled.rows)

    def most_rows(self, target: CpuTarget) -> int:
        return min(self.rows, most_scalars(self.vectors, target))


def register_tile(
    shape: Sequence[int],
    terms: int | Expr,
    scalar: Callable[[int, Expr], Expr],
    vector: Callable[[Expr, Expr], Expr],
    take: Callable[[int, Scratch], Statement],
) -> Statement:
    """`scalar` has a row and a term, and `vector` a term and a lane. `take` gets each row, with its sums.

    Where they give words of two bfloat16s, a term is their dot product.
    """
    (rows, width), dtype = shape, dtype_of(vector(index(0), index(0)))
    multiply = dot if dtype == WORD else operator.mul
    sums = [Scratch("product", [width], "float32" if dtype == WORD else dtype) for _ in range(rows)]

    def add(row: int, term: Expr) -> Statement:
        return sums[row].fill([], lambda lane: sums[row](lane) + multiply(scalar(row, term), vector(term, lane)))

    steps = loop(terms, lambda term: tirx.stmt_seq(*(add(row, term) for row in range(rows))))
    return using(sums, *(own.cleared() for own in sums), steps, *map(take, range(rows), sums))
