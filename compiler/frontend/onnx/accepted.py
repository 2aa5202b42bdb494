"""The operators and operator sets that voxc takes, and the converter of each operator that has its own."""

import onnx
from tvm.relax.frontend.onnx import onnx_frontend

from .converters import (
    attention,
    elementwise,
    generated,
    indexing,
    linear,
    normalization,
    pointwise,
    quantization,
    recurrent,
    reductions,
    reshaping,
    resize,
    sampling,
    sequences,
    windows,
)
from .graph import STANDARD_DOMAINS, all_graphs, node_label, node_name
from .refusals import Limitation, Unsupported

_OLDEST_OPSET = 7  # the first with NumPy's broadcasting
_NEWEST_OPSET = 29  # that the converters were written against
CONVERTERS = {
    operator: converter
    for group in (
        *(windows, elementwise, pointwise, normalization, resize, sampling, attention, recurrent),
        *(indexing, reshaping, reductions, linear, quantization, sequences, generated),
    )
    for operator, converter in group.CONVERTERS.items()
}
_STOCK = {name for name in onnx_frontend._get_convert_map() if onnx.defs.has(name)}  # it also has some of Microsoft's
OPERATORS = frozenset({*_STOCK, *CONVERTERS, "If"})
# ONNX Runtime's quantiser writes these for 16 bits before operator set 21. They mean the same as the standard ones.
_ALIASES = {("com.microsoft", "QuantizeLinear"), ("com.microsoft", "DequantizeLinear")}


def check_operators(graph: onnx.GraphProto, opset: int, needed: set[str]) -> None:
    unsupported: dict[str, str] = {}
    for node in (node for inner in all_graphs(graph) for node in inner.node if needed.intersection(node.output)):
        if node.domain not in STANDARD_DOMAINS and (node.domain, node.op_type) not in _ALIASES:
            unsupported.setdefault(f"{node.domain}.{node.op_type}", node_name(node))
        elif node.op_type not in OPERATORS:
            unsupported.setdefault(node.op_type, node_name(node))
        elif opset > _NEWEST_OPSET and not _is_unchanged(node.op_type, opset):
            raise Unsupported(
                f"{node_label(node)} may have another meaning in operator set {opset}, and the newest "
                f"supported is {_NEWEST_OPSET}; export it for an earlier one",
                Limitation.OPERATOR_SET,
            )
    if unsupported:
        listed = ", ".join(f"{operator} (node '{name}')" for operator, name in sorted(unsupported.items()))
        raise Unsupported(
            f"the model uses unsupported operators: {listed}; replace them, and export it again",
            Limitation.OPERATOR,
        )
    if opset < _OLDEST_OPSET:
        raise Unsupported(
            f"the model uses ONNX operator set {opset}, and the oldest supported is {_OLDEST_OPSET}; "
            "export it again, or upgrade it with onnx.version_converter",
            Limitation.OPERATOR_SET,
        )


def _is_unchanged(operator: str, opset: int) -> bool:
    """Since the newest operator set that voxc knows, as far as the installed onnx can tell."""
    return (
        opset <= onnx.defs.onnx_opset_version() and onnx.defs.get_schema(operator, opset).since_version <= _NEWEST_OPSET
    )
