"""A separable Winograd transform: one pass for each axis, with a line of the tile in registers."""

import itertools
from collections.abc import Mapping, Sequence

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....te_ops import toom_cook
from ....te_ops.functions import dtype_of
from ....te_ops.stages import VOXEL, Axes, Element, Expr, Index, Stage, choose, compute, index
from ....te_ops.toom_cook import Matrix, combinations
from ...nest import Nest
from .tiling import Tiling


def is_stem(convolution: Convolution) -> bool:
    """A stem sees raw intensities, whose large mean a tile of more than 2 would amplify."""
    return convolution.group_channels < 5


def tile_choices(convolution: Convolution) -> list[tuple[int, ...]]:
    """Every tile that saves multiplications along some axis."""
    along_each = [
        [tile for tile in range(1, 5) if toom_cook.exists(tile, taps, stride) and 1 in (tile, stride, dilation)]
        for taps, stride, dilation in zip(convolution.kernel, convolution.stride, convolution.dilation)
    ]
    return list(itertools.product(*along_each))[1:]


def winograd_refusal(kernel: Kernel) -> str | None:
    if "float" not in kernel.dtype:
        return "it is not exact"
    if kernel.blind_filter:
        return "the padding would leave a ripple on a constant channel"
    if not tile_choices(kernel.convolution):
        return "no axis has more taps than its stride and few enough for an accurate transform"
    return None


def plane_tiles(convolution: Convolution) -> list[tuple[int, ...]]:
    """Along D and H, for the templates that leave the width as it is."""
    return [tile[:2] for tile in tile_choices(convolution) if tile[2] == 1]


def plane_refusal(kernel: Kernel) -> str | None:
    return winograd_refusal(kernel) or (
        None if plane_tiles(kernel.convolution) else "only the width could be transformed"
    )


def algorithms(tilings: Sequence[Tiling]) -> dict[str, toom_cook.Algorithm]:
    return {
        name: toom_cook.algorithm(axis.tile, axis.taps, axis.stride, axis.level) for name, axis in zip(VOXEL, tilings)
    }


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

    def schedule(self, nest: Nest, last: Stage, outer: Sequence[str]) -> str:
        """Transform one tile in each iteration of `outer`. Returns the loop in which `last` does one line."""
        order = self._order
        outer = [*outer, *self._untouched]
        nest.arrange(last, [*outer, *order[:-1]], order[-1:])
        consumer = last
        for done, stage in reversed(self._stages):
            nest.compute_at(stage, consumer, order[done + 1] if done + 1 < len(order) else outer[-1])
            nest.arrange(
                stage,
                [*order[done:][::-1][: None if done else -1], *order[: max(done - 1, 0)]],
                [order[max(done - 1, 0)]],
            )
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
