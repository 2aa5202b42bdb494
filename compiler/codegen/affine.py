"""An index as a sum of terms whose coefficients may be open sizes, of which TVM's simplifier can prove little."""

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tvm_ffi
from tvm import tirx

from ..ir.sizes import Size, bounds, of_atom
from ..te_ops.open_sizes import atom_of
from ..te_ops.stages import Expr, index

Extents = Mapping[Expr, int]  # of variables that start at 0


@dataclass(frozen=True, eq=False)
class Leaf:
    """A variable, or an expression that is no sum. Two are equal if their structures are."""

    expression: Expr
    extent: int | None = None

    def __hash__(self) -> int:
        return int(tvm_ffi.structural_hash(self.expression))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Leaf) and bool(tvm_ffi.structural_equal(self.expression, other.expression))


@dataclass(frozen=True)
class Division:
    """It rounds down, and its divisor is positive."""

    dividend: "Affine"
    divisor: int
    is_remainder: bool

    @property
    def expression(self) -> Expr:
        return (tirx.floormod if self.is_remainder else tirx.floordiv)(self.dividend.expression, index(self.divisor))

    @property
    def extent(self) -> int | None:
        """A size that it stays below, if it is never negative."""
        if self.is_remainder:
            return self.divisor
        if (extent := self.dividend.extent) is None:
            return None
        return extent // self.divisor if extent % self.divisor == 0 else (extent - 1) // self.divisor + 1


Term = Leaf | Division


@dataclass(frozen=True)
class Affine:
    terms: Mapping[Term, int] = field(default_factory=dict)
    constant: int = 0

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    def __add__(self, other: "Affine") -> "Affine":
        return _sum([*self.terms.items(), *other.terms.items()], self.constant + other.constant)

    def __mul__(self, factor: int) -> "Affine":
        return _sum(((term, own * factor) for term, own in self.terms.items()), self.constant * factor)

    def __floordiv__(self, divisor: int) -> "Affine":
        whole, rest = self._split(divisor)
        if rest._is_below(divisor):
            return whole
        match list(rest.terms.items()):
            case [(Division(dividend, inner, False), 1)] if rest.constant == 0:
                return whole + dividend // (inner * divisor)
            case [(Division(dividend, inner, True), 1)] if rest.constant == 0 and inner % divisor == 0:
                return whole + dividend // divisor % (inner // divisor)
        return whole + Affine({Division(rest, divisor, False): 1})

    def __mod__(self, divisor: int) -> "Affine":
        _, rest = self._split(divisor)
        if rest._is_below(divisor):
            return rest
        match list(rest.terms.items()):
            case [(Division(dividend, inner, True), 1)] if rest.constant == 0 and inner % divisor == 0:
                return dividend % divisor
        return Affine({Division(rest, divisor, True): 1})

    @property
    def expression(self) -> Expr:
        products = (term.expression * index(coefficient) for term, coefficient in self.terms.items())
        return functools.reduce(operator.add, products, index(0)) + index(self.constant)

    @property
    def extent(self) -> int | None:
        """A size that it stays below, if it is never negative."""
        extents = [term.extent for term in self.terms]
        if None in extents or any(bounds(own)[0] < 0 for own in (self.constant, *self.terms.values())):
            return None
        return 1 + self.constant + sum((size - 1) * own for size, own in zip(extents, self.terms.values()) if size)

    def divisions(self) -> Iterator[Division]:
        """The innermost first."""
        for term in self.terms:
            if isinstance(term, Division):
                yield from (*term.dividend.divisions(), term)

    def _split(self, divisor: int) -> tuple["Affine", "Affine"]:
        """As `whole * divisor + rest`."""
        even = {term: own // divisor for term, own in self.terms.items() if own % divisor == 0}
        constant = self.constant // divisor if self.constant % divisor == 0 else 0
        rest = {term: own for term, own in self.terms.items() if term not in even}
        return Affine(even, constant), Affine(rest, self.constant - constant * divisor)

    def _is_below(self, size: int) -> bool:
        return (extent := self.extent) is not None and bounds(size - extent)[0] >= 0


def affine(expression: Any, extents: Extents) -> Affine:
    """The expression has 64 bits. An open size that it divides by is that of an axis, and so positive."""
    if isinstance(expression, tirx.IntImm):
        return Affine({}, int(expression.value))
    if atom := atom_of(expression):
        return Affine({}, of_atom(atom))
    if isinstance(expression, tirx.Add | tirx.Sub | tirx.Mul | tirx.FloorDiv | tirx.FloorMod):
        a, b = affine(expression.a, extents), affine(expression.b, extents)
        if isinstance(expression, tirx.Add | tirx.Sub):
            return a + (b if isinstance(expression, tirx.Add) else b * -1)
        if isinstance(expression, tirx.Mul):
            if not a.terms or not b.terms:
                return b * a.constant if b.terms else a * b.constant
        elif not b.terms and (isinstance(b.constant, Size) or b.constant > 0):
            divide = operator.floordiv if isinstance(expression, tirx.FloorDiv) else operator.mod
            result: Affine = divide(a, b.constant) if a.terms else Affine({}, divide(a.constant, b.constant))
            return result
    return Affine({Leaf(expression, extents.get(expression)): 1})


def _sum(terms: Iterable[tuple[Term, int]], constant: int) -> Affine:
    """A quotient and its remainder join again where their coefficients allow."""
    total: dict[Term, int] = {}
    for term, coefficient in terms:
        total[term] = total.get(term, 0) + coefficient
    total = {term: coefficient for term, coefficient in total.items() if coefficient != 0}
    for term, coefficient in total.items():
        if isinstance(term, Division) and term.is_remainder:
            quotient = term.dividend // term.divisor
            if quotient.terms and all(
                total.get(t) == c * coefficient * term.divisor for t, c in quotient.terms.items()
            ):
                rest = {own: c for own, c in total.items() if own != term and own not in quotient.terms}
                return (
                    Affine(rest, constant - quotient.constant * coefficient * term.divisor)
                    + term.dividend * coefficient
                )
    return Affine(total, constant)
