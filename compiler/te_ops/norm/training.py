"""Batch, instance and group normalisation for training: the statistics, the result, and the gradients.

Each direction is two sums over every channel's voxels, a few terms for each channel, and one map over the tensor.
All but the map is in float64.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from ...ir.norm_operators import Normalization, NormalizationGradients
from ..functions import let
from ..operands import Array
from ..stages import Expr, Index, Stage, choose, compute, placeholder, reduce

# Sums a term, which has the axis "moment", over "voxel". The result's axes are "sample", "channel" and "moment".
OverVoxels = Callable[[Callable[[Index], Expr]], Stage]


@dataclass(frozen=True)
class Formulas:
    reads: list[Stage]
    element: Callable[[Index], Expr] | None  # of the large result, which is the first that is written
    small_writes: list[Stage]


def formulas(operator: Normalization | NormalizationGradients, over_voxels: OverVoxels) -> Formulas:
    if isinstance(operator, Normalization):
        return _forward(_Channels(operator), over_voxels)
    return _backward(_Channels(operator.forward), operator.wanted, over_voxels)


class _Channels:
    """Moves between the statistics' sets and the channels that they cover."""

    def __init__(self, norm: Normalization) -> None:
        self.norm = norm
        self.batch, self.count, self._voxels = norm.view.shape
        self.members = self.count // norm.groups
        self.weight = self.parameter("weight") if norm.weighted else None

    def parameter(self, name: str, axis: str = "channel") -> Stage:
        return placeholder(name, {axis: self.count}, self.norm.view.dtype)

    def term(self, name: str, formula: Callable[[Index], Expr], dtype: str | None = None) -> Callable[[Index], Expr]:
        """A value for each channel, stored so that it can be read in vectors. `formula` is also given the "group"."""
        axes = {"sample": self.norm.sets["sample"], "channel": self.count}
        stage = compute(name, axes, lambda at: formula(self.in_set(at)).astype(dtype or self.norm.view.dtype))
        return lambda at: stage(self.in_set(at))

    def in_set(self, at: Index) -> Index:
        return at.but(sample=at.sample if self.norm.per_sample else 0, group=at.channel // self.members)

    def averages(self, name: str, total: Callable[[Index], Expr]) -> Callable[[Index, int], Expr]:
        """Each moment's mean over a set, from its total over a channel."""
        over = {"other": 1 if self.norm.per_sample else self.batch, "member": self.members}

        def term(at: Index) -> Expr:
            return total(at.but(sample=at.sample + at.other, channel=at.group * self.members + at.member))

        sums = reduce(name, {**self.norm.sets, "moment": 2}, over, term)
        return lambda at, moment: sums(at, moment=moment) / _real(over["other"] * self.members * self._voxels)

    def scale(self, at: Index) -> Expr:
        return _wide(self.weight(at)) if self.weight else _real(1)

    def precision(self, variance: Expr) -> Expr:
        return _real(1) / tirx.sqrt(variance + _real(self.norm.epsilon))


def _forward(channels: _Channels, over_voxels: OverVoxels) -> Formulas:
    norm = channels.norm
    source, bias = Array("source", norm.view), channels.parameter("bias") if norm.biased else None
    if norm.running:
        running = [channels.parameter(name, "group") for name in ("running_mean", "running_variance")]
        mean = compute("mean", norm.sets, lambda at: _wide(running[0](at)))
        variance = compute("variance", norm.sets, lambda at: _wide(running[1](at)))
    else:
        running = []
        mean, variance = _statistics(channels, source, over_voxels)

    def exact_factor(at: Index) -> Expr:
        return channels.scale(at) * channels.precision(variance(at))

    # The mean is subtracted first, which is accurate where it is large. The shift makes up for its rounding.
    centre, factor = channels.term("centre", mean), channels.term("factor", exact_factor)
    shift = channels.term(
        "shift", lambda at: (_wide(centre(at)) - mean(at)) * exact_factor(at) + (_wide(bias(at)) if bias else _real(0))
    )
    reads = [stage for stage in (source.stage, channels.weight, bias, *running) if stage]
    return Formulas(reads, lambda at: (_read(source, at) - centre(at)) * factor(at) + shift(at), [mean, variance])


def _statistics(channels: _Channels, source: Array, over_voxels: OverVoxels) -> tuple[Stage, Stage]:
    """The sums are of distances from the set's first element, so that a large mean does not swamp the variance."""

    def first(at: Index) -> Expr:
        return _wide(source[at.sample, at.group * channels.members, 0])

    origin = channels.term("origin", first, "float64")
    totals = over_voxels(lambda at: let(_wide(_read(source, at)) - origin(at), lambda d: choose(at.moment, [d, d * d])))
    average = channels.averages("set_totals", totals)

    def variance(at: Index) -> Expr:
        return let(average(at, 1) - average(at, 0) * average(at, 0), lambda v: tirx.Select(v < _real(0), _real(0), v))

    sets = channels.norm.sets
    return compute("mean", sets, lambda at: first(at) + average(at, 0)), compute("variance", sets, variance)


def _backward(channels: _Channels, wanted: tuple[bool, bool, bool], over_voxels: OverVoxels) -> Formulas:
    norm = channels.norm
    source, gradient = Array("source", norm.view), Array("gradient", norm.view)
    mean, variance = (placeholder(name, norm.sets, "float64") for name in ("mean", "variance"))
    reads = [stage for stage in (source.stage, gradient.stage, mean, variance, channels.weight) if stage]

    def precision(at: Index) -> Expr:
        return channels.precision(variance(channels.in_set(at)))

    factor = channels.term("factor", lambda at: channels.scale(at) * precision(at))

    def scaled(at: Index) -> Expr:
        return _read(gradient, at) * factor(at)

    if norm.running and not any(wanted[1:]):
        return Formulas(reads, scaled, [])

    origin = channels.term("origin", mean, "float64")

    def moments(at: Index) -> Expr:
        distance = _wide(_read(source, at)) - origin(at)
        return let(_wide(_read(gradient, at)), lambda dy: choose(at.moment, [dy, dy * distance]))

    totals = over_voxels(moments)

    def over_batch(name: str, term: Callable[[Index], Expr]) -> Stage:
        sums = reduce(f"{name}_total", {"channel": channels.count}, {"sample": channels.batch}, term)
        return compute(name, sums.axes, lambda at: sums(at).astype(norm.view.dtype))

    weight = over_batch("weight_gradient", lambda at: totals(at, moment=1) * precision(at))
    bias = over_batch("bias_gradient", lambda at: totals(at, moment=0))
    small_writes = [stage for stage, is_wanted in zip((weight, bias), wanted[1:]) if is_wanted]
    if norm.running or not wanted[0]:
        return Formulas(reads, scaled if wanted[0] else None, small_writes)

    average = channels.averages("set_totals", lambda at: totals(at) * channels.scale(at))

    def exact_slope(at: Index) -> Expr:
        return let(precision(at), lambda p: -average(at, 1) * p * p * p)

    centre, slope = channels.term("centre", mean), channels.term("slope", exact_slope)
    shift = channels.term(
        "shift", lambda at: (_wide(centre(at)) - mean(at)) * exact_slope(at) - average(at, 0) * precision(at)
    )
    return Formulas(
        reads, lambda at: scaled(at) + ((_read(source, at) - centre(at)) * slope(at) + shift(at)), small_writes
    )


def _read(array: Array, at: Index) -> Expr:
    return array[at.sample, at.channel, at.voxel]


def _wide(value: Expr) -> Expr:
    return value.astype("float64")


def _real(number: float) -> Expr:
    return tirx.const(float(number), "float64")
