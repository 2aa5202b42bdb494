"""PyTorch's symbolic sizes as voxc's, and what a trace assumed of them as requirements.

A trace follows one path through the model's code, and PyTorch notes each test of a size on the way as a guard.
"""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

from ...ir.sizes import Requirement, Size, Undecided, bounds, larger, smaller, typical
from ..pytorch import private
from .refusals import IN_A_MODULE, NeedsFixedSize

_LARGEST_DENOMINATOR = 1 << 10  # of a float that is a short binary fraction, so that its product with a size is exact
_RELATIONS = {"==": "{} = {}", "!=": "{} is not {}"}


class Symbols:
    """Those of one trace."""

    def __init__(self) -> None:
        self._known: dict[Any, int] = {}
        self._requirements: list[Requirement] = []
        self._environment: Any = None

    def __bool__(self) -> bool:
        return self._environment is not None

    def bind(self, axes: Sequence[tuple[Any, int]]) -> None:
        """Each open axis of an input, as the trace left it and as voxc has it."""
        for traced, size in axes:
            if isinstance(traced, torch.SymInt):
                self._environment = private.environment(traced)
                if private.formula(traced).is_Symbol:
                    self._known.setdefault(private.formula(traced), size)
        for traced, size in axes:
            if not isinstance(found := self.size(traced), Size):
                raise _fixed(size, found, self._where_fixed(found))
            self.require(size - found, "zero", f"the model needs {size} = {found}")

    def size(self, traced: Any) -> int:
        """Raises `Undecided` for what is no `Size`."""
        return self._size(private.formula(traced)) if isinstance(traced, torch.SymInt) else traced

    def shape(self, traced: Iterable[Any]) -> list[int]:
        return [self.size(size) for size in traced]

    def require(self, size: int, kind: Any, reason: str) -> None:
        requirement = Requirement(size, kind, reason)
        if not requirement.holds():
            raise Undecided(reason)
        if isinstance(size, Size) and not (kind == "positive" and bounds(size)[0] > 0):
            self._requirements.append(requirement)

    def is_negative(self, size: int) -> bool:
        """As at the typical sizes, and so from then on at all that are allowed."""
        is_negative = typical(size) < 0
        reason = f"the model was traced where {size} is {'negative' if is_negative else 'not negative'}"
        self.require(-size if is_negative else size + 1, "positive", reason)
        return is_negative

    def requirements(self) -> tuple[Requirement, ...]:
        """Asked last, since whatever turns one of PyTorch's sizes into an int adds a guard."""
        if not (environment := self._environment):
            return ()
        facts = [(guard.expr, place_of(guard)) for guard in environment.guards]
        facts += [(each.expr, "") for own in environment.deferred_runtime_asserts.values() for each in own]
        for symbol, limits in environment.var_to_range.items():
            ends = ((sympy.Ge, limits.lower), (sympy.Le, limits.upper))
            facts += [(relation(symbol, end, evaluate=False), "") for relation, end in ends if end.is_Integer]
        for fact, place in facts:
            if not private.free_unbacked_symbols(
                fact
            ):  # those come from the data, and no translation takes them as sizes
                for part in sympy.And.make_args(environment.replace(fact)):
                    self._require_fact(part, place)
        return tuple(dict.fromkeys(self._requirements))

    def _require_fact(self, fact: Any, place: str) -> None:
        if isinstance(fact, sympy.Eq) and fact.lhs.is_Symbol and fact.rhs.is_Integer:
            raise _fixed(self._size(fact.lhs), int(fact.rhs), place)
        try:
            reason = f"the model was traced where {self._text(fact)}{place}"
            match getattr(fact, "rel_op", None):
                case "==":
                    self.require(self._difference(fact), "zero", reason)
                case _:
                    self.require(self._margin(fact), "positive", reason)
        except Undecided:
            raise NeedsFixedSize(
                f"the model depends on {self._named(fact)}{place}, which voxc cannot follow with open sizes",
                f"compute it with integers, or {IN_A_MODULE}",
            ) from None

    def _margin(self, fact: Any) -> int:
        """Positive exactly where the fact is true."""
        if isinstance(fact, sympy.logic.boolalg.BooleanAtom):
            return int(bool(fact))
        if isinstance(fact, sympy.And | sympy.Or):
            return functools.reduce(smaller if isinstance(fact, sympy.And) else larger, map(self._margin, fact.args))
        if isinstance(fact, sympy.Not):
            return 1 - self._margin(fact.args[0])
        if not fact.is_Relational:
            raise Undecided
        more = self._difference(fact)
        apart = larger(more, -more)
        return {"==": 1 - apart, "!=": apart, ">": more, ">=": more + 1, "<": -more, "<=": 1 - more}[fact.rel_op]

    def _difference(self, relation: Any) -> int:
        (a, b), (c, d) = self._rounded_ratio(relation.lhs), self._rounded_ratio(relation.rhs)
        return a * d - c * b

    def _size(self, expression: Any) -> int:
        if expression not in self._known:
            self._known[expression] = int(expression) if expression.is_Integer else self._computed(expression)
        return self._known[expression]

    def _computed(self, expression: Any) -> int:
        name, parts = type(expression).__name__, map(self._size, expression.args)
        match name:
            case "Add" | "Identity":
                return sum(parts)
            case "Mul":
                return math.prod(parts)
            case "Pow" | "PowByNatural" if expression.args[1].is_Integer and expression.args[1] >= 0:
                return math.prod([next(parts)] * int(expression.args[1]))
            case "Min" | "Max":
                return functools.reduce(smaller if name == "Min" else larger, parts)
            case "Abs":
                return larger(size := next(parts), -size)
            case "FloorDiv" | "CleanDiv":
                return next(parts) // self._divisor(next(parts))
            case "Mod" | "PythonMod":
                return next(parts) % self._divisor(next(parts))
            case "FloorToInt" | "CeilToInt" | "TruncToInt":
                a, b = self._rounded_ratio(expression.args[0])
                return -(-a // b) if name == "CeilToInt" or (name == "TruncToInt" and self.is_negative(a)) else a // b
        raise Undecided(f"{self._named(expression)} is not a formula in integers")

    def _divisor(self, size: int) -> int:
        if isinstance(size, Size):
            self.require(size, "positive", f"the model divides by {size}")
        return size

    def _rounded_ratio(self, expression: Any) -> tuple[int, int]:
        """As `_ratio`, or one quotient of two, whose rounding passes neither an integer nor a short fraction."""
        if type(expression).__name__ not in ("IntTrueDiv", "FloatTrueDiv"):
            return self._ratio(expression)
        (a, b), (c, d) = map(self._ratio, expression.args)
        self.require(c, "positive", f"the model divides by {c}")
        return a * d, b * c

    def _ratio(self, expression: Any) -> tuple[int, int]:
        """The numerator and the positive denominator of a number that floats hold exactly."""
        name = type(expression).__name__
        if expression.is_Float or expression.is_Rational:
            a, b = float(expression).as_integer_ratio()
            if b > _LARGEST_DENOMINATOR:
                raise Undecided(f"its product with {float(expression)} would be rounded")
            return (int(expression), 1) if expression.is_Integer else (a, b)
        if name in ("Add", "Mul"):
            terms = [self._ratio(part) for part in expression.args]
            common = math.prod(b for _, b in terms)
            return sum(a * (common // b) for a, b in terms) if name == "Add" else math.prod(a for a, _ in terms), common
        if name in ("IntTrueDiv", "FloatTrueDiv"):
            a, b = self._rounded_ratio(expression)
            if isinstance(b, Size) or b & (b - 1):
                raise Undecided(f"its quotient by {b} would be rounded")
            return a, b
        return self._size(expression.args[0] if name == "ToFloat" else expression), 1

    def _text(self, fact: Any) -> str:
        if fact.is_Relational and fact.lhs.is_integer and fact.rhs.is_integer:
            form = _RELATIONS.get(fact.rel_op, f"{{}} {fact.rel_op} {{}}")
            return form.format(self._size(fact.lhs), self._size(fact.rhs))
        return self._named(fact)

    def _named(self, expression: Any) -> str:
        names = {str(symbol): str(size) for symbol, size in self._known.items() if symbol.is_Symbol}
        return re.sub(r"\bs\d+\b", lambda found: names.get(found[0], found[0]), str(expression))

    def _where_fixed(self, value: int) -> str:
        guards = self._environment.guards if self._environment else []
        fixing = (each for each in guards if isinstance(each.expr, sympy.Eq) and each.expr.rhs == value)
        return next((place_of(guard) for guard in fixing), "")


def _fixed(size: int, value: int, place: str) -> NeedsFixedSize:
    return NeedsFixedSize(f"the model fixes the size {size} at {value}{place}")


def place_of(guard: Any) -> str:
    """The line that tested a size, unless it is PyTorch's or voxc's own."""
    frame, own = private.frame_of(guard), {Path(torch.__file__).parent, Path(__file__).parents[2]}
    if not hasattr(frame, "filename") or own.intersection(Path(frame.filename).parents):
        return ""
    return f" (line {frame.lineno} of {Path(frame.filename).name})"
