"""What the back ends share where they do a transform's work again by the direct sum, which is written as loops."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from ..ir.kernel import Kernel
from ..ir.program import GIVEN_WEIGHTS
from ..ir.view import View
from ..te_ops.functions import storage_dtype
from ..te_ops.operands import Array, Operands, Position, pooled
from ..te_ops.stages import Expr, at_most, index
from .columns import column_count, phase_and_filter


class Memory(Operands):
    """The parameters of a kernel's scheduled function. It gains the weights as given, as the last that it reads."""

    def __init__(self, kernel: Kernel, function: Any) -> None:
        reads, writes = kernel.signature
        self.buffers = list(function.params)
        buffers = dict(zip([*reads, *writes], self.buffers, strict=True))
        if weights := kernel.weights:
            buffers["weights"] = tirx.decl_buffer([index(weights.span)], storage_dtype(weights.dtype), GIVEN_WEIGHTS)
            self.buffers.insert(len(reads), buffers["weights"])
        super().__init__(kernel, {name: _Buffer(buffers[name], view) for name, view in reads.items()})
        self._result = _Buffer(buffers["result"], writes["result"])

    def stored(self, position: Position) -> Expr:
        return self._result[pooled(self.kernel, position)]

    def store(self, position: Position, total: Expr) -> Any:
        """With the epilogue."""
        return tirx.BufferStore(self._result.buffer, self.finish(total, position), self._result.place(position))

    def store_window(self, first: Position, total: Callable[[Sequence[int]], Expr]) -> Any:
        """Likewise with the pooling: see `finish_window`."""
        place = self._result.place(pooled(self.kernel, first))
        return tirx.BufferStore(self._result.buffer, self.finish_window(total, first), place)

    def weight(self, group: Expr, column: Expr, channel: Expr, taps: Sequence[Expr]) -> Expr:
        """Columns past the last one repeat it."""
        kernel = self.kernel
        column = at_most(column, column_count(kernel) - 1)
        phase, filter_ = phase_and_filter(kernel.phases, kernel.convolution.group_filters, column)
        given = [axis.first_tap + tap * axis.tap_step + at for axis, tap, at in zip(kernel.phases, taps, phase)]
        return self.arrays["weights"][(group, filter_, channel, *given)]


class _Buffer(Array):
    def __init__(self, buffer: Any, view: View) -> None:
        self.buffer, self.view = buffer, view

    def place(self, position: Position) -> list[Expr]:
        return [index(0) + index(self.view.offset(list(map(index, position))))]

    def load(self, position: Position) -> Expr:
        return tirx.BufferLoad(self.buffer, self.place(position))
