"""The end of a kernel whose lanes hold a tiling's values: the epilogue, the stores and the next norm's sums."""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from ....codegen.cuda import VECTOR_BYTES
from ....ir.kernel import Kernel, item_bytes
from ....ir.sizes import may_exceed
from ....te_ops.operands import destination
from ....te_ops.scalars import evaluate
from ....te_ops.stages import Expr
from .statements import Code, Condition, Memory, all_of, at_most, below, unravel
from .statistics import Statistics, statistics_words
from .tensors import Arguments, Position, Tensor
from .tiling import Seat, Tiling

Values = Callable[[Expr, Expr], Expr]  # of one of a lane's rows, and one of its columns


def result_run(kernel: Kernel, warp_columns: int) -> int:
    """The neighbouring columns that a lane should hold."""
    return min(VECTOR_BYTES // item_bytes(kernel.dtype), warp_columns // 4)


class Results:
    """It is made outside the launches. `write` goes at the end of one, and `finish` after it."""

    def __init__(self, code: Code, arguments: Arguments, kernel: Kernel, tiling: Tiling) -> None:
        self._code, self._kernel, self._tiling, self._result = code, kernel, tiling, arguments["result"]
        self._operands = arguments.operands("epilogue", kernel.epilogue)
        self._filters = tiling.columns // kernel.phase_count
        self._statistics = Statistics(code, arguments, kernel, tiling) if kernel.norm else None

    def write(self, seat: Seat, values: Values, shared: Memory | None = None) -> None:
        """A launch that has shared memory lends it, with the room that `statistics_words` says."""
        code, tiling = self._code, self._tiling
        sums = self._statistics.lane_sums(seat) if self._statistics else None
        length, counts = math.gcd(tiling.run, self._filters), self._kernel.phase_counts
        first = [code.named(at, "voxel") for at in seat.first_voxel()]
        with code.loop(tiling.lane_columns // length, "run") as run:
            column = code.named(seat.column(run * length), "column")
            has_column = code.named(seat.has_column(column), "exists")
            # A column past the end stands in for the last, so that what is loaded for it needs no condition.
            clamped = column if has_column is True else at_most(column, tiling.columns - length)
            *phase, filter_ = unravel(clamped, [*counts, self._filters]) if max(counts) > 1 else (0, 0, 0, clamped)
            channel = code.named(seat.group * self._filters + filter_, "channel")
            held = {
                each: each.read((seat.sample, channel, 0, 0, 0), length)
                for each in self._operands
                if _is_by_channel(each)
            }

            def finished(row: Expr, position: Position) -> list[Expr]:
                operands = [held.get(each) or each.read(position, length) for each in self._operands]
                inputs = zip((values(row, run * length + number) for number in range(length)), *operands)
                return [code.value(evaluate(self._kernel.epilogue.expression, each)) for each in inputs]

            if sums and sums.has_pivots:
                ends = zip(destination(self._kernel, first, phase), self._result.view.shape[2:])
                nearest = [tirx.max(at_most(at, size - 1), 0) for at, size in ends]
                sums.take_pivots(run * length, finished(0, (seat.sample, channel, *nearest)))
            result = self._result.seen_from((seat.sample, channel, *destination(self._kernel, first, phase)))
            with code.loop(tiling.lane_rows, "row") as row:
                voxel = [at + step for at, step in zip(first, seat.row_step(row))]
                landed = destination(self._kernel, voxel, phase)
                with code.when(all_of(has_column, seat.has_voxel(voxel), self._is_kept(landed))):
                    steps = (step * axis.step for step, axis in zip(seat.row_step(row), self._kernel.phases))
                    stored = result.write((0, 0, *steps), finished(row, (seat.sample, channel, *landed)))
                    if sums:
                        sums.add(run * length, stored)
        if sums:
            sums.gather(shared or code.shared("records", [statistics_words(self._kernel, tiling)]))

    def finish(self) -> None:
        if self._statistics:
            self._statistics.make_terms()

    def _is_kept(self, landed: Sequence[Expr]) -> Condition:
        """A transposed convolution's padding crops its phases."""
        axes = zip(self._kernel.phases, self._tiling.volume)
        spans = ((axis.start, axis.start + (outputs - 1) * axis.step + axis.count) for axis, outputs in axes)
        places = zip(landed, spans, self._result.view.shape[2:])
        return all_of(*(below(at, size) for at, (start, end), size in places if start < 0 or may_exceed(end, size)))


def _is_by_channel(operand: Tensor) -> bool:
    return not any(operand.view.strides[2:])
