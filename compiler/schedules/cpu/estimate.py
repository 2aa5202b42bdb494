"""What a choice of knobs should cost on a processor, and which register tiles fit."""

import abc
import dataclasses
import random
from typing import Self

from ...ir.kernel import Kernel
from ...prices import Work, amounts
from ...target import CpuTarget
from ..layouts import along_channels
from ..nest import CACHE_LINE
from ..template import Template, lanes_of

FMA_LATENCY = 4  # cycles
FMAS_PER_CYCLE = 2  # vector multiply-adds, and as many vector loads
ENOUGH_TASKS = 4 * 32  # four for each of 32 threads
_SHORTEST_TASK = 50_000  # cycles, against the microsecond that it takes to hand one out
_DOUBTS = (0.5, 0.5, 1.0, 1.0, 1.5, 1.5)  # for each contender, how far the logarithms of the prices may be off


@dataclasses.dataclass(frozen=True)
class Estimate:
    work: Work
    tasks: int
    multiply_adds: float  # of vectors, the wasted ones included
    accumulators: int
    inner_bytes: float  # what the innermost loops come back to
    task_bytes: float  # what a task comes back to

    def cycles(self, prices: Work) -> float:
        """The last tasks leave threads idle. A module may meet many more threads than the machine that compiles it."""
        work = self.work.at(prices)
        return work * (1 + 2 / self.tasks + 0.2 * self._shortfall(work))

    def has_enough_tasks(self, prices: Work) -> bool:
        return not self._shortfall(self.work.at(prices))

    def _shortfall(self, work: float) -> float:
        return max(0, 1 - self.tasks / min(ENOUGH_TASKS, work / _SHORTEST_TASK))


class EstimatedTemplate(Template[CpuTarget]):
    """A template whose default is the cheapest: it counts its work, and the target has the prices."""

    layouts = staticmethod(along_channels)
    takes_any_count = True
    extends_padding = True
    prepares_cheaply = True
    wants_phases_apart = True

    @classmethod
    def contenders(cls, kernel: Kernel, target: CpuTarget, rng: random.Random) -> list[Self]:
        def doubted(spread: float) -> CpuTarget:
            prices = Work(*(price * rng.lognormvariate(0, spread) for price in amounts(target.prices)))
            return dataclasses.replace(target, prices=prices, l2_bytes=round(target.l2_bytes * 2 ** rng.uniform(-1, 1)))

        return list(dict.fromkeys(cls.default(kernel, doubted(spread)) for spread in _DOUBTS))

    @abc.abstractmethod
    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate: ...

    def cycles(self, kernel: Kernel, target: CpuTarget) -> float:
        return self.estimate(kernel, target).cycles(target.prices)

    def done_flops(self, kernel: Kernel, target: CpuTarget) -> int:
        if not kernel.flops:
            return 0
        convolution = kernel.convolution
        filters = self.packed_format(kernel, target).axes.get("lane", 1) if kernel.weights else convolution.filters
        lanes = min(filters if filters > 1 else convolution.out_volume[2], lanes_of(kernel, target))
        return round(2 * self.estimate(kernel, target).multiply_adds * lanes)

    def features(self, kernel: Kernel, target: CpuTarget) -> dict[str, float]:
        estimate = self.estimate(kernel, target)
        plain = max(kernel.flops / 2 / lanes_of(kernel, target), 1)
        return {
            "tasks": estimate.tasks,
            "relative_work": estimate.work.at(target.prices) / plain,
            "relative_multiply_adds": estimate.multiply_adds / plain,
            "register_share": estimate.accumulators / target.registers,
            "l1_share": estimate.inner_bytes / target.l1_bytes,
            "l2_share": estimate.task_bytes / target.l2_bytes,
            "l3_share": estimate.task_bytes / target.l3_bytes,
        }


def cache_lines(vectors: float, target: CpuTarget) -> float:
    """A copy's time goes with these, whatever the width of its vectors."""
    return vectors * target.vector_bytes / CACHE_LINE


def most_scalars(vectors: int, target: CpuTarget) -> int:
    """The rows of an outer product that leave room for its vectors and one broadcast, or by lane for a vector a row."""
    if target.multiply_by_lane:
        return (target.registers - vectors) // (vectors + 1)
    spare = 2 * (target.registers > 16)  # LLVM spills from a large tile that needs every register
    return (target.registers - 1 - spare) // vectors - 1


def fits_registers(scalars: int, vectors: int, target: CpuTarget) -> bool:
    return scalars <= most_scalars(vectors, target)


def vector_counts(columns: int) -> range:
    """The widths of a register tile that a default considers. One vector leaves a load for every multiply-add."""
    return range(min(columns, 2), min(columns, 4) + 1)


def register_tile(scalars: int, vectors: int, steps: int, ends: float, *, overlapped: bool = False) -> Work:
    """A step is bound by multiply-adds, by loads or, unless one sum overlaps the next, by latency."""
    loads = (scalars + vectors) / FMAS_PER_CYCLE
    step = max(scalars * vectors / FMAS_PER_CYCLE, loads, 0 if overlapped else FMA_LATENCY + 0.5)
    return Work(multiply_adds=steps * step, loads=steps * loads / 8, register_tiles=ends)
