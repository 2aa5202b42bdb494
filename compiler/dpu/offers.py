"""The nodes that would stand for one operator, if the partitioner accepts every call among them."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax

from ..ir.graph import Generic, Node, Tensor
from ..ir.operators import Concat, Elementwise, Reshape, Shape
from ..te_ops.formulas import Expr, Input, Result, as_function

FLOOR = "dpu.floor"  # an attribute of a call's function: no element of its first input is lower


class Refusal(Exception):
    """Why an operator stays on the host."""


@dataclass(frozen=True, eq=False)
class Offered:
    """A Relax function of the node's inputs, meant for one routine."""

    function: Any


@dataclass(frozen=True)
class _Formula:
    formula: Callable[..., Any]
    settings: tuple[Any, ...]


class Draft:
    def __init__(self, name: str) -> None:
        self.name = name
        self.nodes: list[Node] = []

    @property
    def offers(self) -> list[Offered]:
        return [node.operator for node in self.nodes if isinstance(node.operator, Offered)]

    def offer(self, express: Callable[..., Any], inputs: Sequence[Tensor], floor: float = -math.inf) -> Tensor:
        """`express` takes a Relax variable for each input, and uses Relax's own operators."""
        if len({tensor.dtype for tensor in inputs}) > 1:
            raise Refusal("its arrays have different types")
        variables = [relax.Var(f"input{n}", relax.TensorType(t.shape, t.dtype)) for n, t in enumerate(inputs)]
        builder = relax.BlockBuilder()
        with builder.function("offer", variables, {FLOOR: float(floor)}):
            with builder.dataflow():
                result = builder.emit_output(express(*variables))
            builder.emit_func_output(result)
        shape = tuple(int(size) for size in result.ty.shape.values)
        return self.on_host(Offered(builder.get()["offer"]), inputs, shape)

    def on_host(self, operator: Any, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        result = Tensor(shape, inputs[0].dtype)
        self.nodes.append(Node(operator, list(inputs), [result], self.name))
        return result

    def formula(self, formula: Callable[..., Any], inputs: Sequence[Tensor], shape: Shape, *settings: Any) -> Tensor:
        """A kernel on the host, written as `te_ops.formulas` describes."""
        return self.on_host(_Formula(formula, settings), inputs, shape)

    def reshaped(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape == shape:
            return tensor
        if tensor.data is not None:
            return Tensor(shape, tensor.dtype, tensor.data.reshape(shape))
        return self.on_host(Reshape(), [tensor], shape)

    def taken(self, tensor: Tensor, ranges: Sequence[range] = (), order: Sequence[int] = ()) -> Tensor:
        """A part of the leading axes, and then the axes in another order."""
        whole = [range(size) for size in tensor.shape]
        ranges, order = [*ranges, *whole[len(ranges) :]], order or range(len(whole))
        shape, moved = tuple(len(ranges[axis]) for axis in order), [axis for axis in order if len(ranges[axis]) > 1]
        if ranges == whole and moved == sorted(moved):
            return self.reshaped(tensor, shape)
        if tensor.data is None:
            return self.formula(rearrange, [tensor], shape, ranges, order)
        part = tensor.data[tuple(slice(own.start, own.stop, own.step) for own in ranges)]
        return Tensor(shape, tensor.dtype, np.ascontiguousarray(part.transpose(order)))

    def summed(self, parts: Sequence[Tensor]) -> Tensor:
        return functools.reduce(lambda total, part: self.on_host(Elementwise("add"), [total, part], part.shape), parts)

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Along the channels."""
        samples, _, *volume = parts[0].shape
        shape = (samples, sum(part.shape[1] for part in parts), *volume)
        return self.on_host(Concat(1), parts, shape) if len(parts) > 1 else parts[0]

    def end(self, result: Tensor, output: Tensor, channels_last: bool) -> None:
        """Makes the last node write `output`. Routines and reshapes give only planar tensors."""
        result = self.reshaped(result, output.shape)
        if channels_last:
            self.on_host(None, [result], output.shape)
        self.nodes[-1].outputs = [output]

    def finished(self, accepted: Callable[[Node], Node]) -> list[Node]:
        """Building a formula's function takes time, so it waits until the draft is known to be used."""
        return [accepted(node) if isinstance(node.operator, Offered) else _built(node) for node in self.nodes]


def rearrange(result: Result, x: Input, ranges: Sequence[range], order: Sequence[int]) -> Any:
    def element(*at: Expr) -> Expr:
        return x(*(own.start + at[order.index(axis)] * own.step for axis, own in enumerate(ranges)))

    return result(element)


def spans(size: int, most: int) -> list[range]:
    """As few ranges as cover `size` with at most `most` in each, and as even as can be."""
    length = -(-size // -(-size // max(most, 1)))
    return [range(start, min(start + length, size)) for start in range(0, size, length)]


def _built(node: Node) -> Node:
    if not isinstance(own := node.operator, _Formula):
        return node
    inputs, (result,) = [(tensor.shape, tensor.dtype) for tensor in node.inputs], node.outputs
    function = as_function(own.formula, inputs, result.shape, result.dtype, own.settings)
    return Node(Generic(own.formula.__name__, function), node.inputs, node.outputs, node.name)
