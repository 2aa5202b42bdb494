"""TVM's ONNX importer, with voxc's converters in front of its own and a message for each failure."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from voxc_runtime import VoxcError

from ...failures import REMEDY, cause
from ...ir.graph import Tensor
from ...ir.limits import check_shape
from ...ir.sizes import is_open
from ...te_ops.stages import index
from ..sizes import arithmetic
from ..sizes.arithmetic import SizeArray
from ..sizes.fixed_axes import check_traced
from ..sizes.refusals import OpenSizeRefusal
from .accepted import CONVERTERS, check_operators
from .constant_sizes import budget_of, charge
from .conversion import Emitter, Site, Value, array_of, constant, dtype_of, is_constant, is_tensor, shape_of, shape_text
from .converters import generated, sequences
from .folding import FOLDED, Array, attributes_of, can_fold, fold, measure
from .graph import needed_names, node_label, node_name, standard_opset
from .input_shapes import DTYPES, dtype_name
from .refusals import Limitation, Refusal, Unsupported

_ONLY_ON_CONSTANTS = {
    **dict.fromkeys(
        ("NonZero", "Unique", "Compress", "NonMaxSuppression", "Range"),
        ("has an output whose shape depends on the data", Limitation.SHAPE_FROM_DATA),
    ),
    "ConstantOfShape": ("takes its sizes from the data, and voxc needs fixed shapes", Limitation.SETTING_FROM_DATA),
    "TopK": ("needs the sorting routines of TVM's runtime, which a module does not carry", Limitation.SORT),
}
_ONLY_FIXED = {"Col2Im", "MatMulInteger", "MaxRoiPool", "RoiAlign"}
_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "PRelu", "Sum", "Mean", "Max", "Min", "Where"}
_BROADCASTING |= {"And", "Or", "Xor", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
_BROADCASTING |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_TAKE_EMPTY = ("Concat", "Resize", "Identity", *sequences.CONVERTERS)
# These gain nothing from float32 arithmetic.
_KEEP_FLOAT16 = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}


class Importer(onnx_frontend.ONNXGraphImporter):  # type: ignore[misc]
    def __init__(self, model: onnx.ModelProto, inputs: dict[str, Tensor], traced: Mapping[str, int]) -> None:
        """`traced` has the size that the file fixes, for each name that opens such an axis."""
        super().__init__({}, {})
        self.inputs, self._traced = inputs, traced
        self.element_counts: list[int] = []  # of the results with open sizes, whose typical values may yet change
        self._as_data: dict[SizeArray, Value] = {}
        self.opset = standard_opset(model)
        self.emitter = Emitter(self.bb)
        self.producers: dict[Value, onnx.NodeProto] = {}
        self.outputs: dict[str, Value] = {}
        self._graph, self._read, self._budget = model.graph, needed_names(model.graph), budget_of(model)
        self._nodes: dict[str, Any] = {}  # a constant stays an array until a converter needs it
        for name, tensor in inputs.items():  # under one name, since a kernel's key in the cache has its arguments'
            self._nodes[name] = self._new_var("input", list(map(index, tensor.shape)), tensor.dtype)
        self._parameters = list(self._nodes.values())

    def to_relax(self) -> Any:
        """A module whose main function takes the inputs in order, and returns a tuple of the outputs."""
        check_operators(self._graph, self.opset, self._read)
        failure = None
        with self.bb.function("main", params=self._parameters):
            with self.bb.dataflow():
                try:
                    with warnings.catch_warnings(action="ignore"):
                        self._construct_nodes(self._graph)
                    self.outputs = {value.name: self._output(value) for value in self._graph.output}
                except Exception as error:  # a builder that is left with open blocks writes to stderr
                    failure = error
                result = self.bb.emit_output(relax.Tuple(list(self.outputs.values())))
            self.bb.emit_func_output(result)
        if failure:
            raise failure
        return self.bb.get()

    def _construct_nodes(self, graph: onnx.GraphProto) -> None:
        if sparse := self._read.intersection(tensor.values.name for tensor in graph.sparse_initializer):
            raise Unsupported(f"the weights '{min(sparse)}' are sparse; export them as dense", Limitation.TYPE)
        for tensor in graph.initializer:
            if tensor.name in self._read:
                self._nodes[tensor.name] = _weights(tensor)
        for node in graph.node:
            if self._read.isdisjoint(node.output):
                continue
            label = node_label(node)
            try:
                results = self._convert_node(node)
                for position, name in enumerate(node.output):
                    if name in self._read:
                        if position >= len(results):
                            raise Refusal(f"has an output '{name}' that it cannot give; check the model")
                        self._nodes[name] = self._settled(results[position], node)
            except Refusal as refusal:
                raise refusal.of(label) from None
            except VoxcError:
                raise
            except MemoryError:
                raise VoxcError(f"{label} ran out of memory at compile time; free some, or {REMEDY}") from None
            except Exception as error:  # TVM's converters raise every kind
                if any(map(_has_open_size, map(self._nodes.get, node.input))):
                    raise OpenSizeRefusal(
                        f"cannot take the open sizes in its inputs of shape {self._input_shapes(node)}"
                    ).of(label) from error
                raise VoxcError(
                    f"cannot import {label} with inputs of shape {self._input_shapes(node)}: {cause(error)}; "
                    f"check --input-shape, or {REMEDY}"
                ) from None

    def _input_shapes(self, node: onnx.NodeProto) -> str:
        return ", ".join(shape_text(_shape(value)) for value in map(self._nodes.get, node.input) if _is_data(value))

    def _convert_node(self, node: onnx.NodeProto) -> Sequence[Value]:
        if missing := [name for name in node.input if name and name not in self._nodes]:
            raise Refusal(f"reads '{missing[0]}', which no node gives; export the model again")
        if (results := self._at_compile_time(node)) is not None:
            return results
        operator, inputs = node.op_type, [self._value(name) if name else None for name in node.input]
        reads_sizes = not self.emitter.of_sizes.isdisjoint(inputs)
        is_of_sizes = reads_sizes and all(x is None or is_constant(x) or x in self.emitter.of_sizes for x in inputs)
        if operator in _ONLY_ON_CONSTANTS and not (is_of_sizes and operator in generated.CONVERTERS):
            reason, limitation = _ONLY_ON_CONSTANTS[operator]
            raise Refusal(f"{reason}; {REMEDY}", limitation)
        if operator not in _TAKE_EMPTY and any(map(_is_empty_data, inputs)):
            raise Refusal(
                f"has an empty input, which is not supported; check --input-shape, or {REMEDY}", Limitation.EMPTY
            )

        count = max(number for number, name in enumerate(node.output, 1) if name)
        used = tuple(name in self._read for name in node.output[:count])
        site = Site(
            self.emitter,
            operator,
            node_name(node),
            self.opset,
            inputs,
            attributes_of(node),
            used,
            self._stock,
            self._converted,
        )
        if not reads_sizes and not any(map(_has_open_size, inputs)):
            with _named(node):
                return self._converted(site)
        if operator in _ONLY_FIXED and any(map(_has_open_size, inputs)):
            raise site.cannot_be_open("its inputs")
        earlier = len(self.emitter.requirements)
        with _named(node):
            results = [site.emit(each) if isinstance(each, relax.Expr) else each for each in self._converted(site)]
        self.emitter.of_sizes.update(filter(is_tensor, results) if is_of_sizes else ())
        check_traced(site, results, self.emitter.requirements[earlier:], self._traced)
        return results

    def _converted(self, site: Site) -> Sequence[Value]:
        if site.operator in _BROADCASTING:
            site = replace(site, inputs=site.broadcastable(site.inputs))
        operator, inputs = site.operator, site.inputs
        result = CONVERTERS[operator](site) if operator in CONVERTERS else None
        if result is not None:
            return result if isinstance(result, list) else [result]
        if not is_tensor(site.input(0)) or dtype_of(site.input(0)) != "float16" or operator in _KEEP_FLOAT16:
            return [self._stock(site)]
        # float16 is for storage: a sum in it would lose its small terms, or overflow.
        wide = [site.widened(value) if is_tensor(value) else value for value in inputs]
        result = site.emit(self._stock(replace(site, inputs=wide)))
        return [site.cast(result, "float16") if dtype_of(result) == "float32" else result]

    def _at_compile_time(self, node: onnx.NodeProto) -> Sequence[Value] | None:
        """None if the results depend on the data, or are left to a kernel."""
        operator, values = node.op_type, {name: self._nodes[name] for name in node.input if name}
        first, attributes = next(iter(values.values()), None), attributes_of(node)
        if operator == "If":
            return self._taken_branch(first, attributes)
        if operator == "Constant" and "value" in attributes:
            with _named(node):
                return [_weights(attributes["value"])]
        if operator == "Constant" and "sparse_value" in attributes:
            raise Refusal("is sparse; export it as dense", Limitation.TYPE)
        if operator in ("Shape", "Size"):
            return [arithmetic.of_sizes(measure(node, _shape(first)))]
        if operator == "CastLike" and (_is_known(first) or isinstance(first, SizeArray)):
            like = values[node.input[1]]
            code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype_of(like) if is_tensor(like) else like.dtype))
            return self._at_compile_time(helper.make_node("Cast", node.input[:1], node.output, node.name, to=code))
        others = {name: value for name, value in values.items() if not isinstance(value, SizeArray)}
        if len(others) < len(values) and all(map(_is_known, others.values())):
            return arithmetic.evaluate(node, self.opset, values | {name: _array(x) for name, x in others.items()})
        if operator not in FOLDED or not all(map(_is_known, values.values())):
            return None
        arrays = {name: _array(value) for name, value in values.items()}
        if not can_fold(node, arrays):
            return None
        charge(self._budget, node, self.opset, arrays)
        return fold(node, self.opset, arrays)

    def _value(self, name: str) -> Value:
        if isinstance(sizes := self._nodes[name], SizeArray):
            if sizes not in self._as_data:
                self._as_data[sizes] = self.emitter.as_data(sizes)
            return self._as_data[sizes]
        if isinstance(self._nodes[name], np.ndarray):
            self._nodes[name] = constant(self._nodes[name])
        return self._nodes[name]

    def _stock(self, site: Site) -> Value:
        attributes = {**site.attributes, "tvm_custom": {"name": site.name, "num_outputs": len(site.used)}}
        return self._convert_operator(site.operator, onnx_frontend.onnx_input(site.inputs), attributes, self.opset)

    def _taken_branch(self, condition: Value, branches: dict[str, Any]) -> list[Value]:
        if isinstance(condition, SizeArray) or (is_tensor(condition) and condition in self.emitter.of_sizes):
            raise OpenSizeRefusal("is control flow that depends on an open size")
        if not _is_known(condition):
            raise Refusal(
                f"is control flow that depends on the data, which is not supported; {REMEDY}", Limitation.BRANCH
            )
        branch = branches["then_branch" if _array(condition).item() else "else_branch"]
        outer = dict(self._nodes)
        self._construct_nodes(branch)
        results = [self._nodes[value.name] for value in branch.output]
        self._nodes = outer
        return results

    def _settled(self, value: Value, node: onnx.NodeProto) -> Value:
        """A converter's result as a constant, or as a variable whose shape is known."""
        if isinstance(value, tuple | SizeArray) or value is sequences.EMPTY_OPTIONAL:
            for part in value if isinstance(value, tuple) else ():
                self._require_elements(part, node)
            return value
        is_array = isinstance(value, np.ndarray)
        value = value if is_array else self.bb.normalize(value)
        if (dtype := value.dtype.name if is_array else dtype_of(value)) not in DTYPES:
            raise Refusal(f"gives the unsupported type {dtype}; export the model in float32", Limitation.TYPE)
        if is_open(_shape(value)):
            self.element_counts.append(math.prod(_shape(value)))
        else:
            check_shape(_shape(value), f"the result of {node_label(node)}")
        if is_array or is_constant(value):
            return value
        if 0 in shape_of(value):
            return np.zeros(shape_of(value), dtype)
        self._require_elements(value, node)
        if not isinstance(value, relax.Var):
            value = self.bb.emit(value)
        self.producers.setdefault(value, node)
        return value

    def _require_elements(self, value: Value, node: onnx.NodeProto) -> None:
        for size in filter(is_open, shape_of(value)):
            self.emitter.require(size, "positive", f"{node_label(node)} would have an empty result")

    def _output(self, declared: onnx.ValueInfoProto) -> Value:
        if declared.name not in self._nodes:
            raise VoxcError(f"no node of the model gives its output '{declared.name}'; export it again")
        value = self._value(declared.name)
        if not is_tensor(value) or declared.type.WhichOneof("value") not in (None, "tensor_type"):
            raise Unsupported(
                f"output '{declared.name}' is not a tensor; export the model with tensors as its outputs",
                Limitation.CONTAINER_PORT,
            )
        if (code := declared.type.tensor_type.elem_type) and dtype_name(code) != dtype_of(value):
            raise VoxcError(
                f"output '{declared.name}' is declared as {dtype_name(code)}, but the nodes give {dtype_of(value)}; "
                "correct its type, or end the model with a Cast"
            )
        return value


