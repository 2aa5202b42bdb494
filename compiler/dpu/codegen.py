"""`relax.ext.dpu`: C for the functions that the partitioner made. Each is a `Stage` of one task.

The C loops over the batch, and over whatever else a routine's fields cannot hold.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from .limits import MOST_ELEMENTS, TYPES, U8, U16, concat_columns
from .patterns import dtype_of, shape_of


@dataclass(frozen=True)
class _Loop:
    """Covers `total` items, `most` at a time, `repeats` times over. The arguments may use repeat, first and count."""

    total: int
    most: int
    arguments: Sequence[object]
    repeats: int = 1


class _Composite:
    """The operators of one matched pattern."""

    def __init__(self, function: Any) -> None:
        inner, call = (binding.value for block in function.body.blocks for binding in block.bindings)
        self.routine = str(inner.attrs["Composite"]).removeprefix("dpu.")
        self.dtype = dtype_of(function.params[0])
        self.name = self.routine + TYPES[self.dtype][0]
        outer = {parameter: f"in{number}" for number, parameter in enumerate(function.params)}
        self.pointers = {parameter: outer[argument] for parameter, argument in zip(inner.params, call.args)}
        values = (binding.value for block in inner.body.blocks for binding in block.bindings)
        self.calls = {value.op.name.rpartition(".")[2]: value for value in values if isinstance(value, tvm.ir.Call)}
        self.elements = math.prod(shape_of(function.params[0]))

    def at(self, variable: Any, stride: int = 0) -> str:
        return self.pointers[variable] + (f" + first * {stride}" if stride else "")

    def bias(self, size: int) -> tuple[str, int]:
        return (self.at(self.calls["add"].args[1]), size) if "add" in self.calls else ("NULL", 0)


def routine_name(function: Any) -> str:
    return _Composite(function).name


@tvm_ffi.register_global_func("relax.ext.dpu", override=True)  # type: ignore[untyped-decorator]
def generate(functions: Sequence[Any], options: Mapping[str, Any], constant_names: Any) -> list[Any]:
    """With the option "bundled", each function takes the context last, and finds its routine in that library."""
    names = [str(function.attrs["global_symbol"]) for function in functions]
    bundled = bool(options["bundled"])
    headers = ["<stddef.h>", *(["<dlfcn.h>", '"voxc.h"'] if bundled else []), '"dlr.h"']
    parts = ["".join(f"#include {header}\n" for header in headers)]
    parts += [_function(name, function, bundled) for name, function in zip(names, functions)]
    return [tvm_ffi.get_global_func("runtime.CSourceModuleCreate")("\n".join(parts), "c", names, [])]


def _function(symbol: str, function: relax.Function, bundled: bool) -> str:
    composite = _Composite(function)
    loop, element, name = _LOOPS[composite.routine](composite), TYPES[composite.dtype][1], composite.name
    parameters = ["int64_t task", *(f"const {element} *in{n}" for n in range(len(function.params))), f"{element} *out"]
    lookup = ""
    if bundled:
        parameters.append("const VoxcContext *context")
        lookup = f"""\
    __typeof__({name}) *{name} = context->bundled ? dlsym(context->bundled[0], "{name}") : NULL;
    if (!{name}) return 1;
"""
    return f"""\
