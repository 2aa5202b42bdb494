"""A separable Winograd transform: one pass for each axis, with a line of the tile in registers."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....ir.sizes import typical
from ....te_ops import toom_cook
from ....te_ops.functions import dtype_of
from ....te_ops.stages import VOXEL, Axes, Element, Expr, Index, Stage, choose, compute, index
from ....te_ops.toom_cook import SAFE_POINTS, Matrix, combinations
from ...nest import Nest
from .tiling import Tiling, tilings

_MOST_GROWTH = toom_cook.algorithm(4, 3).growth ** 3  # of the error, as with 4x4x4 tiles of a 3x3x3 kernel

# In bfloat16 the limit is 1.5 times the error of the plain sum. This admits a tile of 2 along one axis.
_MOST_PAIRED_GROWTH = 1.35


def is_gentle(along_axes: Iterable[toom_cook.Algorithm]) -> bool:
    """Whether its transformed factors may be rounded to bfloat16."""
    return math.prod(algorithm.growth for algorithm in along_axes) <= _MOST_PAIRED_GROWTH


def is_stem(convolution: Convolution) -> bool:
    """A stem sees raw intensities, whose large mean a tile of more than 2 would amplify."""
    return convolution.group_channels < 5


@functools.lru_cache(maxsize=256)
def tile_choices(convolution: Convolution, transformed: int = 3) -> tuple[tuple[int, ...], ...]:
    """Along the first axes: every small tile that saves multiplications, and the larger ones that save more than any.

    Errors multiply across the axes, so a tile may be large along one where the others are plain or gentle.
    """
    convolution = typical(convolution)
    along_each = [
        [axis for axis in sizes if toom_cook.exists(axis.tile, axis.taps, axis.stride) and _is_even(axis)]
        for sizes in zip(*(tilings(convolution, (size,) * transformed) for size in range(1, 7)))
    ]
    small, large = {}, {}
    for axes in itertools.product(*along_each):
        tile, own = tuple(axis.tile for axis in axes), algorithms(axes).values()
        products = math.prod(axis.count * algorithm.points for axis, algorithm in zip(axes, own))
        if all(axis.tile <= 4 and toom_cook.exists(axis.tile, axis.taps, axis.stride, SAFE_POINTS) for axis in axes):
            small[tile] = products
        elif math.prod(algorithm.growth for algorithm in own) <= _MOST_GROWTH:
            large[tile] = products
    fewest = min(small.values())
    return (*list(small)[1:], *(tile for tile, products in large.items() if products < fewest))


def tiles_for(kernel: Kernel, transformed: int = 3) -> tuple[tuple[int, ...], ...]:
    """Those that hold whole windows of its pooling, if it has one."""
    window = kernel.pool.kernel if kernel.pool else ()
    tiles = tile_choices(kernel.convolution, transformed)
    return tuple(tile for tile in tiles if not any(map(operator.mod, tile, window)))


def _is_even(axis: Tiling) -> bool:
    """Whether the outputs of a tile read evenly spaced inputs."""
    return 1 in (axis.tile, axis.stride, axis.dilation)


def winograd_refusal(kernel: Kernel) -> str | None:
    if "float" not in kernel.dtype:
        return "it is not exact"
    if kernel.blind_filter:
        return "the padding would leave a ripple on a constant channel"
    if not tile_choices(kernel.convolution):
        return "no axis has more taps than its stride and few enough for an accurate transform"
    if not tiles_for(kernel):
        return "no tile holds whole windows of its pooling"
    return None


def plane_tiles(convolution: Convolution) -> tuple[tuple[int, ...], ...]:
    """Along D and H, for the templates that leave the width as it is."""
    return tile_choices(convolution, 2)


def plane_refusal(kernel: Kernel) -> str | None:
    return winograd_refusal(kernel) or (
        None if plane_tiles(kernel.convolution) else "only the width could be transformed"
    )


def algorithms(tilings: Sequence[Tiling]) -> dict[str, toom_cook.Algorithm]:
    return {
        name: _algorithm(axis.tile, axis.taps, axis.stride, axis.level, axis.present)
        for name, axis in zip(VOXEL, tilings)
    }


def weight_matrices(along_axes: Mapping[str, toom_cook.Algorithm], order: str) -> dict[str, Matrix]:
    """Under a stride, a phase with one tap has a point for each output. They come last, and keep one row for all.

    A 3x3x3 kernel with stride 2 then has 216 matrices for its 729 products.
    """

    def distinct(rows: Matrix) -> Matrix:
        return distinct(rows[:-1]) if len(rows) > 1 and rows[-1] == rows[-2] else rows

    return {axis: distinct(along_axes[axis].weights) for axis in order if axis in along_axes}


@functools.cache
def _algorithm(tile: int, taps: int, stride: int, level: bool, present: range | None) -> toom_cook.Algorithm:
    whole = toom_cook.algorithm(tile, taps, stride, level)
    return whole.on_inputs(present) if present else whole


class Transform:
    """`value` is the formula of the last pass, whose stage the caller makes, with the given `axes`.

    With `load_once`, each line of the source goes to registers first: that is for a source that is costly to read.
    """

    def __init__(
        self, name: str, axes: Axes, matrices: Mapping[str, Matrix], source: Element, *, load_once: bool = False
    ) -> None:
        passes = {axis: matrix for axis, matrix in matrices.items() if not _is_identity(matrix)}
        self._untouched = [axis for axis in matrices if axis not in passes]
        self._order = list(passes)
        self._stages: list[tuple[int, Stage]] = []  # with the number of passes done
        self.value = source
        sizes = {**axes, **{axis: len(matrix[0]) for axis, matrix in passes.items()}}
        for done, (axis, matrix) in enumerate(passes.items()):
            if done or load_once:
                source = compute(f"{name}_{done}", dict(sizes), self.value)
                self._stages.append((done, source))
            self.value, sizes[axis] = along(axis, matrix, source), len(matrix)

    def schedule(self, nest: Nest, last: Stage, outer: Sequence[str], together: Sequence[str] = ()) -> str:
        """Transform one tile in each iteration of `outer`. Returns the loop in which `last` does one line.

        The tiles of the loops `together` go through each pass at once, so the last one writes a few long runs.
        """
        order = self._order
        if len(order) < 2:
            outer, together = [*outer, *together], ()
        outer = [*outer, *self._untouched]
        nest.arrange(last, [*outer, *order[:-1], *together], order[-1:])
        consumer = last
        for done, stage in reversed(self._stages):
            nest.compute_at(stage, consumer, order[done + 1] if done + 1 < len(order) else outer[-1])
            nest.arrange(
                stage,
                [*order[done:][::-1][: None if done else -1], *order[: max(done - 1, 0)]],
                [order[max(done - 1, 0)]],
            )
            if together and done:
                nest.pad(stage, [axis for axis in stage.axes if axis in order][-1])
            consumer = stage
        return [*outer, *order[:-1]][-1]


def _is_identity(matrix: Matrix) -> bool:
    return matrix == tuple(tuple(int(row == column) for column in range(len(matrix))) for row in range(len(matrix)))


def along(axis: str, matrix: Matrix, source: Element) -> Element:
    """One pass: the matrix applied along one axis."""

    def formula(at: Index) -> Expr:
        line = [source(at.but(**{axis: index(column)})) for column in range(len(matrix[0]))]
        return choose(at[axis], combinations(matrix, line.__getitem__, lambda c: tirx.const(c, dtype_of(line[0]))))

    return formula
