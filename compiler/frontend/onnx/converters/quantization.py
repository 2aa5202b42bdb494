"""Converters for quantisation. The layers between a dequantisation and the next quantisation run in floats."""

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto
from tvm import relax, tirx

from ....ir.sizes import is_open
from ....te_ops.functions import like
from ..conversion import Converter, Site, Value, axis_of, compute, constant, dtype_of, shape_of, shape_text
from ..input_shapes import DTYPES, FLOATS, dtype_name
from ..refusals import Limitation, Refusal


def quantise(site: Site) -> Value:
    dtype = _result_type(site, "uint8" if site.input(2) is None else dtype_of(site.input(2)))
    ends = np.iinfo(dtype)

    def saturated(x: Any, scale: Any, origin: Any) -> Any:
        quotient = x / scale
        if site.attributes.get("precision") == TensorProto.FLOAT16:
            quotient = quotient.astype("float16").astype("float32")
        level, lowest = tirx.round(quotient) + origin, like(x, ends.min)
        return tirx.Select(level > lowest, tirx.min(level, like(x, ends.max)), lowest).astype(dtype)

    return site.pointwise(saturated, site.cast(site.input(0), "float32"), *_parameters(site))


def dequantise(site: Site) -> Value:
    dtype = _result_type(site, dtype_of(site.input(1)))
    x = site.cast(site.input(0), "float32")
    return site.cast(site.pointwise(lambda x, scale, origin: (x - origin) * scale, x, *_parameters(site)), dtype)


def quantise_dynamically(site: Site) -> list[Value]:
    """TVM's converter divides by zero when the input is all zeros."""
    x, zero, top = site.input(0), constant(0, "float32"), constant(255, "float32")
    lowest = relax.op.minimum(relax.op.min(x), zero)
    spread = relax.op.maximum(relax.op.max(x), zero) - lowest
    scale = site.emit(relax.op.where(relax.op.equal(spread, zero), top, spread) / top)
    origin = site.emit(relax.op.astype(relax.op.round(relax.op.clip(zero - lowest / scale, 0, 255)), "uint8"))
    return [quantise(replace(site, inputs=[x, scale, origin])), scale, origin]


def _result_type(site: Site, default: str) -> str:
    dtype = dtype_name(code) if (code := site.attributes.get("output_dtype")) else default
    if dtype not in DTYPES or (dtype in FLOATS) != (site.operator == "DequantizeLinear"):
        raise Refusal(f"gives the unsupported type {dtype}; quantise to integers of 8 or 16 bits", Limitation.TYPE)
    return dtype


def _parameters(site: Site) -> list[Value]:
    """The scale and the zero point in float32, shaped to broadcast."""
    x, origin = site.input(0), constant(0) if site.input(2) is None else site.input(2)
    shape, block = shape_of(x), site.attributes.get("block_size", 0)

    def spread(values: Value) -> Value:
        own = shape_of(values)
        if own in ((), (1,)):
            return site.reshape(values, ())
        axis = axis_of(site.attributes.get("axis", 1), x)
        if own != ((*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :]) if block else (shape[axis],)):
            if is_open((own, shape if block else shape[axis])):
                raise site.cannot_be_open("an axis that has parameters of its own")
            raise Refusal(
                f"has parameters of shape {own}, which do not fit axis {axis} of {shape_text(shape)}; check the model"
            )
        if not block:
            return site.reshape(values, own + (1,) * len(shape[axis + 1 :]))

        def repeated(source: Any) -> Any:
            return compute("blocks", shape, lambda *at: source(*at[:axis], at[axis] // block, *at[axis + 1 :]))

        return site.compute(repeated, values)

    return [spread(site.cast(values, "float32")) for values in (site.input(1), origin)]


CONVERTERS: dict[str, Converter] = {
    "QuantizeLinear": quantise,
    "DequantizeLinear": dequantise,
    "DynamicQuantizeLinear": quantise_dynamically,
}
