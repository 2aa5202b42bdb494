"""A model's distinct kernels, and what is known of each so far."""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass, field

from voxc_runtime._toolchain import Package

from ..graph.passes import as_calls, simplified
from ..ir.graph import Graph
from ..ir.kernel import item_bytes
from ..ir.layers import Templated
from ..ir.program import Summary
from ..ir.sizes import typical
from ..options import Options
from ..records.file import Record
from ..records.knobs import Space, Unusable
from ..records.lookup import Lookup, winners
from ..schedules.template import Template
from ..target import CpuTarget, Device
from .search import Search

_SWEPT_CACHES = 4  # a target states only the part of its last cache that a process can count on
_WEIGHTY = 0.5  # of the volumes' bytes
_CYCLES_PER_SECOND = 3e9  # roughly: it only orders kernels that have no timing yet


@dataclass(eq=False)
class Task:
    summary: Summary  # of its first call
    calls: int
    space: Space
    swept_bytes: int = 0  # before each run, where the weights would be out of the caches
    records: dict[Record, Template] = field(default_factory=dict)
    measured: dict[Template, float] = field(default_factory=dict)  # seconds; a failure takes infinitely long
    packages: dict[Template, Package] = field(default_factory=dict)
    reference: Package | None = None
    incumbent: Template | None = None  # what the compiler would take from the records at hand
    closed: bool = False  # nothing more can be tried

    def __post_init__(self) -> None:
        self.search = Search(self.space, seed=0)

    @property
    def kernel(self) -> Templated:
        return self.space.kernel

    @property
    def trials(self) -> int:
        return len(self.measured) - (self.space.default in self.measured)

    @property
    def default_seconds(self) -> float:
        return self.measured.get(self.space.default, math.inf)

    @property
    def best_seconds(self) -> float:
        return min(self.measured.values(), default=math.inf)

    def expected_seconds(self, threads: int) -> float:
        if math.isfinite(self.best_seconds):
            return self.best_seconds
        target, views = self.space.target, (view for own in self.kernel.signature for view in own.values())
        moving = sum(view.span * item_bytes(view.dtype) for view in views) / target.memory_bytes_per_cycle
        cycles = self.space.default.cycles(self.kernel, target) or self.kernel.flops / target.vector_bytes
        return max(cycles, moving) / _CYCLES_PER_SECOND / threads

    def resume(self, record: Record) -> None:
        with contextlib.suppress(Unusable):
            self.note(record, self.space.validated(record))

    def note(self, record: Record, template: Template) -> None:
        """A failure stands for good, except the default's, without which nothing could be tuned."""
        self.records[record] = template
        is_retry = template == self.space.default and self.measured.get(template) == math.inf
        if not record.seconds or is_retry or template not in self.measured:
            self.measured[template] = record.seconds or math.inf

    def verdict(self) -> tuple[Template, float | None, float | None]:
        """What the compiler will take, the default's time beside it, and its own."""
        default, records = self.space.default, list(self.records)
        if math.isinf(seconds := self.default_seconds):
            return default, None, None
        if not (ahead := winners(records)):
            return default, seconds, seconds
        before = records[: records.index(ahead[0])]
        beside = next((record.seconds for record in reversed(before) if record.default), seconds)
        return self.records[ahead[0]], beside, ahead[0].seconds


def _volume_bytes(kernel: Templated) -> int:
    volumes = (view for name, view in kernel.views.items() if name != "weights")
    return sum(math.prod(view.shape) * item_bytes(view.dtype) for view in volumes)


def extract_tasks(
    graph: Graph, target: Device, records: Lookup | None = None, threads: int = 1, precision: str = "float32"
) -> list[Task]:
    """Generic kernels have no knobs, and are left out. Open sizes are tuned at their typical values."""
    graph = simplified(graph, Options())
    arrangement = records.arrangement(graph, target, threads) if records else None
    _, _, every_call = as_calls(graph, target, Options(arrangement=arrangement, precision=precision))
    calls = [(typical(call.kernel), call) for call in every_call if isinstance(call.kernel, Templated)]
    counts, first = Counter(kernel for kernel, _ in calls), dict(reversed(calls))
    tasks = [Task(typical(first[kernel].summary), count, Space(kernel, target)) for kernel, count in counts.items()]
    constant = [task for task in tasks if task.kernel.weights and task.kernel.constant_weights]
    # Only a processor's caches are swept before a run.
    if isinstance(target, CpuTarget) and sum(task.calls for task in constant) > 1:
        packed = {task: task.space.default.packed_format(task.kernel, target).bytes for task in constant}
        for task in constant if sum(task.calls * size for task, size in packed.items()) > target.l3_bytes else ():
            # A sweep also chills the volumes, which a network leaves warm, so it is only for where the weights count.
            if packed[task] > _WEIGHTY * _volume_bytes(task.kernel):
                task.swept_bytes = _SWEPT_CACHES * target.l3_bytes
    return tasks
