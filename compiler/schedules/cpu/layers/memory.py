"""A layer's arguments, for loops that are written out as statements."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import tirx

from ....codegen.stages import AS_ALLOCATED
from ....ir.kernel import arithmetic_dtype, item_bytes
from ....ir.layers import LayerKernel
from ....ir.view import View
from ....target import CpuTarget
from ....te_ops.scalars import evaluate
from ....te_ops.stages import Expr
from ...loops import Statement
from ...scratch import Array, Position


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
        inputs = [value, *(operand(*position) for operand in self.operands)]
        return self.result.store(position, evaluate(self._epilogue, inputs, self.result.view.dtype))

    def function(self, body: Statement) -> Any:
        parameters = [own.buffer for own in (*self.inputs, *self.operands, self.result)]
        function = tirx.PrimFunc(parameters, body).with_attr(AS_ALLOCATED, True)
        return tirx.transform.ConvertSSA()(tvm.IRModule({"main": function}))["main"]


def regroup(arrays: Sequence[Array], groups: Sequence[Sequence[int]]) -> None:
    for array in arrays:
        array.view = array.view.grouped(groups)
