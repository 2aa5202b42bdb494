"""Walks over an ONNX model: its graphs and tensors, the order of its nodes, and which of them its outputs need."""

import heapq
from collections import defaultdict
from collections.abc import Iterator

import onnx

from voxc_runtime import VoxcError

STANDARD_DOMAINS = ("", "ai.onnx")


def node_name(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def node_label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node '{node_name(node)}'"


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph, and the branches and loop bodies inside it."""
    yield graph
    for node in graph.node:
        for inner in _graphs_of(node):
            yield from all_graphs(inner)


def standard_opset(model: onnx.ModelProto) -> int:
    return next((int(entry.version) for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), 0)


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in all_graphs(model.graph):
        yield from graph.initializer
        yield from (attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t"))


def in_order(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, or a copy in which each node comes after those that it reads. Tools append their casts at the end."""
    if all(_order(graph) == list(range(len(graph.node))) for graph in all_graphs(model.graph)):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for graph in all_graphs(copy.graph):
        nodes = [graph.node[number] for number in _order(graph)]
        del graph.node[:]
        graph.node.extend(nodes)
    return copy


def needed_names(graph: onnx.GraphProto) -> set[str]:
    """Of the values on which the outputs depend, in a graph that is in order and in those inside it."""
    needed = {value.name for value in graph.output}
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(filter(None, node.input), *map(needed_names, _graphs_of(node)))
    return needed


def _graphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _reads(node: onnx.NodeProto) -> set[str]:
    """Its inputs, and what its branches take from around it."""
    names = set(node.input)
    for graph in _graphs_of(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(*(inner.output for inner in graph.node))
        names |= {value.name for value in graph.output}.union(*map(_reads, graph.node)) - own
    return names


def _order(graph: onnx.GraphProto) -> list[int]:
    """As close to the file's as may be, since that decides how much memory a run takes."""
    producers: dict[str, int] = {}
    for number, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if producers.setdefault(name, number) != number:
                raise VoxcError(f"{node_label(node)} gives '{name}', as an earlier node does; export the model again")
    waits = [{producers[name] for name in _reads(node) if name in producers} for node in graph.node]
    readers = defaultdict(list)
    for number, sources in enumerate(waits):
        for source in sources:
            readers[source].append(number)
    order, ready = [], [number for number, sources in enumerate(waits) if not sources]
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            waits[reader].remove(order[-1])
            if not waits[reader]:
                heapq.heappush(ready, reader)
    if len(order) == len(waits):
        return order
    seen, number = set(), next(number for number, sources in enumerate(waits) if sources)
    while number not in seen:
        seen.add(number)
        number = min(waits[number])
    raise VoxcError(
        f"{node_label(graph.node[number])} depends on its own result through a cycle; export the model again"
    )
