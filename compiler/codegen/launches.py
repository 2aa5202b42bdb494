"""A CUDA kernel's open sizes as its arguments, and the host's function that launches it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..ir.sizes import Size
from ..te_ops.open_sizes import atom_of, size_of
from ..te_ops.stages import Expr, index
from .formulas import find, has_open_sizes

_RECIPROCAL = 1 << 62  # as `voxc_quotient` takes it


@dataclass(frozen=True)
class Launch:
    kernel: str  # its symbol
    blocks: int
    threads: int
    shared_bytes: int
    sizes: tuple[int, ...]  # its arguments, after the pointers


def sizes_in_32_bits(body: Any) -> list[int]:
    """The open sizes that it casts so."""
    casts = (cast for cast in find(body, tirx.Cast) if str(cast.ty.dtype) in ("int32", "uint32"))
    return list(dict.fromkeys(size_of(cast.value) for cast in casts if _is_of_sizes(cast.value)))


def with_size_arguments(body: Any) -> tuple[Any, dict[int, Expr]]:
    """The host computes all that depends on sizes alone. An instruction reads an argument for free, in no register."""
    arguments: dict[int, Expr] = {}

    def argument(size: Size, dtype: str) -> Expr:
        """The common factor stays in sight, since it shows TVM that a vector is aligned."""
        constant = size.terms.get((), 0)
        factor = math.gcd(*(coefficient for monomial, coefficient in size.terms.items() if monomial))
        if factor == 1 or max(factor, abs(constant)) >= 1 << 31:
            factor, constant = 1, 0
        variable: Expr = arguments.setdefault((size - constant) // factor, tirx.Var(f"size{len(arguments)}", "int64"))
        return (variable.astype(dtype) * tirx.const(factor, dtype)) + tirx.const(constant, dtype)

    def multiplied(division: Expr) -> Expr:
        if str(division.ty.dtype) != "uint32" or not _is_of_sizes(division.b):
            return division
        reciprocal = index(_RECIPROCAL // size_of(_uncast(division.b)) + 1)
        quotient = tirx.call_pure_extern("uint32", "voxc_quotient", division.a, reciprocal)
        return quotient if isinstance(division, tirx.Div) else division.a - quotient * division.b

    def given(expression: Expr) -> Expr:
        is_recast = isinstance(expression, tirx.Cast) and isinstance(expression.value, tirx.Cast)
        if is_recast or not _is_of_sizes(expression):
            return expression
        size, dtype = size_of(_uncast(expression)), str(expression.ty.dtype)
        signed = dtype.removeprefix("u")
        return (argument(size, signed) if isinstance(size, Size) else tirx.const(size, signed)).astype(dtype)

    if not has_open_sizes(body):
        return body, arguments
    body = tvm_ffi.structural_map(body, ((tirx.Div, tirx.Mod), multiplied))
    kinds = (tvm.ir.Var, tirx.Cast, tirx.Add, tirx.Sub, tirx.Mul)
    return tvm_ffi.structural_map(body, (kinds, given), order="pre"), arguments


def _uncast(expression: Expr) -> Expr:
    return _uncast(expression.value) if isinstance(expression, tirx.Cast) else expression


def _is_of_sizes(expression: Expr) -> bool:
    """Whether it is a polynomial of open sizes, which may be cast to another integer."""

    def is_polynomial(part: Expr) -> bool:
        if isinstance(part, tirx.Add | tirx.Sub | tirx.Mul):
            return is_polynomial(part.a) and is_polynomial(part.b)
        return isinstance(part, tirx.IntImm) or (isinstance(part, tvm.ir.Var) and atom_of(part) is not None)

    while isinstance(expression, tirx.Cast) and str(expression.ty.dtype) in ("int32", "uint32", "int64", "uint64"):
        expression = expression.value
    return is_polynomial(expression) and has_open_sizes(expression)


def launcher(symbol: str, pointers: int, sizes: Sequence[int], choices: Sequence[tuple[Sequence[int], Launch]]) -> str:
    """To the entry functions, a launch is a stage of one task. It takes the first choice whose sizes fit in 32 bits."""

    def value(size: int) -> str:
        return f"s{sizes.index(size)}" if isinstance(size, Size) else str(size)

    names, lines = [f"p{number}" for number in range(pointers)], []
    for must_fit, launch in choices:
        test = f"if ({' && '.join(f'voxc_fits({value(size)})' for size in must_fit)})\n    " if must_fit else ""
        grid = [value(launch.blocks), str(launch.threads), str(launch.shared_bytes)]
        arguments = ", ".join([launch.kernel, *grid, *names, *map(value, launch.sizes)])
        lines.append(f"  {test}return launch(context, {arguments});\n")
    parameters = ["int64_t", *(f"void *{name}" for name in names), "const VoxcContext *context"]
    parameters += [f"int64_t {value(size)}" for size in sizes]
    return f'extern "C" int32_t {symbol}({", ".join(parameters)}) {{\n{"".join(lines)}}}\n\n'
