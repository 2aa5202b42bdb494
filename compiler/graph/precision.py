"""Applies the permission to compute in 16 bits. docs/precision.md has the rules and their reasons.

The choice is made while each generic function is still a node of its own. It is applied once they are joined, so it
changes no fusion and adds no pass: a kernel widens what it loads, and rounds what it stores.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ..ir.formulas import GridSample
from ..ir.graph import Fused, Generic, Graph, Node, Tensor, Viewing, Windowed
from ..ir.layers import Attention, Layer, MatMul, RowNorm, Softmax
from ..ir.operators import Concat, Convolution, Part, Pooling, Statistics, WeightGradient
from ..ir.precision import Precision
from ..ir.scalar import Composer, Elementwise, Step
from ..ir.sizes import typical
from ..ir.text import describe
from .meanings import called_functions, is_move, is_reducing, literals, reduces_last
from .retyping import retyped

_Product = Convolution | WeightGradient | MatMul | Attention
_IMAGE_CHANNELS = 8  # an input with fewer is a scan or a clip, and one with more holds features
_LARGE = 1e4  # the mildest mask in use; beside it, float16 keeps no fraction
_SMALLEST_WEIGHT = 2.0**-12  # float16 loses digits below 2^-14, so a layer's largest weight must be well above that
# The functions whose results outgrow float16, or which cancel later.
_WIDENING = {"exp", "pow", "log", "log1p", "rsqrt", "tan", "sinh", "cosh", "asin", "acos"}
_SATURATING = {"sigmoid", "tanh", "clip", "erf", "minimum"}  # they make a finite number of plus infinity
# x + (x - x) is x, but NaN for an infinity.
_FINITE = Elementwise(1, (Step("subtract", (0, 0)), Step("add", (0, 1))))
_SAMPLING = describe(GridSample(False, "zeros", False))


def with_precision(graph: Graph, dtype: str) -> tuple[Graph, set[Tensor]]:
    """The graph with the precision of each product, and the tensors that are to be stored as `dtype`."""
    unprocessed, raw = _from_inputs(graph)
    coordinates = _coordinates(graph)
    nodes, masked = [], set[Tensor]()  # the latter hold infinities that the model means
    for node in graph.nodes:
        is_exact = not (raw.isdisjoint(_factors(node)) and coordinates.isdisjoint(node.outputs))
        if isinstance(node.operator, _Product) and not is_exact and all(_fits(t, dtype) for t in _factors(node)):
            node = replace(node, precision=Precision(dtype))
        if math.inf in _magnitudes(node) or not masked.isdisjoint(_carried(node)):
            masked.update(node.outputs)
        is_exempt = node.outputs[0] in unprocessed or node.outputs[0] in masked
        if dtype == "float16" and node.outputs[0].dtype == "float32" and not is_exempt:
            node = _keeping_overflows(node)
        nodes.append(node)
    graph = replace(graph, nodes=nodes)
    return graph, _narrow_tensors(graph, raw | coordinates)


def stored_as(graph: Graph, narrow: Collection[Tensor], dtype: str) -> Graph:
    new = {tensor: Tensor(tensor.shape, dtype) for tensor in graph.producers if tensor in narrow}
    if not new and not any(node.precision for node in graph.nodes):
        return graph
    return replace(graph, nodes=[retyped(node, new) for node in graph.nodes], precision=dtype)


def _is_product(node: Node) -> bool:
    operator = node.operator
    return isinstance(operator, _Product) or (isinstance(operator, Generic) and operator.kind == "product")


def _factors(node: Node) -> list[Tensor]:
    return list(node.inputs[:3] if isinstance(node.operator, Attention) else node.inputs) if _is_product(node) else []


def _carried(node: Node) -> Sequence[Tensor]:
    """What its result is computed from, apart from the factors of a product."""
    return node.epilogue.operands if _is_product(node) else node.reads


def _steps(node: Node) -> tuple[Step, ...]:
    return node.operator.steps if isinstance(node.operator, Elementwise) else node.epilogue.expression.steps


def _magnitudes(node: Node) -> list[float]:
    """Those of the numbers in its formula, and the largest of each constant that it carries."""
    numbers = [float(step.constants[0]) for step in _steps(node) if step.function == "literal"]
    numbers += literals(node.operator) if isinstance(node.operator, Generic) else []
    constants = (tensor.data for tensor in _carried(node) if tensor.data is not None and "float" in tensor.dtype)
    return [*map(abs, numbers), *(float(np.abs(values).max(initial=0)) for values in constants)]


def _fits(factor: Tensor, dtype: str) -> bool:
    if factor.dtype != "float32" or factor.data is None or dtype != "float16":
        return factor.dtype == "float32"
    largest = max(factor.data.max(initial=0), -factor.data.min(initial=0))
    return bool(not largest or _SMALLEST_WEIGHT <= largest <= np.finfo(np.float16).max)


def _from_inputs(graph: Graph) -> tuple[set[Tensor], set[Tensor]]:
    """The tensors that no product has had a part in, and those that hold an image's intensities, at any scale."""

    def is_image(tensor: Tensor) -> bool:
        return len(tensor.shape) > 2 and typical(tensor.shape[1]) < _IMAGE_CHANNELS

    unprocessed, raw = set(graph.inputs.values()), set[Tensor]()
    for node in graph.nodes:
        if isinstance(node.operator, Windowed):
            raw.update(x for x in node.inputs[:1] if x in unprocessed and is_image(x))
        if not _is_product(node) and all(x in unprocessed or x.data is not None for x in node.reads):
            unprocessed.update(node.outputs)
    if any(isinstance(node.operator, Windowed) for node in graph.nodes):  # or else that axis may count heads
        raw.update(filter(is_image, graph.inputs.values()))
    for node in graph.nodes:
        if not _is_product(node) and not raw.isdisjoint(node.inputs):
            raw.update(node.outputs)
    return unprocessed, raw


