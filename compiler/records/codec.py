"""Kernels and knobs as JSON. The types, keys and defaults here are the file's format, and never change."""

import math
from collections import namedtuple
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..ir.formulas import GridSample
from ..ir.kernel import Applied, Copy, Kernel, Moments, Phases
from ..ir.layers import Attention, LayerKernel, MatMul, RowNorm, Softmax
from ..ir.operators import Convolution, Norm, Pooling, WeightGradient
from ..ir.precision import Precision
from ..ir.scalar import BINARY, Elementwise, Step
from ..ir.view import View

_REQUIRED = object()


@dataclass(frozen=True)
class _Form:
    kind: Callable[..., Any]
    keys: Mapping[str, Any]  # with the default that a missing one has, so that a new key orphans no record


# A prologue or an epilogue is stored as a list of links if it is a chain, and otherwise as an expression.
_Function = namedtuple("_Function", "function constants")
_Link = namedtuple("_Link", "operator operand")
_Expression = namedtuple("_Expression", "steps operands")


def _stored(applied: Applied) -> Any:
    functions = [_Function(step.function, step.constants) for step in applied.expression.steps]
    operands = iter(applied.operands)
    links = [_Link(own, next(operands, None) if own.function in BINARY else None) for own in functions]
    return links if _restored(links) == applied else _Expression(applied.expression.steps, applied.operands)


def _restored(stored: Any) -> Applied:
    if isinstance(stored, _Expression):
        return Applied(Elementwise(1 + len(stored.operands), stored.steps), stored.operands)
    expression = Elementwise.chain([Elementwise.of(*link.operator) for link in stored])
    return Applied(expression, tuple(link.operand for link in stored if link.operand))


def _required(keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys.split(), _REQUIRED)


_WINDOW = _required("batch channels volume kernel")
_WINDOW |= {"stride": (1, 1, 1), "dilation": (1, 1, 1), "before": (0, 0, 0), "after": (0, 0, 0)}
_KERNEL = _required("operator source result") | {
    "weights": None,
    "prologue": Applied(),
    "epilogue": Applied(),
    "norm": None,
}
_KERNEL |= {"phases": (Phases(1, 0, 1, 0, 1),) * 3, "gradient": None, "constant_weights": True, "blind_filter": False}
_KERNEL |= {"expansion": None, "precision": None, "affine_dtype": None, "pool": None}
_LAYER = _required("operator inputs") | {"epilogue": Applied(), "result": _REQUIRED, "precision": None}
_NORM = _required("epsilon") | {"groups": None, "over_batch": False, "running": False, "slope": None}
_FORMS = {
    "Kernel": _Form(Kernel, _KERNEL),
    "View": _Form(View, _required("shape strides dtype")),
    "Convolution": _Form(Convolution, _WINDOW | {"filters": _REQUIRED, "groups": 1, "padding_mode": "zeros"}),
    "WeightGradient": _Form(WeightGradient, _required("convolution")),
    "Pooling": _Form(Pooling, _WINDOW | {"kind": _REQUIRED, "ceil_mode": False, "count_padding": False}),
    "InstanceNorm": _Form(Norm, _NORM),
    "Phases": _Form(Phases, {"count": 1, "start": 0, "step": 1, "first_tap": 0, "tap_step": 1}),
    "Applied": _Form(_Link, {"operator": _REQUIRED, "operand": None}),
    "Elementwise": _Form(_Function, {"function": _REQUIRED, "constants": ()}),
    "Expression": _Form(_Expression, _required("steps operands")),
    "Step": _Form(Step, _required("function arguments") | {"constants": ()}),
    "LayerKernel": _Form(LayerKernel, _LAYER),
    "Precision": _Form(Precision, _required("operand") | {"accumulator": "float32", "parts": 1}),
    "Attention": _Form(Attention, _required("scale adjust batches") | {"zeroed": "none", "listed": ()}),
    "Scalars": _Form(Elementwise, _required("inputs steps")),
    "MatMul": _Form(MatMul, {}),
    "Softmax": _Form(Softmax, _required("axis")),
    "RowNorm": _Form(RowNorm, _required("axis epsilon is_centred")),
    "GridSample": _Form(GridSample, _required("is_nearest padding align_corners")),
}
_NAMES = {form.kind: name for name, form in _FORMS.items()}


def encode(value: Any) -> Any:
    if name := _NAMES.get(type(value)):
        form = _FORMS[name]
        own = {key: getattr(value, key) for key in form.keys}
        return {"type": name, **{key: encode(item) for key, item in own.items() if item != form.keys[key]}}
    if isinstance(value, Applied):
        return encode(_stored(value))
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
    own |= {key: _restored(own[key]) for key in ("prologue", "epilogue") if key in value}
    if form.kind is Kernel:
        own["operator"] = own["operator"] or (Copy() if own["result"] else Moments())
    return form.kind(**own)
