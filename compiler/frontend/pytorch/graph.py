"""A program of `torch.export` as an ONNX model.

PyTorch's own ONNX exporters drop arguments without a word, so neither is used. An operator is translated here, or is
decomposed into ones that are, or is refused by its name.
"""

import contextlib
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind

from voxc_runtime import VoxcError

from ...ir.limits import check_shape
from ...ir.operators import Shape
from ...ir.sizes import Size, Undecided, is_open, typical
from ..sizes.refusals import NeedsFixedSize
from ..sizes.shapes import InputShapes
from ..sizes.symbols import Symbols
from . import complex_numbers, elementwise, indexing, layers, private, reductions  # noqa: F401
from .constants import aten, settle
from .traced import Traced
from .writer import (
    OPSET,
    RANDOM,
    TRAINING,
    TRANSLATIONS,
    WITHOUT_EFFECT,
    Untranslatable,
    Value,
    Writer,
    element_type,
    initializer,
    keyword,
)

_REMEDY = "replace it, or under torch.compile wrap it in torch.compiler.disable"


def translate(
    program: Any,
    symbols: Symbols,
    input_shapes: Mapping[str, Shape],
    output_names: Sequence[str],
    keeps_inputs: bool = True,
) -> Traced:
    """`program` is decomposed, and the names are for its tensors, in order. `keeps_inputs` keeps unread ones too."""
    writer, signature, input_names = Writer(symbols), program.graph_signature, list(input_shapes)
    stored, weights, values = {**program.state_dict, **program.constants}, {}, {}
    inputs: list[Value] = []
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        example = node.meta.get("val")
        if spec.kind != InputKind.USER_INPUT and isinstance(stored.get(spec.target), Tensor):
            weights[node] = stored[spec.target]
            values[node] = _with_example(writer.constant(weights[node]), example)
        elif isinstance(example, Tensor):
            inputs.append(_port(writer, input_names[len(inputs)], example))
            writer.measure(inputs[-1], input_shapes[inputs[-1].name])
            values[node] = _read(inputs[-1], example)
        else:
            values[node] = example

    needed, changed = _ancestors(_results(program)), set(signature.buffers_to_mutate.values())
    if state := [name for node in needed if (name := signature.inputs_to_buffers.get(node.name)) in changed]:
        raise VoxcError(f"the model changes its buffer '{min(state)}', {TRAINING}")
    for node, value in settle(program.graph_module, weights, needed).items():
        values[node] = private.pytree.tree_map_only(
            Tensor, lambda each: _with_example(writer.constant(each), each), value
        )
    if symbols:
        values |= _sizes(symbols, program.graph, values)
    results = _results(program)
    needed = _ancestors(results, values)
    for node in program.graph.nodes:
        if node in needed and node.op == "call_function":
            values[node] = _call(writer, node, *fx.map_arg((node.args, node.kwargs), values.get))

    outputs = [_port(writer, name, node.meta["val"]) for node, name in zip(results, output_names, strict=True)]
    for node, output in zip(results, outputs):
        value = values[node] if isinstance(values[node], Value) else values[node].joined()
        writer.nodes.append(helper.make_node("Identity", [value.name], [output.name]))
    # A complex input has one more axis than its shape says.
    shapes = {port.name: (*input_shapes[port.name], 2)[: port.rank] for port in inputs}
    open_shapes = {name: shape for name, shape in shapes.items() if is_open(shape)}
    named = {name: tuple(str(n) if isinstance(n, Size) else n for n in shape) for name, shape in open_shapes.items()}
    model = _model(writer, inputs, outputs, named, keeps_inputs)
    return Traced(model, named, {name: typical(shape) for name, shape in open_shapes.items()}, symbols.requirements())


def _sizes(symbols: Symbols, graph: fx.Graph, settled: Collection[fx.Node]) -> dict[fx.Node, int]:
    """The nodes that are arithmetic on sizes. PyTorch has a formula for each, so what they read is not needed."""
    found = {}
    for node in graph.nodes:
        if node not in settled and isinstance(size := node.meta.get("val"), torch.SymInt):
            with contextlib.suppress(Undecided):
                found[node] = symbols.size(size)
    return found


def _results(program: Any) -> list[fx.Node]:
    returned = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
    return [node for node, spec in returned if spec.kind == OutputKind.USER_OUTPUT and _is_tensor(node)]


def _is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), Tensor)


def _ancestors(nodes: Sequence[fx.Node], known: Collection[fx.Node] = ()) -> set[fx.Node]:
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and node not in known:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _port(writer: Writer, name: str, example: Tensor) -> Value:
    """A complex input or output has its two parts along one more axis."""
    if example.is_complex():
        example = torch.empty(*example.shape, 2, dtype=example.dtype.to_real(), device="meta")
    return Value(writer, name, example.dtype, example)


def _read(port: Value, example: Tensor) -> Any:
    if port.is_empty:
        return _empty(port.writer, example)
    return _with_example(complex_numbers.Complex.split(port), example) if example.is_complex() else port


