"""The positions and weights of a resize along an open axis, as stages that the kernel computes at each call."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from ...te_ops.functions import like
from ...te_ops.stages import index
from ..onnx.conversion import compute

Expr = Any

_ROUNDINGS = {
    "round_prefer_floor": lambda at: tirx.ceil(at - like(at, 0.5)),
    "round_prefer_ceil": lambda at: tirx.floor(at + like(at, 0.5)),
    "floor": tirx.floor,
    "ceil": tirx.ceil,
}


def _kernel(distance: Expr, cubic: float | None) -> Expr:
    """The weight of an element at this distance, which is within the kernel's radius."""
    if cubic is None:
        return like(distance, 1) - distance
    near, far = (
        functools.reduce(lambda total, term: total * distance + term, (like(distance, c) for c in coefficients))
        for coefficients in ([cubic + 2, -cubic - 3, 0, 1], [cubic * c for c in (1, -5, 8, -4)])
    )
    return tirx.Select(distance <= like(distance, 1), near, far)


@dataclass(frozen=True)
class OpenAxis:
    size: int
    resized: int
    scale: float | None  # None where it is the ratio of the two
    mode: str  # of the coordinates

    def repeats(self, rounding: str) -> int | None:
        """How many times nearest sampling takes each element, if that is the same for all."""
        is_centred = self.mode in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
        is_plain = is_centred or (self.mode, rounding) == ("asymmetric", "floor")
        return int(self.scale) if is_plain and self.scale and self.scale % 1 == 0 else None

    def nearest(self, rounding: str) -> Any:
        """In float32, as for a fixed axis."""

        def position(at: Expr) -> Expr:
            return self._clamped(_ROUNDINGS[rounding](self._coordinate(at, "float32")))

        return compute("positions", [self.resized], position)

    def taps(self, dtype: str, cubic: float | None, exclude_outside: bool) -> list[Any]:
        """Positions and weights, each of shape (taps, resized). `cubic` is that kernel's coefficient."""
        radius = 1 if cubic is None else 2

        def place(tap: Expr, at: Expr) -> Expr:
            return tirx.floor(self._coordinate(at, "float64")) + (tap + 1 - radius).astype("float64")

        def weight(tap: Expr, at: Expr) -> Expr:
            own = place(tap, at)
            value = _kernel(tirx.abs(own - self._coordinate(at, "float64")), cubic)
            # For a line, leaving out what is outside gives the same as repeating the edge.
            return self._if_inside(own, value) if exclude_outside and cubic is not None else value

        def normalised(tap: Expr, at: Expr) -> Expr:
            if cubic is None or not exclude_outside:
                return weight(tap, at)
            return weight(tap, at) / functools.reduce(operator.add, (weight(index(own), at) for own in range(4)))

        def table(name: str, element: Callable[[Expr, Expr], Expr]) -> Any:
            """Stored with its taps innermost, since an open axis there gets a loop for each width of vector."""
            stored = compute(name, (self.resized, 2 * radius), lambda at, tap: element(tap, at))
            return compute(f"{name}_by_tap", (2 * radius, self.resized), lambda tap, at: stored(at, tap))

        return [
            table("positions", lambda tap, at: self._clamped(place(tap, at))),
            table("weights", lambda tap, at: normalised(tap, at).astype(dtype)),
        ]

    def antialiased(self, axis: int, cubic: float | None, exclude_outside: bool, source: Any) -> Any:
        """`source` resized along this axis. The kernel widens as the axis shrinks, so its taps are an open number."""
        radius, dtype = 1 if cubic is None else 2, str(source.dtype)
        size, resized = (index(each).astype("float64") for each in (self.size, self.resized))
        squeeze = tirx.min(resized / size if self.scale is None else like(size, self.scale), like(size, 1))
        widening = self.size // self.resized + 1 if self.scale is None else math.ceil(1 / self.scale)
        reach = radius * widening

        def place(at: Expr, tap: Expr) -> Expr:
            return tirx.floor(self._coordinate(at, "float64")) + (tap + index(1 - reach)).astype("float64")

        def weight(at: Expr, tap: Expr) -> Expr:
            distance = tirx.abs(place(at, tap) - self._coordinate(at, "float64")) * squeeze
            value = tirx.Select(distance < like(size, radius), _kernel(distance, cubic), like(size, 0))
            return self._if_inside(place(at, tap), value) if exclude_outside else value

        def over_taps(term: Callable[[Expr], Expr]) -> Expr:
            tap = te.reduce_axis((index(0), index(2 * reach)), "tap")
            return te.sum(term(tap.var), tap)

        table = (self.resized, 2 * reach)
        totals = compute("totals", table[:1], lambda at: over_taps(lambda tap: weight(at, tap)))
        weights = compute("weights", table, lambda at, tap: (weight(at, tap) / totals(at)).astype(dtype))
        positions = compute("positions", table, lambda at, tap: self._clamped(place(at, tap)))

        def element(*at: Expr) -> Expr:
            def term(tap: Expr) -> Expr:
                share, value = weights(at[axis], tap), source(*at[:axis], positions(at[axis], tap), *at[axis + 1 :])
                return tirx.Select(share.equal(like(share, 0)), share, share * value)  # a NaN out of reach has no part

            return over_taps(term)

        return compute("antialiased", [*source.shape[:axis], self.resized, *source.shape[axis + 1 :]], element)

    def _if_inside(self, place: Expr, weight: Expr) -> Expr:
        is_inside = tirx.all(place >= like(place, 0), place < index(self.size).astype("float64"))
        return tirx.Select(is_inside, weight, like(place, 0))

    def _clamped(self, place: Expr) -> Expr:
        return tirx.max(tirx.min(place.astype("int64"), index(self.size - 1)), index(0))

    def _coordinate(self, along: Expr, dtype: str) -> Expr:
        at, size, resized = (index(own).astype(dtype) for own in (along, self.size, self.resized))
        half, one = like(at, 0.5), like(at, 1)

        def over(a: Expr, b: Expr) -> Expr:
            """A quotient may become a product with a reciprocal, which in float32 would round differently."""
            return (a.astype("float64") / b.astype("float64")).astype(dtype)

        scale = over(resized, size) if self.scale is None else like(at, float(np.asarray(self.scale, dtype)))
        centre = over(at + half, scale)
        # What rounding the size down leaves over, on each side.
        spare = (size.astype("float64") - resized.astype("float64") / tirx.const(self.scale or 1, "float64")) * 0.5
        coordinates = {
            "asymmetric": over(at, scale),
            "tf_half_pixel_for_nn": tirx.Select(scale.equal(one), at, centre),
            "half_pixel": centre - half,
            "pytorch_half_pixel": tirx.Select(resized.equal(one), at, centre - half),
            "half_pixel_symmetric": (centre if self.scale is None else spare.astype(dtype) + centre) - half,
            "align_corners": over(at * (size - one), tirx.max(resized - one, one)),
        }
        return coordinates[self.mode]
