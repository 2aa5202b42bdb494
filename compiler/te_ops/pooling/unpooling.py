"""The gradient of max pooling from its indices alone.

They may point anywhere in their channel, so this scatters. One task owns a channel and adds in a fixed order: there are
no atomics, and the bits are the same at any thread count.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from ...ir.formulas import Unpool
from ...ir.view import View
from ..formulas import Input, Result, formula
from ..functions import widen
from ..stages import Expr, Stage, index

_LINE_BYTES = 64  # two tasks that wrote to one cache line would take it from each other
_CLEARED = 4096  # elements for each step of clearing


def _loop(extent: Expr, body: Callable[[Expr], Any], kind: Any = tirx.ForKind.SERIAL) -> Any:
    at = tirx.Var("at", "int64")
    return tirx.For(at, index(0), index(extent), kind, body(at))


@formula.register
def unpool(operator: Unpool, result: Result, gradient: Input, indices: Input) -> Stage:
    planes, channels_last = operator.planes, operator.channels_last
    (samples, channels), (size,) = planes, result.shape
    whole, pooled, chosen = (
        (View.channels_last if is_last else View.planar)((*planes, elements // (samples * channels)), "")
        for (elements,), is_last in zip((result.shape, gradient.shape, indices.shape), channels_last)
    )
    voxels = whole.shape[2]
    block = math.gcd(channels, _LINE_BYTES // 4) if whole.is_channels_last else 1
    if whole.is_channels_last and block * 4 < _LINE_BYTES:
        block = channels

    def scatter(inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        (values, places), (sums,) = inputs, outputs

        def clear(first: Expr, count: Expr) -> Any:
            return _loop(count, lambda at: tirx.BufferStore(sums, tirx.const(0, result.dtype), [first + at]))

        def add(sample: Expr, channel: Expr, output: Expr) -> Any:
            voxel = places[index(0) + chosen.offset((sample, channel, output))].astype("int64")
            value = widen(values[index(0) + pooled.offset((sample, channel, output))], gradient.dtype)
            at = index(0) + whole.offset((sample, channel, voxel))
            is_inside = tirx.all(voxel >= 0, voxel < index(voxels))  # their check does not stop the call at once
            return tirx.IfThenElse(is_inside, tirx.BufferStore(sums, sums[at] + value, [at]), None)

        def task(number: Expr) -> Any:
            sample, first = number * block // channels, number * block % channels
            adds = _loop(pooled.shape[2], lambda output: _loop(block, lambda at: add(sample, first + at, output)))
            return adds if whole.is_channels_last else tirx.stmt_seq(clear(number * voxels, voxels), adds)

        tasks = _loop(samples * channels // block, task, tirx.ForKind.PARALLEL)
        if not whole.is_channels_last:
            return tasks
        clears = _loop(
            (size + _CLEARED - 1) // _CLEARED,
            lambda part: clear(part * _CLEARED, tirx.min(index(_CLEARED), index(size) - part * _CLEARED)),
            tirx.ForKind.PARALLEL,
        )
        return tirx.stmt_seq(clears, tasks)

    inputs = [gradient.stored.tensor, indices.stored.tensor]
    return Stage("scatter", result.axes, te.extern([[index(size)]], inputs, scatter, "scatter", dtype=result.dtype))
