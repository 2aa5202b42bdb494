"""Shares of a sum from several blocks, where a layer has too few outputs to fill the GPU. A second launch adds them."""

from dataclasses import replace

from ....ir.view import View
from ....te_ops.stages import Expr
from .results import Values
from .statements import Code, Memory, integer
from .tensors import Position, Tensor
from .tiling import Seat, Tiling


def adding_tiling(tiling: Tiling) -> Tiling:
    """With a warp for each patch, so that many loads are in flight."""
    return replace(tiling, patches=1)


def share_view(tiling: Tiling, splits: int) -> View:
    columns = tiling.groups * tiling.column_blocks * tiling.block_columns
    return View.channels_last((splits * tiling.batch, columns, *tiling.volume), "float32")


class Shares:
    def __init__(self, code: Code, tiling: Tiling, splits: int) -> None:
        view = share_view(tiling, splits)
        self._code, self._splits = code, splits
        self._tensor = Tensor(code, "shares", view, code.workspace("shares", [view.span]))

    def write(self, seat: Seat, split: Expr, values: Values) -> None:
        code, tiling = self._code, seat.tiling
        with code.loop(tiling.lane_rows, "row") as row, code.loop(tiling.lane_columns // tiling.run, "run") as run:
            position = self._position(seat, split, row, run)
            with code.when(seat.has_voxel(position[2:])):
                self._tensor.write(position, [values(row, run * tiling.run + number) for number in range(tiling.run)])

    def added(self, seat: Seat) -> Memory:
        """By row and column, in the order of the splits."""
        code, tiling = self._code, seat.tiling
        total = code.registers("total", [tiling.lane_rows, tiling.lane_columns])
        total.clear()
        with code.loop(self._splits, "split") as split, code.loop(tiling.lane_rows, "row") as row:  # noqa: SIM117
            with code.loop(tiling.lane_columns // tiling.run, "run") as run:
                position = self._position(seat, split, row, run)
                for number, share in enumerate(self._tensor.read(position, tiling.run, seat.has_voxel(position[2:]))):
                    total[row, run * tiling.run + number] += share
        return total

    def _position(self, seat: Seat, split: Expr, row: Expr, run: Expr) -> Position:
        tiling = seat.tiling
        column = seat.group * tiling.column_blocks * tiling.block_columns + seat.column(run * tiling.run)
        voxel = [at + step for at, step in zip(seat.first_voxel(), seat.row_step(row))]
        return split * integer(tiling.batch) + seat.sample, column, *voxel
