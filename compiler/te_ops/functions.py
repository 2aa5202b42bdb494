"""Scalar functions as plain arithmetic, so that they stay in vectors. Each one keeps a NaN.

A `coarse` form is for a result that is rounded to bfloat16, which errs by up to 4e-3 of its value.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from ..ir.kernel import arithmetic_dtype
from .stages import NAMED, ROUNDED, Expr

# Terms of e^r - 1 that reach the type's rounding error for |r| <= ln(2) / 2.
_TAYLOR_TERMS = {"float32": 6, "float64": 12}
# The nearest float32 is very close to ln(2). A float64 needs two parts.
_LN2_PARTS = {"float32": (math.log(2),), "float64": (0.693145751953125, 1.42860682030941723212e-6)}
# Minimax fits. 2^x for |x| <= 1/2, to 1e-7 of its value.
_EXP2 = (1, 0.6931470037, 0.2402224243, 0.05550733954, 0.00967151206, 0.001326470636)
_COARSE_EXP2 = (1, 0.69328296, 0.24221146, 0.05500913)  # to 1e-4
_ROUGH_EXP2 = (1, 0.70294623, 0.23986698)  # to 2e-3
# The normal distribution's tail past t is ((1 - t / end) * polynomial(t))^4 / 2, to 2.3e-7 / max(t, 1).
_TAIL_END = 5.75
_TAIL_ROOT = [1, -0.02556045973, -0.06411575229, -0.005688412068, 0.003607597056, 5.32043746e-4, -2.545539865e-4]
_TAIL_ROOT += [2.194690247e-5]
_COARSE_TAIL_END = 4.75  # to 4.3e-4 of the tail, or 1.3e-5
_COARSE_TAIL_ROOT = [1, 0.01222181, -0.061185304, -0.003157589, 0.002705397]
_BFLOAT16_NAN = 0x7FC0


def dtype_of(x: Expr) -> str:
    return str(x.ty.dtype)


def storage_dtype(dtype: str) -> str:
    """The dtype of a buffer in a tensor expression. LLVM has no vectors of bfloat16 on most processors."""
    return "uint16" if dtype == "bfloat16" else dtype


def storage_nan(stored: str) -> Expr:
    """A NaN for a buffer of floats, whose dtype is what `storage_dtype` gave."""
    return tirx.const(_BFLOAT16_NAN if stored == "uint16" else math.nan, stored)


def widen(stored: Expr, dtype: str) -> Expr:
    """An element of a tensor of `dtype`, ready for arithmetic."""
    if dtype == "bfloat16":
        return tirx.reinterpret("float32", stored.astype("uint32") << tirx.const(16, "uint32"))
    return stored.astype(arithmetic_dtype(dtype))


def narrow(value: Expr, dtype: str) -> Expr:
    """The inverse of `widen`. Floats round to even, and integers truncate."""
    value = value.astype(arithmetic_dtype(dtype))
    return tirx.call_intrin("uint16", ROUNDED, value) if dtype == "bfloat16" else value.astype(dtype)


def rounded_to_bfloat16(value: Expr) -> Expr:
    """What `narrow` becomes where no instruction does it."""

    def rounded(x: Expr) -> Expr:
        bits = tirx.reinterpret("uint32", x)
        one, sixteen, below_half, nan = (like(bits, number) for number in (1, 16, 0x7FFF, _BFLOAT16_NAN))
        return unless_nan(x, (bits + below_half + ((bits >> sixteen) & one)) >> sixteen, nan)

    return let(value, rounded).astype("uint16")


def let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """Name a value that is used more than once; otherwise a chain of functions grows exponentially."""
    name = tirx.Var("value", dtype_of(value))
    return tirx.Let(name, tirx.call_intrin(dtype_of(value), NAMED, value), body(name))


def like(x: Expr, number: float) -> Expr:
    return tirx.const(number, dtype_of(x))


def lowest(dtype: str) -> float:
    return -math.inf if "float" in dtype else int(np.iinfo(dtype).min)


def is_float(x: Expr) -> bool:
    return dtype_of(x).startswith("float")


def unless_nan(x: Expr, value: Expr, otherwise: Expr) -> Expr:
    """`x` is a name. TVM has no vector form of `isnan`, and takes x == x to be true."""
    return let(x, lambda same: tirx.Select(tirx.EQ(x, same), value, otherwise))


def maximum(a: Expr, b: Expr) -> Expr:
    if not is_float(a):
        return tirx.max(a, b)
    return let(a, lambda a: let(b, lambda b: unless_nan(a, tirx.Select(a > b, a, b), a)))


def greater(best: Expr, new: Expr) -> Expr:
    """One instruction, which passes over a new NaN."""
    return let(best, lambda best: let(new, lambda new: tirx.Select(new > best, new, best)))


def minimum(a: Expr, b: Expr) -> Expr:
    if not is_float(a):
        return tirx.min(a, b)
    return let(a, lambda a: let(b, lambda b: unless_nan(a, tirx.Select(a < b, a, b), a)))


def clip(x: Expr, low: float, high: float) -> Expr:
    if low != -math.inf:
        x = let(x, lambda x: tirx.Select(x < like(x, low), like(x, low), x))
    if high != math.inf:
        x = let(x, lambda x: tirx.Select(x > like(x, high), like(x, high), x))
    return x


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """By Estrin's scheme. In an epilogue the wait for each step of Horner's would cost more than the arithmetic."""

    def paired(x: Expr, terms: list[Expr]) -> Expr:
        terms = [high * x + low for low, high in zip(terms[::2], terms[1::2])] + terms[len(terms) // 2 * 2 :]
        return terms[0] if len(terms) == 1 else let(x * x, lambda square: paired(square, terms))

    return paired(x, [like(x, coefficient) for coefficient in coefficients])


def _by_horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The fewest steps, each of which waits for the one before."""
    return functools.reduce(lambda high, low: high * x + low, (like(x, each) for each in coefficients[::-1]))