int32_t {symbol}({", ".join(parameters)}) {{
{lookup}\
    for (int64_t repeat = 0; repeat < {loop.repeats}; repeat++)
        for (int64_t first = 0, count = {min(loop.most, loop.total)}; first < {loop.total}; first += count) {{
            if (count > {loop.total} - first) count = {loop.total} - first;
            {name}({", ".join(map(str, loop.arguments))}, 0, 0);
        }}
    return 0;
}}
"""


def _convolution(composite: _Composite) -> _Loop:
    call = composite.calls["conv2d" if composite.routine == "Convolution2d" else "conv2d_transpose"]
    x, weights = call.args
    (images, channels, side, _), (_, filters, out_side, _) = shape_of(x), shape_of(call)
    bias, bias_size = composite.bias(filters)
    arrays = (
        f"out + first * {filters * out_side**2}",
        composite.at(x, channels * side**2),
        composite.at(weights),
        bias,
    )
    sizes = (out_side, side, shape_of(weights)[2], bias_size, channels, filters)
    return _Loop(images, 1, (*arrays, *sizes, int(call.attrs.strides[0]), int(call.attrs.padding[0])))


def _pooling(composite: _Composite) -> _Loop:
    (call,) = composite.calls.values()
    (images, channels, side, _), out_side = shape_of(call.args[0]), shape_of(call)[2]
    kernel, stride, padding = (int(own[0]) for own in (call.attrs.pool_size, call.attrs.strides, call.attrs.padding))
    arrays = (f"out + first * {out_side**2}", composite.at(call.args[0], side**2))
    most = min(U16, MOST_ELEMENTS // max(side, out_side) ** 2)
    return _Loop(images * channels, most, (*arrays, out_side, side, kernel, "count", stride, padding, 0))


def _linear(composite: _Composite) -> _Loop:
    x, weights = composite.calls["matmul"].args[0], composite.calls["permute_dims"].args[0]
    features, terms = shape_of(weights)
    bias, bias_size = composite.bias(features)
    arrays = (f"out + first * {features}", composite.at(x, terms), composite.at(weights), bias)
    return _Loop(shape_of(x)[0], U8, (*arrays, features, terms, bias_size, "count"))


def _batch_norm(composite: _Composite) -> _Loop:
    call = composite.calls["batch_norm"]
    x, scale, bias, mean, variance = call.args
    samples, channels, *volume = shape_of(x)
    size = math.prod(volume)
    arrays = [f"{array} + (repeat * {channels} + first) * {size}" for array in ("out", composite.at(x))]
    arrays += [composite.at(term, 1) for term in (mean, variance, scale, bias)]
    arguments = (*arrays, size, "count", "count", "count", float(call.attrs.epsilon).hex())
    return _Loop(channels, min(U16, MOST_ELEMENTS // size), arguments, samples)


def _concat(composite: _Composite) -> _Loop:
    call = composite.calls["concat"]
    axis, (a, b) = int(call.attrs.axis), call.args[0].fields
    outer, a_size, b_size = math.prod(shape_of(a)[:axis]), math.prod(shape_of(a)[axis:]), math.prod(shape_of(b)[axis:])
    arrays = (f"out + first * {a_size + b_size}", composite.at(a, a_size), composite.at(b, b_size))
    if a_size + b_size <= U16:  # side by side
        most = min(U16, MOST_ELEMENTS // (a_size + b_size))
        return _Loop(outer, most, (*arrays, "count", a_size, "count", b_size, 1))
    columns = concat_columns(a_size, b_size)
    assert columns
    return _Loop(outer, 1, (*arrays, a_size // columns, columns, b_size // columns, columns, 0))


def _activation(composite: _Composite) -> _Loop:
    arguments: list[object] = ["out + first", "in0 + first", "count", 1]
    if (leaky := composite.calls.get("leakyrelu")) is not None:
        arguments.append(f"{int(np.float32(leaky.attrs.alpha).view(np.uint32)):#x}u")
    return _Loop(composite.elements, MOST_ELEMENTS, arguments)


_LOOPS: dict[str, Callable[[_Composite], _Loop]] = {
    **dict.fromkeys(("Convolution2d", "Deconvolution2d"), _convolution),
    **dict.fromkeys(("Pooling2dMax", "Pooling2dAvg"), _pooling),
    **dict.fromkeys(("ActivationReLu", "ActivationLeakyReLu", "ActivationSigmoid", "ActivationTanh"), _activation),
    "LinearNd": _linear,
    "Norm1dBatch": _batch_norm,
    "Concat2d": _concat,
}
