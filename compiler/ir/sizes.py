"""Sizes that are known only when a module is called.

A `Size` stands in for an int in any shape, stride or count. It is a polynomial in one normal form, so `==` means equal
at every size, and `!=` only that they may differ. It never turns into an int, and an order that does not hold at every
size raises: so the typical value cannot reach the code by accident. `typical` is for choices of speed.
"""

import dataclasses
import functools
import math
import numbers
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, TypeVar

_T = TypeVar("_T")
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"//": lambda a, b: a // b, "min": min, "max": max}


class Undecided(TypeError):
    """The answer depends on the sizes."""


@dataclass(frozen=True)
class Named:
    """An axis of an input."""

    name: str
    typical: int
    least: float = 1
    most: float = math.inf


@dataclass(frozen=True)
class Derived:
    """`//` rounds down, and its divisor is positive."""

    function: Literal["//", "min", "max"]
    a: int
    b: int
    least: float
    most: float


Atom = Named | Derived
Monomial = tuple[Atom, ...]

if TYPE_CHECKING:
    _Int = int
else:
    _Int = object


class Size(_Int):
    """Never a constant: arithmetic that cancels gives a plain int."""

    terms: dict[Monomial, int]
    __array_priority__ = 1  # so that NumPy's scalars leave the arithmetic to it

    @functools.cached_property
    def _key(self) -> str:
        return f"Size({self.terms})"

    def __repr__(self) -> str:
        return self._key

    def __str__(self) -> str:
        parts = ("*".join([*[str(c)] * (c != 1 or not own), *map(_text, own)]) for own, c in self.terms.items())
        return " + ".join(parts).replace("+ -", "- ")

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._key == other._key

    def __add__(self, other: int) -> int:
        if not _is_whole(other):
            return self._as_expression(operator.add, other)
        return _added(self, other)

    def __mul__(self, other: int) -> int:
        if not _is_whole(other):
            return self._as_expression(operator.mul, other)
        return _multiplied(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other if _is_whole(other) else self._as_expression(operator.sub, other)

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _quotient(self, other) if _is_whole(other) else NotImplemented

    def __rfloordiv__(self, other: int) -> int:
        return _quotient(int(other), self) if _is_whole(other) else NotImplemented

    def __mod__(self, other: int) -> int:
        return self - self // other * other if _is_whole(other) else NotImplemented

    def __rmod__(self, other: int) -> int:
        return other - other // self * self if _is_whole(other) else NotImplemented

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __lt__(self, other: int) -> bool:
        return _is_negative(self - other) if _is_whole(other) else NotImplemented

    def __gt__(self, other: int) -> bool:
        return _is_negative(other - self) if _is_whole(other) else NotImplemented

    def __le__(self, other: int) -> bool:
        return not self > other if _is_whole(other) else NotImplemented

    def __ge__(self, other: int) -> bool:
        return not self < other if _is_whole(other) else NotImplemented

    def _as_expression(self, function: Callable[[Any, Any], Any], other: object) -> int:
        """TVM's sums and products leave it to their other operand, which `te_ops.open_sizes` has taught."""
        is_tvms = type(other).__module__.startswith("tvm")
        return function(self.__tvm_ffi_value__(), other) if is_tvms else NotImplemented  # type: ignore


class Sampled(int):
    """One of the values of an open size. An estimate may count with it, but the code will not know it."""


@dataclass(frozen=True)
class Requirement:
    """What the sizes must satisfy, or the call is refused."""

    size: int
    kind: Literal["zero", "positive"]
    reason: str = field(default="", compare=False)  # completes "it cannot take this size, since ..."

    def holds(self, sizes: Mapping[str, int] | None = None) -> bool:
        value = evaluate(self.size, sizes or {})
        return value == 0 if self.kind == "zero" else value > 0


@dataclass(frozen=True)
class OpenSizes:
    """Of a graph or a program. Besides the requirements, no open axis of any tensor may be empty."""

    names: Mapping[str, int] = field(default_factory=dict)  # what stands for each in the inputs' shapes
    requirements: tuple[Requirement, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.names)


def named(name: str, typical: int) -> int:
    return of_atom(Named(name, typical))


def of_atom(atom: Atom) -> int:
    return _sum([((atom,), 1)])


def assuming(size: int, least: float, most: float = math.inf) -> int:
    """The same value, with bounds that the caller makes a `Requirement`."""
    return int(least) if least == most else of_atom(Derived("//", size, 1, least, most))


def smaller(a: int, b: int) -> int:
    least, most = bounds(a - b)
    if least == most == 0:
        return _plainer(a, b)
    return a if most <= 0 else b if least >= 0 else _extreme("min", a, b)


def larger(a: int, b: int) -> int:
    least, most = bounds(a - b)
    if least == most == 0:
        return _plainer(b, a)
    return b if most <= 0 else a if least >= 0 else _extreme("max", a, b)


def common_divisor(*sizes: int) -> int:
    """The largest number that is known to divide them all at every size."""
    return math.gcd(*(coefficient for size in sizes for coefficient in _terms(size).values()))


def bounds(size: int) -> tuple[float, float]:
    """No value lies outside them, though they may not be reached."""
    return _bounds(size) if isinstance(size, Size) else (float(size), float(size))


def may_exceed(a: int, b: int) -> bool:
    return bounds(a - b)[1] > 0


def evaluate(size: int, sizes: Mapping[str, int]) -> int:
    """A name that is left out has its typical value."""
    if not isinstance(size, Size):
        return size

    def value(atom: Atom) -> int:
        if isinstance(atom, Named):
            return sizes.get(atom.name, atom.typical)
        a, b = evaluate(atom.a, sizes), evaluate(atom.b, sizes)
        return _FUNCTIONS[atom.function](a, b) if b or atom.function != "//" else 0

    return sum(coefficient * math.prod(map(value, own)) for own, coefficient in size.terms.items())


def at_sizes(value: _T, sizes: Mapping[str, int]) -> _T:
    """With ints for all the sizes in it, through tuples, lists and dataclasses. What has none stays as it is."""
    own: Any = value
    if isinstance(own, Size):
        own = evaluate(own, sizes)
    elif type(own) in (tuple, list):
        parts = type(own)(at_sizes(part, sizes) for part in own)
        own = own if all(a is b for a, b in zip(parts, own)) else parts
    elif dataclasses.is_dataclass(own) and not isinstance(own, type):
        old = {each.name: getattr(own, each.name) for each in dataclasses.fields(own)}
        new = {name: changed for name, part in old.items() if (changed := at_sizes(part, sizes)) is not part}
        own = dataclasses.replace(own, **new) if new else own
    result: _T = own
    return result


def typical(value: _T) -> _T:
    return at_sizes(value, {})


def is_open(value: object) -> bool:
    return typical(value) is not value


def is_unknown(size: int) -> bool:
    """Whether the code will not know it: it is open, or stands for an open one in an estimate."""
    return isinstance(size, Size | Sampled)


def atoms(size: int) -> list[Atom]:
    """Each after those that it is derived from."""
    found: list[Atom] = []
    for atom in (atom for monomial in _terms(size) for atom in monomial):
        found += [*atoms(atom.a), *atoms(atom.b), atom] if isinstance(atom, Derived) else [atom]
    return list(dict.fromkeys(found))


def magnitude(size: int) -> int:
    """A key that orders sizes as they are when no open axis is short."""
    large = {atom.name: atom.typical + (1 << 20) for atom in atoms(size) if isinstance(atom, Named)}
    return evaluate(size, large)


def to_json(size: Size) -> dict[str, Any]:
    """As `json.dumps` wants its `default`."""
    return {"terms": [([vars(atom) for atom in own], c) for own, c in size.terms.items()]}


def from_json(fields: dict[str, Any]) -> Atom | int:
    """As `json.loads` wants its `object_hook`."""
    if "terms" in fields:
        return _sum(fields["terms"])
    return Named(**fields) if "name" in fields else Derived(**fields)


def _is_whole(value: object) -> bool:
    return isinstance(value, Size | numbers.Integral)


def _terms(size: int) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): int(size)}


