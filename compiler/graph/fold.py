"""Folds constant scales and shifts, as batch normalisation leaves them, into the convolution before them."""

from typing import Any

import numpy as np
import numpy.typing as npt

from ..ir.graph import Fused, Graph, Node, Tensor
from ..ir.operators import Convolution, Elementwise, TransposedConvolution


def fold_affine(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.operator, Convolution) and node.inputs[1].data is not None:
            _fold(node)


def _fold(node: Node) -> None:
    convolution, weights = node.operator, node.inputs[1]
    if weights.dtype == "float16":  # the folded weights would be rounded again, too coarsely
        return
    scale, shift, folded = np.ones(convolution.filters), np.zeros(convolution.filters), []
    for step in node.epilogue:
        function = step.operator.function
        if function not in ("add", "subtract", "multiply") or (values := _channel_constant(step.operand)) is None:
            break
        if function == "multiply":
            scale, shift = scale * values, shift * values
        else:
            shift = shift + values if function == "add" else shift - values
        folded.append(function)
    if folded in ([], ["add"]):
        return

    assert weights.data is not None
    if isinstance(convolution, TransposedConvolution):
        factors = np.repeat(scale.reshape(convolution.groups, -1), convolution.group_channels, axis=0)
    else:
        factors = scale[:, None]
    factors = factors.reshape(*factors.shape, *(1,) * (len(weights.shape) - 2))
    node.inputs[1] = _constant(weights.data * factors, weights.dtype)
    bias = _constant(shift.reshape(1, -1, *(1,) * (len(weights.shape) - 2)), weights.dtype)
    node.epilogue[: len(folded)] = [Fused(Elementwise("add"), bias)]


def _channel_constant(operand: Tensor | None) -> npt.NDArray[np.float64] | None:
    if operand is None or operand.data is None or operand.data.size != operand.shape[1]:
        return None
    return operand.data.astype(np.float64).ravel() if np.isfinite(operand.data).all() else None


def _constant(values: npt.NDArray[Any], dtype: str) -> Tensor:
    return Tensor(values.shape, dtype, np.ascontiguousarray(values, dtype))
