"""A parallel, vectorised schedule for any of TVM's functions, on tensors with any strides."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import sym, tirx

from ..codegen.formulas import Axis, Expr, Formula, find, index, inline, read_formulas, substitute, uses
from ..codegen.functions import with_own_functions
from ..ir.view import View
from ..target import Target
from .cpu.generic import in_tasks, lower, step


def needs_planar(function: Any) -> bool:
    """Whether the function computes its own addresses, as a scan or a scatter does, and so takes dense planar views."""
    return read_formulas(function) is None


def schedule_generic(function: Any, views: Sequence[View], target: Target) -> Any:
    """The function with each parameter laid out as its view says, and aligned only to an element."""
    formulas = read_formulas(function)
    if formulas is None:
        return _as_written(function, views)
    layouts = dict(zip(function.params, views, strict=True))
    memory = {buffer: _flat(buffer, view, _itemsize(view.dtype)) for buffer, view in layouts.items()}
    statements = []
    for formula in inline(formulas, function.params):
        if formula.target not in layouts:
            layouts[formula.target] = _intermediate_view(formula, layouts)
            memory[formula.target] = _flat(formula.target, layouts[formula.target], target.vector_bytes)
            statements.append(tirx.AllocBuffer(memory[formula.target]))
        statements += lower(_merge_axes(_on_memory(formula, layouts, memory)), target)
    parameters = [memory[buffer] for buffer in function.params]
    return tirx.PrimFunc(parameters, with_own_functions(tirx.stmt_seq(*statements)), attrs=function.attrs)


def _itemsize(dtype: str) -> int:
    return int(tvm.DataType(dtype).itemsize)


def _flat(buffer: Any, view: View, alignment: int) -> Any:
    dtype = "uint16" if str(buffer.dtype) == "uint16" else view.dtype  # as which a formula may take bfloat16
    return tirx.decl_buffer((index(view.span),), dtype, buffer.name, data_alignment=alignment)


def _strides_in_largest_input(formula: Formula, layouts: dict[Any, View]) -> dict[Axis, float]:
    """For each axis, the smallest stride that it moves along. It is infinite where the input does not depend on it."""
    axes, loads = formula.spatial + formula.reduced, find(formula.value, tvm.ir.TensorLoad)
    if not loads:
        return dict.fromkeys(axes, math.inf)
    largest = max(loads, key=lambda load: (sum(uses(load, axis) for axis in axes), layouts[load.source].span))
    view = layouts[largest.source]
    moves = [(at, stride) for at, size, stride in zip(largest.indices, view.shape, view.strides) if size > 1]
    return {axis: min((stride for at, stride in moves if uses(at, axis)), default=math.inf) for axis in axes}


def _intermediate_view(formula: Formula, layouts: dict[Any, View]) -> View:
    """In the order of the tensor that it is made from, so that no step transposes."""
    followed = _strides_in_largest_input(formula, layouts)
    order = list(formula.spatial)
    if all(followed[axis] < math.inf for axis in order):
        order.sort(key=lambda axis: -followed[axis])
    dtype = str(formula.target.dtype)
    strides = dict(zip((axis.variable for axis in order), View.planar([axis.extent for axis in order], dtype).strides))
    return View(tuple(map(int, formula.target.shape)), tuple(strides.get(at, 0) for at in formula.indices), dtype)


def _on_memory(formula: Formula, layouts: dict[Any, View], memory: dict[Any, Any]) -> Formula:
    """The formula on flat buffers, with its axes in memory order."""
    analyzer = sym.Analyzer()
    for axis in formula.spatial + formula.reduced:
        analyzer.bind(axis.variable, tvm.ir.Range(index(0), index(axis.extent)))

    def offset(buffer: Any, indices: Sequence[Expr]) -> Expr:
        return analyzer.simplify(index(0) + layouts[buffer].offset([at.astype("int64") for at in indices]))

    def flat_load(load: Expr) -> Expr:
        return tirx.BufferLoad(memory[load.source], [offset(load.source, load.indices)])

    written, followed = offset(formula.target, formula.indices), _strides_in_largest_input(formula, layouts)
    return replace(
        formula,
        target=memory[formula.target],
        indices=(written,),
        value=tvm_ffi.structural_map(formula.value, (tvm.ir.TensorLoad, flat_load)),
        spatial=tuple(sorted(formula.spatial, key=lambda axis: -(step(written, axis) or 0))),
        reduced=tuple(sorted(formula.reduced, key=lambda axis: -followed[axis])),
    )


def _merge_axes(formula: Formula) -> Formula:
    """Joins neighbouring axes that every access walks as one, so that short rows still fill vectors."""
    for axes in (formula.spatial, formula.reduced):
        for outer, inner in zip(axes, axes[1:]):
            if _walked_as_one(formula, outer, inner):
                joined = Axis.new(inner.variable.name, outer.extent * inner.extent)
                place = {outer.variable: index(0), inner.variable: joined.variable}
                spatial, reduced = (
                    tuple(joined if axis is inner else axis for axis in group if axis is not outer)
                    for group in (formula.spatial, formula.reduced)
                )
                indices, value = (substitute(formula.indices[0], place),), substitute(formula.value, place)
                return _merge_axes(replace(formula, indices=indices, value=value, spatial=spatial, reduced=reduced))
    return formula


def _walked_as_one(formula: Formula, outer: Axis, inner: Axis) -> bool:
    def is_even(offset: Expr) -> bool:
        stride = step(offset, inner)
        return stride is not None and step(offset, outer) == stride * inner.extent

    def hide_if_even(load: Expr) -> Expr:
        return tirx.Var("loaded", str(load.ty.dtype)) if is_even(load.indices[0]) else load

    rest = tvm_ffi.structural_map(formula.value, (tvm.ir.TensorLoad, hide_if_even))
    return is_even(formula.indices[0]) and not uses(rest, outer) and not uses(rest, inner)


def _as_written(function: Any, views: Sequence[View]) -> Any:
    if not all(view.same_order(View.planar(view.shape, view.dtype)) for view in views):
        raise ValueError("a function that computes its own addresses takes only dense planar views")

    def coarsen(loop: Any) -> Any:
        if loop.kind != tirx.ForKind.PARALLEL or not isinstance(loop.extent, tirx.IntImm):
            return loop
        return in_tasks(int(loop.extent), lambda at: substitute(loop.body, {loop.loop_var: loop.min + at}))

    def without_pragma(attribute: Any) -> Any:
        return attribute.body if attribute.attr_key == "pragma_scope" else attribute  # TVM warns that it is unknown

    loose = {
        buffer: tirx.decl_buffer(buffer.shape, buffer.dtype, buffer.name, data_alignment=_itemsize(str(buffer.dtype)))
        for buffer in function.params
    }
    function = tvm_ffi.structural_map(function, (tvm.ir.Var, lambda variable: loose.get(variable, variable)))
    body = tvm_ffi.structural_map(function.body, [(tirx.For, coarsen), (tirx.AttrStmt, without_pragma)])
    return function.with_body(with_own_functions(body))
