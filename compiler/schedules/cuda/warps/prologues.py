"""A kernel's prologue on a thread's 8 channels, up to the words that tensor cores take."""

from collections.abc import Sequence

from tvm import tirx

from ....ir.precision import HALVES, Precision
from ....ir.scalar import Elementwise
from ....te_ops.scalars import evaluate
from ....te_ops.stages import Expr
from .atom import in_parts, rectified
from .statements import Code, Condition, as_float, as_word, select
from .tensors import pairs

_NORMALISE = Elementwise.chain([Elementwise.of(function) for function in ("subtract", "multiply", "add")])
_SPARED_BITS = 11  # of a float32 factor, so that its product with a 16-bit number is exact


class Prologue:
    """It runs once for each input that a block copies, and so takes a large share of a narrow layer's instructions."""

    def __init__(self, code: Code, expression: Elementwise, operands: Sequence[Sequence[Expr]], stored: str) -> None:
        """`operands` has, for each channel, the value of each of the expression's. `stored` is the source's dtype."""
        self._code, self._operands = code, operands
        self._body, self._slope = _without_rectifier(expression)
        if stored in HALVES and self._body == _NORMALISE:
            self._body = Elementwise.chain([Elementwise.of("multiply"), Elementwise.of("add")])
            self._operands = [self._as_one_multiply_add(*terms) for terms in operands]

    def numbers(self, values: Sequence[Expr], exist: Sequence[Condition]) -> list[Expr]:
        """In float32. A channel that does not exist gives 0."""
        return [self._rectified(value) for value in self._before_rectifier(values, exist)]

    def words(self, values: Sequence[Expr], exist: Sequence[Condition], precision: Precision) -> list[list[Expr]]:
        """The same for each part, rounded and in pairs."""
        code = self._code
        if precision.parts == 1 and self._slope is not None:  # after rounding, one instruction serves two
            rounded = [
                code.value(*in_parts(code, precision, *two)) for two in pairs(self._before_rectifier(values, exist))
            ]
            return [[rectified(precision.operand, word, self._slope) for word in rounded]]
        parts = zip(*(in_parts(code, precision, *two) for two in pairs(self.numbers(values, exist))))
        return list(map(list, parts))

    def _before_rectifier(self, values: Sequence[Expr], exist: Sequence[Condition]) -> list[Expr]:
        zero = tirx.const(0, "float32")
        results = (evaluate(self._body, [value, *operands]) for value, operands in zip(values, self._operands))
        return [select(exists, self._code.value(result), zero) for exists, result in zip(exist, results)]

    def _rectified(self, value: Expr) -> Expr:
        if self._slope is None:
            return value
        if not self._slope:
            return self._code.value(evaluate(Elementwise.of("relu"), [value]))
        return tirx.call_pure_extern("float32", "fmaxf", value, value * tirx.const(self._slope, "float32"))

    def _as_one_multiply_add(self, mean: Expr, factor: Expr, shift: Expr) -> list[Expr]:
        """On a blank window the input is the mean, and the two exact products cancel as the difference would."""
        half, kept = (tirx.const(bits, "uint32") for bits in (1 << _SPARED_BITS - 1, (1 << 32) - (1 << _SPARED_BITS)))
        short = self._code.value(as_float((as_word(factor) + half) & kept), "factor")
        short = self._code.value(tirx.Select(tirx.isnan(factor), factor, short), "factor")
        return [short, self._code.value(shift - mean * short, "shift")]


def _without_rectifier(expression: Elementwise) -> tuple[Elementwise, float | None]:
    """Less a last ReLU or leaky ReLU, and the slope of that."""
    if not expression.steps:
        return expression, None
    *rest, last = expression.steps
    slope = float(last.constants[0]) if last.function == "leaky_relu" else 0
    is_rectifier = last.function == "relu" or 0 < slope < 1
    follows = last.arguments == (expression.inputs + len(rest) - 1,)
    return (Elementwise(expression.inputs, tuple(rest)), slope) if is_rectifier and follows else (expression, None)
