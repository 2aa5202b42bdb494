"""3D Winograd in three launches: transform the tiles, multiply once for each point, and transform back."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....ir.sizes import typical
from ....target import CudaTarget
from ....te_ops import toom_cook
from ....te_ops.functions import let
from ....te_ops.operands import Array, Operands, Position
from ....te_ops.stages import Axes, Element, Expr, Index, Stage, at_most, choose, compute, reduce, unravel
from ....te_ops.toom_cook import Matrix
from ...columns import column_count, output_place
from ...layouts import along_channels
from ...template import ceil_div, element_bytes
from ..cost import WARP, Cost, CostedTemplate, vector_lanes, view_bytes, words
from ..steps.grid import Grid, Output, anywhere, coordinates
from ..steps.mending import with_mending
from ..steps.product import Access, Factor, Product, Shape, Tiles, likely_knobs, tile_space
from ..steps.windows import Columns, read_padded

_FEWEST_CHANNELS = 8  # the least depth of a product; fewer are also a stem, whose raw intensities have a large mean
_RUN_CHANNELS = 64  # summed in one accumulator; more breaks the accuracy limit on inputs with a large mean
_MOST_WORKSPACE_BYTES = 4 << 30  # the transformed tiles are several times the size of the volume
_POINTS = ("d", "h", "w")


class _Transform:
    """A matrix along each axis. A thread takes one row of the first, and the whole plane of the other two.

    If `level`, a row that cancels a constant takes each plane less its first, so that it cancels exactly.
    """

    def __init__(
        self,
        name: str,
        axes: Axes,
        matrices: Sequence[Matrix],
        element: Element,
        dtype: str,
        level: bool = False,
    ) -> None:
        def constant(number: float) -> Expr:
            return tirx.const(number, dtype)

        def along(axis: str, matrix: Matrix, stage: Stage) -> Stage:
            def row(at: Index) -> Expr:
                return choose(at[axis], toom_cook.combinations(matrix, lambda own: stage(at, **{axis: own}), constant))

            return compute(f"{name}_{axis}", {**stage.axes, axis: len(matrix)}, row)

        # Only the planes that a row has a coefficient for are read. A short row is filled up with zeros.
        rows = [[(column, value) for column, value in enumerate(row) if value] for row in matrices[0]]
        count = max(map(len, rows))
        terms = list(zip(*(row + [(row[0][0], 0)] * (count - len(row)) for row in rows)))

        def term(at: Index) -> Expr:
            def of_term(value: Callable[[Any], Expr]) -> Expr:
                return choose(at.term, [choose(at.d, [value(entry) for entry in entries]) for entries in terms])

            plane = of_term(lambda entry: tirx.const(entry[0], "int64"))
            value = element(at.but(d=plane))
            if level:
                first = element(at.but(d=choose(at.d, [tirx.const(row[0][0], "int64") for row in rows])))
                value -= let(first, lambda first: choose(at.d, [constant(0) if sum(r) else first for r in matrices[0]]))
            return value * of_term(lambda entry: constant(float(entry[1])))

        sizes = {"d": len(rows), "h": len(matrices[1][0]), "w": len(matrices[2][0])}
        self._planes = reduce(f"{name}_d", {**axes, **sizes}, {"term": count}, term)
        self._rows = along("h", matrices[1], self._planes)
        self.stage = along("w", matrices[2], self._rows)

    def schedule(self, grid: Grid, consumer: Stage, axis: str) -> None:
        grid.in_registers(self.stage, consumer, axis, unrolled=["h", "w"])
        grid.in_registers(self._rows, consumer, axis, unrolled=["h", "w"])
        grid.in_registers(self._planes, consumer, axis, ["term"], ["h", "w"])


@dataclass(frozen=True)
class Winograd(Tiles, CostedTemplate):
    name = "winograd"
    computes = Convolution
    layouts = staticmethod(along_channels)
    is_direct = False
    extends_padding = True

    tile: tuple[int, ...]  # outputs along D, H and W

    @classmethod
    def objection(cls, kernel: Kernel, target: CudaTarget) -> str | None:
        if "float" not in kernel.dtype:
            return "it is not exact"
        if kernel.blind_filter:
            return "the padding would leave a ripple on a constant channel"
        if max(kernel.convolution.kernel) == 1 or not _tile_choices(kernel):
            return "it needs 2 to 5 taps with no stride or dilation, and room for the transformed tiles"
        return None

    @classmethod
    def suits(cls, kernel: Kernel, target: CudaTarget) -> bool:
        return kernel.convolution.group_channels >= _FEWEST_CHANNELS

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        tiles = _tile_choices(kernel)
        return {**tile_space(math.prod(_tile_grid(kernel, tiles[0])), column_count(kernel)), "tile": tiles}

    @classmethod
    def default(cls, kernel: Kernel, target: CudaTarget) -> Self:
        knobs = [
            cls(*own)
            for tile in _tile_choices(kernel)
            for own in likely_knobs(math.prod(_tile_grid(kernel, tile)), column_count(kernel), [tile])
        ]
        return cls.best(knobs, kernel, target)

    def costs(self, kernel: Kernel, target: CudaTarget) -> list[Cost]:
        shape, lanes, size = self._shape(kernel), vector_lanes(kernel), element_bytes(kernel)
        matrices, plane = math.prod(shape.batch.values()), shape.batch["point_h"] * shape.batch["point_w"]
        inputs, weights = (matrices * shape.padded_terms * lines for lines in (shape.rows, shape.padded_columns))
        outputs = matrices * shape.rows * shape.columns
        registers, per_thread = 2 * plane * words(kernel) + 40, plane * (36 + 8 * len(kernel.prologue))
        costs = [
            shape.cost(Access(True, lanes), Access(False, lanes), (inputs + weights) * size + shape.stored_bytes),
            Cost.of_threads(inputs // plane, registers, per_thread, view_bytes(kernel.source) + inputs * size),
            Cost.of_threads(outputs // plane, registers, plane * 24, view_bytes(kernel.result) + outputs * size),
        ]
        packing = Cost.of_threads(weights // plane, registers, plane * 30, weights * size)
        return costs if kernel.constant_weights else [*costs, packing]

    def schedule(self, kernel: Kernel, target: CudaTarget) -> Any:
        convolution, operands, shape = kernel.convolution, Operands(kernel), self._shape(kernel)
        algorithms, tile_grid, lanes = self._algorithms(kernel), _tile_grid(kernel, self.tile), vector_lanes(kernel)
        channels, tiles = convolution.group_channels, {"group": convolution.groups, "tile": shape.rows}
        weights = self.packed_format(kernel, target).placeholder()

        def read(at: Index) -> Expr:
            sample, *corner = coordinates(at.tile, tile_grid)
            axes = zip(corner, at.on(_POINTS), self.tile, convolution.stride, convolution.before)
            voxel = [tile * size * stride + own - before for tile, own, size, stride, before in axes]
            if kernel.is_level:
                voxel = [own if edge is None else at_most(own, edge) for own, edge in zip(voxel, convolution.edges)]
            channel = at.group * channels + at_most(_flat(at, in_lines), channels - 1)
            return read_padded(operands, (sample, channel, *voxel))

        def padded(at: Index) -> Expr:
            return tirx.Select(_flat(at, in_lines) < channels, forth.stage(at), operands.constant(0))

        def fetch_input(at: Index, row: Expr, term: Expr, lane: Expr) -> Expr:
            line, first = unravel(term, list(in_lines.values()))
            point = {axis: at[f"point_{axis}"] for axis in _POINTS}
            tile = anywhere(at_most(row, shape.rows - 1), shape.rows)
            return transformed(at, **point, tile=tile, line=line, lane=first + lane)

        def of_product(at: Index) -> Index:
            point = {f"point_{axis}": at[axis] for axis in _POINTS}
            return at.but(**point, split=0, **product.find(at.tile, _flat(at, out_lines)))

        def output_of(at: Index) -> list[Expr]:
            sample, *corner = coordinates(at.tile, tile_grid)
            voxel = [tile * size + own for tile, size, own in zip(corner, self.tile, at.on(_POINTS))]
            return [sample, at.group, _flat(at, out_lines), *voxel]

        def locate(at: Index) -> tuple[Position, Expr]:
            sample, group, column, *voxel = output_of(at)
            return output_place(kernel, sample, group, column, voxel)

        in_lines, out_lines = _lines(shape.padded_terms), _lines(shape.columns)
        matrices = [own.inputs for own in algorithms]
        forth = _Transform("forth", {**tiles, **in_lines}, matrices, read, operands.dtype, kernel.is_level)
        points = dict(zip(_POINTS, (own.points for own in algorithms)))
        transformed = compute("transformed", {**points, **tiles, **in_lines}, padded)
        right = Factor(
            Access(False, lanes), lambda at, column, term, lane: weights(at, term=term, column=column + lane)
        )
        product = Product(shape, Factor(Access(True, lanes), fetch_input), right)
        products = compute("products", product.axes, product)
        matrices = [own.outputs for own in algorithms]
        back = _Transform("back", {**tiles, **out_lines}, matrices, lambda at: products(of_product(at)), operands.dtype)
        output = Output(operands, back.stage.axes, back.stage, locate)

        # The threads that read the same planes are in one block, and so share them in its first cache.
        threads = ["group", "tile", "line", "d", "lane"]
        grid = output.grid(weights)
        output.launch(grid, threads, ["h", "w"])
        back.schedule(grid, output.stage, "lane")
        product.schedule_stored(grid, products)
        grid.launch(transformed, threads, ["h", "w"])
        forth.schedule(grid, transformed, "lane")

        # A huge input can cancel in all of a thread's results, and take their digits along. The depth's second point
        # still shows it, at the first, the second or the last point of each other axis.
        thread, plane = grid.variables(output.stage, threads), self.tile[1:]
        telling = itertools.product(*(sorted({0, min(1, points[axis] - 1), points[axis] - 1}) for axis in "hw"))
        watched = [grid.load(back.stage, thread.but(h=h, w=w)) for h, w in itertools.product(*map(range, plane))]
        watched += [grid.load(products, of_product(thread.but(d=1, h=h, w=w))) for h, w in telling if points["d"] > 1]
        corner = output_of(thread.but(h=0, w=0))
        return with_mending(output.function(grid), kernel, thread.lane, watched, plane, corner)

    def packed_format(self, kernel: Kernel, target: CudaTarget) -> "_Points":
        matrices = {axis: own.weights for axis, own in zip(_POINTS, self._algorithms(kernel))}
        return _Points.of(kernel, self._shape(kernel).right_axes, matrices)

    def _algorithms(self, kernel: Kernel) -> list[toom_cook.Algorithm]:
        axes = zip(self.tile, kernel.convolution.kernel)
        return [toom_cook.algorithm(size, taps, level=kernel.is_level) for size, taps in axes]

    def _shape(self, kernel: Kernel) -> Shape:
        convolution = kernel.convolution
        points = {f"point_{axis}": own.points for axis, own in zip(_POINTS, self._algorithms(kernel))}
        tiles, batch = math.prod(_tile_grid(kernel, self.tile)), {**points, "group": convolution.groups}
        return Shape(kernel, self, batch, tiles, column_count(kernel), convolution.group_channels, 1, _RUN_CHANNELS)


def _tile_choices(kernel: Kernel) -> list[tuple[int, ...]]:
    convolution = kernel.convolution

    def sizes(taps: int, stride: int, gap: int) -> list[int]:
        fitting = [size for size in (2, 4) if size + taps - 1 <= toom_cook.SAFE_POINTS]
        return [1] if taps == 1 else fitting if stride == gap == 1 else []

    def workspace_bytes(tile: Sequence[int]) -> int:
        points = math.prod(size + taps - 1 for size, taps in zip(tile, convolution.kernel))
        lines = convolution.channels + convolution.groups * column_count(kernel)
        return points * math.prod(_tile_grid(kernel, tile)) * lines * element_bytes(kernel)

    tiles = itertools.product(*map(sizes, convolution.kernel, convolution.stride, convolution.dilation))
    return [tile for tile in tiles if typical(workspace_bytes(tile)) <= _MOST_WORKSPACE_BYTES]


def _tile_grid(kernel: Kernel, tile: Sequence[int]) -> list[int]:
    return [kernel.convolution.batch, *map(ceil_div, kernel.convolution.out_volume, tile)]


class _Points(Columns):
    def schedule(self) -> Any:
        given = Array("weights", self.weights)
        axes = {"group": self.axes["group"], "channel": self.axes["term"], "column": self.axes["column"]}

        def read(at: Index) -> Expr:
            return self.element(given, at.group, at.column, at.channel, at.on(_POINTS)).astype("float64")

        def rounded(at: Index) -> Expr:
            point = {axis: at[f"point_{axis}"] for axis in _POINTS}
            return transform.stage(at, **point, channel=at.term).astype(self.dtype)

        transform = _Transform("weights", axes, [matrix for _, matrix in self.transform], read, "float64")
        packed = compute("packed", self.axes, rounded)
        grid = Grid([given.stage, packed])
        grid.launch(packed, ["group", "term", "point_d", "column"], ["point_h", "point_w"])
        transform.schedule(grid, packed, "column")
        return grid.function()


def _lines(channels: int) -> dict[str, int]:
    """A warp's worth of channels, where that divides them and is at least a sector."""
    lanes = math.gcd(channels, WARP) if channels % 8 == 0 else channels
    return {"line": channels // lanes, "lane": lanes}


def _flat(at: Index, lines: Axes) -> Expr:
    return at.line * lines["lane"] + at.lane
