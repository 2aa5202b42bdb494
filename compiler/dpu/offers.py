"""The nodes that would stand for one operator, if the partitioner accepts every call among them."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax

from ..graph.expand import generic
from ..ir.graph import Generic, Node, Operator, Tensor
from ..ir.operators import Concat, Reshape, Shape
from ..ir.scalar import Elementwise
from ..te_ops.formulas import Input, Result, as_function
from ..te_ops.stages import Index, Stage

FLOOR = "dpu.floor"  # an attribute of a call's function: no element of its first input is lower
MAY_ROUND = "dpu.may_round"  # another: all that counts of its result is where the NaNs are


class Refusal(Exception):
    """Why an operator stays on the host."""


@dataclass(frozen=True, eq=False)
class Offered:
    """A Relax function of the node's inputs, meant for one routine."""

    function: Any


@dataclass(frozen=True)
class _Entry:
    """A node, or one that waits: for the partitioner, or because building a formula's function takes time."""

    operator: Operator | Offered | Callable[[], Generic]
    inputs: Sequence[Tensor]
    result: Tensor


class Draft:
    def __init__(self, name: str) -> None:
        self.name = name
        self._entries: list[_Entry] = []

    @property
    def offers(self) -> list[Offered]:
        return [entry.operator for entry in self._entries if isinstance(entry.operator, Offered)]

    def offer(
        self, express: Callable[..., Any], inputs: Sequence[Tensor], floor: float = -math.inf, may_round: bool = False
    ) -> Tensor:
        """`express` takes a Relax variable for each input, and uses Relax's own operators."""
        if len({tensor.dtype for tensor in inputs}) > 1:
            raise Refusal("its arrays have different types")
        variables = [relax.Var(f"input{n}", relax.TensorType(t.shape, t.dtype)) for n, t in enumerate(inputs)]
        builder = relax.BlockBuilder()
        with builder.function("offer", variables, {FLOOR: float(floor), MAY_ROUND: may_round}):
            with builder.dataflow():
                result = builder.emit_output(express(*variables))
            builder.emit_func_output(result)
        shape = tuple(int(size) for size in result.ty.shape.values)
        return self.on_host(Offered(builder.get()["offer"]), inputs, shape)

    def on_host(
        self, operator: Operator | Offered | Callable[[], Generic], inputs: Sequence[Tensor], shape: Shape
    ) -> Tensor:
        self._entries.append(_Entry(operator, inputs, Tensor(shape, inputs[0].dtype)))
        return self._entries[-1].result

    def formula(self, formula: Callable[..., Stage], inputs: Sequence[Tensor], shape: Shape, *settings: Any) -> Tensor:
        """A kernel on the host, written as `te_ops.formulas` describes. Its settings come first."""
        bound, kinds = functools.partial(formula, *settings), [(tensor.shape, tensor.dtype) for tensor in inputs]
        return self.on_host(
            lambda: generic(formula.__name__, as_function(bound, (shape, kinds[0][1]), kinds)), inputs, shape
        )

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
        return functools.reduce(
            lambda total, part: self.on_host(Elementwise.of("add"), [total, part], part.shape), parts
        )

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Along the channels."""
        samples, _, *volume = parts[0].shape
        shape = (samples, sum(part.shape[1] for part in parts), *volume)
        return self.on_host(Concat(1), parts, shape) if len(parts) > 1 else parts[0]

    def end(self, result: Tensor, output: Tensor) -> None:
        """Makes the last node write `output`."""
        self.on_host(Reshape(), [result], output.shape)
        self._entries[-1] = replace(self._entries[-1], result=output)

    def finished(self, accepted: Callable[[Offered, Sequence[Tensor]], tuple[Operator, list[Tensor]]]) -> list[Node]:
        nodes = []
        for entry in self._entries:
            operator, inputs = entry.operator, entry.inputs
            if isinstance(operator, Offered):
                operator, inputs = accepted(operator, inputs)
            nodes.append(Node(operator() if callable(operator) else operator, inputs, [entry.result], self.name))
        return nodes


def rearrange(ranges: Sequence[range], order: Sequence[int], result: Result, x: Input) -> Stage:
    names = list(x.axes)
    moved = result.named(*(names[axis] for axis in order))
    return moved(lambda at: x(Index({axis: own.start + at[axis] * own.step for axis, own in zip(names, ranges)})))


def spans(size: int, most: int) -> list[range]:
    """As few ranges as cover `size` with at most `most` in each, and as even as can be."""
    length = -(-size // -(-size // max(most, 1)))
    return [range(start, min(start + length, size)) for start in range(0, size, length)]
