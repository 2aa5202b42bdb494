"""Translations of PyTorch's reductions and matrix products."""

import functools
import math
from typing import Any

import torch

from ...ir.sizes import is_open
from .writer import Value, Writer, translates


def _axes(x: Value, dim: Any) -> list[int]:
    """No axes mean all."""
    given = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted(axis % x.rank for axis in given) if x.rank else []


def _reduced(onnx_name: str, g: Writer, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    """`dtype` is the result's, which x has by now."""
    axes = _axes(x, dim)
    if x.is_empty:
        empty = {"ReduceProd": 1, "ReduceMean": math.nan}.get(onnx_name, 0)
        return g.Expand(g.constant(empty, x.dtype), g.shape)
    x = x.to(torch.int64) if x.dtype == torch.bool else x
    return g.node(onnx_name, x, axes, keepdims=int(keepdim)) if axes else x


def _any_or_all(onnx_name: str, g: Writer, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    x = x.to(torch.bool)
    if x.is_empty:
        return g.Expand(g.constant(onnx_name == "ReduceMin", torch.bool), g.shape)
    return x if dim == [] else _reduced(onnx_name, g, x.to(torch.uint8), dim, keepdim)


def _place(onnx_name: str, g: Writer, x: Value, dim: int | None, keepdim: bool) -> Value:
    x = x.to(torch.uint8) if x.dtype == torch.bool else x
    if dim is None or not x.rank:
        return g.node(onnx_name, x.reshape([-1]), axis=0).reshape(g.shape)
    return g.node(onnx_name, x, axis=dim, keepdims=int(keepdim))


def _extreme(kind: str, g: Writer, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    values = _reduced(f"Reduce{kind}", g, x, dim, keepdim)
    return values if dim is None else (values, _place(f"Arg{kind}", g, x, dim, keepdim))


@translates("var_mean", "widened")
def variance_and_mean(g: Writer, x: Value, dim: Any, correction: Any, keepdim: bool) -> tuple[Value, Value]:
    axes = _axes(x, dim)
    count, correction = math.prod(x.shape[axis] for axis in axes), 1 if correction is None else correction
    freedom = g.Max(g.constant(count, x.dtype) - correction, 0) if is_open(count) else max(count - correction, 0)
    mean = _reduced("ReduceMean", g, x, axes, True)
    centred = x - mean
    squares = g.ReduceSum(centred * centred, axes, keepdims=int(keepdim))
    return squares / freedom, mean.reshape(g.shape)


@translates("cumsum", "promoted")
def running_sum(g: Writer, x: Value, dim: int, dtype: Any) -> Value:
    return g.CumSum(x, g.constant(dim)) if x.rank else x


def _einsum(g: Writer, equation: str, tensors: list[Value], path: Any) -> Value:
    return g.Einsum(*(x.to(torch.int64) if x.dtype == torch.bool else x for x in tensors), equation=equation)


def _softmax(onnx_name: str, g: Writer, x: Value, dim: int, half_to_float: bool) -> Value:
    return g.node(onnx_name, x, axis=dim) if x.rank else g.node(onnx_name, x.reshape([1])).reshape([])


@translates("linear")
def linear(g: Writer, x: Value, weight: Value, bias: Value | None) -> Value:
    if x.rank == weight.rank == 2 and x.dtype.is_floating_point:
        return g.Gemm(x, weight, *[bias] * (bias is not None), transB=1)
    product = g.MatMul(x, weight.permute(range(weight.rank)[::-1]))
    return product if bias is None else product + bias


for _name, _onnx_name in (("sum", "ReduceSum"), ("mean", "ReduceMean"), ("prod", "ReduceProd")):
    translates(_name, "widened")(functools.partial(_reduced, _onnx_name))
for _kind in ("Max", "Min"):
    translates(f"a{_kind.lower()}")(functools.partial(_reduced, f"Reduce{_kind}"))
    translates(f"arg{_kind.lower()}")(functools.partial(_place, f"Arg{_kind}"))
    translates(_kind.lower())(functools.partial(_extreme, _kind))
translates("any")(functools.partial(_any_or_all, "ReduceMax"))
translates("all")(functools.partial(_any_or_all, "ReduceMin"))
translates("var", "widened")(
    lambda g, x, dim, correction, keepdim: variance_and_mean(g, x, dim, correction, keepdim)[0]
)
translates("_softmax", "promoted")(functools.partial(_softmax, "Softmax"))
translates("_log_softmax", "promoted")(functools.partial(_softmax, "LogSoftmax"))
translates("einsum", "promoted")(_einsum)
translates("matmul")(lambda g, x, other: g.MatMul(x, other))
translates("mm bmm")(lambda g, x, mat2: g.MatMul(x, mat2))
