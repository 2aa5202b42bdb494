"""Rewrites each operator that has no template of its own into those that have, or into a generic function."""

import functools
import hashlib
from collections.abc import Container
from typing import Any

import tvm

from ..codegen.formulas import is_product, read_formulas
from ..ir.formulas import Formula, Linear
from ..ir.graph import Generic, Node, Operator, Tensor
from ..ir.kernel import arithmetic_dtype
from ..ir.operators import Convolution, Norm, Permute, Shape, Statistics
from ..ir.scalar import Elementwise
from ..ir.sizes import is_open, typical
from ..ir.text import describe
from ..te_ops import sampling  # noqa: F401
from ..te_ops.formulas import as_function, formula
from ..te_ops.norm import plain  # noqa: F401
from ..te_ops.pooling import adaptive, sliding, unpooling  # noqa: F401
from .rewriter import Rewriter, Rule
from .rules import fewer_views

# From here on a convolution's register tiles pay. Weights that vary are packed on each call, and need more rows.
_CONSTANT_ROWS, _VARYING_ROWS, _FEATURES = 16, 64, 16
_STEPS = Elementwise.chain([Elementwise.of(function) for function in ("subtract", "multiply", "add")])
_NORMALISE = Elementwise(_STEPS.inputs, _STEPS.steps, ("normalise",))


def generic(name: str, function: Any) -> Generic:
    digest = hashlib.sha256(tvm.ir.save_json(function).encode()).hexdigest()
    if (formulas := read_formulas(function)) is None:
        return Generic(name, function, digest, "opaque")
    if any(map(is_product, formulas)):
        return Generic(name, function, digest, "product")
    return Generic(name, function, digest, "reduction" if formulas[-1].reducer else "map")


def as_generic(node: Node) -> Generic:
    if isinstance(node.operator, Generic):
        return node.operator
    tensors = [(tensor.shape, tensor.dtype) for tensor in (*node.outputs, *node.inputs)]
    return _from_formula(describe(node.operator), node.operator, *tensors)


@functools.lru_cache(maxsize=1024)
def _from_formula(name: str, operator: Operator, result: tuple[Shape, str], *inputs: tuple[Shape, str]) -> Generic:
    return generic(name, as_function(functools.partial(formula, operator), result, inputs))


def linear_as_convolution(graph: Rewriter, node: Node) -> Tensor | None:
    """Rows of features are a channels-last line."""
    if not isinstance(node.operator, Linear):
        return None
    (rows, features), terms, dtype = node.outputs[0].shape, node.inputs[0].shape[1], node.outputs[0].dtype
    enough = _VARYING_ROWS if node.inputs[1].data is None else _CONSTANT_ROWS
    if is_open((features, terms)) or typical(rows) < enough or features < _FEATURES or not terms:
        return None
    cast, swap = Elementwise.of("cast", [dtype]), Permute((0, 2, 1))
    x, weights, *bias = (own if own.dtype == dtype else graph.emit(cast, [own], dtype=dtype) for own in node.inputs)
    line = graph.emit(swap, [graph.reshape(x, (1, rows, terms))], (1, terms, rows))
    layer = Convolution(batch=1, channels=terms, filters=features, volume=(1, 1, rows), kernel=(1, 1, 1))
    line = graph.emit(layer, [line, graph.reshape(weights, (features, terms, 1))], (1, features, rows))
    if bias:
        line = graph.apply("add", line, graph.reshape(bias[0], (1, features, 1)))
    return graph.reshape(graph.emit(swap, [line], (1, rows, features)), (rows, features))


def norm_in_two(graph: Rewriter, node: Node) -> Tensor | None:
    """Its statistics may then join the kernel before it, and its arithmetic the kernel after."""
    if not isinstance(norm := node.operator, Norm) or norm.over_batch:
        return None
    x, dtypes = node.inputs[0], {tensor.dtype for tensor in (*node.inputs, *node.outputs)}
    if not 3 <= len(x.shape) <= 5 or is_open(x.shape[1]) or len(dtypes) > 1 or "float" not in x.dtype:
        return None
    terms = [Tensor((*x.shape[:2], *[1] * len(x.shape[2:])), arithmetic_dtype(x.dtype)) for _ in range(3)]
    return graph.emit(_NORMALISE, [x, *graph.add(Node(Statistics(norm), node.inputs, terms, node.name))])


def formula_as_function(kept: Container[type], graph: Rewriter, node: Node) -> Tensor | None:
    if not isinstance(node.operator, Formula | Norm) or type(node.operator) in kept:
        return None
    return graph.emit(as_generic(node), node.inputs, node.outputs[0].shape, node.outputs[0].dtype)


def expansions(kept: Container[type] = ()) -> list[Rule]:
    """`kept` has the formulas that the back end has a kernel for."""
    return [fewer_views, linear_as_convolution, norm_in_two, functools.partial(formula_as_function, kept)]
