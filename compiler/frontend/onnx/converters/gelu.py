"""Recognises GELU where an exporter has taken it apart, as all do before operator set 20."""

import math

from ..conversion import Emitter, Value, array_of, dtype_of, fits_template, is_constant, shape_of

# Exporters round these constants to the tensor's type. No template has GELU in float64.
_TOLERANCES = {"float16": 1e-3, "float32": 2e-7}


def gelu_argument(emitter: Emitter, a: Value, b: Value) -> Value:
    """The x for which `a * b` is `x * 0.5 * (erf(x / sqrt(2)) + 1)`, in any order, or else None."""
    for single, product in ((a, b), (b, a)):
        factors = [single, *emitter.inputs_of(product, "Mul")]
        others = [factor for factor in factors if not _is_number(factor, 0.5)]
        if len(factors) != 3 or len(others) != 2:
            continue
        for x, gate in (others, others[::-1]):
            for scaled in emitter.inputs_of(_beside(emitter.inputs_of(gate, "Add"), 1), "Erf"):
                quotient = emitter.inputs_of(scaled, "Div")
                divided = quotient[0] if quotient and _is_number(quotient[1], math.sqrt(2)) else None
                multiplied = _beside(emitter.inputs_of(scaled, "Mul"), math.sqrt(0.5))
                if (x.same_as(divided) or x.same_as(multiplied)) and fits_template(x):
                    return x
    return None


def _beside(pair: list[Value], number: float) -> Value:
    """The other of two values, if one is this number."""
    return next((other for own, other in zip(pair, pair[::-1]) if _is_number(own, number)), None)


def _is_number(value: Value, number: float) -> bool:
    if not is_constant(value) or math.prod(shape_of(value)) != 1 or dtype_of(value) not in _TOLERANCES:
        return False
    return math.isclose(array_of(value).item(), number, rel_tol=_TOLERANCES[dtype_of(value)])