def _exponential(x: Expr, combine: Callable[[Expr, Expr], Expr], *, halved: bool = False) -> Expr:
    """`combine(2^n, e^r - 1)`, where x = n ln(2) + r. Past the type's range 2^n is 0 or infinite.

    `halved` gives 2^(n - 1) instead, which is finite for every finite e^x.
    """
    dtype = dtype_of(x)
    info = np.finfo(dtype)
    integer, bias = f"int{info.bits}", info.maxexp - 1 - halved
    # Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
    rounder = like(x, 1.5 * 2.0**info.nmant + bias)
    series = [1 / math.factorial(power + 1) for power in range(_TAYLOR_TERMS[dtype])]

    def reduce(x: Expr, rounded: Expr, n: Expr) -> Expr:
        power = tirx.reinterpret(dtype, tirx.reinterpret(integer, rounded) << tirx.const(info.nmant, integer))
        remainder = x
        for part in _LN2_PARTS[dtype]:
            remainder = n * like(x, -part) + remainder
        return let(remainder, lambda r: let(power, lambda power: combine(power, r * _polynomial(r, series))))

    def split(x: Expr) -> Expr:
        rounded = x * like(x, 1 / math.log(2)) + rounder
        return let(rounded, lambda rounded: let(rounded - rounder, lambda n: reduce(x, rounded, n)))

    return let(clip(x, -bias * math.log(2), (info.maxexp + halved) * math.log(2)), split)