def _coordinates(graph: Graph) -> set[Tensor]:
    """Those of sampling, and what they are computed from, as far back as the result of a product."""
    found = set()
    for node in reversed(graph.nodes):
        if describe(node.operator) == _SAMPLING:
            found.add(node.inputs[1])
        if not found.isdisjoint(node.outputs):
            found.update(_carried(node))
    return found


def _keeping_overflows(node: Node) -> Node:
    """An overflow must reach the outputs. Every function keeps a NaN, but a sigmoid would make 1 of an infinity."""

    def guarded(expression: Elementwise) -> Elementwise:
        if not any(step.function in _SATURATING for step in expression.steps):
            return expression
        composer, values = Composer(expression.inputs), list(range(expression.inputs))
        for step in expression.steps:
            arguments = [values[number] for number in step.arguments]
            if step.function in _SATURATING:
                arguments = [composer.add(_FINITE, [argument]) for argument in arguments]
            alone = Elementwise(len(arguments), (replace(step, arguments=tuple(range(len(arguments)))),))
            values.append(composer.add(alone, arguments))
        return replace(composer.finished(), words=expression.words)

    prologue, epilogue = (Fused(guarded(fused.expression), fused.operands) for fused in (node.prologue, node.epilogue))
    operator = guarded(node.operator) if isinstance(node.operator, Elementwise) else node.operator
    if isinstance(operator, Attention) and operator.zeroed == "nan":
        operator = replace(operator, zeroed="masked")
    return replace(node, operator=operator, prologue=prologue, epilogue=epilogue)


def _narrow_tensors(graph: Graph, exact: set[Tensor]) -> set[Tensor]:
    """Those that are as coarse as 16 bits already, or whose readers all round them. Views of one memory agree."""
    wide = {*exact, *graph.inputs.values(), *graph.outputs.values()}
    wide.update(tensor for node in graph.nodes for tensor in _needed_wide(node))
    allowed = {tensor for tensor in graph.producers if tensor.dtype == "float32" and tensor not in wide}
    narrow = _coarse_tensors(graph, exact) & allowed
    for node in reversed(graph.nodes):
        for tensor in allowed.intersection(node.outputs):
            if all(user and _rounds(user, tensor, narrow) for user in graph.users[tensor]):
                narrow.add(tensor)
    sharing = [tensors for node in graph.nodes if (tensors := _sharing_memory(graph, node))]
    while mixed := [tensors for tensors in sharing if set() < tensors & narrow < tensors]:
        narrow.difference_update(*mixed)
    return narrow


