"""Products of bfloat16s, two at a time. `codegen/bfloat16.py` turns them into instructions."""

from tvm import tirx

from ..ir.kernel import Kernel
from ..ir.precision import Precision
from .stages import DOT, PAIR, UNZIPPED, ZIPPED, Expr


def pair(low: Expr, high: Expr) -> Expr:
    """The bits of two bfloat16s in one word. Loads of two neighbours become one."""
    return tirx.call_intrin("uint32", PAIR, low, high)


def zipped(low: Expr, high: Expr) -> Expr:
    """The pairs of two vectors, with the lanes in an order that is cheap to make. It needs a vector loop."""
    return tirx.call_intrin("uint32", ZIPPED, low, high)


def unzipped(total: Expr) -> Expr:
    """A sum of dot products of zipped pairs, with its lanes back in their order. Its loop has as many as theirs."""
    return tirx.call_intrin("float32", UNZIPPED, total)


def dot(a: Expr, b: Expr) -> Expr:
    """The sum of the two products of two pairs, in float32. Adding it to a total is one instruction."""
    return tirx.call_intrin("float32", DOT, a, b)


def may_round_factors(kernel: Kernel) -> bool:
    """Whether a convolution may multiply in bfloat16."""
    are_halves = all(view and view.dtype == "bfloat16" for view in (kernel.source, kernel.weights))
    return are_halves or kernel.precision == Precision("bfloat16")
