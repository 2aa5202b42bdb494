"""Holds the constants that a model computes to their limits, by sizes that are known before any is computed."""

import contextlib
import math
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from voxc_runtime import VoxcError

from ...ir.graph import Tensor
from ...ir.limits import ConstantBudget, check_shape
from .folding import FOLDED, Array, attributes_of, can_fold, fold, measure
from .graph import needed_names, node_label, standard_opset, stored_tensors

_MOST_SETTINGS = 1024  # elements of a constant that may decide a shape


def budget_of(model: onnx.ModelProto) -> ConstantBudget:
    sizes = (min(_bytes(tensor.dims, tensor.data_type), 8 * tensor.ByteSize()) for tensor in stored_tensors(model))
    return ConstantBudget(sum(sizes))


def charge(budget: ConstantBudget, node: onnx.NodeProto, opset: int, arrays: Mapping[str, Array]) -> None:
    """For what folding the node would give."""
    types = {name: _type(array.shape, array.dtype) for name, array in arrays.items()}
    settings = {name: array for name, array in arrays.items() if array.size <= _MOST_SETTINGS}
    results = _infer(node, opset, types, settings)
    if not _charge_known(budget, node, results):
        # The shape depends on the values, or the node breaks a rule that the evaluator may overlook.
        counts = [array.size for array in arrays.values()]
        count = sum(counts) if node.op_type in ("Concat", "Compress", "Unique", "TopK") else math.prod(counts)
        if node.op_type == "NonZero":
            count = sum(array.ndim * int(np.count_nonzero(array)) for array in arrays.values())
        elif node.op_type == "NonMaxSuppression":
            count = 3 * counts[1]
        budget.charge(8 * count, node_label(node))


def check_constants(model: onnx.ModelProto, inputs: Mapping[str, Tensor]) -> None:
    """Follows shapes through the model, and computes only small constants. It needs no TVM, which is slow to import.

    Where it loses track of a shape, the limits are checked as the constant is folded.
    """
    survey = _Survey(model)
    survey.types |= {name: _type(tensor.shape, np.dtype(tensor.dtype)) for name, tensor in inputs.items()}
    with warnings.catch_warnings(action="ignore"):
        survey.visit(model.graph)


class _Survey:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.types: dict[str, onnx.TypeProto] = {}
        self._constants: dict[str, Array | None] = {}  # None for one that is not computed
        self._opset, self._budget, self._needed = standard_opset(model), budget_of(model), needed_names(model.graph)

    def visit(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            self._store(tensor.name, tensor)
        for node in graph.node:
            if self._needed.isdisjoint(node.output):
                continue
            try:
                self._visit_node(node)
            except VoxcError:
                raise
            except Exception:  # the importer says what is wrong with the node
                continue

    def _visit_node(self, node: onnx.NodeProto) -> None:
        names, operator = list(filter(None, node.input)), node.op_type
        arrays = {name: array for name in names if (array := self._constants.get(name)) is not None}
        if operator == "If":
            branch = attributes_of(node)["then_branch" if arrays[names[0]].item() else "else_branch"]
            self.visit(branch)
            for name, value in zip(node.output, branch.output):
                self._alias(name, value.name)
        elif operator == "Identity":
            self._alias(node.output[0], names[0])
        elif operator == "Constant" and node.attribute[0].HasField("t"):
            self._store(node.output[0], node.attribute[0].t)
        elif operator in ("Shape", "Size") and (shape := _shape(self.types[names[0]])) is not None:
            self._know(node.output[0], np.array(measure(node, shape), np.int64))
        else:
            results = _infer(node, self._opset, {name: self.types[name] for name in names}, arrays)
            self.types |= results
            if all(name in self._constants for name in names[: 1 if operator == "CastLike" else None]):
                self._compute(node, results, arrays)

    def _compute(self, node: onnx.NodeProto, results: dict[str, onnx.TypeProto], arrays: dict[str, Array]) -> None:
        self._constants |= dict.fromkeys(node.output)
        if not _charge_known(self._budget, node, results):
            return
        if any(math.prod(_shape(result) or ()) > _MOST_SETTINGS for result in results.values()):
            return
        if node.op_type == "CastLike":
            dtype = helper.tensor_dtype_to_np_dtype(results[node.output[0]].tensor_type.elem_type)
            self._know(node.output[0], arrays[node.input[0]].astype(dtype))
        elif node.op_type in FOLDED and arrays.keys() >= set(filter(None, node.input)) and can_fold(node, arrays):
            self._constants |= zip(node.output, fold(node, self._opset, arrays))

    def _store(self, name: str, tensor: onnx.TensorProto) -> None:
        self.types[name], self._constants[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims), None
        if math.prod(tensor.dims) <= _MOST_SETTINGS:
            with contextlib.suppress(ValueError, TypeError, KeyError):
                self._constants[name] = numpy_helper.to_array(tensor)

    def _know(self, name: str, array: Array) -> None:
        self.types[name], self._constants[name] = _type(array.shape, array.dtype), array

    def _alias(self, name: str, source: str) -> None:
        self.types[name] = self.types[source]
        if source in self._constants:
            self._constants[name] = self._constants[source]


def _infer(
    node: onnx.NodeProto, opset: int, types: dict[str, onnx.TypeProto], settings: Mapping[str, Array]
) -> dict[str, onnx.TypeProto]:
    """The types of the results, or none where ONNX cannot tell."""
    if node.op_type == "Range" and settings.keys() >= set(node.input):  # ONNX's count overflows, and lacks float16
        start, limit, step = (settings[name].item() for name in node.input)
        count = min(max(math.ceil((limit - start) / step), 0), np.iinfo(np.int64).max)
        return {node.output[0]: _type((count,), settings[node.input[0]].dtype)}
    if node.domain:
        node = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output, attribute=node.attribute)
    try:
        tensors = {name: numpy_helper.from_array(array) for name, array in settings.items()}
        schema, opsets = onnx.defs.get_schema(node.op_type, opset), [helper.make_opsetid("", opset)]
        return onnx.shape_inference.infer_node_outputs(schema, node, types, tensors, opset_imports=opsets)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError, ValueError):
        return {}


def _charge_known(budget: ConstantBudget, node: onnx.NodeProto, results: dict[str, onnx.TypeProto]) -> bool:
    """False, with nothing charged, unless every result has a known shape."""
    size = 0
    for name in filter(None, node.output):
        if name not in results or (shape := _shape(results[name])) is None:
            return False
        check_shape(shape, f"the result of {node_label(node)}")
        size += _bytes(shape, results[name].tensor_type.elem_type)
    budget.charge(size, node_label(node))
    return True


def _type(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


def _shape(described: onnx.TypeProto) -> tuple[int, ...] | None:
    sizes = described.tensor_type.shape.dim
    known = described.tensor_type.HasField("shape") and all(size.HasField("dim_value") for size in sizes)
    return tuple(size.dim_value for size in sizes) if known and all(size.dim_value >= 0 for size in sizes) else None


def _bytes(shape: Sequence[int], code: int) -> int:
    known = code in helper.get_all_tensor_dtypes()
    return max(math.prod(shape), 0) * (helper.tensor_dtype_to_np_dtype(code).itemsize if known else 1)
