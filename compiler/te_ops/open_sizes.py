"""Open sizes in TVM's expressions, where each atom of a `Size` is one variable."""

import functools
import hashlib
import operator
from typing import Any

import tvm
from tvm import tirx

from ..ir.sizes import Atom, Size, Undecided, larger, of_atom, smaller

_variables: dict[Atom, Any] = {}
_atoms: dict[Any, Atom] = {}
_BINARY = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: smaller,
    tirx.Max: larger,
}


def variable(atom: Atom) -> Any:
    if atom not in _variables:  # its name tells two functions apart in their digests
        new = tirx.Var(f"size_{hashlib.sha256(repr(atom).encode()).hexdigest()[:12]}", "int64")
        _atoms[new] = atom
        _variables.setdefault(atom, new)
    return _variables[atom]


def atom_of(expression: Any) -> Atom | None:
    return _atoms.get(expression)


def expression_of(size: Size) -> Any:
    def term(factors: list[Any], coefficient: int) -> Any:
        return functools.reduce(operator.mul, [*factors, tirx.const(coefficient, "int64")])

    (first, scale), *others = size.terms.items()
    if len(first) == 1 and scale > 1 and len(others) == 1 and (offset := size.terms.get((), 0)) < 0:
        # Of a buffer of 5 * x - 10 elements, TVM would conclude that x is at least 10.
        return (variable(first[0]) + offset // scale) * scale + offset % scale
    return functools.reduce(operator.add, (term(list(map(variable, own)), c) for own, c in size.terms.items()))


def size_of(expression: Any) -> int:
    """The int or the `Size` that an expression of open sizes and constants stands for."""
    if isinstance(expression, int | Size):
        return expression
    if isinstance(expression, tirx.IntImm):
        return int(expression.value)
    if isinstance(expression, tvm.ir.Var) and (atom := atom_of(expression)):
        return of_atom(atom)
    if isinstance(expression, tirx.Cast) and str(expression.ty.dtype).startswith("int"):
        return size_of(expression.value)
    if isinstance(expression, tirx.BitwiseAnd | tirx.RShift) and isinstance(expression.b, tirx.IntImm):
        size, bits = size_of(expression.a), int(expression.b.value)  # as TVM lowers a division by a power of two
        if isinstance(expression, tirx.RShift):
            return size // (1 << bits)
        if bits > 0 and (bits + 1).bit_count() == 1:
            return size % (bits + 1)
    if isinstance(expression, tirx.Select) and isinstance(test := expression.condition, tirx.LE | tirx.LT):
        holds = smaller(larger(size_of(test.b) - size_of(test.a) + isinstance(test, tirx.LE), 0), 1)
        return holds * size_of(expression.true_value) + (1 - holds) * size_of(expression.false_value)
    if function := _BINARY.get(type(expression)):
        result: int = function(size_of(expression.a), size_of(expression.b))
        return result
    raise Undecided(f"{expression} is not a size")


# TVM's functions and operators then take a `Size` wherever they take an int.
Size.__tvm_ffi_value__ = expression_of  # type: ignore[attr-defined]
