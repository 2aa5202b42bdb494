"""What the manifest says of a partition: where each operator runs, and why."""

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..ir.graph import Generic, Node
from ..ir.operators import Convolution, Elementwise, Pooling, Reshape, WeightGradient
from ..lower.steps import describe_window
from .library import Library
from .operators import Operator


def describe(operators: list[Operator], library: Library) -> dict[str, Any]:
    placement = [
        {
            "name": operator.nodes[0].name,
            "operator": " + ".join(map(_words, operator.nodes)),
            "device": "dpu" if operator.draft else "host",
            "multiplications": multiplications(operator.nodes[0]),
            "reason": None if operator.draft else operator.refusal,
        }
        for operator in operators
        if not isinstance(operator.nodes[0].operator, Reshape)
    ]
    counts = [(bool(operator.draft), multiplications(operator.nodes[0])) for operator in operators]
    share = sum(count for offloaded, count in counts if offloaded) / max(sum(count for _, count in counts), 1)
    return {"dpu_library": library.description, "offloaded_share": share, "placement": placement}


def multiplications(node: Node) -> int:
    """Those in sums of products, by the plain formula."""
    operator = node.operator
    if isinstance(operator, Convolution | WeightGradient):
        return (operator if isinstance(operator, Convolution) else operator.convolution).flops // 2
    blocks: list[Any] = []
    if isinstance(operator, Generic):
        tvm_ffi.structural_walk(operator.function.body, (s_tir.SBlock, lambda block: blocks.append(block)))
    return sum(math.prod(int(axis.dom.extent) for axis in own.iter_vars) for own in blocks if _sums_products(own))


def _sums_products(block: Any) -> bool:
    if block.init is None or not isinstance(block.body, tirx.BufferStore) or not isinstance(block.body.value, tirx.Add):
        return False
    term = block.body.value.b
    return isinstance(term, tirx.Mul) and all(
        isinstance(own, tvm.ir.TensorLoad | tirx.Cast) for own in (term.a, term.b)
    )


def _words(node: Node) -> str:
    operator = node.operator
    if isinstance(operator, Convolution | WeightGradient | Pooling):
        return describe_window(operator)
    if isinstance(operator, Elementwise | Generic):
        return operator.function if isinstance(operator, Elementwise) else operator.name
    return "copy" if operator is None else type(operator).__name__.lower().replace("norm", " norm")
