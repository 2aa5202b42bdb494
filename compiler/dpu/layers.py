"""Pooling, batch normalisation, activations and concatenation as calls of Relax's operators."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt
from tvm import relax

from ..ir.graph import Tensor
from ..ir.operators import Pooling
from ..ir.scalar import Elementwise
from ..te_ops.formulas import Input, Result
from ..te_ops.functions import let, unless_nan
from ..te_ops.stages import Stage
from .images import Planes, from_images, sliding_tiles, to_images
from .limits import MAX_POOL_START
from .offers import Draft, Refusal

ACTIVATIONS = {
    "relu": relax.op.nn.relu,
    "leaky_relu": relax.op.nn.leakyrelu,
    "sigmoid": relax.op.sigmoid,
    "tanh": relax.op.tanh,
}


def pooling(draft: Draft, pool: Pooling, x: Tensor, floor: float) -> Tensor:
    """Each plane on the DPU, then the depth on the host."""
    is_max, planes = pool.kind == "max", pool.batch * pool.channels * pool.volume[0]
    tiles = sliding_tiles(pool, 1, may_pad=not is_max)
    x = draft.reshaped(x, (1, planes, 1, *pool.volume[1:]))
    images = to_images(draft, x, range(planes), Planes(), tiles, MAX_POOL_START if is_max else 0)
    settings = (pool.kernel[1:], pool.stride[1:], (tiles.padding,) * 2, pool.dilation[1:])

    def averaged(x: Any) -> Any:
        return relax.op.nn.avg_pool2d(x, *settings, count_include_pad=True)

    pooled = draft.offer((lambda x: relax.op.nn.max_pool2d(x, *settings)) if is_max else averaged, [images], floor)
    if is_max and "float" in x.dtype:
        pooled = draft.formula(with_nans, [pooled, draft.offer(averaged, [images], may_round=True)], pooled.shape)
    volume = (pool.volume[0], *pool.out_volume[1:])
    result = from_images(draft, [pooled], 1, (1, *volume[1:]), tiles)
    result = draft.reshaped(result, (pool.batch, pool.channels, *volume))

    counted = np.outer(_taps_counted(pool, 1), _taps_counted(pool, 2))
    if not is_max and (counted != math.prod(pool.kernel[1:])).any():  # the routine divides by the whole kernel
        with np.errstate(divide="ignore", invalid="ignore"):  # under a dilation, which is refused
            factors = (math.prod(pool.kernel[1:]) / counted).astype(x.dtype)[None, None, None]
        result = draft.on_host(
            Elementwise.of("multiply"), [result, Tensor(factors.shape, x.dtype, factors)], result.shape
        )
    if (pool.kernel[0], pool.stride[0], pool.before[0], pool.after[0]) == (1, 1, 0, 0):
        return result
    unit = {"kernel": 1, "stride": 1, "dilation": 1, "before": 0, "after": 0}
    along_depth: dict[str, Any] = {name: (getattr(pool, name)[0], own, own) for name, own in unit.items()}
    return draft.on_host(replace(pool, volume=volume, **along_depth), [result], pool.output_shape)


def with_nans(result: Result, maxima: Input, averages: Input) -> Stage:
    """Pooling2dMax passes over a NaN. No input is minus infinity, so only a NaN makes a window's average one."""
    return result(lambda at: let(averages(at), lambda average: unless_nan(average, maxima(at), average)))


def _taps_counted(pool: Pooling, axis: int) -> npt.NDArray[Any]:
    """In the divisor of each output along an axis."""
    starts = np.arange(pool.out_volume[axis]) * pool.stride[axis] - pool.before[axis]
    taps = starts[:, None] + np.arange(pool.kernel[axis]) * pool.dilation[axis]
    before, after = (pool.before[axis], pool.after[axis]) if pool.count_padding else (0, 0)
    return np.asarray(((taps >= -before) & (taps < pool.volume[axis] + after)).sum(axis=1))


def batch_norm(draft: Draft, x: Tensor, terms: Sequence[Tensor], epsilon: float) -> Tensor:
    """`terms` are the scale, the bias, the mean and the variance."""
    if "float" not in x.dtype:
        raise Refusal("the routine takes integer statistics and a float32 root, so its truncation can be off by one")
    scale, bias, mean, variance = (draft.reshaped(term, x.shape[1:2]) for term in terms)
    if x.dtype == "float64" and epsilon:  # the routine's own is a float32
        terms = [variance, Tensor.constant([epsilon], x.dtype)]
        variance, epsilon = draft.on_host(Elementwise.of("add"), terms, variance.shape), 0.0

    def express(*operands: Any) -> Any:
        results = relax.op.nn.batch_norm(*operands, axis=1, epsilon=epsilon, training=False)
        return relax.op.reshape(relax.TupleGetItem(results, 0), x.shape)  # a pattern has to end in a call

    return draft.offer(express, [x, scale, bias, mean, variance])


def scale_and_shift(draft: Draft, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """What the frontend leaves of a batch normalisation with constant statistics."""
    mean, variance = (Tensor(x.shape[1:2], x.dtype, np.full(x.shape[1], fill, x.dtype)) for fill in (0, 1))
    return batch_norm(draft, x, [scale, shift, mean, variance], 0.0)


def activation(draft: Draft, operator: Elementwise, x: Tensor) -> Tensor:
    function, constants = ACTIVATIONS[operator.function], operator.steps[0].constants
    if "float" in x.dtype or operator.function == "relu":
        return draft.offer(lambda x: function(x, *constants), [x])
    return draft.offer(lambda own: function(own.astype("float64"), *constants).astype(x.dtype), [x])


def concat(draft: Draft, parts: Sequence[Tensor], axis: int) -> Tensor:
    """In pairs, and then pairs of those, so that no part is copied many times."""
    if len(parts) == 1:
        return parts[0]
    halves = [concat(draft, half, axis) for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :])]
    return draft.offer(lambda *pair: relax.op.concat(pair, axis), halves)
