"""The tensor cores' instruction as data, and the 16-bit numbers that it takes in pairs."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from ....ir.layers import Templated
from ....ir.precision import HALVES, SPLIT_BFLOAT16, Precision
from ....target import CudaTarget
from ....te_ops.stages import Expr
from .statements import Code, Memory, unravel

_SUFFIXES = {"float16": "f16", "bfloat16": "bf16"}
# What Winograd's algorithm saves the plain multiply-adds, which only float32 has time to gain from.
_WINOGRAD_GAIN = 2


@dataclass(frozen=True)
class Atom:
    """`sums[rows, columns] += left[rows, terms] @ right[terms, columns]`, by one warp: PTX's `mma.sync.m16n8k16`.

    A lane holds 4 words of the left factor, 2 of the right and 4 sums. A word is two neighbouring terms.
    """

    rows: int = 16
    columns: int = 8
    terms: int = 16

    @property
    def multiply_adds(self) -> int:
        return self.rows * self.columns * self.terms

    def named_by(self, lane: Expr) -> tuple[Expr, Expr]:
        """The row of the left factor, and which 8 of its terms, whose address a lane gives to `ldmatrix.x4`."""
        eight, row = unravel(lane, [2, self.rows])
        return row, eight

    def right_word(self, lane: Expr, word: Expr) -> tuple[Expr, Expr]:
        """The column, and the first of the two terms, of a lane's word of the right factor."""
        column, pair = unravel(lane, [self.columns, 4])
        return column, 8 * word + 2 * pair

    def sums_of(self, lane: Expr) -> tuple[Expr, Expr]:
        """A lane's first row and its pair of columns. Its last two sums are 8 rows further down."""
        row, pair = unravel(lane, [8, 4])
        return row, pair

    def multiply(self, code: Code, operand: str, sums: Expr, left: Expr, right: Expr) -> None:
        """The arguments are addresses of registers."""
        code.call(f"voxc_mma_{_SUFFIXES[operand]}", sums, left, right)


MMA = Atom()
# By the number of parts, which of the left's and of the right's each product takes. The small products come first.
PRODUCTS = {1: ((0, 0),), 2: ((1, 0), (0, 1), (0, 0)), 3: ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))}
# A tensor core truncates its sum, so a long one drifts toward zero by about 2e-8 for each MMA. This is float32's limit.
LONGEST_CHAIN = 170


@contextlib.contextmanager
def chained(code: Code, total: Memory, flushes: bool) -> Iterator[Memory]:
    """Where a chain of MMAs adds its products. If it `flushes`, it starts from zero, and is added in float32."""
    if not flushes:
        yield total
        return
    partial = code.registers("partial", total.shape, total.dtype)
    partial.clear()
    yield partial
    with code.loop(math.prod(total.shape), "sum") as at:
        total.flat()[at] += partial.flat()[at]


def tensor_precision(kernel: Templated) -> Precision | None:
    """How tensor cores would multiply a kernel's factors, if they can be as accurate as it asks."""
    dtype = kernel.views["source"].dtype
    if kernel.precision:
        return kernel.precision
    return Precision(dtype) if dtype in HALVES else SPLIT_BFLOAT16 if dtype == "float32" else None


def tensor_cores_pay(precision: Precision, filled: float, target: CudaTarget) -> bool:
    """Whether they beat plain multiply-adds, where that share of their products is of real channels."""
    rate = target.tensor_multiply_adds_per_cycle * filled / precision.products
    return rate >= target.multiply_adds_per_cycle * (_WINOGRAD_GAIN if precision.parts > 1 else 1)


def packed(dtype: str, low: Expr, high: Expr) -> Expr:
    """Two float32 numbers, rounded into one word."""
    return tirx.call_pure_extern("uint32", f"voxc_pack_{_SUFFIXES[dtype]}", low, high)


def unpacked(dtype: str, word: Expr) -> list[Expr]:
    return [tirx.call_pure_extern("float32", f"voxc_{half}_{_SUFFIXES[dtype]}", word) for half in ("low", "high")]


def on_pairs(function: str, dtype: str, first: Expr, second: Expr) -> Expr:
    """The "maximum" of two words, or what "multiply" gives, half by half."""
    return tirx.call_pure_extern("uint32", f"voxc_{function}_{_SUFFIXES[dtype]}", first, second)


def rectified(dtype: str, word: Expr, slope: float) -> Expr:
    """A ReLU of both halves of a word, or a leaky one with a slope between 0 and 1."""
    least = tirx.const(0, "uint32")
    if slope:
        least = on_pairs("multiply", dtype, word, packed(dtype, *[tirx.const(slope, "float32")] * 2))
    return on_pairs("maximum", dtype, word, least)


def in_parts(code: Code, precision: Precision, first: Expr, second: Expr) -> list[Expr]:
    """Two neighbouring terms as a word for each part, the high one first.

    All but the last are kept finite. An infinity then meets only the other factor's high part, and keeps its sign.
    """
    words = []
    for _ in range(precision.parts - 1):
        first, second = code.value(first), code.value(second)
        words.append(code.value(tirx.call_pure_extern("uint32", "voxc_pack_finite_bf16", first, second), "high"))
        first, second = (x - y for x, y in zip((first, second), unpacked(precision.operand, words[-1])))
    return [*words, packed(precision.operand, first, second)]
