"""Kernels that do nothing but multiply and add, or nothing but move bytes, as fast as the processor can.

Their tasks are alike, and a caller launches as many of them as it likes.
"""

from typing import Any

from tvm import tirx

from ...target import CpuTarget
from ...te_ops.stages import Axes, compute, placeholder, reduce
from ..nest import Nest

MOST_TASKS = 1 << 20
SWEEP_TASK_BYTES = 32 << 10  # long beside the cost of starting a task, and short beside a second cache
_UNROLLED = 4  # vectors, so that counting them costs nothing
_STEPS, _REPEATS = 32, 128  # the factors of a product take 9 kB at most, so they stay in the first cache


def product_axes(target: CpuTarget) -> tuple[Axes, Axes]:
    """Of a task's totals, and of their sums. Three quarters of the registers hide the latency of any multiply-add."""
    tile = {"row": 6, "vector": target.registers // 8, "lane": target.vector_bytes // 4}
    return tile, {"repeat": _REPEATS, "step": _STEPS}


def product(target: CpuTarget) -> Any:
    """Reads scalars and vectors of float32, at most one for each total and step, and writes every task's totals."""
    tile, over = product_axes(target)
    scalars = placeholder("scalars", {"step": _STEPS, "row": tile["row"]}, "float32")
    vectors = placeholder("vectors", {"step": _STEPS, "vector": tile["vector"], "lane": tile["lane"]}, "float32")
    axes = {"task": MOST_TASKS, **tile}
    total = reduce("total", axes, over, lambda at: scalars(at) * vectors(at))
    result = compute("result", axes, total)
    nest = Nest([scalars, vectors, result])
    nest.compute_at(total, result, "task")
    nest.arrange(total, list(over), ["row", "vector"])
    nest.zero_before(total, "repeat")
    nest.arrange(result, [], ["row", "vector"])
    nest.parallel(result, ["task"])
    return nest.function()


def reading(target: CpuTarget) -> Any:
    """Reads int32, and writes one vector of sums for each task."""
    axes = _sweep_axes(target)
    source, kept = placeholder("source", axes, "int32"), {axis: axes[axis] for axis in ("task", "lane")}
    total = reduce("total", kept, {axis: axes[axis] for axis in ("step", "vector")}, source)
    result = compute("result", kept, total)
    nest = Nest([source, result])
    nest.compute_at(total, result, "task")
    nest.arrange(total, ["step"], ["vector"])
    nest.zero_before(total, "step")
    nest.arrange(result)
    nest.parallel(result, ["task"])
    return nest.function()


def writing(target: CpuTarget, *, reads: bool) -> Any:
    """Writes ones, or its source plus one. Zeros or a plain copy would become a call of the C library."""
    axes = _sweep_axes(target)
    sources = [placeholder("source", axes, "int32")] * reads
    result = compute("result", axes, lambda at: sum((source(at) for source in sources), tirx.const(1, "int32")))
    nest = Nest([*sources, result])
    nest.arrange(result, ["step"], ["vector"])
    nest.parallel(result, ["task"])
    return nest.function()


def _sweep_axes(target: CpuTarget) -> Axes:
    steps = SWEEP_TASK_BYTES // _UNROLLED // target.vector_bytes
    return {"task": MOST_TASKS, "step": steps, "vector": _UNROLLED, "lane": target.vector_bytes // 4}