_atom_key = functools.lru_cache(maxsize=4096)(repr)


def _sum(terms: Iterable[tuple[Monomial, int]]) -> int:
    total: Counter[Monomial] = Counter()
    for monomial, coefficient in terms:
        total[tuple(sorted(monomial, key=_atom_key))] += coefficient
    order = sorted((own for own in total if total[own]), key=lambda own: (-len(own), list(map(_atom_key, own))))
    if not any(order):
        return total[()]
    size = Size()
    size.terms = {monomial: total[monomial] for monomial in order}
    return size


# A schedule asks for the same few sums and products thousands of times.
@functools.lru_cache(maxsize=4096)
def _added(a: Size, b: int) -> int:
    return _sum([*a.terms.items(), *_terms(b).items()])


@functools.lru_cache(maxsize=4096)
def _multiplied(a: Size, b: int) -> int:
    return _sum((first + second, c * d) for first, c in a.terms.items() for second, d in _terms(b).items())


@functools.lru_cache(maxsize=4096)
def _bounds(size: Size) -> tuple[float, float]:
    """Term by term, D - 2 * (D // 2) could be anything. With the quotient as D / 2 less its rounding, it is 0 or 1."""
    unrounded: dict[Monomial, Fraction] = {}
    roundings = [Fraction(), Fraction()]  # the most that they take away, and add

    def add(own: int, factor: Fraction) -> None:
        for monomial, coefficient in _terms(own).items():
            atom, share = monomial[0] if len(monomial) == 1 else None, factor * coefficient
            if isinstance(atom, Derived) and atom.function == "//" and not isinstance(atom.b, Size) and atom.b > 1:
                add(atom.a, share / atom.b)
                roundings[share < 0] -= share * (atom.b - 1) / atom.b
            else:
                unrounded[monomial] = unrounded.get(monomial, Fraction()) + share

    add(size, Fraction(1))
    (least, most), (low, high) = _by_terms(size.terms), _by_terms(unrounded)
    low = low if math.isinf(low) else math.ceil(low + roundings[0])
    high = high if math.isinf(high) else math.floor(high + roundings[1])
    return float(max(least, low)), float(min(most, high))