@contextlib.contextmanager
def _named(node: onnx.NodeProto) -> Iterator[None]:
    """Puts the node's name before an error from code that does not know it."""
    try:
        yield
    except VoxcError as error:
        error.args = (f"{node_label(node)}: {error}",)
        raise


def _weights(tensor: onnx.TensorProto) -> Value:
    if (dtype := dtype_name(tensor.data_type)) not in DTYPES:
        raise Unsupported(
            f"the weights '{tensor.name}' have the unsupported type {dtype}; export the model in float32",
            Limitation.TYPE,
        )
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError):
        raise VoxcError(f"the weights '{tensor.name}' are damaged; export or download the model again") from None


def _is_known(value: Value) -> bool:
    return isinstance(value, np.ndarray) or is_constant(value)


def _is_data(value: Value) -> bool:
    return isinstance(value, np.ndarray | SizeArray) or is_tensor(value)


def _has_open_size(value: Value) -> bool:
    return isinstance(value, SizeArray) or (is_tensor(value) and is_open(shape_of(value)))


def _array(value: Value) -> Array:
    return value if isinstance(value, np.ndarray) else array_of(value)


def _shape(value: Value) -> tuple[int, ...]:
    return value.shape if isinstance(value, np.ndarray | SizeArray) else shape_of(value)


def _is_empty_data(value: Value) -> bool:
    """An empty list of axes or sizes is a setting, not data."""
    return is_tensor(value) and 0 in shape_of(value) and (shape_of(value), dtype_of(value)) != ((0,), "int64")
