"""Makes the graph of one operator."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from voxc_runtime import ArgumentError

from ...ir.graph import Graph, Node, Operator, Tensor
from ...ir.operators import Shape
from ...ir.scalar import Elementwise
from ...ir.sizes import Size
from ...ir.view import CHANNELS, Order, View, order_along
from .arrays import DTYPES


class Argument(NamedTuple):
    """An array, as a definition gets it."""

    name: str
    shape: Shape
    dtype: str
    channels_last: bool


class Builder:
    """A port may have another shape in the graph than the caller's array has, over the same memory."""

    def __init__(self, name: str, rank: int, arguments: Sequence[Argument]) -> None:
        self.name = name
        self.rank = rank  # of the volume, or 0 where the operator takes any
        self.wants_channels_last = False  # whatever the input's layout
        self.result_dtype: str | None = None  # likewise, whatever the inputs' dtypes
        self.destination: str | None = None  # the argument that an eager call writes its result into
        self.index_limit: int | None = None  # above every value of the argument `indices`
        self.implied: dict[int, int] = {}  # open sizes of the arguments, and what each must be
        self.outputs: dict[str, Tensor] = {}
        self.port_views: dict[str, View] = {}
        self._arguments = arguments
        self._inputs: dict[str, Tensor] = {}
        self._orders: dict[str, Order] = {}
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
        if array and not self.agrees(array.shape, shape):
            raise self.error(f"{array.name} must have the shape {shape}, {reason}")

    def agrees(self, given: Shape, wanted: Shape) -> bool:
        """An open size is taken to agree. The caller then builds again, with the wanted one in its place."""
        differing = [(size, other) for size, other in zip(given, wanted) if size != other]
        self.implied |= {size: other for size, other in differing if isinstance(size, Size)}
        return len(given) == len(wanted) and all(isinstance(size, Size) for size, _ in differing)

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
        self.outputs[name] = tensor = self.converted(tensor, self.result_dtype or tensor.dtype)
        self._lay_out(name, tensor, shape, channels_last)

    def write_volume(self, tensor: Tensor, like: Argument, name: str = "output") -> None:
        """With the layout of `like`, and with a batch axis only if that has one."""
        shape = tensor.shape[-len(like.shape) :]
        self.write(tensor, shape, like.channels_last or self.wants_channels_last, name)

    def node(self, operator: Operator, inputs: Sequence[Tensor], shape: Shape, dtype: str | None = None) -> Tensor:
        result = Tensor(shape, dtype or inputs[0].dtype)
        self._nodes.append(Node(operator, list(inputs), [result], self.name))
        return result

    def converted(self, tensor: Tensor, dtype: str) -> Tensor:
        return (
            tensor
            if tensor.dtype == dtype
            else self.node(Elementwise.of("cast", [dtype]), [tensor], tensor.shape, dtype)
        )

    def graph(self) -> Graph:
        inputs = {name: self._inputs[name] for name in self.input_names}
        return Graph(inputs, self.outputs, self._nodes, self._orders, self.port_views)

    @property
    def input_names(self) -> list[str]:
        return [array.name for array in self._arguments if array.name in self._inputs]

    def _lay_out(self, name: str, tensor: Tensor, shape: Shape, channels_last: bool) -> None:
        view = View.planar(shape, tensor.dtype)
        batched = (1, *shape) if self.rank and len(shape) == self.rank + 1 else shape
        if channels_last and len(batched) > 2:
            view = replace(view, strides=View.channels_last(batched, tensor.dtype).strides[-len(shape) :])
            if tensor.shape == batched:  # otherwise it is flat: the memory as it lies
                self._orders[name] = order_along(CHANNELS, len(batched))
        self.port_views[name] = view
