"""Finds the scalar expression in one of TVM's functions, so that any operator on single elements can be fused."""

import re
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from ...codegen.formulas import inline, intrinsic, is_guard, read_formulas
from ...ir.scalar import Elementwise, Step
from ...te_ops.open_sizes import size_of
from ...te_ops.scalars import CALLS, NODES
from .input_shapes import FLOATS

_NAMES = {kind: name for name, kind in NODES.items()}


class _NotScalar(Exception):
    pass


def scalar_expression(name: str, function: Any) -> Elementwise | None:
    """Its inputs are the function's, which broadcast as in NumPy. Integers are left to the generic schedule."""
    *inputs, result = function.params
    formulas = inline(read_formulas(function) or [], function.params)
    shapes = [tuple(map(size_of, buffer.shape)) for buffer in function.params]
    if len(formulas) != 1 or (formula := formulas[0]).reducer or shapes[-1] not in shapes[:-1]:
        return None
    steps: dict[Step, int] = {}
    read = set()

    def step(function: str, arguments: Any, *constants: str) -> int:
        own = Step(function, tuple(map(number, arguments)), constants)
        return steps.setdefault(own, len(inputs) + len(steps))

    def number(value: Any) -> int:
        if (dtype := str(value.ty.dtype)) not in (*FLOATS, "bool"):
            raise _NotScalar
        if isinstance(value, tvm.ir.TensorLoad) and len(value.indices) <= len(formula.indices):
            axes = zip(value.indices[::-1], formula.indices[::-1], value.source.shape[::-1], result.shape[::-1])
            if all(
                size_of(size) == 1 or (size_of(size) == size_of(whole) and tvm_ffi.structural_equal(*at))
                for *at, size, whole in axes
            ):
                read.add(position := next(n for n, buffer in enumerate(inputs) if buffer.same_as(value.source)))
                return position
        if isinstance(value, tirx.FloatImm | tirx.IntImm):
            return step("literal", (), repr(float(np.asarray(value.value, dtype))), dtype)
        if _is_flag(value):
            return number(value.b.value)
        if isinstance(value, tirx.Cast):
            return step("cast", [value.value], dtype)
        if isinstance(value, tirx.Select):
            return step("select", [value.condition, value.true_value, value.false_value])
        if type(value) in _NAMES:
            return step(_NAMES[type(value)], [value.a] if isinstance(value, tirx.Not) else [value.a, value.b])
        if isinstance(value, tvm.ir.Call) and (is_guard(value) or intrinsic(value) in CALLS):
            return step("select" if is_guard(value) else intrinsic(value), value.args)
        raise _NotScalar

    try:
        number(formula.value)
    except _NotScalar:
        return None
    words = (re.sub(r"^tir_|\d+$", "", name),) * bool(steps)
    return Elementwise(len(inputs), tuple(steps), words) if len(read) == len(inputs) else None


def _is_flag(value: Any) -> bool:
    """Whether it is `0 < int(flag)`, as TVM writes the condition of `Where`."""
    is_positive = isinstance(value, tirx.LT) and isinstance(value.a, tirx.IntImm) and not value.a.value
    return is_positive and isinstance(value.b, tirx.Cast) and str(value.b.value.ty.dtype) == "bool"
