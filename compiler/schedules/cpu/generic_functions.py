"""Replaces TVM's scalar functions: its exponentials call libm for each lane, and its extremes may drop a NaN."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...te_ops import functions
from .generic_formulas import Expr

_IN_VECTORS: dict[str, Callable[[Expr], Expr]] = {
    "exp": functions.exp,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "erf": functions.erf,
    "cosh": lambda x: (functions.exp(x) + functions.exp(-x)) * functions.like(x, 0.5),
}


def with_own_functions(body: Any) -> Any:
    return tvm_ffi.structural_map(body, [(tvm.ir.Call, _call), ((tirx.Max, tirx.Min), _extreme)])


def _call(call: Expr) -> Expr:
    own = _IN_VECTORS.get(getattr(call.op, "name", "").rpartition(".")[2])
    return own(call.args[0]) if own else call


def _extreme(extreme: Expr) -> Expr:
    own = functions.maximum if isinstance(extreme, tirx.Max) else functions.minimum
    return own(extreme.a, extreme.b) if functions.is_float(extreme) else extreme
