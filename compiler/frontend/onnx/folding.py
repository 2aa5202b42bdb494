"""Computes the nodes that read only constants, arithmetic on shapes above all, with ONNX's reference evaluator."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx

Array = npt.NDArray[Any]

# These get the next wider type, in which a long sum keeps its small terms.
_SUMS = "CumSum Gemm MatMul Mean ReduceL1 ReduceL2 ReduceMean ReduceProd ReduceSum ReduceSumSquare Sum"
# The evaluator is right for these in every operator set. Any other operator is a kernel, on constants too.
_TRUSTED = f"""Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Cast Ceil Clip Compress Concat Constant ConstantOfShape Cos Cosh DequantizeLinear Div Equal Exp Expand EyeLike
    Flatten Floor Gather GatherND Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Log Max Min Mod Mul Neg
    NonMaxSuppression NonZero Not Or Pad Pow QuantizeLinear Range Reciprocal ReduceMax ReduceMin Relu Reshape Round
    ScatterND Sigmoid Sign Sin Sinh Slice Split Sqrt Squeeze Sub Tan Tanh Tile TopK Transpose Trilu Unique Unsqueeze
    Where Xor {_SUMS}"""
# It is right for these on a list of integers, which may be a shape.
_TRUSTED_ON_SHAPES = {"BitShift", "Einsum", "GatherElements", "ScatterElements"}
FOLDED = frozenset({*_TRUSTED.split(), *_TRUSTED_ON_SHAPES})
_QUANTISATION_OPSET = 21  # the evaluator lacks the earliest forms, which are special cases of this one


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    values = ((attribute.name, onnx.helper.get_attribute_value(attribute)) for attribute in node.attribute)
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values}


def measure(node: onnx.NodeProto, shape: tuple[int, ...]) -> tuple[int, ...] | int:
    """The result of `Shape` or `Size`."""
    attributes = attributes_of(node)
    sizes = shape[attributes.get("start") : attributes.get("end")]
    return math.prod(shape) if node.op_type == "Size" else sizes


def can_fold(node: onnx.NodeProto, arrays: Mapping[str, Array]) -> bool:
    if node.op_type == "Pad":  # the evaluator cannot crop
        return bool(min(arrays[node.input[1]] if node.input[1:] else attributes_of(node)["pads"], default=0) >= 0)
    if node.op_type == "Clip":  # the evaluator takes a missing bound for an infinite one
        return all(np.isfinite(array).all() for array in arrays.values())
    if node.op_type == "QuantizeLinear":  # the evaluator goes through int32 before it saturates
        x, scale = (np.abs(arrays[name]) for name in node.input[:2])
        return float(x.max(initial=0)) < 2**30 * float(scale.min())
    if node.op_type in _TRUSTED_ON_SHAPES:
        return all(array.ndim == 1 and array.dtype.kind in "iu" and array.size <= 32 for array in arrays.values())
    return node.op_type in FOLDED


def fold(node: onnx.NodeProto, opset: int, arrays: Mapping[str, Array]) -> list[Array | None]:
    """A result for each output that has a name."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and most models do without it

    first, wider = next(iter(arrays.values()), np.zeros(())), {}
    if node.op_type == "Squeeze" and node.attribute:  # the evaluator shifts the axes as it goes
        return [first.squeeze(attributes_of(node)["axes"] or None)]
    if node.op_type.lower().endswith("quantizelinear"):
        opset = max(opset, _QUANTISATION_OPSET)
    if node.op_type in (*_SUMS.split(), "QuantizeLinear"):
        wider = {"float16": "float32"} | ({} if node.op_type == "QuantizeLinear" else {"float32": "float64"})
    feeds = {name: array.astype(wider.get(array.dtype.name, array.dtype), copy=False) for name, array in arrays.items()}
    inputs, outputs = (
        [onnx.helper.make_empty_tensor_value_info(name) for name in names if name] for names in (feeds, node.output)
    )
    graph = onnx.helper.make_graph([node], "folded", inputs, outputs)
    graph.node[0].domain = ""
    with np.errstate(all="ignore"):
        results = map(np.asarray, ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds))
        if node.op_type in _SUMS.split():
            results = (result.astype(first.dtype, copy=False) for result in results)  # type: ignore[assignment]
        return [next(results) if name else None for name in node.output]
