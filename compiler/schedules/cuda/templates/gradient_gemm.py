"""The weight gradient as an implicit matrix product: taps and channels by filters, summed over the voxels.

Blocks take splits of that sum, and later launches add those in a fixed order, so there are no atomics.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from ....ir.kernel import Kernel, arithmetic_dtype
from ....ir.operators import WeightGradient
from ....ir.sizes import typical
from ....ir.view import View
from ....target import CudaTarget
from ....te_ops.functions import widen
from ....te_ops.operands import Operands, Position
from ....te_ops.stages import ALWAYS, Expr, Index, at_most, compute, unravel
from ...layouts import along_channels
from ..cost import Cost, CostedTemplate, channel_lanes, view_bytes
from ..steps.grid import Total, coordinates
from ..steps.product import Access, Factor, Product, Shape, Tiles, likely_knobs, tile_space
from ..steps.windows import fetch_or_zero, source_voxel, voxel_count

# A longer sum in one float32 accumulator would drift.
_VOXELS = (64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)


@dataclass(frozen=True)
class GemmGradient(Tiles, CostedTemplate):
    name = "gradient_gemm"
    computes = WeightGradient
    layouts = staticmethod(along_channels)

    voxels: int  # at most, in one split

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        return {**tile_space(_rows(kernel), kernel.convolution.group_filters), "voxels": _VOXELS}

    @classmethod
    def default(cls, kernel: Kernel, target: CudaTarget) -> Self:
        knobs = likely_knobs(_rows(kernel), kernel.convolution.group_filters, _VOXELS)
        return cls.best((cls(*own) for own in knobs), kernel, target)

    def costs(self, kernel: Kernel, target: CudaTarget) -> list[Cost]:
        shape = self._shape(kernel)
        main = shape.cost(*_accesses(kernel), view_bytes(kernel.source, kernel.gradient) + shape.stored_bytes)
        return [main, Cost.of_threads(shape.stored_bytes // 64, 32, 150, shape.stored_bytes)]

    def schedule(self, kernel: Kernel, target: CudaTarget) -> Any:
        convolution, operands, shape = kernel.convolution, Operands(kernel), self._shape(kernel)
        channels, filters = convolution.group_channels, convolution.group_filters
        voxels, rows = [convolution.batch, *convolution.out_volume], [*convolution.kernel, channels]
        source, gradient, (left, right) = operands.source, operands.gradient, _accesses(kernel)
        assert source and gradient

        def fetch_source(at: Index, row: Expr, term: Expr, lane: Expr) -> Expr:
            (sample, *output), (*taps, channel) = coordinates(term, voxels), unravel(row, rows)
            voxel, inside = source_voxel(convolution, output, taps)
            exists = tirx.all(row < shape.rows, term < shape.terms, inside)
            return fetch_or_zero(source, (sample, at.group * channels + channel, *voxel), exists, lane)

        def fetch_gradient(at: Index, column: Expr, term: Expr, lane: Expr) -> Expr:
            sample, *output = coordinates(term, voxels)
            position = (sample, at.group * filters + at_most(column, filters - right.lanes), *output)
            return fetch_or_zero(gradient, position, term < shape.terms, lane)

        def locate(at: Index) -> tuple[Position, Expr]:
            *taps, channel = unravel(at.weight, rows)
            return (at.group * filters + at.filter, channel, *taps), ALWAYS

        factors = Factor(left, fetch_source), Factor(right, fetch_gradient)
        product = Product(shape, *map(_widened, factors, (source.view.dtype, gradient.view.dtype)))
        shares = compute("shares", product.axes, product)
        total = Total(
            operands,
            {"group": convolution.groups, "weight": shape.rows, "filter": filters},
            shape.splits,
            lambda at, split: shares(at, split=split, **product.find(at.weight, at.filter)),
            locate,
        )
        grid = total.output.grid()
        total.schedule(grid)
        product.schedule_stored(grid, shares)
        return total.output.function(grid)

    def _shape(self, kernel: Kernel) -> Shape:
        convolution = kernel.convolution
        voxels, batch = voxel_count(convolution), {"group": convolution.groups}
        splits = math.ceil(typical(voxels) / self.voxels)
        return Shape(kernel, self, batch, _rows(kernel), convolution.group_filters, voxels, splits)


def _widened(factor: Factor, dtype: str) -> Factor:
    if arithmetic_dtype(dtype) == dtype:
        return factor
    return Factor(factor.access, factor.fetch, lambda stored, *place: widen(stored, dtype))


def _rows(kernel: Kernel) -> int:
    return math.prod(kernel.convolution.kernel) * kernel.convolution.group_channels


def _accesses(kernel: Kernel) -> tuple[Access, Access]:
    def access(view: View | None, channels: int, instructions: int) -> Access:
        assert view
        return Access(not view.is_channels_last, channel_lanes(view, channels), instructions)

    convolution = kernel.convolution
    return access(kernel.source, convolution.group_channels, 20), access(kernel.gradient, convolution.group_filters, 8)
