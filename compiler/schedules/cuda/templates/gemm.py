"""Convolution as an implicit matrix product: voxels by filters, summed over taps and channels. No vol2col is stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....target import CudaTarget
from ....te_ops.operands import Array, Operands, Position
from ....te_ops.stages import Expr, Index, at_most, compute, unravel
from ...columns import column_count, output_place
from ...layouts import along_channels
from ..cost import Cost, CostedTemplate, channel_lanes, vector_lanes, view_bytes
from ..steps.grid import Output, Total, coordinates
from ..steps.product import Access, Factor, Product, Shape, Tiles, likely_knobs, tile_space
from ..steps.windows import Columns, fetch_or_zero, source_voxel, voxel_count, with_prologue

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 27)
_LONGEST_SUM = 16384  # terms in one accumulator; the error of float32 grows with their square root


@dataclass(frozen=True)
class Gemm(Tiles, CostedTemplate):
    name = "gemm"
    computes = Convolution
    layouts = staticmethod(along_channels)
    extends_padding = True

    splits: int  # of the sum, for a layer with too few tiles to fill the GPU

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        return {**tile_space(voxel_count(kernel.convolution), column_count(kernel)), "splits": _SPLITS}

    @classmethod
    def default(cls, kernel: Kernel, target: CudaTarget) -> Self:
        knobs = likely_knobs(voxel_count(kernel.convolution), column_count(kernel), _SPLITS)
        return cls.best((cls(*own) for own in knobs), kernel, target)

    def costs(self, kernel: Kernel, target: CudaTarget) -> list[Cost]:
        shape, result = self._shape(kernel), view_bytes(kernel.result)
        reads = view_bytes(kernel.source) + shape.terms * shape.columns * 4
        written = shape.stored_bytes if shape.splits > 1 else result
        main = shape.cost(_source_access(kernel), Access(False, vector_lanes(kernel)), reads + written)
        adding = Cost.of_threads(shape.rows * shape.columns, 32, 40 + 8 * shape.splits, written + result)
        return [main, adding] if shape.splits > 1 else [main]

    def schedule(self, kernel: Kernel, target: CudaTarget) -> Any:
        convolution, operands, shape = kernel.convolution, Operands(kernel), self._shape(kernel)
        channels, grid_of_voxels = convolution.group_channels, [convolution.batch, *convolution.out_volume]
        weights = self.packed_format(kernel, target).placeholder()
        source = operands.source
        assert source

        def source_place(at: Index, row: Expr, term: Expr) -> tuple[Position, Expr]:
            sample, *output = coordinates(at_most(row, shape.rows - 1), grid_of_voxels)
            *taps, channel = unravel(term, [*convolution.kernel, channels])
            voxel, inside = source_voxel(convolution, output, taps)
            return (sample, at.group * channels + channel, *voxel), tirx.all(term < shape.terms, inside)

        def finish(stored: Expr, at: Index, row: Expr, term: Expr, lane: Expr) -> Expr:
            (sample, channel, *voxel), exists = source_place(at, row, term)
            return with_prologue(operands, stored, (sample, channel + lane, *voxel), exists)

        def locate(at: Index, row: Expr, column: Expr) -> tuple[Position, Expr]:
            sample, *voxel = coordinates(row, grid_of_voxels)
            return output_place(kernel, sample, at.group, column, voxel)

        left = Factor(
            _source_access(kernel),
            lambda at, row, term, lane: fetch_or_zero(source, *source_place(at, row, term), lane),
            finish,
        )
        right = Factor(
            Access(False, vector_lanes(kernel)),
            lambda at, column, term, lane: weights(at, term=term, column=column + lane),
        )
        product = Product(shape, left, right)
        if shape.splits == 1:
            output = Output(
                operands,
                product.axes,
                product,
                lambda at: locate(at, product.row(at), product.column(at)),
                convolution.group_filters,
            )
            grid = output.grid(weights)
            output.arrange(grid, *product.loop_order)
            product.schedule(grid, output.stage)
            return output.function(grid)

        shares = compute("shares", product.axes, product)
        total = Total(
            operands,
            {"voxel": shape.rows, "group": convolution.groups, "column": shape.columns},
            shape.splits,
            lambda at, split: shares(at, split=split, **product.find(at.voxel, at.column)),
            lambda at: locate(at, at.voxel, at.column),
        )
        grid = total.output.grid(weights)
        total.schedule(grid)
        product.schedule_stored(grid, shares)
        return total.output.function(grid)

    def packed_format(self, kernel: Kernel, target: CudaTarget) -> "_Matrices":
        return _Matrices.of(kernel, self._shape(kernel).right_axes, taps=kernel.convolution.kernel)

    def _shape(self, kernel: Kernel) -> Shape:
        convolution = kernel.convolution
        terms = math.prod(convolution.kernel) * convolution.group_channels
        splits = max(self.splits, math.ceil(terms / _LONGEST_SUM))
        batch = {"group": convolution.groups}
        return Shape(kernel, self, batch, voxel_count(convolution), column_count(kernel), terms, splits)


@dataclass(frozen=True)
class _Matrices(Columns):
    taps: tuple[int, ...]

    def schedule(self) -> Any:
        def element(given: Array, at: Index) -> Expr:
            beyond, *taps, channel = unravel(at.term, [0, *self.taps, channels := self.weights.shape[2]])
            return self.element(given, at.group, at.column, beyond * channels + channel, taps)

        return self.moved(element)


def _source_access(kernel: Kernel) -> Access:
    assert kernel.source
    lanes = channel_lanes(kernel.source, kernel.convolution.group_channels)
    return Access(kernel.source.is_channels_last, lanes, 16 + 4 * len(kernel.prologue))
