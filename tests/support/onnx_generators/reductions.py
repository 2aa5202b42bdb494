"""Operators that gather along axes."""

import numpy as np
from onnx_comparison import with_arrays

from .common import by_order, draws


@draws("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""")
def reduction(d):
    shape = d.shape(0, 3 if d.operator == "ReduceProd" else 5)
    x = d.values(shape)
    if d.operator == "ReduceLogSum":
        x = np.abs(x) + np.ones((), d.dtype)
    if d.operator == "ReduceProd" and not d.is_float:
        x = np.where(d.random.random(shape) < 4 / x.size, x, np.sign(x) | 1).astype(d.dtype)
    if d.operator in ("ReduceMax", "ReduceMin"):
        by_order(d, 2000 if d.operator == "ReduceMax" else -2000)
    axes = d.maybe(d.axes(len(shape), 0))
    given, keep, noop = d.given(x), d.maybe(0, 1), d.maybe(0, 1)
    if d.operator == "ReduceLogSumExp" and not d.is_float:  # ONNX Runtime truncates each term
        over = tuple(axes or ()) if axes or (noop and d.opset >= 18) else None
        d.oracle = lambda *_: [np.logaddexp.reduce(x.astype(float), over, keepdims=keep != 0)]
    return d.make(given, axes=axes, keepdims=keep, noop_with_empty_axes=noop)


@draws("ArgMax ArgMin")
def place_of_extreme(d):
    shape = d.shape(1)
    by_order(d, 2000 if d.operator == "ArgMax" else -2000)
    return d.make(d.tensor(shape), axis=d.maybe(d.axis(shape)), keepdims=d.maybe(0, 1), select_last_index=d.maybe(0, 1))


@draws("Softmax LogSoftmax Hardmax")
def softmax(d):
    shape = d.shape(1, 5)
    if d.operator == "Hardmax":
        by_order(d, 2000)
    axis = d.axis(shape) if len(shape) == 1 else d.maybe(d.axis(shape))
    if d.operator == "LogSoftmax" and d.dtype == "float64" and d.special:  # ONNX Runtime takes NaN for 1e-20
        d.coarsest, d.oracle = "float32", lambda run, *both: run(*with_arrays(*both, np.float32))
    return d.make(d.tensor(shape, scale=d.pick(1, 1, 100)), axis=axis)


@draws("CumSum")
def cumulative_sum(d):
    shape = d.shape(1)
    axis = np.array(d.axis(shape), d.pick("int32", "int64"))
    return d.make(d.tensor(shape), axis=axis, exclusive=d.maybe(0, 1), reverse=d.maybe(0, 1))


@draws("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(d):
    if d.operator == "GlobalMaxPool":
        by_order(d, 2000)
    return d.make(d.tensor(d.shape(3, 5)), p=d.maybe(1, 2, 3, 5))
