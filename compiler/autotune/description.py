"""Kernels as JSON. A field at its default is left out, so that adding a field orphans no record."""

import dataclasses
import math
from typing import Any

from ..te_ops import kernel as kernels
from ..te_ops import operators, view
from ..te_ops.kernel import Kernel
from ..te_ops.view import View

_TYPES = {
    name: kind
    for module in (kernels, operators, view)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind)
}


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        own = {field: getattr(value, field.name) for field in dataclasses.fields(value)}
        changed = {field.name: encode(item) for field, item in own.items() if item != field.default}
        return {"type": type(value).__name__, **changed}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such numbers
        return {"type": "float", "value": str(value)}
    return value.item() if hasattr(value, "item") else value


def decode(value: Any) -> Any:
    """Raises on a type or a field that this version lacks."""
    if isinstance(value, list):
        return tuple(map(decode, value))
    if not isinstance(value, dict):
        return value
    fields = {name: decode(item) for name, item in value.items() if name != "type"}
    return float(fields["value"]) if value["type"] == "float" else _TYPES[value["type"]](**fields)


def views(kernel: Kernel) -> dict[str, View]:
    """Those of the operator itself, by field."""
    return {name: value for name, value in vars(kernel).items() if isinstance(value, View)}


def bare(kernel: Kernel) -> Kernel:
    """The operator with nothing fused around it, on whole tensors in the same layouts."""
    whole: dict[str, Any] = {
        name: (View.channels_last if own.is_channels_last else View.planar)(own.shape, own.dtype)
        for name, own in views(kernel).items()
    }
    return dataclasses.replace(kernel, prologue=(), epilogue=(), norm=None, blind_filter=False, **whole)
