"""Rewrites of slices and concatenations, so that an element is moved once."""

import itertools

import numpy as np
import tvm
import tvm_ffi
from tvm import sym, tirx

from ..codegen.affine import Leaf, affine
from ..codegen.formulas import Axis, find
from ..ir.formulas import Roll, Slice
from ..ir.graph import Node, Tensor
from ..ir.operators import Concat, Permute, Shape
from ..ir.sizes import is_open
from ..te_ops.stages import Expr, index
from .meanings import loaded, only_formula
from .rewriter import Rewriter, Rule

_Run = tuple[int, int, Axis | None]  # the start and the step along one axis, and what counts the steps


def as_slice(graph: Rewriter, node: Node) -> Tensor | None:
    """A function that picks evenly spaced elements, as a gather of constant indices often does."""
    formula = only_formula(node)
    if not formula or formula.reducer or not (x := loaded(node, formula.value)) or not x.size:
        return None
    runs = [run for at in formula.value.indices if (run := _run(node, at, formula.spatial))]
    if len(runs) != len(x.shape) or tuple(axis for *_, axis in runs if axis) != formula.spatial:
        return None
    shape = tuple(axis.extent if axis else 1 for *_, axis in runs)
    operator = Slice(tuple(start for start, *_ in runs), tuple(step for _, step, _ in runs))
    return graph.reshape(graph.emit(operator, [x], shape), node.outputs[0].shape)


def _run(node: Node, at: Expr, axes: tuple[Axis, ...]) -> _Run | None:
    if loads := find(at, tvm.ir.TensorLoad):
        return _tabulated(node, at, loads[0], axes) if len(loads) == 1 else None
    own = affine(at.astype("int64"), {})
    if not own.terms:
        return own.constant, 1, None
    matches = ((own.constant, step, axis) for axis in axes if (step := own.terms.get(Leaf(axis.variable))))
    return next(matches, None) if len(own.terms) == 1 else None


def _tabulated(node: Node, at: Expr, load: Expr, axes: tuple[Axis, ...]) -> _Run | None:
    table = loaded(node, load)
    if not table or table.data is None or not (values := table.data.ravel()).size:
        return None
    counting = [own for own, size in zip(load.indices, table.shape) if size != 1]
    axis = next((own for own in axes if counting and own.variable.same_as(counting[0])), None)
    steps = np.unique(np.diff(values))
    if counting and (not axis or axis.extent != values.size or len(steps) != 1 or not steps[0]):
        return None

    def is_kept(value: int) -> bool:
        """By the clamps around the load."""
        placed = sym.Analyzer().simplify(tvm_ffi.structural_map(at, (tvm.ir.TensorLoad, lambda _: index(value))))
        return isinstance(placed, tirx.IntImm) and placed.value == value

    is_clamp = all(isinstance(own, tirx.Min | tirx.Max | tirx.IntImm) for own in _around(at))
    if not is_clamp or table.dtype != "int64" or not is_kept(int(values[0])) or not is_kept(int(values[-1])):
        return None
    return int(values[0]), int(steps[0]) if axis else 1, axis


def _around(at: Expr) -> list[Expr]:
    if isinstance(at, tirx.Min | tirx.Max):
        return [at, *_around(at.a), *_around(at.b)]
    return [] if isinstance(at, tvm.ir.TensorLoad) else [at]


def fewer_slices(graph: Rewriter, node: Node) -> Tensor | None:
    if not isinstance(own := node.operator, Slice):
        return None
    (x,), shape, earlier = node.inputs, node.outputs[0].shape, graph.producers.get(node.inputs[0])
    if shape == x.shape and all(run == (0, 1) for run in zip(own.starts, own.steps)):
        return x
    if not earlier:
        return None
    if isinstance(first := earlier.operator, Slice):
        starts = tuple(start + later * step for start, step, later in zip(first.starts, first.steps, own.starts))
        steps = tuple(1 if size == 1 else a * b for a, b, size in zip(first.steps, own.steps, shape))
        return graph.emit(Slice(starts, steps), earlier.inputs, shape)
    if isinstance(first, Permute):
        back = first.inverse.of
        part = _of_parts(graph, earlier.inputs[0], Slice(back(own.starts), back(own.steps)), back(shape))
        return part and graph.emit(first, [part], shape)
    return _of_parts(graph, x, own, shape)


def _of_parts(graph: Rewriter, x: Tensor, own: Slice, shape: Shape) -> Tensor | None:
    """A slice of a concatenation is a concatenation of slices. Those are made only if they are whole parts, or one."""
    if not (joining := graph.producers.get(x)) or not isinstance(joining.operator, Concat):
        return None
    axis = joining.operator.axis
    sizes = [part.shape[axis] for part in joining.inputs]
    if is_open((own.starts[axis], shape[axis], *sizes)):
        return None
    step, pieces = own.steps[axis], []
    taken = own.starts[axis] + step * np.arange(shape[axis])
    for part, start, size in zip(joining.inputs, itertools.accumulate(sizes, initial=0), sizes):
        if len(inside := taken[(taken >= start) & (taken < start + size)]):
            starts = _with(own.starts, axis, int(inside[0]) - start)
            steps = _with(own.steps, axis, step if len(inside) > 1 else 1)
            pieces.append((Slice(starts, steps), [part], _with(shape, axis, len(inside))))
    if len(pieces) > 1 and any(part.shape != kept for _, (part,), kept in pieces):
        return None
    parts = [graph.emit(*piece) for piece in pieces[:: 1 if step > 0 else -1]]
    return parts[0] if len(parts) == 1 else graph.emit(joining.operator, parts, shape)


def as_roll(graph: Rewriter, node: Node) -> Tensor | None:
    """The end of a tensor, and then its start."""
    if not isinstance(node.operator, Concat) or len(node.inputs) != 2:
        return None
    axis, shape = node.operator.axis, node.outputs[0].shape
    end, start = map(graph.producers.get, node.inputs)
    if not end or not start or not isinstance(start.operator, Slice) or [*end.inputs] != [*start.inputs]:
        return None
    shift, first = node.inputs[1].shape[axis], start.operator
    rest = Slice(_with(first.starts, axis, first.starts[axis] + shift), first.steps)
    if first.steps[axis] != 1 or end.operator != rest:
        return None
    return graph.emit(Roll(axis, shift), [graph.emit(first, start.inputs, shape)])


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


MOVES: list[Rule] = [as_slice, fewer_slices, as_roll]