def _empty(writer: Writer, example: Tensor) -> Value:
    shape = typical(tuple(writer.symbols.shape(example.shape)))
    return writer.constant(torch.empty(shape, dtype=example.dtype, device="cpu"))


def _call(writer: Writer, node: fx.Node, args: Any, kwargs: Any) -> Any:
    if node.target is operator.getitem:
        return args[0][args[1]]
    writer.label, writer.result = node.name, node.meta.get("val")
    try:
        result = _result(writer, node, args, kwargs)
    except Untranslatable as refusal:
        raise VoxcError(f"{_label(node)} {refusal}") from None
    if isinstance(writer.result, list | tuple):
        return [_with_example(*pair) for pair in zip(result, writer.result, strict=True)]
    return _with_example(result, writer.result)


def _label(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f"{node.target} in the layer {paths[-1]!r}" if paths else str(node.target)


def _result(writer: Writer, node: fx.Node, args: Any, kwargs: Any) -> Any:
    tensors = [each for each in private.pytree.tree_leaves(writer.result) if isinstance(each, Tensor)]
    if private.free_unbacked_symbols([tensor.shape for tensor in tensors]):
        raise Untranslatable(f"has a result whose shape depends on the data, and voxc needs fixed shapes; {_REMEDY}")
    try:
        for tensor in tensors:
            if not is_open(shape := writer.symbols.shape(tensor.shape)):
                check_shape(shape, f"the result of {node.name!r}")
        if isinstance(writer.result, Tensor) and 0 in writer.shape:
            return _empty(writer, writer.result)
        return _translated(writer, node.target, args, kwargs)
    except TypeError as error:  # a `Size` raises it wherever only an int will do
        if not writer.symbols:
            raise
        why = f" ({error})" if isinstance(error, Undecided) and str(error) else ""
        raise NeedsFixedSize(f"{_label(node)} cannot take an open size{why}") from None


def _with_example(value: Any, example: Any) -> Any:
    if not isinstance(example, Tensor):  # a number that comes from a tensor
        return value
    if example.is_complex():
        return complex_numbers.with_example(value, example)
    return replace(value.to(example.dtype), example=example)


def _translated(writer: Writer, target: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(writer.result, torch.SymInt) and not private.free_unbacked_symbols(writer.result):
        return writer.symbols.size(writer.result)
    if target in elementwise.ON_NUMBERS:
        return elementwise.on_numbers(writer, target, *args)
    if target not in TRANSLATIONS:
        if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
            raise Untranslatable(RANDOM)
        raise Untranslatable(f"is not supported; {_REMEDY}")
    schema = private.schema(target).arguments
    given = (
        {each.name: each.default_value for each in schema} | dict(zip((each.name for each in schema), args)) | kwargs
    )
    for each in schema:
        if isinstance(size := given[each.name], Size) and "int" not in str(each.type):  # it is used as data
            given[each.name] = replace(writer.constant(size), example=torch.empty((), dtype=torch.int64, device="meta"))
    arguments = {keyword(name): value for name, value in given.items() if name not in WITHOUT_EFFECT}
    settings = [given[each.name] for each in schema if "int" in str(each.type) and target is not aten.select.int]
    if any(isinstance(each, Value) for each in private.pytree.tree_leaves(settings)):
        raise Untranslatable(f"takes a size or a position from the data, and voxc needs fixed ones; {_REMEDY}")
    if complex_numbers.takes_part(writer.result, arguments):
        return complex_numbers.translate(writer, target, arguments)
    function, dtypes = TRANSLATIONS[target]
    if dtypes != "kept":
        dtype = private.pytree.tree_leaves(writer.result)[0].dtype
        dtype = torch.float32 if dtypes == "widened" and dtype == torch.float16 else dtype
        arguments = private.pytree.tree_map_only(Value, lambda value: value.to(dtype), arguments)
    first, *others = arguments
    return function(writer, arguments[first], **{name: arguments[name] for name in others})


def _model(
    writer: Writer, inputs: Sequence[Value], outputs: Sequence[Value], named: InputShapes, keeps_inputs: bool
) -> onnx.ModelProto:
    """Without what no output needs, such as the indices of a max pooling."""
    read, nodes = {value.name for value in outputs}, []
    for node in reversed(writer.nodes):
        if read.intersection(node.output):
            read.update(node.input)
            nodes.append(node)

    def declared(port: Value) -> onnx.ValueInfoProto:
        unnamed = [None if isinstance(size, Size) else size for size in port.shape]
        shape = named.get(port.name, unnamed)
        return helper.make_tensor_value_info(port.name, element_type(port.dtype), shape)

    sources = [declared(each) for each in inputs if keeps_inputs or each.name in read or each.name in named]
    graph = helper.make_graph(nodes[::-1], "forward", sources, list(map(declared, outputs)))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    model.graph.initializer.extend(initializer(name, each) for name, each in writer.constants.items() if name in read)
    return model
