"""A graph in 16 bits, or on a GPU, as one that is traced on the CPU in float32, and compiled in its precision.

`torch.compile` has noted each value's dtype in the graph, also under autocast.
"""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from ..frontend.pytorch import private
from ..ir import graph as ir
from ..ir.scalar import Elementwise
from ._aliases import CPU
from ._calls import dtype_name

_HALVES = frozenset((torch.float16, torch.bfloat16))
_PRODUCT = re.compile(r"conv(olution|(_transpose)?\dd)|(bi)?linear|\w*(mm|mv|dot)|matmul|inner|einsum|\w*attention\w*")
_METHODS_ON_CPU = {"cuda": "cpu", "half": "float", "bfloat16": "float"}


def needs_widening(graph: fx.GraphModule) -> bool:
    """On the CPU: whether autocast is on for any of it, or it is given bfloat16s, which a trace cannot hold."""
    given = (tensor for node in graph.graph.find_nodes(op="placeholder") for tensor in examples_of(node))
    if torch.is_autocast_enabled("cpu") or any(tensor.dtype == torch.bfloat16 for tensor in given):
        return True
    entered = (node.args for node in nodes_of(graph) if node.target is private.enter_autocast)
    return any(device == "cpu" and is_on for device, _, is_on, *_ in entered)


def why_not_widened(graph: fx.GraphModule) -> str | None:
    if any(node.target == "view" and _changes_dtype(node) for node in nodes_of(graph)):
        return "it views 16-bit numbers as another dtype; do that outside the compiled function"
    return None


def precision_of(graph: fx.GraphModule) -> str:
    """Where the model keeps one product in float32, all stay so, since a precision is for a whole module."""
    calls = (node for node in nodes_of(graph) if node.op.startswith("call"))
    products = (node for node in calls if _PRODUCT.fullmatch(getattr(node.target, "__name__", str(node.target))))
    dtypes = {tensor.dtype for node in products for tensor in examples_of(node)[:1]}
    return dtype_name(dtypes.pop()) if len(dtypes) == 1 and dtypes <= _HALVES else "float32"


def result_dtypes(graph: fx.GraphModule) -> list[torch.dtype | None]:
    returned: Any = graph.graph.output_node().args[0]
    examples = (examples_of(node) if isinstance(node, fx.Node) else [] for node in returned)
    return [each[0].dtype if each else None for each in examples]


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _HALVES else dtype


def for_tracing(module: fx.GraphModule) -> fx.GraphModule:
    """With no autocast, with float32 for 16 bits, and on the CPU. What was a copy is still one."""
    traced = fx.GraphModule(module, copy.deepcopy(module.graph))
    for name, branch in list(traced.named_children()):
        if isinstance(branch, fx.GraphModule):
            setattr(traced, name, for_tracing(branch))
    node: Any
    for node, original in zip(list(traced.graph.nodes), module.graph.nodes, strict=True):
        node.args, node.kwargs = (fx.node.map_aggregate(each, _on_cpu) for each in (node.args, node.kwargs))
        if node.target in (private.enter_autocast, private.exit_autocast):
            node.target = _nothing
        if node.op == "call_method":
            if node.target == "cuda":
                node.args, node.kwargs = node.args[:1], {}
            node.target = _METHODS_ON_CPU.get(node.target, node.target)
        if _changes_dtype(original) and _is_new_tensor(original):
            with traced.graph.inserting_after(node):
                clone = traced.graph.call_method("clone")
            node.replace_all_uses_with(clone)
            clone.args = (node,)
    traced.recompile()
    return traced


def with_port_dtypes(graph: ir.Graph, inputs: Sequence[torch.dtype], outputs: Sequence[torch.dtype]) -> ir.Graph:
    """Where the caller's tensors have 16 bits, the kernels convert them as they load and store."""

    def ports(wide: Mapping[str, ir.Tensor], dtypes: Sequence[torch.dtype]) -> dict[str, ir.Tensor]:
        pairs = zip(wide.items(), dtypes, strict=True)
        return {name: ir.Tensor(x.shape, dtype_name(dtype)) if dtype in _HALVES else x for (name, x), dtype in pairs}

    def casts(sources: Mapping[str, ir.Tensor], results: Mapping[str, ir.Tensor]) -> list[ir.Node]:
        pairs = ((name, sources[name], y) for name, y in results.items())
        return [ir.Node(Elementwise.of("cast", [y.dtype]), [x], [y], name) for name, x, y in pairs if x is not y]

    given, wanted = ports(graph.inputs, inputs), ports(graph.outputs, outputs)
    nodes = [*casts(given, graph.inputs), *graph.nodes, *casts(graph.outputs, wanted)]
    return replace(graph, inputs=given, outputs=wanted, nodes=nodes)


def nodes_of(module: fx.GraphModule) -> Iterator[fx.Node]:
    return (node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes)


def examples_of(node: fx.Node) -> list[Tensor]:
    return [each for each in private.pytree.tree_leaves(node.meta.get("example_value")) if isinstance(each, Tensor)]


def _is_new_tensor(call: fx.Node) -> bool:
    result, operands = (
        call.meta.get("example_value"),
        (each for node in call.all_input_nodes for each in examples_of(node)),
    )
    return isinstance(result, Tensor) and private.storage_key(result) not in map(private.storage_key, operands)


def _changes_dtype(call: fx.Node) -> bool:
    """Of its first operand, from 16 bits or to them."""
    dtypes = {tensor.dtype for node in (call, *call.all_input_nodes[:1]) for tensor in examples_of(node)}
    return len(dtypes) > 1 and not dtypes.isdisjoint(_HALVES)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return widened(value)
    names_gpu = isinstance(value, str) and re.fullmatch(r"cuda(:\d+)?", value)
    return CPU if names_gpu or isinstance(value, torch.device) else value


def _nothing(*_: Any) -> None:
    pass
