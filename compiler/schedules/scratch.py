"""Arrays for loops that are written out as statements."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from ..ir.view import View
from ..te_ops.functions import narrow, storage_dtype, widen
from ..te_ops.stages import Expr, index
from .loops import Statement, lanes

Position = Sequence[Expr]


class Array:
    """Memory behind a view."""

    def __init__(self, name: str, view: View, **settings: Any) -> None:
        self.view = view
        self.buffer = tirx.decl_buffer([index(view.span)], storage_dtype(view.dtype), name, **settings)

    def offset(self, position: Position) -> Expr:
        return index(0) + index(self.view.offset(list(map(index, position))))

    def at(self, offset: Expr) -> Expr:
        return widen(tirx.BufferLoad(self.buffer, [offset]), self.view.dtype)

    def __call__(self, *position: Expr) -> Expr:
        return self.at(self.offset(position))

    def stored(self, *position: Expr) -> Expr:
        """The element as it lies in memory."""
        return tirx.BufferLoad(self.buffer, [self.offset(position)])

    def store(self, position: Position, value: Expr) -> Statement:
        return tirx.BufferStore(self.buffer, narrow(value, self.view.dtype), [self.offset(position)])


class Scratch(Array):
    """Private to a task or a GPU's thread. A small one that only constants index stays in registers."""

    def __init__(self, name: str, shape: Sequence[int], dtype: str) -> None:
        super().__init__(name, View.planar(shape, dtype), scope="local")

    def fill(self, row: Position, value: Callable[[Expr], Expr], count: int | None = None) -> Statement:
        """Its last axis, or the start of it, as one vector."""
        return lanes(count or self.view.shape[-1], lambda lane: self.store([*row, lane], value(lane)))

    def cleared(self, *row: Expr) -> Statement:
        return self.fill(row, lambda _: tirx.const(0, self.view.dtype))


def using(scratch: Sequence[Scratch], *statements: Statement) -> Statement:
    return tirx.stmt_seq(*(tirx.AllocBuffer(own.buffer) for own in scratch), *statements)
