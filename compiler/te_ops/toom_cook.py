"""Winograd's minimal filtering along one axis: `outputs @ ((weights @ taps) * (inputs @ window))`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

Expr = Any
Matrix = tuple[tuple[Fraction, ...], ...]

# These simple fractions amplify rounding errors least, and pairs share their sums. Infinity makes up the number.
_POINTS = {
    3: ("0", "1"),
    4: ("0", "1", "-1"),
    5: ("1/3", "-1/3", "4/3", "-4/3"),
    6: ("0", "2/3", "-2/3", "3/2", "-3/2"),
    7: ("1/3", "-1/3", "7/8", "-7/8", "8/5", "-8/5"),
    8: ("0", "1/2", "-1/2", "1", "-1", "2", "-2"),
}
# With 1 among the points, a constant lands on that point alone, and every output gets the same bits from it. These
# are as accurate as the others, and take half as many operations again to transform an input.
_LEVEL_POINTS = _POINTS | {
    5: ("1", "-1", "1/3", "-1/3"),
    6: ("1", "-1", "1/3", "-1/3", "3", "-3"),
    7: ("1", "-1", "1/5", "-1/5", "8/5", "-8/5"),
}
SAFE_POINTS = 6  # with no more on any axis, a tile keeps float32's accuracy limit
_MOST_TAPS = 5  # in one piece of a kernel; up to twice as many are cut in two


@dataclass(frozen=True)
class Algorithm:
    inputs: Matrix  # points x window
    weights: Matrix  # points x taps
    outputs: Matrix  # tile x points

    @property
    def points(self) -> int:
        return len(self.inputs)

    @functools.cached_property
    def growth(self) -> float:
        """How many times the plain sum's rounding error its worst output has, on random inputs and weights."""
        squares = [math.hypot(*a) ** 2 * math.hypot(*b) ** 2 for a, b in zip(self.inputs, self.weights)]
        worst = max(sum(own**2 * square for own, square in zip(row, squares)) for row in self.outputs)
        return math.sqrt(worst / len(self.weights[0]))

    @functools.cached_property
    def effort(self) -> float:
        """Of its transforms for each point. Up to four terms hide behind a pass's loads and stores, which count 1."""
        return max(1, *(sum(map(bool, row)) / 4 for row in self.inputs))

    def on_inputs(self, present: range) -> "Algorithm":
        """For a window whose other inputs are zeros. Points that would see only those are left out."""
        if (self, present) == (algorithm(2, 3), range(1, 3)):
            return _BETWEEN_ZEROS
        inputs = [tuple(own * (column in present) for column, own in enumerate(row)) for row in self.inputs]
        kept = [any(row) for row in inputs]
        outputs = tuple(tuple(itertools.compress(row, kept)) for row in self.outputs)
        return Algorithm(tuple(filter(any, inputs)), tuple(itertools.compress(self.weights, kept)), outputs)


def _matrix(*rows: Sequence[int]) -> Matrix:
    return tuple(tuple(map(Fraction, row)) for row in rows)


# Two inputs give two outputs with three products, as in Karatsuba's.
_BETWEEN_ZEROS = Algorithm(
    inputs=_matrix((0, 1, 1, 0), (0, 0, 1, 0), (0, 1, 0, 0)),
    weights=_matrix((0, 1, 0), (0, -1, 1), (1, -1, 0)),
    outputs=_matrix((1, 1, 0), (1, 0, 1)),
)


def _with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
    """The coefficients of the monic polynomial, lowest power first."""
    zero, coefficients = Fraction(0), [Fraction(1)]
    for root in roots:
        coefficients = [low - root * high for low, high in zip([zero, *coefficients], [*coefficients, zero])]
    return coefficients


