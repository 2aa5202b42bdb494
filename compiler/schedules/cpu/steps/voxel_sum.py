"""The weight gradient as a matrix product: rows are taps and input channels, columns filters, summed over voxels.

Along an axis that is transformed, a box is one of Winograd's tiles, and there is a product for each of its points.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ....ir.kernel import Kernel
from ....ir.operators import WeightGradient
from ....ir.sizes import bounds
from ....ir.view import View
from ....target import CpuTarget
from ....te_ops.operands import Operands
from ....te_ops.stages import TAPS, VOXEL, Expr, Index, at_most, compute, ravel, unravel
from ....te_ops.toom_cook import algorithm
from ...nest import CACHE_LINE
from ...template import ceil_div, element_bytes, lanes_of
from .gradient import Accumulation, Gathered, Stretches, Walk, matrices
from .prefetch import Rows
from .result import Columns
from .slabs import ScalarSlab
from .tiling import tilings
from .transform import Transform

_ROWS_FOR_A_COPY = 256  # with so many, copying the output's gradient into order costs under a fiftieth of the product
_CONFLICTING_BYTES = 8 * CACHE_LINE  # voxels that lie a multiple of this apart share an eighth of the first cache


@dataclass(frozen=True)
class VoxelSumKnobs:
    box: tuple[int, ...]  # voxels that are summed in registers, along D, H and W
    rows: int  # the register tile is `rows` taps or channels by `vectors` vectors of filters
    vectors: int
    panels: int  # register tiles of filters in one task
    splits: int
    pieces: int = 1  # of the input channels, each with tasks of its own
    exchanged: bool = False  # the lanes run along a pointwise layer's input channels, which may fill them better

    @property
    def transformed(self) -> dict[str, int]:
        """The size of the tile, along each axis that has one."""
        return {}


class Plan:
    """The sizes that follow from the knobs. If they are `exchanged`, so are the channels and the filters here."""

    def __init__(self, knobs: VoxelSumKnobs, kernel: Kernel, target: CpuTarget) -> None:
        self.kernel = _exchanged(kernel) if knobs.exchanged else kernel
        convolution, tiles = self.kernel.convolution, knobs.transformed
        self.box = [tiles.get(axis, size) for axis, size in zip(VOXEL, knobs.box)]
        self.walk = Walk(convolution.batch, tilings(convolution, self.box), knobs.splits)
        boxes = dict(zip(VOXEL, self.walk.tilings))
        self.algorithms = {axis: algorithm(tiles[axis], boxes[axis].taps, boxes[axis].stride) for axis in tiles}
        self.points = {axis: algorithm.points for axis, algorithm in self.algorithms.items()}
        self.voxels = {axis: box.tile for axis, box in boxes.items() if axis not in tiles}

        groups, filters, widest = convolution.groups, convolution.group_filters, lanes_of(kernel, target)
        self.columns = Columns(kernel.phase_counts, groups, filters, widest, knobs.vectors, knobs.panels)
        self.channels = convolution.group_channels // knobs.pieces
        taps = {tap: boxes[axis].taps for axis, tap in zip(VOXEL, TAPS) if axis not in tiles}
        self.rows = {**taps, "channel": self.channels}
        self.depth = math.prod(self.rows.values())
        self.strips = ceil_div(self.depth, knobs.rows)
        self.task = {"split": self.walk.splits, "group": groups, "piece": knobs.pieces, "part": self.columns.parts}

    @property
    def copies_source(self) -> bool:
        """The voxels of a piece lie far apart in the source, and would share a few sets of the cache."""
        layer = self.kernel.convolution
        is_padded = any(bounds(size)[1] > 0 for size in layer.before + layer.after)
        is_plain = self._is_ready(self.kernel.source) and not self.kernel.prologue
        return is_padded or self.task["piece"] > 1 or not is_plain

    @property
    def copies_gradient(self) -> bool:
        """Only a copy has the zeros that fill a ragged row."""
        layer = self.kernel.convolution
        is_ragged = layer.out_volume[2] % self.box[2] != 0
        conflicts = layer.filters * element_bytes(self.kernel) % _CONFLICTING_BYTES == 0
        return is_ragged or conflicts or self.depth >= _ROWS_FOR_A_COPY or not self._is_ready(self.kernel.gradient)

    def _is_ready(self, view: View | None) -> bool:
        assert view
        return view.is_channels_last and not view.dtype.endswith("float16") and not self.points


def summed_over_voxels(knobs: VoxelSumKnobs, kernel: Kernel, target: CpuTarget) -> Any:
    """The scheduled function."""
    given, plan = Operands(kernel), Plan(knobs, kernel, target)
    arrays = {**given.arrays, "source": given.arrays["gradient"], "gradient": given.arrays["source"]}
    operands = Operands(plan.kernel, arrays) if knobs.exchanged else given
    walk, columns, channels = plan.walk, plan.columns, plan.channels
    block, vectors = {**plan.task, "block": walk.blocks}, {"vector": knobs.vectors, "lane": columns.lanes}

    def piece(at: Index) -> Expr:
        """Among those of all the groups."""
        return at.group * knobs.pieces + at.piece

    def source(at: Index) -> Expr:
        """Rows past the last one repeat it."""
        flat = at_most(at.strip * knobs.rows + at.row, plan.depth - 1)
        row = Index(zip(plan.rows, unravel(flat, list(plan.rows.values()))))
        voxel = [at[axis] if axis in plan.voxels else 0 for axis in VOXEL]
        taps = [row[tap] if axis in plan.voxels else at[axis] for axis, tap in zip(VOXEL, TAPS)]
        if slab:
            return slab(at, row.channel, voxel, taps)
        axes = zip(walk.tilings, walk.output(at, voxel), taps)
        read = [at_most(to, axis.size - 1) * axis.stride + tap * axis.dilation - axis.before for axis, to, tap in axes]
        return operands.read((walk.place(at).sample, piece(at) * channels + row.channel, *read))

    def term(at: Index) -> Expr:
        return source(at) * (copy(at) if copy else walk.unguarded_gradient(operands, at, columns.channel(at)))

    def ahead(at: Index) -> list[Rows]:
        rows = walk.source_rows(operands, at, piece(at) * channels, channels)
        return [rows, walk.gradient_rows(operands, at, columns.first_channel(at), columns.in_part)]

    def place(at: Index, channel: Expr) -> Sequence[Expr]:
        return (columns.channel(at), at.piece * channels + channel)[:: -1 if knobs.exchanged else 1]

    def find(at: Index, channel: Expr, taps: Sequence[Expr]) -> Index:
        row = ravel({**dict(zip(TAPS, taps)), "channel": channel}, plan.rows)
        return at.but(strip=row // knobs.rows, row=row % knobs.rows, **dict(zip(VOXEL, taps)))

    def as_group(at: Index) -> Index:
        return walk.place(at).but(group=piece(at))

    slab = None
    if plan.copies_source:
        in_pieces, of_source = _in_pieces(operands, knobs.pieces), matrices(plan.algorithms, "inputs")
        slab = ScalarSlab(in_pieces, walk.tilings, block, columns.widest, as_group, of_source)
    axes = {**block, **plan.points, "panel": knobs.panels, **plan.voxels, **vectors}
    of_gradient = Transform(
        "gradient",
        axes,
        matrices(plan.algorithms, "outputs"),
        lambda at: walk.gradient(operands, at, columns.channel(at)),
        load_once=True,
    )
    copy = compute("output_gradient", axes, of_gradient.value) if plan.copies_gradient else None
    outer, registers = {"panel": knobs.panels, "strip": plan.strips}, {"row": knobs.rows, **vectors}
    total = Accumulation(plan.task, walk.blocks, plan.points | outer, registers, plan.voxels, term)
    taps = {axis: size for axis, size in zip(VOXEL, kernel.convolution.kernel) if axis in plan.points}
    axes = {**plan.task, **taps, **outer, **registers}
    inverse = Transform("taps", axes, matrices(plan.algorithms, "weights"), total.stage)
    share = compute("share", axes, inverse.value) if plan.points else total.stage
    filters = {"panel": knobs.panels, "vector": knobs.vectors}
    gathered = Gathered(given, plan.task, share, Stretches(filters, channels, place, find), columns.widest)

    nest, task = gathered.nest()
    if plan.points:
        inverse.schedule(nest, share, [*outer, "row", "vector"])
        nest.compute_at(total.stage, share, "part")
    total.schedule(nest, task, ahead)
    if copy:
        nest.compute_at(copy, total.stage, "block")
        if plan.points:
            of_gradient.schedule(nest, copy, [*plan.voxels, *filters])
            nest.pad(copy, list(plan.points)[-1])
        else:
            nest.arrange(copy, [*VOXEL, "panel"], ["vector"])
    else:
        total.only_if(nest, task, "h", lambda at: walk.exists(at, (at.d, at.h, 0)))
    if slab:
        slab.schedule(nest, total.stage, "block")
    return gathered.function(nest)


@functools.lru_cache(maxsize=64)  # a default asks for it hundreds of times
def _exchanged(kernel: Kernel) -> Kernel:
    """With the source and the output's gradient in each other's places. Its weights would be the transpose."""
    layer = kernel.convolution
    operator = WeightGradient(replace(layer, channels=layer.filters, filters=layer.channels))
    return replace(kernel, operator=operator, source=kernel.gradient, gradient=kernel.source)


def _in_pieces(operands: Operands, pieces: int) -> Operands:
    """For a slab, which holds the channels of one group: here each piece is a group."""
    layer = operands.kernel.convolution
    operator = WeightGradient(replace(layer, groups=layer.groups * pieces, filters=layer.filters * pieces))
    return Operands(replace(operands.kernel, operator=operator), operands.arrays)
