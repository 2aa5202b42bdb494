"""Kernels and knobs as JSON. The names and defaults here are the file's format, whatever the classes call them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..ir.kernel import Applied, Copy, Kernel, Moments, Phases
from ..ir.operators import Convolution, Elementwise, InstanceNorm, Pooling, WeightGradient
from ..ir.view import View

_REQUIRED = object()


@dataclass(frozen=True)
class _Form:
    kind: Callable[..., Any]
    keys: Mapping[str, Any]  # with the default that a missing one has, so that a new key orphans no record
    attributes: Mapping[str, str] = field(default_factory=dict)  # where the class has another name for a key


def _required(keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys.split(), _REQUIRED)


_WINDOW = _required("batch channels volume kernel")
_WINDOW |= {"stride": (1, 1, 1), "dilation": (1, 1, 1), "before": (0, 0, 0), "after": (0, 0, 0)}
_KERNEL = _required("operator source result") | {"weights": None, "prologue": (), "epilogue": (), "norm": None}
_KERNEL |= {"phases": (Phases(1, 0, 1, 0, 1),) * 3, "gradient": None, "constant_weights": True, "blind_filter": False}
_FORMS = {
    "Kernel": _Form(Kernel, _KERNEL),
    "View": _Form(View, _required("shape strides dtype")),
    "Convolution": _Form(Convolution, _WINDOW | {"filters": _REQUIRED, "groups": 1}),
    "WeightGradient": _Form(WeightGradient, _required("convolution")),
    "Pooling": _Form(Pooling, _WINDOW | {"kind": _REQUIRED, "ceil_mode": False, "count_padding": False}),
    "InstanceNorm": _Form(InstanceNorm, {"epsilon": _REQUIRED, "groups": None}),
    "Phases": _Form(Phases, {"count": 1, "start": 0, "step": 1, "first_tap": 0, "tap_step": 1}),
    "Applied": _Form(Applied, {"operator": _REQUIRED, "operand": None}),
    "Elementwise": _Form(Elementwise, {"function": _REQUIRED, "constants": ()}),
}
_NAMES = {form.kind: name for name, form in _FORMS.items()}


def encode(value: Any) -> Any:
    if name := _NAMES.get(type(value)):
        form = _FORMS[name]
        own = {key: getattr(value, form.attributes.get(key, key)) for key in form.keys}
        return {"type": name, **{key: encode(item) for key, item in own.items() if item != form.keys[key]}}
    if isinstance(value, Copy | Moments):
        return None
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such numbers
        return {"type": "float", "value": str(value)}
    return value.item() if hasattr(value, "item") else value


def decode(value: Any) -> Any:
    """Raises on a type or a key that this version lacks."""
    if isinstance(value, list):
        return tuple(map(decode, value))
    if not isinstance(value, dict):
        return value
    if value["type"] == "float":
        return float(value["value"])
    form = _FORMS[value["type"]]
    own = {**form.keys, **{key: decode(item) for key, item in value.items() if key != "type"}}
    if len(own) > len(form.keys) or any(item is _REQUIRED for item in own.values()):
        raise ValueError("its keys are not those of its type")
    if form.kind is Kernel and own["operator"] is None:
        own["operator"] = Copy() if own["result"] else Moments()
    return form.kind(**{form.attributes.get(key, key): item for key, item in own.items()})
