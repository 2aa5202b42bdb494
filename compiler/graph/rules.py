"""Rewrites that hold for any target: they undo what exporters take apart, and fold constants into weights."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..ir.formulas import Pad
from ..ir.graph import Node, Tensor, Viewing
from ..ir.operators import Convolution, Norm, Permute, Reshape, TransposedConvolution, in_3d
from ..ir.scalar import COMMUTATIVE
from ..ir.sizes import is_open, magnitude
from .rewriter import Rewriter, Rule

_AFFINE = ("add", "subtract", "multiply")
_TOLERANCES = {"float16": 1e-3, "float32": 2e-7, "float64": 1e-15}  # exporters round constants to the tensor's type


def fewer_views(graph: Rewriter, node: Node) -> Tensor | None:
    if not isinstance(operator := node.operator, Viewing):
        return None
    (x,), shape, earlier = node.inputs, node.outputs[0].shape, graph.producers.get(node.inputs[0])
    axes = operator.axes if isinstance(operator, Permute) else tuple(range(len(x.shape)))
    if x.shape == shape and list(axes) == sorted(axes):
        return x
    if x.data is not None and not is_open(shape):
        return Tensor.constant(x.data.reshape(x.shape).transpose(axes).reshape(shape), x.dtype)
    if earlier and isinstance(operator, Reshape) and isinstance(earlier.operator, Reshape):
        return graph.reshape(earlier.inputs[0], shape)
    if earlier and isinstance(operator, Permute) and isinstance(earlier.operator, Permute):
        return graph.emit(Permute(operator.of(earlier.operator.axes)), earlier.inputs, shape)
    return None


def operand_second(graph: Rewriter, node: Node) -> Tensor | None:
    """So that the other rules need look for a constant or a broadcast on one side only."""
    if node.function not in COMMUTATIVE:
        return None
    first, second = ((magnitude(tensor.size), tensor.data is None) for tensor in node.inputs)
    return graph.apply(node.function, *node.inputs[::-1]) if first < second else None


def padding_into_convolution(graph: Rewriter, node: Node) -> Tensor | None:
    layer, pad = node.operator, graph.producers.get(node.inputs[0]) if node.inputs else None
    if type(layer) is not Convolution or not pad or not isinstance(pad.operator, Pad):
        return None
    (x, fill), padded, before = pad.inputs, pad.outputs[0].shape, pad.operator.before
    if fill.data is None or fill.data.any() or x.shape[:2] != padded[:2]:
        return None
    after = [whole - size - first for whole, size, first in zip(padded, x.shape, before)]
    if is_open((*before, *after)):
        return None
    before, after = (
        np.add(own, in_3d(more[2:], 0)).tolist() for own, more in ((layer.before, before), (layer.after, after))
    )
    wider = replace(layer, volume=in_3d(x.shape[2:]), before=tuple(before), after=tuple(after))
    return graph.emit(wider, [x, node.inputs[1]], node.outputs[0].shape)


def silu(graph: Rewriter, node: Node) -> Tensor | None:
    for x, gate in (node.inputs, node.inputs[::-1]) if node.function == "multiply" else ():
        if x in graph.inputs_of(gate, "sigmoid"):
            return graph.apply("silu", x)
    return None


def gelu(graph: Rewriter, node: Node) -> Tensor | None:
    """`x * 0.5 * (erf(x / sqrt(2)) + 1)`, in any order, as exporters write it before operator set 20."""

    def beside(tensor: Tensor | None, function: str, number: float) -> Tensor | None:
        inputs = graph.inputs_of(uncast(tensor), function)
        return inputs[0] if inputs and _is_number(inputs[1], number) else None

    def uncast(tensor: Tensor | None) -> Tensor | None:
        return next(iter(graph.inputs_of(tensor, "cast")), tensor) if "16" in node.outputs[0].dtype else tensor

    for single, product in (node.inputs, node.inputs[::-1]) if node.function == "multiply" else ():
        factors = [single, *graph.inputs_of(product, "multiply")]
        others = [factor for factor in factors if not _is_number(factor, 0.5)]
        for x, gate in (others, others[::-1]) if (len(factors), len(others)) == (3, 2) else ():
            for scaled in graph.inputs_of(uncast(beside(gate, "add", 1)), "erf"):
                if x in (beside(scaled, "divide", math.sqrt(2)), beside(scaled, "multiply", math.sqrt(0.5))):
                    return graph.apply("gelu", x)
    return None


def group_norm(graph: Rewriter, node: Node) -> Tensor | None:
    """PyTorch exports one as an instance norm, on a reshape that makes each group a channel."""
    if not _is_instance_norm(node) or not isinstance(norm := node.operator, Norm):
        return None
    (x, *parameters), reshape = node.inputs, graph.producers.get(node.inputs[0])
    if not reshape or not isinstance(reshape.operator, Reshape) or not _are_constant(parameters):
        return None
    source, (samples, groups) = reshape.inputs[0], x.shape[:2]
    if not 3 <= len(source.shape) <= 5 or source.shape[0] != samples or is_open(source.shape[1]):
        return None
    if source.shape[1] % groups:
        return None
    repeated = [Tensor.constant(np.repeat(_values(own), source.shape[1] // groups), own.dtype) for own in parameters]
    grouped = replace(norm, groups=None if groups == source.shape[1] else groups)
    return graph.reshape(graph.emit(grouped, [source, *repeated]), x.shape)


def affine_into_norm(graph: Rewriter, node: Node) -> Tensor | None:
    """Only where the norm has no such parameter of its own, so that nothing is rounded twice."""
    norm = graph.private(node.inputs[0]) if node.function in COMMUTATIVE and _is_by_channel(node) else None
    if not norm or not isinstance(norm.operator, Norm) or len(norm.inputs) != 3 or not _are_constant(norm.inputs[1:]):
        return None
    x, *parameters = norm.inputs
    if _values(parameters[1]).any() or (node.function == "multiply" and (_values(parameters[0]) != 1).any()):
        return None
    parameters[node.function == "add"] = Tensor.constant(
        np.broadcast_to(_values(node.inputs[1]), x.shape[1:2]), x.dtype
    )
    return graph.emit(norm.operator, [x, *parameters], name=norm.name)


def affine_into_weights(graph: Rewriter, node: Node) -> Tensor | None:
    """A batch norm leaves a scale and a shift. In float16 the folded weights would be rounded too coarsely."""
    if node.function not in _AFFINE or not _is_by_channel(node) or node.outputs[0].dtype not in ("float32", "float64"):
        return None
    (x, operand), earlier, shift = node.inputs, graph.private(node.inputs[0]), None
    if earlier and earlier.function == "add" and _is_by_channel(earlier):
        (x, shift), earlier = earlier.inputs, graph.private(earlier.inputs[0])
    if not earlier or not isinstance(layer := earlier.operator, Convolution) or earlier.inputs[1].data is None:
        return None
    values, bias = _values(operand), _values(shift) if shift else np.zeros(1)
    if node.function == "multiply":
        source, weights = earlier.inputs
        factors = np.broadcast_to(values, layer.filters).reshape(-1, 1)
        if isinstance(layer, TransposedConvolution):
            factors = np.repeat(factors.reshape(layer.groups, -1), layer.group_channels, axis=0)
        scaled = (_values(weights).reshape(*weights.shape[:2], -1) * factors[..., None]).reshape(weights.shape)
        x = graph.emit(layer, [source, Tensor.constant(scaled, x.dtype)], x.shape, name=earlier.name)
        if not shift:
            return x
    elif node.function == "add" and not shift:
        return None
    bias = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}[node.function](bias, values)
    bias = np.broadcast_to(bias, layer.filters).reshape(1, -1, *[1] * len(x.shape[2:]))
    return graph.apply("add", x, Tensor.constant(bias, x.dtype))


def no_bias_before_norm(graph: Rewriter, node: Node) -> Tensor | None:
    """An instance norm cancels it, but would amplify its rounding error, which is all that a blank volume has."""
    add = graph.private(node.inputs[0]) if _is_instance_norm(node) else None
    if not add or add.function != "add" or not _is_by_channel(add):
        return None
    return graph.emit(node.operator, [add.inputs[0], *node.inputs[1:]], dtype=node.outputs[0].dtype)


RULES: list[Rule] = [
    *(fewer_views, operand_second, padding_into_convolution, silu, gelu),
    *(group_norm, affine_into_norm, affine_into_weights, no_bias_before_norm),
]


def _values(constant: Tensor) -> "np.ndarray[tuple[int], np.dtype[np.float64]]":
    assert constant.data is not None
    return constant.data.astype(np.float64).ravel()


def _are_constant(tensors: Sequence[Tensor]) -> bool:
    return all(tensor.data is not None for tensor in tensors)


def _is_number(tensor: Tensor, number: float) -> bool:
    is_scalar = tensor.data is not None and tensor.size == 1 and tensor.dtype in _TOLERANCES
    return is_scalar and math.isclose(_values(tensor)[0], number, rel_tol=_TOLERANCES[tensor.dtype])


def _is_by_channel(node: Node) -> bool:
    """Whether its operand is a finite constant for each channel."""
    operand = node.inputs[1]
    is_constant = operand.data is not None and operand.shape[1:2] == (operand.size,)
    return is_constant and bool(np.isfinite(_values(operand)).all())


def _is_instance_norm(node: Node) -> bool:
    return isinstance(norm := node.operator, Norm) and norm == Norm(norm.epsilon)
