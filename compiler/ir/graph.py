"""The graph that the passes work on: a list of nodes, each after those that it reads. Nothing changes one."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from .formulas import Formula
from .layers import Layer, Streaming, Templated
from .operators import (
    Concat,
    Convolution,
    Norm,
    NormGradients,
    Part,
    Permute,
    Pooling,
    Reshape,
    Shape,
    Statistics,
    WeightGradient,
)
from .precision import Precision
from .program import KernelCode
from .scalar import COPY, Elementwise
from .sizes import OpenSizes
from .view import Order, View


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: Shape
    dtype: str
    data: npt.NDArray[Any] | None = None  # a constant's value

    @classmethod
    def constant(cls, values: npt.ArrayLike, dtype: str) -> "Tensor":
        data = np.asarray(values, dtype, order="C")
        return cls(data.shape, dtype, data)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Generic:
    """What voxc has no template for: an unscheduled function of TVM's, whose parameters are inputs, then outputs."""

    name: str = field(compare=False)
    function: Any = field(compare=False, repr=False)
    digest: str  # of the function
    # Whether it ends in a reduction, holds a matrix product, or computes its own addresses as a scan or a scatter does.
    kind: Literal["map", "reduction", "product", "opaque"]


@dataclass(frozen=True, eq=False)
class External:
    """A call that an accelerator's code generator has already compiled. Its tensors are planar, with no gaps."""

    name: str
    device: str
    code: KernelCode
    flops: int


Viewing = Permute | Reshape
Windowed = Convolution | WeightGradient | Pooling
Host = Windowed | Streaming  # these take an epilogue
# A kernel is called as it stands, on flat tensors in the order of its signature.
Operator = (
    Windowed
    | Viewing
    | Elementwise
    | Concat
    | Part
    | Norm
    | NormGradients
    | Statistics
    | Formula
    | Layer
    | Generic
    | External
    | Templated
)


@dataclass(frozen=True)
class Fused:
    """An expression inside another operator's kernel, whose own value is its first input."""

    expression: Elementwise = COPY
    operands: tuple[Tensor, ...] = ()


@dataclass(frozen=True, eq=False)
class Node:
    operator: Operator
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    name: str = ""  # the model's own name for it
    prologue: Fused = Fused()  # applied to the first input as it is read
    epilogue: Fused = Fused()  # applied to the first output as it is written
    precision: Precision | None = None  # of its product, as a `Kernel`'s

    @property
    def reads(self) -> list[Tensor]:
        return [*self.inputs, *self.prologue.operands, *self.epilogue.operands]

    @property
    def function(self) -> str:
        """Its name, if the node is one scalar function."""
        return self.operator.function if isinstance(self.operator, Elementwise) else ""


@dataclass(frozen=True)
class Graph:
    """An output may be an input, a constant, or the same tensor as another output."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    nodes: Sequence[Node]
    orders: Mapping[str, Order] = field(default_factory=dict)  # of the inputs and outputs that are not planar
    port_views: Mapping[str, View] = field(default_factory=dict)  # where the caller sees a port in another shape
    sizes: OpenSizes = OpenSizes()
    checks: Mapping[str, str] = field(
        default_factory=dict, kw_only=True
    )  # outputs that fail the call unless 0, and why
    precision: str | None = None  # the 16-bit dtype that stands in for some of its float32

    @functools.cached_property
    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    @functools.cached_property
    def users(self) -> dict[Tensor, list[Node | None]]:
        """Once for each read. None is the caller, who reads the outputs."""
        users: dict[Tensor, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.reads:
                users[tensor].append(node)
        for tensor in self.outputs.values():
            users[tensor].append(None)
        return users
