"""Modules of one operator."""

from collections.abc import Collection
from typing import Any

import numpy.typing as npt

from voxc_runtime import Module

from ..export import build_module
from ..graph.ir import Fused, Graph, Node, Tensor
from ..target import load_target
from ..te_ops.operators import Convolution, Elementwise


def build(graph: Graph, channels_last: Collection[Tensor], algorithm: str, target: str = "host") -> Module:
    from ..graph.lower import lower  # it imports TVM

    processor = load_target(target)
    return build_module(lower(graph, processor, algorithm, channels_last), processor)


def convolution_module(
    operator: Convolution,
    weight: npt.NDArray[Any],
    bias: npt.NDArray[Any] | None = None,
    *,
    channels_last: bool,
    algorithm: str = "auto",
) -> Module:
    """One layer with constant weights, as it would be in a network."""
    return build(convolution_graph(operator, weight, bias, channels_last), (), algorithm)


def convolution_graph(
    operator: Convolution, weight: npt.NDArray[Any], bias: npt.NDArray[Any] | None, channels_last: bool
) -> Graph:
    dtype = str(weight.dtype)
    x, y = Tensor(operator.input_shape, dtype), Tensor(operator.output_shape, dtype)
    node = Node(operator, [x, Tensor(weight.shape, dtype, weight)], [y])
    if bias is not None:
        bias = bias.reshape(1, -1, 1, 1, 1)
        node.epilogue.append(Fused(Elementwise("add"), Tensor(bias.shape, dtype, bias)))
    return Graph({"x": x}, {"y": y}, [node], channels_last={x, y} if channels_last else set())
