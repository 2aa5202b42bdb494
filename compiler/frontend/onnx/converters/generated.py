"""Converters for tensors that are made from open sizes alone. With fixed sizes they are constants."""

from typing import Any

import numpy as np
from onnx import numpy_helper
from tvm import relax

from ....ir.sizes import is_open
from ....te_ops.stages import index
from ..conversion import Converter, Site, Value, compute, constant, dtype_of, is_constant
from ..refusals import Limitation, Refusal


def filled(site: Site) -> Value:
    value = numpy_helper.to_array(site.attributes["value"]) if "value" in site.attributes else np.zeros((), "float32")
    return relax.op.broadcast_to(constant(value.reshape(())), list(map(index, site.sizes(0, "sizes"))))


def counted(site: Site) -> Value:
    if not all(is_constant(value) or value in site.emitter.size_arrays for value in site.inputs):
        raise Refusal(
            "has an output whose shape depends on the data; export it with constant ends", Limitation.SHAPE_FROM_DATA
        )
    dtype, (start, limit, step) = dtype_of(site.input(0)), (site.whole(position) for position in range(3))
    if is_open(step):
        raise site.cannot_be_open("its step")
    count = -((start - limit) // step)

    def element(at: Any) -> Any:
        return (at * step + index(start)).astype(dtype)

    return site.compute(lambda: compute("range", [count if is_open(count) else max(count, 0)], element))


CONVERTERS: dict[str, Converter] = {"ConstantOfShape": filled, "Range": counted}