def _by_terms(terms: Mapping[Monomial, Any]) -> tuple[Any, Any]:
    least = most = 0
    for monomial, coefficient in terms.items():
        ends = [coefficient]
        for atom in monomial:
            own_ends = [own if math.isinf(own) else int(own) for own in (atom.least, atom.most)]
            ends = [end and own and end * own for end in (min(ends), max(ends)) for own in own_ends]
        least, most = least + min(ends), most + max(ends)
    return least, most


def _is_negative(size: int) -> bool:
    least, most = bounds(size)
    if least < 0 <= most:
        raise Undecided(f"whether {size} is negative depends on the sizes")
    return most < 0


def _plainer(a: int, b: int) -> int:
    """One of two sizes that are always equal, as 0 and D - D // 2 - (D + 1) // 2 are: a constant, if there is one."""
    return a if isinstance(b, Size) else b


def _extreme(function: Literal["min", "max"], a: int, b: int) -> int:
    a, b = sorted((a, b), key=repr)
    least, most = map({"min": min, "max": max}[function], zip(bounds(a), bounds(b)))
    return of_atom(Derived(function, a, b, least, most))


def _quotient(a: int, b: int) -> int:
    if isinstance(b, Size):
        exact = _exact_quotient(a, b)
        return of_atom(Derived("//", a, b, 0 if bounds(a)[0] >= 0 else -math.inf, math.inf)) if exact is None else exact
    if (b := int(b)) < 0:
        return _quotient(-a, -b)
    whole = _sum((own, c // b) for own, c in _terms(a).items() if c % b == 0 or not own)
    rest = a - whole * b
    least, most = (end if math.isinf(end) else end // b for end in bounds(rest))
    if least == most:
        return whole + int(least)
    varying = {own: c for own, c in _terms(rest).items() if own}
    if next(iter(varying.values())) < 0:  # so that a quotient that rounds up has one form
        return whole - (b - 1 - rest) // b
    if (common := math.gcd(b, *varying.values())) > 1:
        return whole + _sum((own, c // common) for own, c in _terms(rest).items()) // (b // common)
    ((inner, *others), coefficient), *more = varying.items()
    is_nested = isinstance(inner, Derived) and inner.function == "//" and not isinstance(inner.b, Size) and inner.b > 1
    if is_nested and isinstance(inner, Derived) and coefficient == 1 and not others and not more:
        return whole + (inner.a + inner.b * _terms(rest).get((), 0)) // (inner.b * b)
    return whole + of_atom(Derived("//", rest, b, least, most))


def _exact_quotient(a: int, b: int) -> int | None:
    """By long division, since the terms are in an order that products keep."""
    quotient, (divisor, factor) = 0, next(iter(_terms(b).items()))
    while a != 0:
        leading, coefficient = next(iter(_terms(a).items()))
        if coefficient % factor or Counter(divisor) - Counter(leading):
            return None
        term = _sum([(tuple((Counter(leading) - Counter(divisor)).elements()), coefficient // factor)])
        quotient, a = quotient + term, a - term * b
    return quotient


def _text(atom: Atom) -> str:
    if isinstance(atom, Named):
        return atom.name
    if atom.function != "//":
        return f"{atom.function}({atom.a}, {atom.b})"
    a, b = (f"({own})" if " " in str(own) or "*" in str(own) else str(own) for own in (atom.a, atom.b))
    return a if atom.b == 1 else f"({a}//{b})"
