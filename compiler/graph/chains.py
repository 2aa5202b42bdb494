"""Joins a pointwise layer to the depthwise one that reads it, so that the tensor between them is never stored."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ..ir.kernel import Applied, Kernel, item_bytes
from ..ir.operators import Convolution
from ..ir.program import Buffer, Pointer
from ..ir.sizes import is_open, typical
from ..ir.view import View
from ..schedules.choice import choose, worth_trying
from ..schedules.cpu.estimate import FMAS_PER_CYCLE
from ..schedules.cpu.steps.product import takes_pairs
from ..schedules.nest import CACHE_LINE
from ..schedules.template import lanes_of
from ..target import CpuTarget, Device
from .calls import Call, private_pairs

_PASSES = 1.5  # over a stored tensor, a write and a read, less what the arithmetic hides


def with_expansions(calls: Sequence[Call], outputs: Collection[Buffer], target: Device, which: str) -> list[Call]:
    assert isinstance(target, CpuTarget)  # the prices below are a processor's
    kept = dict(enumerate(calls))
    for writer, reader, before, after in private_pairs(calls, outputs) if which != "none" else ():
        both = _joined_kernel(before, after) if _is_pointwise(before, target) else None
        if both and worth_trying(both, target) and (which == "all" or _pays(both, before, after, target)):
            kept[reader] = _joined_call(both, calls[writer], calls[reader])
            del kept[writer]
    return list(kept.values())


def _is_pointwise(kernel: Kernel, target: CpuTarget) -> bool:
    """With nothing around it but an epilogue that can be a prologue."""
    if not isinstance(layer := kernel.operator, Convolution):
        return False
    is_alone = not (kernel.prologue or kernel.norm) and kernel.phases == Kernel.phases and kernel.constant_weights
    by_channel = not any(stride for view in kernel.epilogue.operands for stride in view.strides[2:])
    is_float32 = {view.dtype for view in kernel.views.values()} == {"float32"}
    return layer.is_pointwise and is_alone and by_channel and (is_float32 or takes_pairs(kernel, target))


def _joined_kernel(before: Kernel, after: Kernel) -> Kernel | None:
    """`before` sees its volume as one row, and `after` may see it through a permute or a reshape."""
    if not isinstance(after.operator, Convolution) or after.prologue or after.precision != before.precision:
        return None
    assert before.source and before.result and before.weights and after.source
    (batch, filters, *volume), channels = after.source.shape, before.source.shape[1]
    views = (before.source, before.result, after.source)
    are_dense = all(view.same_order(View.channels_last(view.shape, view.dtype)) for view in views)
    if not are_dense or (batch, filters) != before.result.shape[:2]:
        return None
    operands = tuple(replace(view, shape=after.source.shape) for view in before.epilogue.operands)
    return replace(
        after,
        source=View.channels_last((batch, channels, *volume), before.source.dtype),
        expansion=View.planar((channels, filters, 1, 1, 1), before.weights.dtype),
        prologue=Applied(before.epilogue.expression, operands),
    )


def _pays(both: Kernel, before: Kernel, after: Kernel, target: CpuTarget) -> bool:
    """Whether the memory that is spared takes longer than the halos, which neighbouring tasks compute again."""
    # Boxes fit other volumes badly, and at an open one only a large layer with a stride repays that.
    if (may_change := is_open(after.convolution.volume)) and max(after.convolution.stride) == 1:
        return False
    # These sums are short. Where a vector is a whole cache line, they are too quick to hide the third cache.
    is_hidden = target.prefetch_hides_l3 and target.vector_bytes < CACHE_LINE
    near = target.l3_bytes // 2 if is_hidden or may_change else 2 * target.l2_bytes >> takes_pairs(before, target)
    if (far := typical(_stored_bytes(after)) - near) <= 0:
        return False
    joined, *apart = (choose(own, target, "auto").done_flops(typical(own), target) for own in (both, before, after))
    halos = (joined - sum(apart)) / (2 * lanes_of(both, target) * FMAS_PER_CYCLE)
    return halos < _PASSES * far / target.memory_bytes_per_cycle


def _joined_call(kernel: Kernel, first: Call, second: Call) -> Call:
    before, after = first.kernel, second.kernel
    assert isinstance(before, Kernel) and isinstance(after, Kernel) and before.weights
    given, pointers = dict(zip(before.signature.reads, first.reads)), dict(zip(after.signature.reads, second.reads))
    pointers["expansion"] = _transposed(given.pop("weights"), before.weights)
    pointers |= {name.replace("epilogue", "prologue"): pointer for name, pointer in given.items()}
    weights = pointers["expansion"].buffer.size
    summary = replace(
        second.summary,
        operator=f"{first.summary.operator} + {second.summary.operator}",
        flops=kernel.flops,
        read_bytes=first.summary.read_bytes + weights + second.summary.read_bytes - _stored_bytes(after),
    )
    return Call(kernel, tuple(pointers[name] for name in kernel.signature.reads), second.writes, summary)


def _stored_bytes(after: Kernel) -> int:
    assert after.source
    return after.source.span * item_bytes(after.source.dtype)


def _transposed(weights: Pointer, view: View) -> Pointer:
    assert weights.buffer.data is not None
    channels, filters = np.indices((view.shape[2], view.shape[1]))
    data = weights.buffer.data.ravel()[channels * view.strides[2] + filters * view.strides[1]]
    return Pointer(Buffer(data.nbytes, data))
