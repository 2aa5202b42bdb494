"""The direct sum for a thread whose outputs a transform may have spoilt with a NaN or an infinity.

The thread does it at once, in the same launch, so nothing waits and nothing is stored for it.
"""

import math
from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import tirx

from ....ir.kernel import Kernel
from ....te_ops.stages import Expr
from ...columns import output_place
from ...direct_sum import Memory
from ...loops import Statement, grid, unrolled, when
from ...scratch import Scratch, using


def with_mending(
    function: Any, kernel: Kernel, thread: Expr, watched: Sequence[Expr], plane: Sequence[int], corner: Sequence[Expr]
) -> Any:
    """Each iteration of the loop over `thread` ends by testing the `watched` values. Its outputs are a `plane` along
    the height and the width, which starts at `corner`: a sample, a group, a column and a voxel."""
    memory = Memory(kernel, function)
    squares = Scratch("squares", (1,), memory.dtype)  # they also overflow for numbers whose rounding would swamp a tile
    is_spoilt = tirx.any(tirx.isnan(squares(0)), tirx.EQ(squares(0), memory.constant(math.inf)))
    direct = when(is_spoilt, _direct_sum(memory, plane, *corner))
    mend = using([squares], squares.store([0], sum(value * value for value in watched)), direct)

    def mended(loop: Any) -> Any:
        if not loop.loop_var.same_as(thread):
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, tirx.stmt_seq(loop.body, mend))

    return tirx.PrimFunc(
        memory.buffers, tvm_ffi.structural_map(function.body, (tirx.For, mended)), attrs=function.attrs
    )


def _direct_sum(
    memory: Memory, plane: Sequence[int], sample: Expr, group: Expr, column: Expr, *first: Expr
) -> Statement:
    """Each channel is summed on its own, which rounds less. It stops once every total is a NaN."""
    convolution = memory.kernel.convolution
    depth, *taps = convolution.kernel
    totals, partial = (Scratch(name, plane, memory.dtype) for name in ("totals", "partial"))
    row = Scratch("row", [plane[1] + taps[1] - 1], memory.dtype)
    weights, is_unfinished = Scratch("taps", taps, memory.dtype), Scratch("is_unfinished", (1,), "int32")
    d, h, w = (at * stride - before for at, stride, before in zip(first, convolution.stride, convolution.before))

    def add_channel(channel: Expr) -> Statement:
        def add_plane(tap_d: Expr) -> Statement:
            def add_row(number: Expr) -> Statement:
                def read(at: Sequence[Expr]) -> Statement:
                    position = (sample, group * convolution.group_channels + channel, d + tap_d, h + number, w + at[0])
                    return row.store(at, memory.read_padded(position))

                def add(at: Sequence[Expr]) -> Statement:
                    *output, tap_w = at
                    tap_h = number - output[0]
                    total = row(output[1] + tap_w) * weights(tap_h, tap_w) + partial(*output)
                    return when(tirx.all(tap_h >= 0, tap_h < taps[0]), partial.store(output, total))

                return using([row], unrolled(row.view.shape, read), unrolled((*plane, taps[1]), add))

            fetch = unrolled(taps, lambda at: weights.store(at, memory.weight(group, column, channel, (tap_d, *at))))
            return using([weights], fetch, unrolled([plane[0] + taps[0] - 1], lambda at: add_row(*at)))

        def add_to_total(at: Sequence[Expr]) -> Statement:
            note = when(tirx.Not(tirx.isnan(totals(*at))), set_unfinished(1))
            return tirx.stmt_seq(totals.store(at, totals(*at) + partial(*at)), note)

        planes = grid([depth], lambda at: add_plane(*at))
        steps = using([partial], cleared(partial), planes, set_unfinished(0), unrolled(plane, add_to_total))
        return when(is_unfinished(0) > 0, steps)

    def set_unfinished(flag: int) -> Statement:
        return is_unfinished.store([0], tirx.const(flag, "int32"))

    def cleared(sums: Scratch) -> Statement:
        return unrolled(plane, lambda at: sums.store(at, memory.constant(0)))

    def store(at: Sequence[Expr]) -> Statement:
        position, exists = output_place(
            memory.kernel, sample, group, column, (first[0], first[1] + at[0], first[2] + at[1])
        )
        return when(exists, memory.store(position, totals(*at)))

    channels = grid([convolution.group_channels], lambda at: add_channel(*at))
    return using([totals, is_unfinished], cleared(totals), set_unfinished(1), channels, unrolled(plane, store))
