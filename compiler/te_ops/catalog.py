"""The formula of each operator that a generic kernel may compute."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..ir import formulas as written
from ..ir.operators import Norm, Permute, Reshape, Shape
from ..ir.scalar import Elementwise
from . import formulas
from .norm import plain
from .pooling import adaptive, sliding, unpooling
from .stages import Stage

Written = written.Formula | Elementwise | Permute | Reshape | Norm

_FORMULAS: dict[type[Written], Callable[..., Stage]] = {
    Elementwise: formulas.elementwise,
    Permute: formulas.permute,
    Reshape: formulas.reshape,
    Norm: plain.norm,
    written.Zeros: formulas.zeros,
    written.Pad: formulas.pad,
    written.Linear: formulas.linear,
    written.ScaledSum: formulas.scaled_sum,
    written.ChannelSums: formulas.channel_sums,
    written.Vol2Col: sliding.vol2col,
    written.Col2Vol: sliding.col2vol,
    written.MaxIndices: sliding.max_indices,
    written.MaxGradient: sliding.max_gradient,
    written.DividedSums: sliding.divided_sums,
    written.AverageGradient: sliding.average_gradient,
    written.Unpool: unpooling.unpool,
    written.AdaptiveAverage: adaptive.adaptive_average,
    written.AdaptiveAverageGradient: adaptive.adaptive_average_gradient,
}


def function_of(operator: Written, result: tuple[Shape, str], inputs: Sequence[tuple[Shape, str]]) -> Any:
    return formulas.as_function(functools.partial(_FORMULAS[type(operator)], operator), result, inputs)
