"""The functions that a scalar expression is made of, and its value.

TVM's own exponentials call libm for each lane, its extremes may drop a NaN, and its simplifier takes floats for real
numbers. These stand in for them, in templates and in TVM's own formulas alike.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import tirx

from ..ir.kernel import arithmetic_dtype
from ..ir.scalar import Elementwise, Step
from .functions import (
    clip,
    dtype_of,
    erf,
    exp,
    expm1,
    is_float,
    let,
    like,
    logistic_divisor,
    maximum,
    minimum,
    narrow,
    normal_distribution,
    sigmoid,
    tanh,
    widen,
)
from .stages import Expr


def _gelu_tanh(x: Expr, coarse: bool = False) -> Expr:
    gain = math.sqrt(8 / math.pi)
    return x / logistic_divisor(x * (x * x * like(x, 0.044715 * gain) + like(x, gain)), coarse=coarse)


def _leaky(x: Expr, slope: Expr) -> Expr:
    return tirx.Select(x < like(x, 0), x * slope, x)


def _leaky_relu(x: Expr, slope: float) -> Expr:
    if 0 < slope < 1:  # one maximum, rather than a comparison and a blend
        return let(x * like(x, slope), lambda scaled: tirx.Select(x > scaled, x, scaled))
    if slope == 0:  # named, or TVM would take 0 * x to be 0 even for an infinity
        return let(like(x, 0), lambda zero: _leaky(x, zero))
    return _leaky(x, like(x, slope))


def _log1p(x: Expr) -> Expr:
    """For finite x. The quotient undoes the rounding of 1 + x."""

    def corrected(x: Expr, rounded: Expr) -> Expr:
        one = like(x, 1)
        return tirx.Select(tirx.EQ(rounded, one), x, tirx.log(rounded) * (x / (rounded - one)))

    return let(x, lambda x: let(x + like(x, 1), lambda rounded: corrected(x, rounded)))


def _from_libm(name: str, x: Expr) -> Expr:
    wide, symbol = ("float64", name) if dtype_of(x) == "float64" else ("float32", f"{name}f")
    return tirx.call_pure_extern(wide, symbol, x.astype(wide)).astype(dtype_of(x))


def _compare(comparison: Any, a: Expr, b: Expr) -> Expr:
    """Named, or x == x would become true, and not x < y would become x >= y, which are false for a NaN."""
    return let(a, lambda a: let(comparison(a, b).astype("int32"), lambda holds: tirx.NE(holds, like(holds, 0))))


def _difference(a: Expr, b: Expr) -> Expr:
    """Named, or x - x would become 0, and (x + y) - y would become x."""
    return let(a, lambda a: let(tirx.Sub(a, b), lambda result: result))


_COMPARISONS = {"==": tirx.EQ, "!=": tirx.NE, "<": tirx.LT, "<=": tirx.LE, ">": tirx.GT, ">=": tirx.GE}
# What TVM has a node for, and the intrinsics whose result is of their arguments' type.
NODES = {"add": tirx.Add, "subtract": tirx.Sub, "multiply": tirx.Mul, "divide": tirx.Div, **_COMPARISONS}
NODES |= {"maximum": tirx.Max, "minimum": tirx.Min, "and": tirx.And, "or": tirx.Or, "not": tirx.Not}
NODES |= {"select": tirx.Select, "remainder": tirx.Mod}
_INTRINSICS = """acos acosh asin asinh atan atanh ceil cos cosh erf exp floor isnan log log1p nearbyint round rsqrt
    sigmoid sin sinh sqrt tan tanh trunc"""
CALLS = {name: getattr(tirx, name) for name in _INTRINSICS.split()} | {"fabs": tirx.abs, "pow": tirx.power}

# On floats, these take the place of the above.
OWN: dict[str, Callable[..., Expr]] = {
    **{"exp": exp, "tanh": tanh, "sigmoid": sigmoid, "erf": erf, "log1p": _log1p},
    **{"maximum": maximum, "minimum": minimum, "subtract": _difference, "rsqrt": lambda x: like(x, 1) / tirx.sqrt(x)},
    **{name: functools.partial(_compare, comparison) for name, comparison in _COMPARISONS.items()},
    # For these TVM has no code, or formulas that lose their digits near 0.
    **{name: functools.partial(_from_libm, name) for name in ("sinh", "cosh", "tan", "asin", "acos", "atanh")},
}

_ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "prelu": _leaky,
    "relu": lambda x: clip(x, 0, math.inf),
    "leaky_relu": _leaky_relu,
    "elu": lambda x, alpha: tirx.Select(x < like(x, 0), expm1(x) * like(x, alpha), x),
    "silu": lambda x: x / logistic_divisor(x),
    "gelu": lambda x: x * normal_distribution(x),
    "gelu_tanh": _gelu_tanh,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "clip": clip,
}
_COARSE_ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    **_ACTIVATIONS,
    "silu": lambda x: x / logistic_divisor(x, coarse=True),
    "gelu": lambda x: x * normal_distribution(x, coarse=True),
    "gelu_tanh": functools.partial(_gelu_tanh, coarse=True),
    "sigmoid": lambda x: like(x, 1) / logistic_divisor(x, coarse=True),
}


def evaluate(expression: Elementwise, inputs: Sequence[Expr], stored: str | None = None) -> Expr:
    """The inputs come ready for arithmetic. `stored` is the dtype that the value is rounded to, if that is known."""
    activations = _COARSE_ACTIVATIONS if stored == "bfloat16" else _ACTIVATIONS
    uses = Counter(number for step in expression.steps for number in step.arguments)

    def with_value(values: list[Expr], new: list[Expr]) -> Expr:
        if new and uses[len(values)] > 1:
            return let(new[0], lambda name: with_value([*values, name], new[1:]))
        if new:
            return with_value([*values, new[0]], new[1:])
        steps = expression.steps[len(values) - expression.inputs :]
        return with_value(values, [_take(steps[0], values, expression.inputs, activations)]) if steps else values[-1]

    return with_value([], list(inputs))


def _take(step: Step, values: Sequence[Expr], inputs: int, activations: Mapping[str, Callable[..., Expr]]) -> Expr:
    function, arguments = step.function, [values[number] for number in step.arguments]
    if function == "literal":
        text, dtype = map(str, step.constants)
        return tirx.const(float(text) if "float" in dtype else bool(float(text)), arithmetic_dtype(dtype))
    x, *others = arguments
    if function == "cast":
        return widen(narrow(x, dtype := str(step.constants[0])), dtype)
    if function in activations:
        # On integers as C does: in double, then truncated.
        wide = x if is_float(x) or function in ("relu", "prelu") else x.astype("float64")
        return let(wide, lambda x: activations[function](x, *others, *step.constants)).astype(dtype_of(x))
    # Nothing cancels between two inputs, and a difference that has no name can fuse with what follows.
    is_plain = function == "subtract" and len({number for number in step.arguments if number < inputs}) == 2
    if function in OWN and is_float(x) and not is_plain:
        return OWN[function](*arguments)
    return (NODES | CALLS)[function](*arguments)
