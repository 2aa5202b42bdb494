"""A norm is `(x - mean) * factor + shift`. Subtracting first keeps it accurate where the mean is large.

Its statistics are float64 sums of distances from a pivot, or a large mean would swamp the variance.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from ...ir.operators import Norm, Shape
from ..functions import let
from ..stages import Axes, Element, Expr, Index, Stage, choose, compute, index, reduce


def wide(value: Expr) -> Expr:
    return value.astype("float64")


def real(number: float) -> Expr:
    return tirx.const(float(number), "float64")


def moment(at: Index, distance: Expr) -> Expr:
    """The distance on the axis "moment" 0, and its square on 1."""
    return let(wide(distance), lambda own: choose(at.moment, [own, own * own]))


@dataclass(frozen=True)
class Moments:
    """Formulas in float64 of a "sample" and a "channel". The mean is the pivot and the distance together."""

    pivot: Element
    distance: Element
    variance: Element

    @classmethod
    def known(cls, mean: Element, variance: Element) -> "Moments":
        return cls(lambda at: wide(mean(at)), lambda at: real(0), lambda at: wide(variance(at)))

    @classmethod
    def about(cls, pivot: Element, average: Callable[[Index, int], Expr]) -> "Moments":
        def variance(at: Index) -> Expr:
            spread = average(at, 1) - average(at, 0) * average(at, 0)
            return tirx.Select(spread < real(0), real(0), spread)

        return cls(pivot, lambda at: average(at, 0), variance)

    def mean(self, at: Index) -> Expr:
        return self.pivot(at) + self.distance(at)


class Sets:
    """The statistics of a norm on a tensor of one shape, and the channels that they cover."""

    def __init__(self, norm: Norm, shape: Shape) -> None:
        samples, groups = norm.sets(shape)
        self.norm, self.members, self._shape = norm, shape[1] // groups, shape
        self.axes = {"sample": samples, "group": groups}
        self.by_channel = {"sample": samples, "channel": shape[1]}

    def of(self, at: Index) -> Index:
        """From a sample and a channel to their set, and its first channel."""
        group = at.channel // self.members
        return at.but(sample=0 if self.norm.over_batch else at.sample, group=group, channel=group * self.members)

    def totals(self, parts: Axes, partial_sum: Element) -> Stage:
        """Of each "moment" over a set, from its parts for each "sample" and "channel"."""

        def term(at: Index) -> Expr:
            channel = at.group * self.members + at.get("member", 0)
            return partial_sum(at.but(sample=at.sample + at.get("other", 0), channel=channel))

        over = {"other": self._shape[0] if self.norm.over_batch else 1, "member": self.members}
        over = {**parts, **{axis: size for axis, size in over.items() if size != 1}}
        return reduce("totals", {**self.axes, "moment": 2}, over, term)

    def average(self, totals: Stage) -> Callable[[Index, int], Expr]:
        count = wide(index(math.prod(self._shape) // math.prod(self.axes.values())))
        return lambda at, moment: totals(self.of(at), moment=moment) / count

    def deviation(self, moments: Moments, at: Index) -> Expr:
        return tirx.sqrt(moments.variance(at) + real(self.norm.epsilon))

    def terms(self, moments: Moments, scale: Element, bias: Element, dtype: str, prefix: str = "") -> dict[str, Stage]:
        """The mean, the factor and the shift, stored for each channel so that they can be read in vectors."""

        def factor(at: Index) -> Expr:
            return wide(scale(at)) / self.deviation(moments, at)

        return self.affine(moments, factor, lambda at: wide(bias(at)), dtype, prefix)

    def affine(
        self, moments: Moments, factor: Element, offset: Element, dtype: str, prefix: str = ""
    ) -> dict[str, Stage]:
        """The terms of `(x - the exact mean) * factor + offset`. The shift makes up for the rounding of the mean."""
        mean = self.stored(f"{prefix}centre", moments.mean, dtype)

        def shift(at: Index) -> Expr:
            return ((wide(mean(at)) - moments.pivot(at)) - moments.distance(at)) * factor(at) + offset(at)

        return {
            "mean": mean,
            "factor": self.stored(f"{prefix}factor", factor, dtype),
            "shift": self.stored(f"{prefix}shift", shift, dtype),
        }

    def stored(self, name: str, formula: Element, dtype: str = "float64") -> Stage:
        return compute(name, self.by_channel, lambda at: formula(at).astype(dtype))

    def read(self, stored: Stage, at: Index) -> Expr:
        return stored(at, sample=0) if self.norm.over_batch else stored(at)

    def normalised(self, value: Expr, terms: dict[str, Stage], at: Index) -> Expr:
        mean, factor, shift = (self.read(stage, at) for stage in terms.values())
        return (value - mean) * factor + shift
