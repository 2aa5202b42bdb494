"""A layer's arguments and its scratch, for loops that are written out as statements."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import tirx

from ....codegen.stages import AS_ALLOCATED
from ....ir.kernel import arithmetic_dtype, item_bytes
from ....ir.layers import LayerKernel
from ....ir.view import View
from ....target import CpuTarget
from ....te_ops.functions import narrow, storage_dtype, widen
from ....te_ops.scalars import evaluate
from ....te_ops.stages import Expr, index
from ..loops import Statement, lanes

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

    def store(self, position: Position, value: Expr) -> Statement:
        return tirx.BufferStore(self.buffer, narrow(value, self.view.dtype), [self.offset(position)])


class Scratch(Array):
    """Private to a task. A small one that only constants index stays in registers."""

    def __init__(self, name: str, shape: Sequence[int], dtype: str) -> None:
        super().__init__(name, View.planar(shape, dtype), scope="local")

    def fill(self, row: Position, value: Callable[[Expr], Expr], count: int | None = None) -> Statement:
        """Its last axis, or the start of it, as one vector."""
        return lanes(count or self.view.shape[-1], lambda lane: self.store([*row, lane], value(lane)))

    def cleared(self, *row: Expr) -> Statement:
        return self.fill(row, lambda _: tirx.const(0, self.view.dtype))


def using(scratch: Sequence[Scratch], *statements: Statement) -> Statement:
    return tirx.stmt_seq(*(tirx.AllocBuffer(own.buffer) for own in scratch), *statements)


class Arguments:
    def __init__(self, kernel: LayerKernel, target: CpuTarget) -> None:
        def array(name: str, view: View) -> Array:
            return Array(name, view, data_alignment=item_bytes(view.dtype))

        self.inputs = [array(f"input{number}", view) for number, view in enumerate(kernel.inputs)]
        self.operands = [array(f"operand{number}", view) for number, view in enumerate(kernel.epilogue.operands)]
        self.result, self._epilogue = array("result", kernel.result), kernel.epilogue.expression
        self.dtype = arithmetic_dtype(kernel.result.dtype)
        self.lanes = target.vector_bytes // item_bytes(self.dtype)

    def write(self, position: Position, value: Expr) -> Statement:
        return self.result.store(
            position, evaluate(self._epilogue, [value, *(own(*position) for own in self.operands)])
        )

    def function(self, body: Statement) -> Any:
        parameters = [own.buffer for own in (*self.inputs, *self.operands, self.result)]
        function = tirx.PrimFunc(parameters, body).with_attr(AS_ALLOCATED, True)
        return tirx.transform.ConvertSSA()(tvm.IRModule({"main": function}))["main"]


def regroup(arrays: Sequence[Array], groups: Sequence[Sequence[int]]) -> None:
    for array in arrays:
        array.view = array.view.grouped(groups)
