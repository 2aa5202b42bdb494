"""Gemm and MatMul with constant weights, as the linear layers that they are."""

import math
from dataclasses import replace

import numpy as np
from tvm import relax

from ....ir.formulas import Linear
from ....ir.sizes import is_open
from ..conversion import Converter, Site, Value, array_of, constant, dtype_of, is_constant, shape_of
from ..input_shapes import FLOATS


def gemm(site: Site) -> Value:
    x, weights, bias = map(site.input, range(3))
    alpha, beta, dtype = site.attributes.get("alpha", 1), site.attributes.get("beta", 1), dtype_of(x)
    flips_x, flips_weights = (bool(site.attributes.get(name)) for name in ("transA", "transB"))
    x, weights = _with_same_terms(site, x, weights, 0 if flips_x else -1, -1 if flips_weights else 0)
    if (
        alpha == beta == 1
        and not flips_x
        and (layer := _linear(site, x, weights, bias, transposed=flips_weights)) is not None
    ):
        return layer

    def ready(value: Value, flip: bool = False) -> Value:
        value = site.cast(value, "float64") if dtype not in FLOATS and (alpha % 1 or beta % 1) else site.widened(value)
        if not flip or (rank := len(shape_of(value))) < 2:
            return value
        order = (*range(rank - 2), rank - 1, rank - 2)
        return (
            constant(array_of(value).transpose(order))
            if is_constant(value)
            else site.emit(relax.op.permute_dims(value, order))
        )

    def times(value: Value, factor: float) -> Value:
        return value if factor == 1 else value * constant(np.array(factor).astype(dtype_of(value)))

    result = times(site.emit(relax.op.matmul(ready(x, flips_x), ready(weights, flips_weights))), alpha)
    if bias is not None and beta:
        result = relax.op.add(*site.broadcastable([site.emit(result), site.emit(times(ready(bias), beta))]))
    return site.cast(site.emit(result), dtype)


def matmul(site: Site) -> Value:
    x, weights = site.inputs
    x, weights = _with_same_terms(site, x, weights, -1, -min(len(shape_of(weights)), 2))
    x, weights = site.matched([x, weights], range(-max(len(shape_of(x)), len(shape_of(weights))), -2), broadcast=True)
    layer = _linear(site, x, weights, None, transposed=False)
    if layer is None and is_open((shape_of(site.input(0)), shape_of(site.input(1)))):
        return site.cast(site.emit(relax.op.matmul(site.widened(x), site.widened(weights))), dtype_of(x))
    return layer


def einsum(site: Site) -> Value:
    """Left to TVM, once each letter has one size."""
    shapes = list(map(shape_of, site.inputs))
    if not is_open(shapes):
        return None
    terms = site.text("equation", "").replace(" ", "").partition("->")[0].split(",")
    labels, sizes = [], dict[str | int, list[int]]()
    for term, shape in zip(terms, shapes, strict=True):
        before, _, after = term.partition("...")
        labels.append([*before, *range(len(before + after) - len(shape), 0), *after])
        for label, size in zip(labels[-1], shape, strict=True):
            sizes.setdefault(label, []).extend([size] * (size != 1))
    common = {label: site.common(*own or [1]) for label, own in sizes.items()}
    inputs = [site.relabelled(x, dict(enumerate(map(common.__getitem__, own)))) for x, own in zip(site.inputs, labels)]
    result = site.emit(site.stock(replace(site, inputs=list(map(site.widened, inputs)))))
    return site.cast(result, dtype_of(site.input(0)))


def _with_same_terms(site: Site, x: Value, weights: Value, *axes: int) -> list[Value]:
    """`axes` are those of each that the product sums over."""
    if not is_open((shape_of(x), shape_of(weights))):
        return [x, weights]
    terms = site.common(*(shape_of(value)[axis] for value, axis in zip((x, weights), axes)))
    return [site.relabelled(value, {axis: terms}) for value, axis in zip((x, weights), axes)]


def _linear(site: Site, x: Value, weights: Value, bias: Value, *, transposed: bool) -> Value:
    """None leaves it to TVM, which also explains shapes that do not fit."""
    dtype, (*outer, terms) = dtype_of(x), shape_of(x) or (0,)
    if is_constant(x) or not is_constant(weights) or len(shape_of(weights)) != 2 or dtype not in ("float32", "float64"):
        return None
    (features, columns), rows = shape_of(weights)[:: 1 if transposed else -1], math.prod(outer)
    if columns != terms or (bias is not None and shape_of(bias) not in ((features,), (1, features))):
        return None
    operands = [site.reshape(x, (rows, terms)), weights if transposed else site.emit(relax.op.permute_dims(weights))]
    operands += [] if bias is None else [site.reshape(bias, (features,))]
    return site.reshape(site.claim(Linear(), operands, (rows, features)), (*outer, features))


CONVERTERS: dict[str, Converter] = {"Gemm": gemm, "MatMul": matmul, "Einsum": einsum}
