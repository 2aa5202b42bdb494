"""Puts one of TVM's functions on flat memory with any strides, for a back end to make its loops."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, sym, tirx

from ..codegen.affine import Leaf, affine
from ..codegen.formulas import Axis, Formula, find, has_open_sizes, inline, read_formulas, step, substitute, uses
from ..codegen.safety import with_own_functions
from ..codegen.stages import AS_ALLOCATED, buffer_bytes
from ..ir.sizes import Size, is_open, typical
from ..ir.view import View
from ..te_ops.open_sizes import size_of
from ..te_ops.stages import Expr, index


def on_views(
    function: Any, views: Sequence[View], loops: Callable[[Formula], list[Any]], as_written: Callable[[Any], Any]
) -> Any:
    """Each parameter is laid out as its view says, and aligned only to an element.

    `as_written` is for the loops of a function that computes its own addresses, as a scan or a scatter does.
    """
    layouts = dict(zip(function.params, views, strict=True))
    if (formulas := read_formulas(function)) is None:
        if not all(view.same_order(View.planar(view.shape, view.dtype)) for view in views):
            raise ValueError("a function that computes its own addresses takes only dense planar views")
        memory = {own: _buffer(own, [index(size_of(size)) for size in own.shape]) for own in function.params}
        rules = [
            (tvm.ir.Var, lambda own: memory.get(own, own)),
            (tirx.AttrStmt, _without_pragma),
            (tirx.For, as_written),
        ]
        statements = _with_workspaces(tvm_ffi.structural_map(function.body, rules))
    else:
        memory, statements = {own: _buffer(own, [index(view.span)]) for own, view in layouts.items()}, []
        for formula in inline(formulas, function.params):
            if (own := formula.target) not in layouts:
                layouts[own] = _intermediate_view(formula, layouts)
                memory[own] = tirx.decl_buffer([index(layouts[own].span)], own.dtype, own.name)
                statements.append(tirx.AllocBuffer(memory[own]))
            statements += loops(_merge_axes(_on_memory(formula, layouts, memory)))
    parameters = [memory[own] for own in function.params]
    whole = tirx.PrimFunc(parameters, with_own_functions(tirx.stmt_seq(*statements)), attrs=function.attrs)
    whole = whole.with_attr(AS_ALLOCATED, True) if has_open_sizes(whole.body) else whole
    return tirx.transform.ConvertSSA()(tvm.IRModule({"main": whole}))["main"]  # inlining has made copies of each `Let`


def _buffer(like: Any, shape: Sequence[Expr]) -> Any:
    return tirx.decl_buffer(shape, like.dtype, like.name, data_alignment=tvm.DataType(str(like.dtype)).itemsize)


def _with_workspaces(root: Any) -> list[Any]:
    """An intermediate of open size is allocated outside all blocks, from where TVM does not move it into a task."""
    if not isinstance(root, s_tir.SBlockRealize) or not is_open(tuple(map(buffer_bytes, root.block.alloc_buffers))):
        return [root]
    return [*map(tirx.AllocBuffer, root.block.alloc_buffers), root.block.body]


def _without_pragma(attribute: Any) -> Any:
    return attribute.body if attribute.attr_key == "pragma_scope" else attribute  # TVM warns that it is unknown


def _strides_in_largest_input(formula: Formula, layouts: dict[Any, View]) -> dict[Axis, float]:
    """For each axis, the smallest stride that it moves along. It is infinite where the input does not depend on it."""
    axes, loads = formula.spatial + formula.reduced, find(formula.value, tvm.ir.TensorLoad)
    if not loads:
        return dict.fromkeys(axes, math.inf)
    largest = max(loads, key=lambda load: (sum(uses(load, axis) for axis in axes), typical(layouts[load.source].span)))
    view = layouts[largest.source]
    moves = [(at, typical(stride)) for at, size, stride in zip(largest.indices, view.shape, view.strides) if size != 1]
    return {axis: min((stride for at, stride in moves if uses(at, axis)), default=math.inf) for axis in axes}


def _intermediate_view(formula: Formula, layouts: dict[Any, View]) -> View:
    """In the order of the tensor that it is made from, so that no step transposes."""
    followed = _strides_in_largest_input(formula, layouts)
    order = list(formula.spatial)
    if all(followed[axis] < math.inf for axis in order):
        order.sort(key=lambda axis: -followed[axis])
    dtype = str(formula.target.dtype)
    strides = dict(zip((axis.variable for axis in order), View.planar([axis.extent for axis in order], dtype).strides))
    return View(tuple(map(size_of, formula.target.shape)), tuple(strides.get(at, 0) for at in formula.indices), dtype)


def _on_memory(formula: Formula, layouts: dict[Any, View], memory: dict[Any, Any]) -> Formula:
    """The formula on flat buffers, with its axes in memory order."""
    analyzer = sym.Analyzer()
    for axis in formula.spatial + formula.reduced:
        analyzer.bind(axis.variable, tvm.ir.Range(index(0), index(axis.extent)))

    def offset(buffer: Any, indices: Sequence[Expr]) -> Expr:
        flat = index(0) + layouts[buffer].offset([at.astype("int64") for at in indices])
        return flat if has_open_sizes(flat) else analyzer.simplify(flat)

    def flat_load(load: Expr) -> Expr:
        return tirx.BufferLoad(memory[load.source], [offset(load.source, load.indices)])

    written, followed = offset(formula.target, formula.indices), _strides_in_largest_input(formula, layouts)
    flat = replace(
        formula,
        target=memory[formula.target],
        indices=(written,),
        value=tvm_ffi.structural_map(formula.value, (tvm.ir.TensorLoad, flat_load)),
        spatial=tuple(sorted(formula.spatial, key=lambda axis: -typical(step(written, axis) or 0))),
        reduced=tuple(sorted(formula.reduced, key=lambda axis: -followed[axis])),
    )
    return _without_divisions(flat) if has_open_sizes(flat.value) else flat


def _without_divisions(formula: Formula) -> Formula:
    """A reshape divides its indices by open sizes. That cancels, or else does once an axis is split in two."""
    extents = {axis.variable: axis.extent for axis in formula.spatial + formula.reduced}
    factors: dict[Axis, int] = {}

    def simplified(load: Expr) -> Expr:
        offset = affine(load.indices[0], extents)
        for division, axis in itertools.product(offset.divisions(), formula.spatial + formula.reduced):
            stride = division.dividend.terms.get(Leaf(axis.variable))
            if stride and isinstance(division.divisor, Size) and division.divisor % stride == 0:
                factor = division.divisor // stride
                if typical(stride) > 0 and factor not in (1, axis.extent) and axis.extent % factor == 0:
                    factors.setdefault(axis, factor)
        return tirx.BufferLoad(load.source, [offset.expression])

    formula = replace(formula, value=tvm_ffi.structural_map(formula.value, (tvm.ir.TensorLoad, simplified)))
    for axis, factor in factors.items():
        outer, inner = Axis.new(axis.variable.name, axis.extent // factor), Axis.new(axis.variable.name, factor)
        formula = _with_axes(
            formula, {axis: (outer, inner)}, {axis.variable: outer.variable * index(factor) + inner.variable}
        )
    return _without_divisions(formula) if factors else formula


def _with_axes(formula: Formula, new: Mapping[Axis, Sequence[Axis]], place: Mapping[Expr, Expr]) -> Formula:
    spatial, reduced = (
        tuple(own for axis in group for own in new.get(axis, [axis])) for group in (formula.spatial, formula.reduced)
    )
    indices, value = (substitute(formula.indices[0], place),), substitute(formula.value, place)
    return replace(formula, indices=indices, value=value, spatial=spatial, reduced=reduced)


def _merge_axes(formula: Formula) -> Formula:
    """Joins neighbouring axes that every access walks as one, so that short rows still fill vectors."""
    for axes in (formula.spatial, formula.reduced):
        for outer, inner in zip(axes, axes[1:]):
            if _walked_as_one(formula, outer, inner):
                joined = Axis.new(inner.variable.name, outer.extent * inner.extent)
                place = {outer.variable: index(0), inner.variable: joined.variable}
                return _merge_axes(_with_axes(formula, {outer: (), inner: (joined,)}, place))
    return formula


def _walked_as_one(formula: Formula, outer: Axis, inner: Axis) -> bool:
    def is_even(offset: Expr) -> bool:
        stride = step(offset, inner)
        return stride is not None and step(offset, outer) == stride * inner.extent

    def hide_if_even(load: Expr) -> Expr:
        return tirx.Var("loaded", str(load.ty.dtype)) if is_even(load.indices[0]) else load

    rest = tvm_ffi.structural_map(formula.value, (tvm.ir.TensorLoad, hide_if_even))
    return is_even(formula.indices[0]) and not uses(rest, outer) and not uses(rest, inner)
