"""Rewrites of slices and concatenations, so that an element is moved once."""

import itertools

import numpy as np
import tvm

from ..codegen.affine import Leaf, affine
from ..codegen.formulas import Axis, find
from ..ir.formulas import Pad, Roll, Slice
from ..ir.graph import Node, Tensor
from ..ir.operators import Concat, Permute, Reshape, Shape
from ..ir.sizes import is_open
from ..ir.view import View
from ..te_ops.stages import Expr
from .expand import as_generic
from .meanings import loaded, lookup, only_formula
from .rewriter import Rewriter, Rule

_MAPS = (Pad, Roll, Slice)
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
    if find(at, tvm.ir.TensorLoad):
        return _tabulated(node, at, axes)
    own = affine(at.astype("int64"), {})
    if not own.terms:
        return own.constant, 1, None
    matches = ((own.constant, step, axis) for axis in axes if (step := own.terms.get(Leaf(axis.variable))))
    return next(matches, None) if len(own.terms) == 1 else None


def _tabulated(node: Node, at: Expr, axes: tuple[Axis, ...]) -> _Run | None:
    if not (table := lookup(node, at)):
        return None
    values, counter = table
    if counter is None:
        return int(values[0]), 1, None
    axis, steps = next((own for own in axes if own.variable.same_as(counter)), None), np.unique(np.diff(values))
    is_even = axis and axis.extent == values.size and len(steps) == 1 and steps[0]
    return (int(values[0]), int(steps[0]), axis) if is_even else None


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


def fewer_concatenations(graph: Rewriter, node: Node) -> Tensor | None:
    """Along the volume, an inner one would be copied into the outer."""
    if not isinstance(node.operator, Concat) or node.operator.axis < 2:
        return None
    inner = [own if own and own.operator == node.operator else None for own in map(graph.private, node.inputs)]
    parts = [part for tensor, own in zip(node.inputs, inner) for part in (own.inputs if own else [tensor])]
    return graph.emit(node.operator, parts, node.outputs[0].shape) if any(inner) else None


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


def windows_into_map(graph: Rewriter, node: Node) -> Tensor | None:
    """Cutting a volume into windows takes a copy, and so does joining them. A padding, roll or slice may make it."""
    if isinstance(node.operator, Reshape):
        source = (permute := _copying_permute(graph, node)) and graph.private(permute.inputs[0])
        earlier = source and isinstance(source.operator, Reshape) and graph.private(source.inputs[0])
        return _copied(graph, permute, node) if permute and earlier and isinstance(earlier.operator, _MAPS) else None
    reshape = graph.private(node.inputs[0]) if isinstance(node.operator, _MAPS) else None
    if not reshape or not (permute := _copying_permute(graph, reshape)):
        return None
    return graph.emit(node.operator, [_copied(graph, permute, reshape), *node.inputs[1:]], node.outputs[0].shape)


def _copying_permute(graph: Rewriter, reshape: Node) -> Node | None:
    """The one before a reshape that no view of it can give, if both leave the last axis alone."""
    permute = graph.private(reshape.inputs[0]) if isinstance(reshape.operator, Reshape) else None
    if not permute or not isinstance(order := permute.operator, Permute) or order.axes[-1] != len(order.axes) - 1:
        return None
    (x,), shape = permute.inputs, reshape.outputs[0].shape
    view = View.planar(x.shape, x.dtype).seen_through(order, permute.outputs[0].shape)
    return permute if view and shape[-1:] == x.shape[-1:] and not view.seen_through(Reshape(), shape) else None


def _copied(graph: Rewriter, permute: Node, reshape: Node) -> Tensor:
    copy = graph.emit(as_generic(permute), permute.inputs, permute.outputs[0].shape)
    return graph.reshape(copy, reshape.outputs[0].shape)


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


MOVES: list[Rule] = [as_slice, fewer_slices, as_roll, fewer_concatenations, windows_into_map]
