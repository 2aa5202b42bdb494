"""One of TVM's unscheduled functions as a list of formulas, one for each tensor that it computes."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, sym, tirx

from ..ir.sizes import Undecided, typical
from ..te_ops.open_sizes import atom_of, size_of
from ..te_ops.stages import Expr, index
from .affine import Leaf, affine

_REDUCERS = (tirx.Add, tirx.Mul, tirx.Max, tirx.Min, tirx.And, tirx.Or)
# Computing an element twice costs about as much as writing it to memory and reading it back.
_MOST_EVALUATIONS = 2
# Bounds the copies of an expression, which would otherwise double with each link of a chain.
_MOST_COPIED_NODES = 600
_CONVERSIONS = ("reinterpret", "shift_left", "voxc_rounded")  # to and from bfloat16, which are cheap in any loop


@dataclass(frozen=True, eq=False)
class Axis:
    variable: Expr
    extent: int
    stop: Expr = None  # of a reduced axis that may end before its extent, in terms of the spatial ones

    @classmethod
    def new(cls, name: str, extent: int) -> "Axis":
        return cls(tirx.Var(name, "int64"), extent)


@dataclass(frozen=True, eq=False)
class Formula:
    """`target[indices] = value` at each point of `spatial`, or the reduction of `value` over `reduced`."""

    target: Any
    indices: tuple[Expr, ...]
    value: Expr
    spatial: tuple[Axis, ...]  # neither holds a unit axis
    reduced: tuple[Axis, ...] = ()
    reducer: Callable[[Expr, Expr], Expr] | None = None
    identity: Expr = None


def points(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def find(root: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def terms_of(condition: Expr) -> list[Expr]:
    """The conditions that must all hold."""
    return terms_of(condition.a) + terms_of(condition.b) if isinstance(condition, tirx.And) else [condition]


def intrinsic(call: Expr) -> str:
    return str(getattr(call.op, "name", "")).rpartition(".")[2]


def is_guard(call: Expr) -> bool:
    """Whether it evaluates only one of two sides, as padding does. One that differs between lanes is scalar."""
    return intrinsic(call) == "if_then_else"


def substitute(expression: Expr, values: Mapping[Expr, Expr]) -> Expr:
    def replaced(variable: Expr) -> Expr:
        return values[variable].astype(str(variable.ty.dtype)) if variable in values else variable

    return tvm_ffi.structural_map(expression, (tvm.ir.Var, replaced))


def uses(expression: Expr, axis: Axis) -> bool:
    return any(variable.same_as(axis.variable) for variable in find(expression, tvm.ir.Var))


def has_open_sizes(expression: Expr) -> bool:
    return any(map(atom_of, find(expression, tvm.ir.Var)))


def step(offset: Expr, axis: Axis) -> int | None:
    """How far an offset moves with each step along an axis, if that is the same everywhere."""
    if not uses(offset, axis):
        return 0
    if has_open_sizes(offset):
        terms = dict(affine(offset, {}).terms)
        distance = terms.pop(Leaf(axis.variable), 0)
        return None if any(uses(term.expression, axis) for term in terms) else distance
    moved = sym.Analyzer().simplify(substitute(offset, {axis.variable: axis.variable + 1}) - offset)
    return int(moved) if isinstance(moved, tirx.IntImm) else None


def is_product(formula: Formula) -> bool:
    """Whether it is a matrix product, in which each element that is loaded serves several sums."""
    value = formula.value
    if formula.reducer is not tirx.Add or not isinstance(value, tirx.Mul):
        return False
    return any(uses(value.a, axis) != uses(value.b, axis) for axis in formula.spatial)


def read_formulas(function: Any) -> list[Formula] | None:
    """None if the function is not made of tensor expressions alone, as a scan or a scatter is not."""
    root = function.body
    if not isinstance(root, s_tir.SBlockRealize) or root.block.match_buffers:
        return None
    formulas: list[Formula] = []
    for nest in _nests(root):
        while isinstance(nest, tirx.For):
            nest = nest.body
        try:
            formula = _read_block(nest) if isinstance(nest, s_tir.SBlockRealize) else None
        except Undecided:  # the bounds of a loop depend on another, or on the data
            return None
        if formula is None or any(formula.target.same_as(earlier.target) for earlier in formulas):
            return None
        formulas.append(formula)
    return formulas


def _read_block(realize: Any) -> Formula | None:
    block, store = realize.block, realize.block.body
    plain = isinstance(store, tirx.BufferStore) and isinstance(realize.predicate, tirx.IntImm)
    if not plain or block.match_buffers or block.alloc_buffers:
        return None
    spatial: list[Axis] = []
    reduced: list[Axis] = []
    renamed = {}
    for iterator in block.iter_vars:
        axis = Axis.new(iterator.var.name, size_of(iterator.dom.extent))
        renamed[iterator.var] = index(size_of(iterator.dom.min)) + (0 if axis.extent == 1 else axis.variable)
        if axis.extent != 1:
            (reduced if iterator.iter_type == tirx.IterVar.CommReduce else spatial).append(axis)

    indices = tuple(renamed.get(at, at) for at in store.indices)
    written = [(at, size) for at, size in zip(indices, map(size_of, store.buffer.shape)) if size != 1]
    if len(written) != len(spatial) or not all(
        at.same_as(axis.variable) and size == axis.extent for (at, size), axis in zip(written, spatial)
    ):
        return None
    value, reducer, identity = store.value, None, None
    if block.init is not None:
        if not (isinstance(value, _REDUCERS) and _is_load(value.a, store.buffer)):
            return None
        value, reducer, identity = value.b, type(value), _unbounded(block.init.value, type(value))
    if any(_is_load(load, store.buffer) for load in find(value, tvm.ir.TensorLoad)):
        return None
    value = tvm_ffi.structural_map(substitute(value, renamed), (tvm.ir.TensorLoad, _kept_inside))
    return Formula(store.buffer, indices, value, tuple(spatial), tuple(reduced), reducer, identity)


def _is_load(expression: Expr, buffer: Any) -> bool:
    return isinstance(expression, tvm.ir.TensorLoad) and expression.source.same_as(buffer)


def _unbounded(identity: Expr, reducer: Any) -> Expr:
    """TVM starts a maximum from the lowest finite number, which would win against minus infinity."""
    if reducer in (tirx.Max, tirx.Min) and isinstance(identity, tirx.FloatImm):
        return tirx.const(-math.inf if reducer is tirx.Max else math.inf, str(identity.ty.dtype))
    return identity


def _kept_inside(load: Expr) -> Expr:
    """An index that comes from the data is clamped, so that no input can make a kernel read outside a tensor."""
    indices = [
        tirx.max(tirx.min(at.astype("int64"), index(size - 1)), index(0)) if find(at, tvm.ir.TensorLoad) else at
        for at, size in zip(load.indices, map(size_of, load.source.shape))
    ]
    return tirx.BufferLoad(load.source, indices)


def inline(formulas: list[Formula], parameters: Iterable[Any]) -> list[Formula]:
    """Consumers go first, so that each decision sees the recomputation that those after it have caused."""
    outputs = set(parameters)
    kept: list[Formula] = []
    for producer in reversed(formulas):
        if producer.target in outputs or producer.reduced or not _worth_inlining(producer, kept):
            kept.insert(0, producer)
        else:
            kept = [replace(consumer, value=_inlined(consumer.value, producer)) for consumer in kept]
    return kept


def _worth_inlining(producer: Formula, consumers: list[Formula]) -> bool:
    copies = evaluations = 0
    free = isinstance(producer.value, tvm.ir.TensorLoad | tirx.IntImm | tirx.FloatImm)
    for consumer in consumers:
        loads = [load for load in find(consumer.value, tvm.ir.TensorLoad) if _is_load(load, producer.target)]
        distinct = [a for n, a in enumerate(loads) if not any(tvm_ffi.structural_equal(a, b) for b in loads[:n])]
        if loads and (_spoils(producer, consumer) or _spoils(consumer, producer)):
            return False
        copies += len(loads)
        evaluations += len(distinct) * typical(points(consumer.spatial + consumer.reduced))
    if (copies - 1) * len(find(producer.value, tvm.ir.Expr)) > _MOST_COPIED_NODES:
        return False
    return free or evaluations <= _MOST_EVALUATIONS * typical(points(producer.spatial))


def _spoils(guarded: Formula, other: Formula) -> bool:
    """Whether the guards of one formula would take the costly functions of another out of vectors."""
    calls = [
        call for call in find(other.value, tvm.ir.Call) if not is_guard(call) and intrinsic(call) not in _CONVERSIONS
    ]
    extremes = [found for found in find(other.value, (tirx.Max, tirx.Min)) if "float" in str(found.ty.dtype)]
    return bool(calls or extremes) and any(map(is_guard, find(guarded.value, tvm.ir.Call)))


def _inlined(value: Expr, producer: Formula) -> Expr:
    def element(load: Expr) -> Expr:
        if not _is_load(load, producer.target):
            return load
        places = {own: at for own, at in zip(producer.indices, load.indices) if isinstance(own, tvm.ir.Var)}
        return substitute(producer.value, places)

    return tvm_ffi.structural_map(value, (tvm.ir.TensorLoad, element))


def joined_function(calls: Sequence[tuple[Any, Sequence[Hashable]]], parameters: Sequence[Hashable]) -> Any:
    """One function with the formulas of several. Each call has a key for the tensor of each of its parameters."""
    buffers: dict[Hashable, Any] = {}
    nests = []
    for function, keys in calls:
        function = _renewed(function)
        shared = {own: buffers.setdefault(key, own) for own, key in zip(function.params, keys, strict=True)}
        nests += _nests(tvm_ffi.structural_map(function.body, (tvm.ir.Var, lambda own, new=shared: new.get(own, own))))
    root = s_tir.SBlock([], [], [], "root", tirx.stmt_seq(*nests))
    return tirx.PrimFunc([buffers[key] for key in parameters], s_tir.SBlockRealize([], True, root))


def _renewed(function: Any) -> Any:
    """With variables and buffers of its own, but for the open sizes, which all functions share."""
    sizes = {own.name: own for own in find(function, tvm.ir.Var) if atom_of(own)}
    function = s_tir.renew_defs(function)
    return tvm_ffi.structural_map(function, (tvm.ir.Var, lambda own: sizes.get(own.name, own))) if sizes else function


def _nests(root: Any) -> list[Any]:
    return [root] if root.block.iter_vars else list(tirx.stmt_list(root.block.body))


def is_marked(value: Expr, marker: str) -> bool:
    return isinstance(value, tvm.ir.Call) and getattr(value.op, "name", "") == marker
