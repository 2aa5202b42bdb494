"""Joins a max pooling to the convolution before it, so that the larger tensor between them is never stored."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from ..ir.kernel import Kernel, item_bytes
from ..ir.operators import Convolution, Pooling
from ..ir.program import Buffer
from ..ir.sizes import typical
from ..schedules.choice import choose, worth_trying
from ..target import CpuTarget, Device
from .calls import Call, private_pairs

_LARGEST_WINDOW = 27  # each of its voxels has a copy of the epilogue's code


def with_pools(calls: Sequence[Call], outputs: Collection[Buffer], target: Device, algorithm: str) -> list[Call]:
    assert isinstance(target, CpuTarget)  # the prices below are a processor's
    kept = dict(enumerate(calls))
    for writer, reader, before, after in private_pairs(calls, outputs):
        first, second = calls[writer], calls[reader]
        if _can_join(before, after) and _pays(both := _joined(before, after), before, target, algorithm):
            words = f"{first.summary.operator} + {second.summary.operator}"
            shape, written = second.summary.shape, second.summary.written_bytes
            summary = replace(first.summary, operator=words, shape=shape, written_bytes=written)
            kept[reader] = Call(both, first.reads, second.writes, summary)
            del kept[writer]
    return list(kept.values())


def _can_join(before: Kernel, after: Kernel) -> bool:
    """The windows must lie side by side, so that a tile can hold whole ones."""
    layer, pool = before.operator, after.operator
    if not isinstance(layer, Convolution) or not isinstance(pool, Pooling) or before.result != after.source:
        return False
    assert before.result and after.result
    are_tiles = pool.kind == "max" and pool.kernel == pool.stride and not any(pool.before + pool.after)
    are_tiles &= math.prod(pool.kernel) <= _LARGEST_WINDOW
    is_plain = {*pool.dilation, *layer.dilation, layer.groups} == {1} and before.phases == Kernel.phases
    is_alone = not (before.norm or after.prologue or after.epilogue or after.norm)
    return are_tiles and is_plain and is_alone and before.result.is_channels_last and after.result.is_channels_last


def _joined(before: Kernel, after: Kernel) -> Kernel:
    return replace(before, result=after.result, pool=after.pooling)


def _pays(both: Kernel, before: Kernel, target: CpuTarget, algorithm: str) -> bool:
    """Whether the tiles that hold whole windows cost less than a pass over the tensor."""
    assert before.result
    if not worth_trying(both, target, algorithm):
        return False
    joined, apart = (choose(each, target, algorithm).cycles(typical(each), target) for each in (both, before))
    return joined - apart < typical(before.result.span) * item_bytes(before.dtype) / target.memory_bytes_per_cycle
