"""A program of `torch.export` as an ONNX model.

PyTorch's own ONNX exporters drop arguments without a word, so neither is used. An operator is translated here, or is
decomposed into ones that are, or is refused by its name.
"""

import operator
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from voxc_runtime import VoxcError

from ...ir.limits import check_shape
from . import complex_numbers, elementwise, indexing, layers, reductions  # noqa: F401
from .constants import aten, is_static, settle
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
    program: Any, input_names: Sequence[str], output_names: Sequence[str], keeps_inputs: bool = True
) -> onnx.ModelProto:
    """`program` is decomposed, and the names are for its tensors, in order. `keeps_inputs` keeps unread ones too."""
    writer, signature = Writer(), program.graph_signature
    stored, weights, values = {**program.state_dict, **program.constants}, {}, {}
    inputs: list[Value] = []
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        example = node.meta.get("val")
        if spec.kind != InputKind.USER_INPUT and isinstance(stored.get(spec.target), Tensor):
            weights[node] = stored[spec.target]
            values[node] = _with_example(writer.constant(weights[node]), example)
        elif isinstance(example, Tensor):
            inputs.append(_port(writer, input_names[len(inputs)], example))
            values[node] = _read(inputs[-1], example)
        else:
            values[node] = example

    needed, changed = _ancestors(_results(program)), set(signature.buffers_to_mutate.values())
    if state := [name for node in needed if (name := signature.inputs_to_buffers.get(node.name)) in changed]:
        raise VoxcError(f"the model changes its buffer '{min(state)}', {TRAINING}")
    for node, value in settle(program.graph_module, weights, needed).items():
        values[node] = pytree.tree_map_only(Tensor, lambda each: _with_example(writer.constant(each), each), value)
    results = _results(program)
    needed = _ancestors(results, values)
    for node in program.graph.nodes:
        if node in needed and node.op == "call_function":
            values[node] = _call(writer, node, *fx.map_arg((node.args, node.kwargs), values.get))

    outputs = [_port(writer, name, node.meta["val"]) for node, name in zip(results, output_names, strict=True)]
    for node, output in zip(results, outputs):
        value = values[node] if isinstance(values[node], Value) else values[node].joined()
        writer.nodes.append(helper.make_node("Identity", [value.name], [output.name]))
    return _model(writer, inputs, outputs, keeps_inputs)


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
    if not example.numel():
        return port.writer.constant(torch.empty(example.shape, dtype=example.dtype, device="cpu"))
    return _with_example(complex_numbers.Complex.split(port), example) if example.is_complex() else port


def _call(writer: Writer, node: fx.Node, args: Any, kwargs: Any) -> Any:
    if node.target is operator.getitem:
        return args[0][args[1]]
    writer.label, writer.result = node.name, node.meta.get("val")
    result: Any
    try:
        tensors = [each for each in pytree.tree_leaves(writer.result) if isinstance(each, Tensor)]
        if not is_static(tensors):
            raise Untranslatable(
                f"has a result whose shape depends on the data, and voxc needs fixed shapes; {_REMEDY}"
            )
        for tensor in tensors:
            check_shape(tensor.shape, f"the result of {node.name!r}")
        if isinstance(writer.result, Tensor) and not writer.result.numel():
            result = writer.constant(torch.empty(writer.shape, dtype=writer.result.dtype, device="cpu"))
        else:
            result = _translated(writer, node.target, args, kwargs)
    except Untranslatable as refusal:
        layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
        raise VoxcError(f"{node.target}{f' in the layer {layers[-1]!r}' if layers else ''} {refusal}") from None
    if isinstance(writer.result, list | tuple):
        return [_with_example(*pair) for pair in zip(result, writer.result, strict=True)]
    return _with_example(result, writer.result)


def _with_example(value: Any, example: Any) -> Any:
    if not isinstance(example, Tensor):  # a number that comes from a tensor
        return value
    if example.is_complex():
        return complex_numbers.with_example(value, example)
    return replace(value.to(example.dtype), example=example)


def _translated(writer: Writer, target: Any, args: Any, kwargs: Any) -> Any:
    if target in elementwise.ON_NUMBERS:
        return elementwise.on_numbers(writer, target, *args)
    if target not in TRANSLATIONS:
        if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
            raise Untranslatable(RANDOM)
        raise Untranslatable(f"is not supported; {_REMEDY}")
    schema = target._schema.arguments
    given = (
        {each.name: each.default_value for each in schema} | dict(zip((each.name for each in schema), args)) | kwargs
    )
    arguments = {keyword(name): value for name, value in given.items() if name not in WITHOUT_EFFECT}
    settings = [given[each.name] for each in schema if "int" in str(each.type) and target is not aten.select.int]
    if any(isinstance(each, Value) for each in pytree.tree_leaves(settings)):
        raise Untranslatable(f"takes a size or a position from the data, and voxc needs fixed ones; {_REMEDY}")
    if complex_numbers.takes_part(writer.result, arguments):
        return complex_numbers.translate(writer, target, arguments)
    function, dtypes = TRANSLATIONS[target]
    if dtypes != "kept":
        dtype = pytree.tree_leaves(writer.result)[0].dtype
        dtype = torch.float32 if dtypes == "widened" and dtype == torch.float16 else dtype
        arguments = pytree.tree_map_only(Value, lambda value: value.to(dtype), arguments)
    first, *others = arguments
    return function(writer, arguments[first], **{name: arguments[name] for name in others})


def _model(writer: Writer, inputs: Sequence[Value], outputs: Sequence[Value], keeps_inputs: bool) -> onnx.ModelProto:
    """Without what no output needs, such as the indices of a max pooling."""
    read, nodes = {value.name for value in outputs}, []
    for node in reversed(writer.nodes):
        if read.intersection(node.output):
            read.update(node.input)
            nodes.append(node)
    sources, results = (
        [helper.make_tensor_value_info(value.name, element_type(value.dtype), value.shape) for value in values]
        for values in ([each for each in inputs if keeps_inputs or each.name in read], outputs)
    )
    graph = helper.make_graph(nodes[::-1], "forward", sources, results)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    model.graph.initializer.extend(initializer(name, each) for name, each in writer.constants.items() if name in read)
    return model
