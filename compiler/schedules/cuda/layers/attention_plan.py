"""How attention is cut into blocks, panels and the products of warps."""

import math
from dataclasses import dataclass, replace

from ....ir.layers import Attention, LayerKernel
from ....target import CudaTarget
from ...template import ceil_div
from ..cost import WARP
from ..warps.tensors import run_length
from .multipliers import Multiplier, multiplier_of, tensor_precision_of
from .panels import Panel, transposed

_SPARE_REGISTERS = 56  # addresses, and loads on their way
_FILLING_REGISTERS = 32


@dataclass(frozen=True)
class Knobs:
    tensor_cores: bool
    queries: int  # of a warp
    warps: int  # of a block, along the queries
    head_warps: int  # that share a head
    keys: int  # of a block of scores
    terms: int  # of a head, in one panel; if that is all of them, the queries stay in shared memory
    channels: int  # of a block; the blocks that share a wider head each compute its scores


@dataclass(frozen=True)
class Plan:
    knobs: Knobs
    kernel: LayerKernel
    layer: Attention
    scoring: Multiplier
    weighing: Multiplier
    panels: tuple[Panel, Panel, Panel]  # of the queries, the keys and the values

    @classmethod
    def of(cls, knobs: Knobs, kernel: LayerKernel, target: CudaTarget) -> "Plan":
        assert isinstance(layer := kernel.operator, Attention)
        queries, keys, values = kernel.inputs[:3]
        precision = tensor_precision_of(kernel, kernel.inputs[:3], target) if knobs.tensor_cores else None
        # The exponential turns a score's absolute error into a relative one, so scores need all of float32's bits.
        exact = replace(precision, parts=3) if precision and precision.parts > 1 else precision
        scoring = multiplier_of(kernel, exact, knobs.queries, knobs.keys, knobs.terms // knobs.head_warps)
        weighing = multiplier_of(kernel, precision, knobs.queries, knobs.channels // knobs.head_warps, knobs.keys)
        operands = kernel.inputs[3 : 2 + layer.adjust.inputs]
        has_runs = any(run_length(view, view.shape[-1], len(view.shape) - 1) > 1 for view in operands)
        copies, interleaved = target.has_async_copies, knobs.queries // 8 if has_runs else 1
        panels = (
            Panel(queries, knobs.queries * knobs.warps, knobs.terms, scoring.precision, copies, interleaved),
            Panel(keys, knobs.keys, knobs.terms, scoring.precision, copies),
            Panel(transposed(values), knobs.channels, knobs.keys, weighing.precision, copies),
        )
        return cls(knobs, kernel, layer, scoring, weighing, panels)

    @property
    def grid(self) -> list[int]:
        *batch, queries, channels = self.kernel.result.shape
        return [math.prod(batch), ceil_div(queries, self.panels[0].side), ceil_div(channels, self.knobs.channels)]

    @property
    def threads(self) -> int:
        return self.knobs.warps * self.knobs.head_warps * WARP

    @property
    def blocks(self) -> int:
        """Of scores."""
        return ceil_div(self.kernel.inputs[1].shape[-2], self.knobs.keys)

    @property
    def rounds(self) -> int:
        """The panels that a block of scores takes."""
        return ceil_div(self.kernel.inputs[1].shape[-1], self.knobs.terms)

    @property
    def registers(self) -> int:
        scoring, weighing = self.scoring, self.weighing
        partials = scoring.sum_registers * (scoring.is_wide and self.rounds > 1)
        weighed = weighing.sum_registers * weighing.weighing_tiles // weighing.tiles * weighing.is_wide
        operands = scoring.sum_registers * 3 // 4 * (self.layer.adjust.inputs - 1)
        passing = max(partials + scoring.factor_registers, weighed + weighing.factor_registers, operands)
        rows = 3 * scoring.sum_registers // (2 * scoring.tiles)
        # The next keys pass through registers while the scores are held, and a weight's parts are made beside it.
        passing += _FILLING_REGISTERS * (not self.panels[1].is_copied)
        passing += scoring.sum_registers // 2 * (weighing.precision.parts - 1)
        return weighing.sum_registers + scoring.sum_registers + rows + passing + _SPARE_REGISTERS
