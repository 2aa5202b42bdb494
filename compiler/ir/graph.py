"""The graph that the passes work on: a list of nodes, each after those that it reads."""

from dataclasses import dataclass, field
from typing import Any

import numpy.typing as npt

from .operators import Elementwise, Shape
from .program import KernelCode
from .view import View


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: str
    data: npt.NDArray[Any] | None = None  # a constant's value


@dataclass(frozen=True, eq=False)
class Generic:
    """What voxc has no template for: an unscheduled function from TVM, whose parameters are inputs, then outputs."""

    name: str
    function: Any
    formula: str = ""  # "module.function" in te_ops, if that is where it came from
    settings: tuple[Any, ...] = ()  # of the formula


@dataclass(frozen=True, eq=False, kw_only=True)
class External(Generic):
    """A call that an accelerator's code generator has already compiled. Its tensors are planar, with no gaps."""

    device: str
    code: KernelCode
    flops: int


@dataclass(frozen=True)
class Fused:
    """An elementwise operator inside another's kernel."""

    operator: Elementwise
    operand: Tensor | None = None


@dataclass(eq=False)
class Node:
    operator: Any  # a description from te_ops.operators, or a Generic
    inputs: list[Tensor]
    outputs: list[Tensor]
    name: str = ""  # the model's own name for it
    prologue: list[Fused] = field(default_factory=list)  # applied to the first input as it is read
    epilogue: list[Fused] = field(default_factory=list)  # applied to the first output as it is written

    @property
    def reads(self) -> list[Tensor]:
        return [*self.inputs, *(fused.operand for fused in (*self.prologue, *self.epilogue) if fused.operand)]


@dataclass
class Graph:
    """An output may be an input, a constant, or the same tensor as another output."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    nodes: list[Node]
    channels_last: set[Tensor] = field(default_factory=set)  # the tensors that must not be planar
    port_views: dict[str, View] = field(default_factory=dict)  # where the caller sees a port's memory in another shape
