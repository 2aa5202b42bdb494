"""Numbers that pass between the lanes of a warp, and the exponential of a softmax."""

import math
from collections.abc import Callable

from tvm import tirx

from ....te_ops.functions import decay, dtype_of, like
from ....te_ops.stages import Expr
from ..warps.statements import Code, as_float, as_word

Combine = Callable[[Expr, Expr], Expr]


def words_of(code: Code, number: Expr) -> list[Expr]:
    """The bits of a float32 or a float64, the low word first."""
    if dtype_of(number) == "float32":
        return [as_word(number)]
    bits = code.value(tirx.reinterpret("uint64", number))
    return [bits.astype("uint32"), (bits >> like(bits, 32)).astype("uint32")]


def shuffled(code: Code, function: str, number: Expr, lane: Expr) -> Expr:
    """Another lane's number, by "voxc_shuffle" or "voxc_shuffle_xor". A float64 goes a word at a time."""
    if dtype_of(number) == "float32":
        return code.result_of(function, number, lane)
    words = (code.value(as_float(code.value(word))) for word in words_of(code, number))
    low, high = (as_word(code.result_of(function, word, lane)).astype("uint64") for word in words)
    return code.value(tirx.reinterpret("float64", code.value(high << like(high, 32) | low)))


def across_lanes(code: Code, number: Expr, combine: Combine, count: int, gap: int = 1) -> Expr:
    """The numbers of `count` lanes that are `gap` apart, combined. Each of those lanes gets the same bits."""
    for level in range(count.bit_length() - 1):
        number = code.value(number)
        number = combine(number, shuffled(code, "voxc_shuffle_xor", number, gap << level))
    return code.value(number)


def weight(difference: Expr, scale: float = 1) -> Expr:
    """e^(scale * difference), for a score less its row's maximum."""
    if dtype_of(difference) != "float32":
        return decay(difference * like(difference, scale))
    return tirx.call_pure_extern("float32", "voxc_exp2", difference * like(difference, scale / math.log(2)))