def _in_arithmetic_dtype(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    def converted(x: Expr) -> Expr:
        dtype = dtype_of(x)
        return let(x.astype(arithmetic_dtype(dtype)), function).astype(dtype)

    return converted


@_in_arithmetic_dtype
def exp(x: Expr) -> Expr:
    return _exponential(x, lambda half, rest: half * (rest * like(x, 2) + like(x, 2)), halved=True)


def decay(x: Expr, *, rough: bool = False) -> Expr:
    """e^x for x that is not positive, in fewer steps. It is exactly 0 where it would be subnormal.

    A `rough` one errs by half as much as a rounding to bfloat16 may: enough for the weights of a mean.
    """
    if dtype_of(x) != "float32":
        return exp(x)
    return _short_exponential(clip(x, -127 * math.log(2), math.inf), 1, _ROUGH_EXP2 if rough else _EXP2)


def _short_exponential(x: Expr, sign: int, exp2: Sequence[float]) -> Expr:
    """e^(sign x) in float32, for an exponent from -127 to 128 times ln(2). At those ends it is 0 and infinite."""
    rounder, log2e = like(x, 1.5 * 2.0**23 + 127), like(x, sign / math.log(2))

    def scaled(rounded: Expr, fraction: Expr) -> Expr:
        power = tirx.reinterpret("float32", tirx.reinterpret("int32", rounded) << tirx.const(23, "int32"))
        return power * _by_horner(fraction, exp2)

    def split(x: Expr, rounded: Expr) -> Expr:
        return let(rounder - rounded, lambda minus: let(x * log2e + minus, lambda own: scaled(rounded, own)))

    return let(x, lambda x: let(x * log2e + rounder, lambda own: split(x, own)))


def normal_distribution(x: Expr, *, coarse: bool = False) -> Expr:
    """The chance that a standard normal variable is below `x`, which is a name."""
    if dtype_of(x) != "float32":
        return erf(x * like(x, math.sqrt(0.5))) * like(x, 0.5) + like(x, 0.5)
    end, fit = (_COARSE_TAIL_END, _COARSE_TAIL_ROOT) if coarse else (_TAIL_END, _TAIL_ROOT)
    terms, polynomial = [term * 0.5**0.25 / end for term in fit], _by_horner if coarse else _polynomial

    def tail(t: Expr) -> Expr:
        root = let(like(t, end) - t, lambda left: left * polynomial(t, terms))
        return let(let(root, lambda root: root * root), lambda square: square * square)

    far = let(clip(tirx.abs(x), -math.inf, end), tail)
    return let(far, lambda far: tirx.Select(x < like(x, 0), far, like(x, 1) - far))


def expm1(x: Expr) -> Expr:
    """For x that is far from overflow."""
    return _exponential(x, lambda power, rest: power * rest + (power - like(x, 1)))


def logistic_divisor(x: Expr, *, coarse: bool = False) -> Expr:
    if dtype_of(x) == "float32":
        exp2 = _COARSE_EXP2 if coarse else _EXP2
        return _short_exponential(clip(x, -128 * math.log(2), 127 * math.log(2)), -1, exp2) + like(x, 1)
    return _exponential(-x, lambda power, rest: power * (rest + like(x, 1)) + like(x, 1))


@_in_arithmetic_dtype
def sigmoid(x: Expr) -> Expr:
    return like(x, 1) / logistic_divisor(x)


@_in_arithmetic_dtype
def tanh(x: Expr) -> Expr:
    # Beyond 20 it is 1 even in float64.
    return let(expm1(clip(x, -math.inf, 20) * like(x, 2)), lambda grown: grown / (grown + like(x, 2)))


@_in_arithmetic_dtype
def erf(x: Expr) -> Expr:
    if dtype_of(x) == "float64":
        return tirx.erf(x)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    near_zero = x * _polynomial(x * x, series)
    # Abramowitz and Stegun, 7.1.26. Its error is absolute, so small arguments take the series.
    tail = [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    t = like(x, 1) / (tirx.abs(x) * like(x, 0.3275911) + like(x, 1))
    magnitude = like(x, 1) - let(t, lambda t: _polynomial(t, tail)) * exp(-(x * x))
    far = let(magnitude, lambda magnitude: tirx.Select(x < like(x, 0), -magnitude, magnitude))
    return tirx.Select(tirx.abs(x) < like(x, 0.5), near_zero, far)
