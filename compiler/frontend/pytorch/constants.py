"""Settles what the weights alone decide in a program: a sort of them, the size that a mask picks, a branch."""

import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from ...ir.limits import check_shape
from . import private
from .writer import FOLDED, TRANSLATIONS

aten = torch.ops.aten


def is_static(example: Any) -> bool:
    tensors = [each for each in private.pytree.tree_leaves(example) if isinstance(each, Tensor)]
    return all(isinstance(size, int) for tensor in tensors for size in tensor.shape)


def settle(
    module: fx.GraphModule, weights: Mapping[fx.Node, Tensor], needed: Collection[fx.Node]
) -> dict[fx.Node, Any]:
    """Fixes the sizes that it can, and gives the values of the constant nodes that have no translation."""
    unused, fixed, settled = set(module.graph.nodes).difference(needed), set(weights), dict[fx.Node, Any]()

    @functools.cache
    def value(node: Any) -> Any:
        if node in weights:
            return weights[node].detach()
        if node not in fixed:  # only its shape counts
            return private.pytree.tree_map_only(Tensor, _zeros_like, node.meta["val"])
        return called(node)

    def called(node: Any) -> Any:
        if isinstance(example := node.meta.get("val"), Tensor) and is_static(example):
            check_shape(example.shape, f"the result of {node.name!r}")
        return node.target(*fx.map_arg(node.args, value), **fx.map_arg(node.kwargs, value))

    node: Any
    for node in module.graph.nodes:
        if node in unused or node.op != "call_function":
            continue
        sources = [each for each in node.all_input_nodes if each not in fixed]
        is_size = node.target is aten.sym_size.int and is_static(node.args[0].meta["val"])
        if node.target is torch.ops.higher_order.cond and node.args[0] in fixed:
            _inline(module, node, getattr(module, node.args[1 if value(node.args[0]) else 2].target))
        elif is_size or not (sources or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())):
            fixed.add(node)
            is_index = any(node in _indices(user) for user in node.users)
            is_translated = node.target in TRANSLATIONS and node.target not in FOLDED
            if is_index or not is_translated or not _is_sized_tensor(node.meta.get("val")):
                settled[node] = node.meta["val"] = value(node)
        elif not is_static(node.meta.get("val")) and _has_fixed_size(node, sources):
            node.meta["val"] = called(node)
    return settled


def _zeros_like(example: Tensor) -> Tensor:
    return torch.zeros(example.shape, dtype=example.dtype, device="cpu")


def _is_sized_tensor(example: Any) -> bool:
    return isinstance(example, Tensor | list | tuple) and is_static(example)


def _indices(node: fx.Node) -> Any:
    return node.args[1] if node.target in (aten.index.Tensor, aten.index_put.default) else ()


def _has_fixed_size(node: fx.Node, sources: list[fx.Node]) -> bool:
    """No number or mask that comes from the data may decide it."""
    return (
        (node.target in TRANSLATIONS or node.target is operator.getitem)
        and all(_is_sized_tensor(each.meta.get("val")) for each in sources)
        and not any(each.meta["val"].dtype in (torch.bool, torch.uint8) for each in sources if each in _indices(node))
    )


def _inline(module: fx.GraphModule, node: Any, branch: fx.GraphModule) -> None:
    operands = dict(zip(branch.graph.find_nodes(op="placeholder"), node.args[3]))
    with module.graph.inserting_before(node.next):
        results: Any = module.graph.graph_copy(branch.graph, operands)
    for part in list(node.users):
        part.replace_all_uses_with(results[part.args[1]])
        module.graph.erase_node(part)
