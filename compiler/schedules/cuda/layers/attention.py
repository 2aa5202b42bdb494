"""Attention that holds one block of scores in registers, and rescales its sums whenever a row's maximum grows.

A row's scores lie in four lanes of a warp, and become the next product's left factor where they are. A block's warps
share the panels of keys and values. The sums of a wide head would not fit one warp's registers, so several warps take
a part of its terms and of its channels each, and add up their scores.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ....ir.layers import Attention, LayerKernel
from ....target import CudaTarget
from ...template import ceil_div
from ..cost import WARP, Cost, round_up, view_bytes
from ..warps.atom import MMA
from ..warps.estimate import SCHEDULERS, with_phases
from ..warps.statements import Code
from ..warps.tensors import WORD_BYTES, Arguments
from .attention_plan import Knobs, Plan
from .attention_thread import AttentionThread
from .family import OfLayer, up_to
from .multipliers import tensor_precision_of

_SCORE_INSTRUCTIONS = 8  # its maximum, difference, scale, sum and rounding, and the wait for the exponential
_ROW_INSTRUCTIONS = 16  # for each block: two shuffles, and the fading
_NARROW_HEAD = 64  # one warp takes it whole
_MOST_WARPS = 8  # each thread may then have all of its 255 registers
_MOST_WIDE_TERMS = 128  # that a warp sums from zero; the exponential amplifies a longer sum's rounding


@dataclass(frozen=True)
class BlockAttention(Knobs, OfLayer):
    name = "attention"
    computes = Attention

    @classmethod
    def space(cls, kernel: LayerKernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        (queries, channels), (keys, terms) = kernel.result.shape[-2:], kernel.inputs[1].shape[-2:]
        return {
            "tensor_cores": (True, False) if tensor_precision_of(kernel, kernel.inputs[:3], target) else (False,),
            "queries": up_to((16, 32), queries),
            "warps": up_to((1, 2, 4, 8), ceil_div(queries, MMA.rows)),
            "head_warps": up_to((1, 2, 4), ceil_div(max(terms, channels), _NARROW_HEAD)),
            "keys": up_to((16, 32, 48, 64, 128), keys),
            "terms": _pieces(terms, (32, 64, 128, 256, 512)),
            "channels": _pieces(channels, (64, 128, 256, 512)),
        }

    def is_legal(self, kernel: LayerKernel, target: CudaTarget) -> bool:
        if self.warps * self.head_warps > _MOST_WARPS:
            return False
        scoring = Plan.of(self, kernel, target).scoring
        step = scoring.step * self.head_warps
        is_accurate = not scoring.is_wide or scoring.terms <= _MOST_WIDE_TERMS
        return self.terms % step == self.channels % step == 0 and is_accurate and super().is_legal(kernel, target)

    def costs(self, kernel: LayerKernel, target: CudaTarget) -> list[Cost]:
        plan, warps = Plan.of(self, kernel, target), self.warps * self.head_warps
        scoring, weighing, (queries, keys, values) = plan.scoring, plan.weighing, plan.panels
        refilled = [keys] if plan.rounds == 1 else [queries, keys]
        exchanged = scoring.sum_registers * (self.head_warps > 1)
        shared = (
            min(plan.rounds, 2) * (queries.bytes + keys.bytes) + values.bytes + exchanged * plan.threads * WORD_BYTES
        )
        moved = view_bytes(*kernel.inputs, kernel.result)
        launch = Cost(math.prod(plan.grid), plan.threads, plan.registers, 0, moved, shared)
        scores, rows = self.queries * self.keys // WARP, self.queries // 8
        each = _SCORE_INSTRUCTIONS + 4 * (weighing.precision.parts - 1) + 2 * len(plan.layer.adjust.steps)
        softmax = scores * each + rows * _ROW_INSTRUCTIONS + weighing.sum_registers
        a_round = scoring.cycles(target, 0, sum(panel.source_bytes for panel in refilled) / warps)
        weighed = weighing.cycles(target, softmax, values.source_bytes / warps) + exchanged * (1 + self.head_warps)
        filling = plan.rounds * sum(panel.filling_instructions(plan.threads) for panel in refilled)
        filling += values.filling_instructions(plan.threads)
        waits = plan.rounds * keys.waits(plan.threads, SCHEDULERS * a_round) + values.waits(
            plan.threads, SCHEDULERS * a_round
        )
        work = (plan.blocks * each for each in (plan.rounds * a_round + weighed, filling, waits))
        return [with_phases(launch, target, *work)]

    def schedule(self, kernel: LayerKernel, target: CudaTarget) -> Any:
        code, plan = Code(), Plan.of(self, kernel, target)
        arguments = Arguments(code, kernel)
        with code.launch(math.prod(plan.grid), plan.threads) as (block, thread):
            AttentionThread(code, arguments, plan, block, thread).run()
        return arguments.function()


def _pieces(size: int, widths: Sequence[int]) -> list[int]:
    """The widths that cut a head evenly, and the whole head in steps of 8 and of 16."""
    even = (round_up(ceil_div(size, ceil_div(size, most)), step) for most in widths for step in (8, MMA.terms))
    return sorted(set(even))
