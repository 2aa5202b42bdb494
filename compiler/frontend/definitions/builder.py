"""Makes the graph of one operator. Nothing imports TVM until the graph itself is asked for."""

import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from voxc_runtime import ArgumentError

from ...ir.graph import Generic, Graph, Node, Tensor
from ...ir.operators import Shape
from ...ir.view import View
from .arrays import DTYPES


class Argument(NamedTuple):
    """An array, as a definition gets it."""

    name: str
    shape: Shape
    dtype: str
    channels_last: bool


@dataclass(frozen=True)
class _Formula:
    path: str  # "module.function" in te_ops
    settings: tuple[Any, ...]


class Builder:
    """A port may have another shape in the graph than the caller's array has, over the same memory."""

    def __init__(self, name: str, rank: int, arguments: Sequence[Argument]) -> None:
        self.name = name
        self.rank = rank  # of the volume, or 0 where the operator takes any
        self.wants_channels_last = False  # whatever the input's layout
        self.destination: str | None = None  # the argument that an eager call writes its result into
        self.index_limit: int | None = None  # above every value of the argument `indices`
        self.outputs: dict[str, Tensor] = {}
        self.port_views: dict[str, View] = {}
        self._arguments = arguments
        self._inputs: dict[str, Tensor] = {}
        self._channels_last: set[Tensor] = set()
        self._nodes: list[Node] = []

    def error(self, problem: str) -> ArgumentError:
        arrays = ", ".join(f"{array.name} is {array.dtype} {array.shape}" for array in self._arguments)
        return ArgumentError(f"{self.name}: {problem}" + (f" [{arrays}]" if arrays else ""))

    def promoted(self, *arrays: Argument | None) -> str:
        """The dtype of a result. Two different float types meet in float32, unless one is float64."""
        given = [array for array in arrays if array]
        for array in given:
            if array.dtype not in DTYPES:
                raise self.error(f"{array.name} is {array.dtype}; convert it to one of {', '.join(DTYPES)}")
        dtypes = {array.dtype for array in given}
        if len(dtypes) == 1:
            return given[0].dtype
        if "int32" in dtypes:
            raise self.error("int32 and floating-point arrays do not mix; convert them to one kind")
        return "float64" if "float64" in dtypes else "float32"

    def expect(self, array: Argument | None, shape: Shape, reason: str) -> None:
        if array and array.shape != shape:
            raise self.error(f"{array.name} must have the shape {shape}, {reason}")

    def batched(self, name: str, shape: Shape) -> Shape:
        """(N, C, ...), from a shape that may lack N."""
        if len(shape) not in (self.rank + 1, self.rank + 2):
            axes = ", ".join("C" + "DHW"[-self.rank :])
            raise self.error(f"{name} has the shape {shape}; it must be (N, {axes}) or ({axes})")
        return (1, *shape)[-self.rank - 2 :]

    def read(self, array: Argument, dtype: str | None = None, shape: Shape | None = None) -> Tensor:
        """The array as an input, converted to `dtype`. `shape` sees the same memory in another way."""
        tensor = Tensor(array.shape if shape is None else shape, array.dtype)
        self._inputs[array.name] = tensor
        self._lay_out(array.name, tensor, array.shape, array.channels_last)
        return self.converted(tensor, dtype or array.dtype)

    def read_volume(self, array: Argument, dtype: str | None = None) -> Tensor:
        return self.read(array, dtype, self.batched(array.name, array.shape))

    def write(self, tensor: Tensor, shape: Shape, channels_last: bool = False, name: str = "output") -> None:
        """The tensor as an output, which the caller sees with `shape`."""
        self.outputs[name] = tensor
        self._lay_out(name, tensor, shape, channels_last)

    def write_volume(self, tensor: Tensor, like: Argument, name: str = "output") -> None:
        """With the layout of `like`, and with a batch axis only if that has one."""
        shape = tensor.shape[-len(like.shape) :]
        self.write(tensor, shape, like.channels_last or self.wants_channels_last, name)

    def store_channels_last(self, *tensors: Tensor) -> None:
        self._channels_last.update(tensors)

    def constant(self, value: float, shape: Shape, dtype: str) -> Tensor:
        return Tensor(shape, dtype, np.full(shape, value, dtype))

    def node(self, operator: Any, inputs: Sequence[Tensor], shape: Shape, dtype: str | None = None) -> Tensor:
        result = Tensor(shape, dtype or inputs[0].dtype)
        self._nodes.append(Node(operator, list(inputs), [result], self.name))
        return result

    def formula(self, path: str, inputs: Sequence[Tensor], shape: Shape, dtype: str, *settings: Any) -> Tensor:
        """A node that has no template. `path` names a function of te_ops, as `te_ops.formulas` describes."""
        return self.node(_Formula(path, settings), inputs, shape, dtype)

    def converted(self, tensor: Tensor, dtype: str) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        result = self.formula("formulas.convert", [tensor], tensor.shape, dtype)
        if tensor in self._channels_last:
            self._channels_last.add(result)
        return result

    def graph(self) -> Graph:
        """A new one each time, since the passes rewrite it."""
        nodes = [_finished(node) for node in self._nodes if math.prod(node.outputs[0].shape)]
        if not any(math.prod(tensor.shape) for tensor in self.outputs.values()):
            nodes = []
        inputs = {name: self._inputs[name] for name in self.input_names}
        return Graph(inputs, dict(self.outputs), nodes, set(self._channels_last), dict(self.port_views))

    @property
    def input_names(self) -> list[str]:
        return [array.name for array in self._arguments if array.name in self._inputs]

    def _lay_out(self, name: str, tensor: Tensor, shape: Shape, channels_last: bool) -> None:
        view = View.planar(shape, tensor.dtype)
        batched = (1, *shape) if self.rank and len(shape) == self.rank + 1 else shape
        if channels_last and len(batched) > 2:
            view = replace(view, strides=View.channels_last(batched, tensor.dtype).strides[-len(shape) :])
            if tensor.shape == batched:  # otherwise it is flat: the memory as it lies
                self._channels_last.add(tensor)
        self.port_views[name] = view


def _finished(node: Node) -> Node:
    operator = node.operator
    if isinstance(operator, _Formula):
        from ...te_ops.formulas import as_function

        module, _, name = operator.path.rpartition(".")
        formula = getattr(importlib.import_module(f"...te_ops.{module}", __package__), name)
        inputs, (result,) = [(tensor.shape, tensor.dtype) for tensor in node.inputs], node.outputs
        function = as_function(formula, inputs, result.shape, result.dtype, operator.settings)
        operator = Generic(name, function, operator.path, operator.settings)
    return Node(operator, list(node.inputs), list(node.outputs), node.name)
