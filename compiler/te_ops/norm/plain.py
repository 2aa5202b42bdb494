"""A norm that the templates do not take: on running statistics, on integers, of mixed dtypes or of any rank."""

from ...ir.operators import Norm
from ..formulas import Input, Result, formula
from ..stages import Expr, Index, Stage, reduce
from .terms import Moments, Sets, moment, wide


@formula.register
def norm(operator: Norm, result: Result, x: Input, *parameters: Input) -> Stage:
    sets, (scale, bias, *running) = Sets(operator, x.shape), (own.named("channel") for own in parameters)
    if running:
        moments = Moments.known(*running)
    else:
        pivot = sets.stored("pivot", lambda at: x(sets.of(at), **dict.fromkeys(x.volume, 0)))
        axes = {"sample": x.shape[0], "moment": 2, "channel": x.shape[1]}
        sums = reduce("sums", axes, x.volume, lambda at: moment(at, wide(x(at)) - sets.read(pivot, at)))
        moments = Moments.about(lambda at: sets.read(pivot, at), sets.average(sets.totals({}, sums)))

    def divided(at: Index) -> Expr:
        """With a rounded reciprocal, a whole quotient could fall just short, and be truncated to one less."""
        return (wide(x(at)) - moments.mean(at)) / sets.deviation(moments, at) * wide(scale(at)) + wide(bias(at))

    if result.dtype == "int32":
        return result(divided)
    terms = sets.terms(moments, scale, bias, result.arithmetic)
    return result(lambda at: sets.normalised(x(at).astype(result.arithmetic), terms, at))
