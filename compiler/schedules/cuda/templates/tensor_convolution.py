"""Convolution on tensor cores. A block copies a box of the input, halo included, into a slab in shared memory.

An implicit matrix would fetch and normalise each input once for each tap. The slab does so about twice.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....target import CudaTarget, Device
from ....te_ops.stages import Expr
from ...columns import column_count
from ...layouts import Layouts, along_channels
from ...template import ceil_div
from ..cost import Cost
from ..warps.atom import LONGEST_CHAIN, MMA, tensor_precision
from ..warps.estimate import product_costs, shared_words
from ..warps.families import MOST_WARPS, OnTensorCores, box_space, useful
from ..warps.product import Product
from ..warps.results import Results, result_run
from ..warps.splits import Shares, adding_tiling
from ..warps.statements import Code, unravel
from ..warps.tensors import Arguments
from ..warps.terms import LaneWeights, Terms
from ..warps.tiling import Tiling

_MOST_TAPS = 49  # of a piece; in three products, they are about the longest chain
_WEIGHT_REGISTERS = 96  # for a step's taps and the next step's


@dataclass(frozen=True)
class TensorConvolution(OnTensorCores):
    name = "tensor"
    computes = Convolution
    gathers_statistics = True
    extends_padding = True
    turns = (("width", "along", "patches"), ("patches", "warps"), ("filter_warps", "chunk", "stages", "splits"))

    width: int  # of a patch of 16 voxels
    along: int  # the axis of a warp's line of patches; one load serves all the taps along it
    patches: int  # of a warp
    warps: tuple[int, ...]  # of a block, along D, H and W
    filters: int  # of a warp
    filter_warps: int  # of a block, which share its slab
    chunk: int  # channels in the slab
    stages: int  # slabs
    splits: int  # of the sum, for a layer with too few boxes to fill the GPU

    @staticmethod
    def layouts(kernel: Kernel, target: Device) -> Layouts:
        """It has no wish for the result: 8 lanes hold neighbouring voxels, so even a planar one gets whole sectors."""
        assert isinstance(target, CudaTarget)
        kind = TensorConvolution
        if kind.refusal(kernel, target) or not kind.suits(kernel, target) or kind.precedence(kernel, target) < 0:
            return None
        return {name: axis for name, axis in (along_channels(kernel, target) or {}).items() if name == "source"}

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        return {
            **box_space(kernel.convolution.out_volume, (1, 2, 3, 4, 6, 7, 8)),
            "filters": useful((16, 32, 64), column_count(kernel)),
            "filter_warps": useful((1, 2, 4), ceil_div(column_count(kernel), 16)),
            "chunk": useful((16, 32, 64), kernel.convolution.group_channels),
            "stages": (1, 2),
            "splits": (1, 2, 3, 4, 5, 8, 10, 16, 20, 32),
        }

    @classmethod
    def default(cls, kernel: Kernel, target: CudaTarget) -> Self:
        space = cls.space(kernel, target)
        smallest = (space["width"][0], space["along"][0], 1, (1, 1, 1))
        return cls.descended(
            (cls(*smallest, filters, 1, 16, 1, 1) for filters in space["filters"][-2:]), kernel, target
        )

    def is_legal(self, kernel: Kernel, target: CudaTarget) -> bool:
        if math.prod(self.warps) * self.filter_warps > MOST_WARPS:
            return False
        product = self._product(kernel)
        is_accurate = product.precision.parts == 1 or product.chain <= LONGEST_CHAIN
        return is_accurate and product.splits == self.splits and super().is_legal(kernel, target)

    def costs(self, kernel: Kernel, target: CudaTarget) -> list[Cost]:
        return product_costs(self._product(kernel), target)

    def done_flops(self, kernel: Kernel, target: CudaTarget) -> int:
        product = self._product(kernel)
        warps = product.tiling.blocks * math.prod(self.warps) * self.filter_warps
        return 2 * MMA.multiply_adds * warps * product.terms.rounds * product.round_mmas

    def schedule(self, kernel: Kernel, target: CudaTarget) -> Any:
        code, product = Code(), self._product(kernel)
        arguments, tiling = Arguments(code, kernel, self.packed_format(kernel, target)), product.tiling
        shares = Shares(code, tiling, product.splits) if product.splits > 1 else None
        results = Results(code, arguments, kernel, adding_tiling(tiling) if shares else tiling)
        with code.launch(product.splits * tiling.blocks, tiling.threads) as (block, thread):
            split, block = unravel(block, [product.splits, tiling.blocks]) if shares else (0, block)
            seat, shared = tiling.seat(code, block, thread), code.shared("slabs", [shared_words(product)])
            total = product.sums(code, arguments, seat, split, shared)

            def value(row: Expr, column: Expr) -> Expr:
                (patch, lower), (tile, odd) = unravel(row, [0, 2]), unravel(column, [0, 2])
                return total[patch, tile, 2 * lower + odd]

            if shares:
                shares.write(seat, split, value)
            else:
                results.write(seat, value, shared)
        if shares:
            tiling = adding_tiling(tiling)
            with code.launch(tiling.blocks, tiling.threads) as (block, thread):
                added = shares.added(seat := tiling.seat(code, block, thread))
                results.write(seat, lambda row, column: added[row, column])
        results.finish()
        return arguments.function()

    def packed_format(self, kernel: Kernel, target: CudaTarget) -> LaneWeights:
        product = self._product(kernel)
        tiling, terms, precision = product.tiling, product.terms, product.precision
        tiles = tiling.column_blocks * self.filter_warps
        axes = LaneWeights.axes_for(tiling.groups, tiles, self.filters, terms, precision)
        return LaneWeights.of(kernel, axes, terms=terms, precision=precision, run=tiling.run)

    @functools.lru_cache(maxsize=4)  # noqa: B019
    def _product(self, kernel: Kernel) -> Product:
        layer, precision = kernel.convolution, tensor_precision(kernel)
        assert precision
        outputs = (layer.batch, layer.groups, column_count(kernel), layer.out_volume)
        columns = (self.filters, self.filter_warps, result_run(kernel, self.filters))
        tiling = Tiling(*outputs, self.width, self.along, self.patches, self.warps, *columns)
        piece = _piece(layer.kernel, self.along)
        taps = piece[self.along]
        shares_loads = taps > 1 and self.patches > 1 and taps * precision.parts * self.filters // 2 <= _WEIGHT_REGISTERS
        terms = Terms(layer.kernel, piece, self.along if shares_loads else None, layer.group_channels, self.chunk)
        return Product(kernel, precision, tiling, terms, self.stages, self.splits)


def _piece(kernel: Sequence[int], along: int) -> tuple[int, ...]:
    """A large kernel is taken a tap at a time along some axes: last along the width and along a warp's line."""
    piece = list(kernel)
    for axis in sorted(range(3), key=lambda axis: (axis == along, axis)):
        if math.prod(piece) > _MOST_TAPS:
            piece[axis] = 1
    return tuple(piece)
