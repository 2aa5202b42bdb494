"""TVM's ONNX importer, with voxc's converters in front of its own and a message for each failure."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from tvm import relax, tirx
from tvm.relax.frontend.onnx import onnx_frontend

from voxc_runtime import VoxcError

from ..graph.ir import Tensor
from ..limits import check_shape
from . import elementwise, indexing, linear, mended, normalisation, resize, windows
from .input_shapes import DTYPES, dtype_name
from .onnx_file import all_graphs
from .site import (
    Emitter,
    Refusal,
    Site,
    Value,
    array_of,
    constant,
    dtype_of,
    is_constant,
    is_tensor,
    node_name,
    shape_of,
)

_OLDEST_OPSET = 7  # the first with NumPy's broadcasting
_STANDARD_DOMAINS = ("", "ai.onnx")
# TVM's "Attention" is Microsoft's operator, not the standard one of that name.
_STOCK = onnx_frontend._get_convert_map().keys() - {"Attention"}
_CONVERTERS = {
    operator: converter
    for group in (windows, elementwise, normalisation, resize, indexing, linear, mended)
    for operator, converter in group.CONVERTERS.items()
}
_CONTAINERS = ("Optional", "SplitToSequence", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert")
# TVM imports these, but they cannot be exported. On constants they fold away.
_REFUSED = {
    **dict.fromkeys(
        ("NonZero", "Unique", "Compress", "NonMaxSuppression"), "has an output whose shape depends on the data"
    ),
    "TopK": "needs the sorting routines of TVM's runtime, which a module does not carry",
}
# Arithmetic on constants, shapes above all, is done at once by ONNX's reference evaluator. These are left as kernels.
_NEVER_FOLDED = {*windows.CONVERTERS, *resize.CONVERTERS, "Identity", "Dropout", "Pad", "BatchNormalization"}
# These gain nothing from float32 arithmetic, or choose their own output type.
_KEEP_FLOAT16 = {"Cast", "CastLike", "EyeLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
REMEDY = "change or remove that part of the model, and export it again"


class Importer(onnx_frontend.ONNXGraphImporter):  # type: ignore[misc]
    def __init__(self, model: onnx.ModelProto, inputs: dict[str, Tensor]) -> None:
        super().__init__({}, {})
        self.opset = next((entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS), 0)
        self.emitter = Emitter(self.bb)
        self.producers: dict[Value, onnx.NodeProto] = {}
        self.outputs: dict[str, Value] = {}
        self._graph = model.graph
        self._read = {
            name
            for graph in all_graphs(model.graph)
            for names in ([value.name for value in graph.output], *(node.input for node in graph.node))
            for name in names
            if name
        }
        for number, (name, tensor) in enumerate(inputs.items()):
            self._nodes[name] = self._new_var(f"input_{number}", list(tensor.shape), tensor.dtype)
        self._parameters = list(self._nodes.values())

    def to_relax(self) -> Any:
        """A module whose main function takes the inputs in order, and returns a tuple of the outputs."""
        self._check_for_unsupported_ops(self._graph)
        failure = None
        with self.bb.function("main", params=self._parameters):
            with self.bb.dataflow():
                try:
                    with warnings.catch_warnings(action="ignore"):
                        self._construct_nodes(self._graph)
                    self.outputs = {value.name: self._output(value) for value in self._graph.output}
                except VoxcError as error:  # a builder that is left with open blocks writes to stderr
                    failure = error
                result = self.bb.emit_output(relax.Tuple(list(self.outputs.values())))
            self.bb.emit_func_output(result)
        if failure:
            raise failure
        return self.bb.get()

    def _check_for_unsupported_ops(self, graph: onnx.GraphProto) -> None:
        unsupported: dict[str, str] = {}
        for node in (
            node for inner in all_graphs(graph) for node in inner.node if self._read.intersection(node.output)
        ):
            if node.domain not in _STANDARD_DOMAINS:
                unsupported.setdefault(f"{node.domain}.{node.op_type}", node_name(node))
            elif not any(node.op_type in known for known in (_STOCK, _CONVERTERS, ("If",))):
                unsupported.setdefault(node.op_type, node_name(node))
        if unsupported:
            listed = ", ".join(f"{operator} (node '{name}')" for operator, name in sorted(unsupported.items()))
            raise VoxcError(f"the model uses unsupported operators: {listed}; replace them, and export it again")
        if self.opset < _OLDEST_OPSET:
            raise VoxcError(
                f"the model uses ONNX operator set {self.opset}, and the oldest supported is {_OLDEST_OPSET}; "
                "export it again, or upgrade it with onnx.version_converter"
            )

    def _construct_nodes(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            if tensor.name in self._read:
                self._nodes[tensor.name] = _weights(tensor)
        for node in graph.node:
            if not self._read.intersection(node.output):
                continue
            label = f"{node.op_type} node '{node_name(node)}'"
            try:
                results = self._convert_node(node)
                for position, name in enumerate(node.output):
                    if name in self._read:
                        if position >= len(results):
                            raise Refusal(f"has its output '{name}' in use, which is not supported; {REMEDY}")
                        self._nodes[name] = self._settled(results[position], node)
                        self._note_origin(self._nodes[name], node)
            except Refusal as refusal:
                raise VoxcError(f"{label} {refusal}") from None
            except VoxcError as error:
                raise (error if node.op_type == "If" else VoxcError(f"{label}: {error}")) from None
            except Exception as error:  # TVM's converters raise every kind
                values = [self._nodes.get(name) for name in node.input]
                shapes = ", ".join(str(shape_of(value)) for value in values if is_tensor(value))
                raise VoxcError(
                    f"cannot import {label} with inputs of shape {shapes}: {cause(error)}; "
                    f"check --input-shape, or {REMEDY}"
                ) from None

    def _convert_node(self, node: onnx.NodeProto) -> Sequence[Value]:
        if missing := [name for name in node.input if name and name not in self._nodes]:
            raise Refusal(f"reads '{missing[0]}', which no earlier node gives; sort the nodes, or export it again")
        inputs = [self._nodes[name] if name else None for name in node.input]
        attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
        operator, given = node.op_type, [value for value in inputs if value is not None]
        if operator == "If":
            return self._taken_branch(inputs[0], attributes)
        if operator == "Constant" and "value" in attributes:
            return [_weights(attributes["value"])]
        if operator == "Shape":
            return [constant(shape_of(inputs[0])[attributes.get("start") : attributes.get("end")], "int64")]
        if operator == "Size":
            return [constant(math.prod(shape_of(inputs[0])), "int64")]
        if operator == "CastLike" and is_constant(inputs[0]):
            return [constant(array_of(inputs[0]), dtype_of(inputs[1]))]
        if all(map(is_constant, given)) and operator not in _NEVER_FOLDED and operator not in _CONTAINERS:
            return self._folded(node)
        if operator in _REFUSED:
            raise Refusal(f"{_REFUSED[operator]}; {REMEDY}")
        if operator not in ("Concat", "Resize") and any(_is_empty_data(value) for value in given):
            raise Refusal(f"has an empty input, which is not supported; check --input-shape, or {REMEDY}")

        used = tuple(name in self._read for name in node.output)
        site = Site(self.emitter, operator, node_name(node), self.opset, inputs, attributes, used, self._stock)
        result = _CONVERTERS[operator](site) if operator in _CONVERTERS else None
        if result is not None:
            return result if isinstance(result, list) else [result]
        if not is_tensor(given[0] if given else None) or dtype_of(given[0]) != "float16" or operator in _KEEP_FLOAT16:
            return self._unpacked(site, self._stock(site))
        # float16 is for storage: a sum in it would lose its small terms, or overflow.
        wide = [_recast(site, value, "float16", "float32") for value in inputs]
        results = self._unpacked(site, self._stock(replace(site, inputs=wide)))
        return [_recast(site, value, "float32", "float16") for value in results]

    def _stock(self, site: Site) -> Value:
        attributes = {**site.attributes, "tvm_custom": {"name": site.name, "num_outputs": len(site.used)}}
        return self._convert_operator(site.operator, onnx_frontend.onnx_input(site.inputs), attributes, self.opset)

    def _unpacked(self, site: Site, result: Value) -> list[Value]:
        if site.operator in _CONTAINERS or not isinstance(result.ty, relax.TupleType):
            return [result]
        if isinstance(result, relax.Tuple):
            return list(result.fields)
        result = site.emit(result)
        return [self.bb.emit(relax.TupleGetItem(result, position)) for position in range(len(result.ty.fields))]

    def _taken_branch(self, condition: Value, branches: dict[str, Any]) -> list[Value]:
        if not is_constant(condition):
            raise Refusal(f"is control flow that depends on the data, which is not supported; {REMEDY}")
        branch = branches["then_branch" if array_of(condition).item() else "else_branch"]
        outer = dict(self._nodes)
        self._construct_nodes(branch)
        results = [self._nodes[value.name] for value in branch.output]
        self._nodes: dict[str, Value] = outer
        return results

    def _folded(self, node: onnx.NodeProto) -> list[Value]:
        from onnx.reference import ReferenceEvaluator  # slow to import, and most models do without it

        feeds = {name: array_of(self._nodes[name]) for name in node.input if name}
        if node.op_type in ("ConstantOfShape", "Expand", "Tile"):  # their last input multiplies the size
            check_shape(feeds[node.input[-1]].tolist(), "its result")
        inputs, outputs = (
            [onnx.helper.make_empty_tensor_value_info(name) for name in names if name] for names in (feeds, node.output)
        )
        graph = onnx.helper.make_graph([node], "folded", inputs, outputs)
        graph.node[0].domain = ""
        results = iter(ReferenceEvaluator(graph, opsets={"": self.opset}).run(None, feeds))
        return [constant(next(results)) if name else None for name in node.output]

    def _settled(self, value: Value, node: onnx.NodeProto) -> Value:
        """A converter's result as a constant, or as a variable of fixed shape."""
        if node.op_type in _CONTAINERS:
            return value
        value = self.bb.normalize(value)
        shape = value.ty.shape if is_tensor(value) else None
        if not isinstance(shape, relax.ShapeExpr) or not all(isinstance(size, tirx.IntImm) for size in shape.values):
            raise Refusal(f"has an output whose shape depends on the data, and voxc needs fixed shapes; {REMEDY}")
        if dtype_of(value) not in DTYPES:
            raise Refusal(f"gives the unsupported type {dtype_of(value)}; export the model in float32")
        if 0 in shape_of(value):
            return constant(np.zeros(shape_of(value)), dtype_of(value))
        if not is_constant(value) and not isinstance(value, relax.Var):
            value = self.bb.emit(value)
        self.producers.setdefault(value, node)
        return value

    def _note_origin(self, value: Value, node: onnx.NodeProto) -> None:
        inputs = [self._nodes.get(name) for name in node.input]
        if not is_constant(value) and not any(value.same_as(each) for each in (*inputs, *self._parameters)):
            self.emitter.origins.setdefault(value, (node.op_type, inputs))

    def _output(self, declared: onnx.ValueInfoProto) -> Value:
        value = self._nodes.get(declared.name)
        if value is None:
            raise VoxcError(f"no node of the model gives its output '{declared.name}'; export it again")
        if not is_tensor(value) or declared.type.WhichOneof("value") not in (None, "tensor_type"):
            raise VoxcError(f"output '{declared.name}' is not a tensor; export the model with tensors as its outputs")
        if (code := declared.type.tensor_type.elem_type) and dtype_name(code) != dtype_of(value):
            raise VoxcError(
                f"output '{declared.name}' is declared as {dtype_name(code)}, but the nodes give {dtype_of(value)}; "
                "correct its type, or end the model with a Cast"
            )
        return value


def cause(error: Exception) -> str:
    """One line of an exception, without TVM's backtrace or its printed expressions."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ")[:300] if lines else type(error).__name__


def _weights(tensor: onnx.TensorProto) -> Value:
    if (dtype := dtype_name(tensor.data_type)) not in DTYPES:
        raise VoxcError(f"the weights '{tensor.name}' have the unsupported type {dtype}; export the model in float32")
    try:
        return constant(numpy_helper.to_array(tensor))
    except (ValueError, TypeError):
        raise VoxcError(f"the weights '{tensor.name}' are damaged; export or download the model again") from None


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return tuple(value) if isinstance(value, list) else value


def _is_empty_data(value: Value) -> bool:
    """An empty list of axes or sizes is a setting, not data."""
    return is_tensor(value) and 0 in shape_of(value) and (shape_of(value), dtype_of(value)) != ((0,), "int64")


def _recast(site: Site, value: Value, old: str, new: str) -> Value:
    return site.cast(value, new) if is_tensor(value) and dtype_of(value) == old else value