def _unit_stride(tile: int, taps: int, level: bool) -> tuple[list[list[Any]], list[list[Any]], list[list[Any]]]:
    """Each point's row of the input matrix and of the weight matrix, and its column of the output matrix."""

    def unit(position: int, size: int) -> list[int]:
        return [int(column == position) for column in range(size)]

    size = tile + taps - 1
    if tile == 1 or taps == 1:  # nothing to save: one plain product for each point
        pairs = [(output, tap) for output in range(tile) for tap in range(taps)]
        return (
            [unit(output + tap, size) for output, tap in pairs],
            [unit(tap, taps) for _, tap in pairs],
            [unit(output, tile) for output, _ in pairs],
        )
    points = [Fraction(point) for point in (_LEVEL_POINTS if level else _POINTS)[size]]
    inputs, weights, outputs = [], [], []
    for point in points:
        lagrange = _with_roots([other for other in points if other != point])
        at_point = sum(coefficient * point**power for power, coefficient in enumerate(lagrange))
        inputs.append([*lagrange, Fraction(0)][:size])
        weights.append([point**power / at_point for power in range(taps)])
        outputs.append([point**power for power in range(tile)])
    if len(points) == size:
        return inputs, weights, outputs
    return [*inputs, _with_roots(points)], [*weights, unit(taps - 1, taps)], [*outputs, unit(tile - 1, tile)]


def exists(tile: int, taps: int, stride: int, most_points: int = max(_POINTS)) -> bool:
    if tile == 1:
        return True
    return stride < taps <= 2 * _MOST_TAPS * stride and tile + len(_pieces(taps, stride)[0]) - 1 <= most_points


def _pieces(taps: int, stride: int) -> list[range]:
    """The taps of each phase of the input, and of each half of a long one. The first piece is the longest."""
    phases = [range(phase, taps, stride) for phase in range(min(stride, taps))]
    if len(phases[0]) <= _MOST_TAPS:
        return phases
    half = -(-len(phases[0]) // 2)
    return [piece for phase in phases for piece in (phase[:half], phase[half:])]


@functools.cache
def algorithm(tile: int, taps: int, stride: int = 1, level: bool = False) -> Algorithm:
    """Each piece of the taps meets its own inputs in a stride-1 algorithm, and the results add up."""

    def spread(row: list[Any], first: int, size: int) -> list[Any]:
        placed = dict(zip(itertools.count(first, stride), row))
        return [placed.get(at, 0) for at in range(size)]

    inputs, weights, columns = [], [], []
    for piece in _pieces(taps, stride):
        own_inputs, own_weights, own_columns = _unit_stride(tile, len(piece), level)
        inputs += [spread(row, piece.start, (tile - 1) * stride + taps) for row in own_inputs]
        weights += [spread(row, piece.start, taps) for row in own_weights]
        columns += own_columns
    return Algorithm(_matrix(*inputs), _matrix(*weights), _matrix(*zip(*columns)))


def combinations(matrix: Matrix, element: Callable[[int], Expr], constant: Callable[[float], Expr]) -> list[Expr]:
    """The rows of `matrix @ element`, written so that the points +p and -p share their subexpressions."""

    def total(terms: list[tuple[Fraction, Expr]]) -> Expr:
        terms = sorted(terms, key=lambda term: term[0] != 1)  # start from a term that needs no multiplication
        result = terms[0][1] if terms[0][0] == 1 else terms[0][1] * constant(float(terms[0][0]))
        for coefficient, value in terms[1:]:
            result = result - value if coefficient == -1 else value * constant(float(coefficient)) + result
        return result

    def factored(terms: list[tuple[Fraction, Expr]]) -> tuple[Fraction, Expr]:
        coefficients, values = zip(*terms)
        if len(terms) > 2 and not sum(coefficients):  # in differences, which are exactly 0 on a constant
            sums = itertools.accumulate(coefficients)
            terms = [(-own, high - low) for own, low, high in zip(sums, values, values[1:]) if own]
        lead = terms[-1][0]
        return lead, total([(coefficient / lead, value) for coefficient, value in terms])

    rows = []
    is_tall = len(matrix) >= len(matrix[0])
    for row in matrix:
        # Rows for +p and -p differ in the sign of their odd columns; columns for +p and -p, in sign at most.
        groups: dict[Any, list[tuple[Fraction, Expr]]] = {}
        for column, coefficient in enumerate(row):
            if coefficient:
                key = column % 2 if is_tall else tuple(abs(other[column]) for other in matrix)
                groups.setdefault(key, []).append((coefficient, element(column)))
        rows.append(total([factored(terms) for terms in groups.values()]) if groups else constant(0))
    return rows
