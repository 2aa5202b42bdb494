"""A norm for training: the statistics, the result, and the gradients.

Each direction is two sums over every channel's voxels, a few terms for each channel, and one map over the tensor.
A ReLU that follows costs no pass: the way back computes the result's sign again, so nothing need be kept for it.
"""

from collections.abc import Callable

from tvm import tirx

from ...ir.operators import Norm, NormGradients
from ...ir.scalar import Elementwise
from ..functions import let, like
from ..operands import Operands
from ..scalars import evaluate
from ..stages import Element, Expr, Index, Stage, choose, compute, reduce
from .terms import Moments, Sets, moment, real, wide

# Sums a term, which has the axis "moment", over "voxel". The result's axes are "sample", "channel" and "moment".
OverVoxels = Callable[[Element], Stage]
# One element of the large result, and the small ones by name.
Formulas = tuple[Element, dict[str, Stage]]


def forward(norm: Norm, operands: Operands, over_voxels: OverVoxels) -> Formulas:
    assert operands.source
    sets, source = Sets(norm, operands.source.view.shape), _element(operands, "source")
    if norm.running:
        moments = Moments.known(operands.by_channel("running_mean"), operands.by_channel("running_variance"))
    else:
        pivot = sets.stored("pivot", lambda at: source(sets.of(at).but(voxel=0)))
        sums = over_voxels(lambda at: moment(at, wide(source(at)) - sets.read(pivot, at)))
        moments = Moments.about(pivot, sets.average(sets.totals({}, sums)))
    terms = sets.terms(moments, operands.by_channel("scale"), operands.by_channel("bias"), operands.dtype)

    def of_sets(name: str, formula: Element) -> Stage:
        return compute(name, sets.axes, lambda at: formula(at.but(channel=at.group * sets.members)))

    used = {"mean": of_sets("mean", moments.mean), "variance": of_sets("variance", moments.variance)}
    return lambda at: _activated(sets.normalised(source(at), terms, at), norm.slope), used


def _activated(value: Expr, slope: float | None) -> Expr:
    if slope is None:
        return value
    return evaluate(Elementwise.of("leaky_relu", (slope,)) if slope else Elementwise.of("relu"), [value])


def _before_activation(gradient: Expr, value: Expr, slope: float) -> Expr:
    """At 0 and at a NaN, each takes the side that PyTorch's does."""
    if slope:
        return let(gradient, lambda dy: tirx.Select(value > like(dy, 0), dy, dy * like(dy, slope)))
    return let(gradient, lambda dy: tirx.Select(value <= like(dy, 0), like(dy, 0), dy))


def backward(operator: NormGradients, operands: Operands, over_voxels: OverVoxels) -> Formulas:
    assert operands.source
    shape, dtype, scale = operands.source.view.shape, operands.dtype, operands.by_channel("scale")
    sets, source, given = Sets(operator.norm, shape), _element(operands, "source"), _element(operands, "gradient")

    def statistic(name: str) -> Element:
        return lambda at: operands.arrays[name][sets.of(at).on(list(sets.axes))]

    moments = Moments.known(statistic("mean"), statistic("variance"))
    pivot = sets.stored("pivot", moments.mean)
    as_forward = sets.terms(moments, scale, operands.by_channel("bias"), dtype, "forward_")

    def gradient(at: Index) -> Expr:
        if operator.norm.slope is None:
            return given(at)
        return _before_activation(given(at), sets.normalised(source(at), as_forward, at), operator.norm.slope)

    def precision(at: Index) -> Expr:
        return real(1) / sets.deviation(moments, at)

    def products(at: Index) -> Expr:
        distance = wide(source(at)) - sets.read(pivot, at)
        return let(wide(gradient(at)), lambda dy: choose(at.moment, [dy, dy * distance]))

    gain = sets.stored("gain", lambda at: wide(scale(at)) * precision(at), dtype)

    def scaled(at: Index) -> Expr:
        return gradient(at) * sets.read(gain, at)

    if operator.norm.running and not any(operator.wanted[1:]):
        return scaled, {}
    sums = over_voxels(products)

    def over_batch(name: str, term: Element) -> Stage:
        total = reduce(f"{name}_total", {"channel": shape[1]}, {"sample": shape[0]}, term)
        return compute(name, total.axes, lambda at: total(at).astype(dtype))

    small = {
        "of_scale": over_batch("of_scale", lambda at: sums(at, moment=1) * precision(at)),
        "of_bias": over_batch("of_bias", lambda at: sums(at, moment=0)),
    }
    if operator.norm.running:
        return scaled, small
    average = sets.average(sets.totals({}, lambda at: sums(at) * wide(scale(at))))

    def slope(at: Index) -> Expr:
        return let(precision(at), lambda own: -average(at, 1) * own * own * own)

    terms = sets.affine(moments, slope, lambda at: -average(at, 0) * precision(at), dtype)
    return lambda at: scaled(at) + sets.normalised(source(at), terms, at), small


def _element(operands: Operands, name: str) -> Element:
    return lambda at: operands.arrays[name][at.sample, at.channel, 0, 0, at.voxel]
