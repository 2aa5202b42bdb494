"""One kernel for each of `ir.layers`. They take any strides."""

from collections.abc import Callable, Mapping
from typing import Any

from ....ir.formulas import GridSample
from ....ir.layers import Attention, LayerKernel, MatMul, RowNorm, Softmax
from . import attention, grid_sample, matmul, rows

# The name of each template, and what makes its scheduled function for a target.
LAYERS: Mapping[type, tuple[str, Callable[[LayerKernel, Any], Any]]] = {
    Attention: ("attention", attention.schedule),
    GridSample: ("grid_sample", grid_sample.schedule),
    MatMul: ("matmul", matmul.schedule),
    RowNorm: ("rows", rows.schedule),
    Softmax: ("rows", rows.schedule),
}