def _needed_wide(node: Node) -> list[Tensor]:
    operator = node.operator
    if isinstance(operator, Generic) and operator.kind != "opaque":
        return list(node.outputs) if reduces_last(operator) or len(node.outputs) > 1 else []
    if isinstance(operator, Statistics):
        return [*node.inputs[1:], *node.outputs]
    if isinstance(operator, Windowed | Viewing | Elementwise | Concat | Part | Layer):
        # With no precision, a product is only as accurate as its source's dtype.
        return [*(_factors(node) if not node.precision else ()), *node.outputs[: isinstance(operator, WeightGradient)]]
    return [*node.reads, *node.outputs]


def _coarse_tensors(graph: Graph, exact: set[Tensor]) -> set[Tensor]:
    """The results of products, and what is computed from those alone: what PyTorch's autocast has in 16 bits."""
    coarse: set[Tensor] = set()

    def is_fine(tensor: Tensor) -> bool:
        if tensor.data is not None:  # a bias goes with its layer, but a table of positions does not
            return "float" in tensor.dtype and sum(size != 1 for size in tensor.shape) > 1
        producer = graph.producers.get(tensor)
        if producer and isinstance(producer.operator, Statistics):
            return producer.operator.norm.groups is not None
        return "float" in tensor.dtype and tensor not in coarse

    for node in graph.nodes:
        carried = _carried(node)
        is_rounded = _is_product(node) or not coarse.isdisjoint(carried)
        if is_rounded and not any(map(is_fine, carried)) and not _widens(node) and not _adds_to_stream(graph, node):
            coarse.update(set(node.outputs) - exact)
    return coarse


def _widens(node: Node) -> bool:
    """Whether its result is a sum, a power, or has a mask of large numbers in it."""
    operator, functions = node.operator, {step.function for step in _steps(node)}
    if isinstance(operator, Generic):
        functions = called_functions(operator)
    sums = isinstance(operator, Softmax | RowNorm) or (isinstance(operator, Generic) and is_reducing(operator))
    squares = any(step.function == "multiply" and len(set(step.arguments)) == 1 for step in _steps(node))
    is_masked = max(_magnitudes(node), default=0) >= _LARGE
    return (sums and not _is_product(node)) or squares or is_masked or not functions.isdisjoint(_WIDENING)


def _adds_to_stream(graph: Graph, node: Node) -> bool:
    """Whether it is a linear layer that ends in a residual sum, as the blocks of a transformer or a ConvNeXt do.

    A stream grows with its depth, so its roundings would soon outweigh those of the blocks.
    """
    steps, shape = node.epilogue.expression.steps, node.outputs[0].shape
    if not isinstance(node.operator, Convolution) or max(node.operator.kernel) > 1 or not steps:
        return False
    added = (operand for number, operand in enumerate(node.epilogue.operands, 1) if number in steps[-1].arguments)
    return steps[-1].function == "add" and any(
        operand.shape == shape and _is_shared(graph, operand) for operand in added
    )


def _is_shared(graph: Graph, tensor: Tensor) -> bool:
    """A stream feeds its block too. Where a linear layer is itself the shortcut, what it adds has no other reader."""
    producer = graph.producers.get(tensor)
    is_view = producer and isinstance(producer.operator, Viewing)
    return len(graph.users[tensor]) > 1 or bool(producer and is_view and _is_shared(graph, producer.inputs[0]))


def _rounds(reader: Node, tensor: Tensor, narrow: set[Tensor]) -> bool:
    """Whether rounding the tensor costs this reader nothing, since it multiplies it or only passes it on."""
    operator = reader.operator
    if tensor in (*reader.prologue.operands, *reader.epilogue.operands):
        return False
    if _is_product(reader):
        return tensor in _factors(reader) and not reader.prologue.expression.steps
    moves = isinstance(operator, Viewing | Part | Concat | Pooling) or (
        isinstance(operator, Generic) and is_move(operator)
    )
    return moves and reader.outputs[0] in narrow


def _sharing_memory(graph: Graph, node: Node) -> set[Tensor]:
    """A concatenation copies a port or a constant in any case, and can round it on the way."""
    if isinstance(node.operator, Concat):
        parts = (part for part in node.inputs if part in graph.producers and None not in graph.users[part])
        return {*parts, *node.outputs}
    return {*node.inputs, *node.outputs} if isinstance(node.operator, Viewing | Part) else set()
