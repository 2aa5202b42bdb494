"""What every CPU template has: knobs, a rule for when it applies, a default, and a schedule."""

import abc
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import tvm

from ..ir.kernel import Kernel
from ..target import Target
from ..te_ops.functions import arithmetic_dtype

FMA_LATENCY = 4  # cycles
FMAS_PER_CYCLE = 2  # vector multiply-adds, and as many vector loads


class Template(abc.ABC):
    """A subclass is a frozen dataclass whose fields are its knobs."""

    name: ClassVar[str]

    @classmethod
    @abc.abstractmethod
    def refusal(cls, kernel: Kernel, target: Target) -> str | None:
        """Why no choice of knobs can compute this kernel."""

    @classmethod
    @abc.abstractmethod
    def space(cls, kernel: Kernel, target: Target) -> dict[str, Sequence[Any]]:
        """The choices for each knob."""

    @classmethod
    @abc.abstractmethod
    def default(cls, kernel: Kernel, target: Target) -> Self: ...

    def is_legal(self, kernel: Kernel, target: Target) -> bool:
        """Whether these knobs go together."""
        return True

    @abc.abstractmethod
    def schedule(self, kernel: Kernel, target: Target) -> Any:
        """The scheduled function."""

    def packing(self, kernel: Kernel, target: Target) -> Any:
        """The scheduled function from the weights as given to the form that `schedule` reads."""
        raise NotImplementedError(f"{self.name} has no weights")

    def features(self, kernel: Kernel, target: Target) -> dict[str, float]:
        """What a tuner's cost model sees besides the knobs."""
        return {}

    @property
    def knobs(self) -> dict[str, Any]:
        assert dataclasses.is_dataclass(self)
        return dataclasses.asdict(self)


@dataclasses.dataclass(frozen=True)
class Estimate:
    work: float  # cycles of one core
    tasks: int
    multiply_adds: float  # of vectors, the wasted ones included
    accumulators: int
    inner_bytes: float  # what the innermost loops come back to
    task_bytes: float  # what a task comes back to

    @property
    def cycles(self) -> float:
        return self.work * (1 + 2 / self.tasks)  # the last tasks leave threads idle


class EstimatedTemplate(Template):
    """A template whose default is the best by an estimate from the target's facts."""

    @abc.abstractmethod
    def estimate(self, kernel: Kernel, target: Target) -> Estimate: ...

    def cycles(self, kernel: Kernel, target: Target) -> float:
        """Good enough to rank knobs and templates."""
        return self.estimate(kernel, target).cycles

    @classmethod
    def best(cls, candidates: Iterable[Self], kernel: Kernel, target: Target) -> Self:
        legal = (knobs for knobs in dict.fromkeys(candidates) if knobs.is_legal(kernel, target))
        return min(legal, key=lambda knobs: knobs.cycles(kernel, target))

    def features(self, kernel: Kernel, target: Target) -> dict[str, float]:
        estimate = self.estimate(kernel, target)
        plain = max(kernel.convolution.flops * kernel.phase_count / 2 / lanes_of(kernel, target), 1)
        return {
            "tasks": estimate.tasks,
            "relative_work": estimate.work / plain,
            "relative_multiply_adds": estimate.multiply_adds / plain,
            "register_share": estimate.accumulators / target.registers,
            "l1_share": estimate.inner_bytes / target.l1_bytes,
            "l2_share": estimate.task_bytes / target.l2_bytes,
            "l3_share": estimate.task_bytes / target.l3_bytes,
        }


def element_bytes(kernel: Kernel) -> int:
    return int(tvm.DataType(arithmetic_dtype(kernel.dtype)).itemsize)


def lanes_of(kernel: Kernel, target: Target) -> int:
    return target.vector_bytes // element_bytes(kernel)


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def even_part(size: int, most: int) -> int:
    """The size of the parts when `size` is cut, as evenly as can be, into parts of at most `most`."""
    return ceil_div(size, ceil_div(size, max(most, 1)))


def divisor(size: int, most: int) -> int:
    return max(part for part in range(1, max(most, 1) + 1) if size % part == 0)


def most_scalars(vectors: int, target: Target) -> int:
    """The rows of an outer product that leave room for its vectors and one broadcast, or by lane for a vector a row."""
    if target.multiply_by_lane:
        return (target.registers - vectors) // (vectors + 1)
    spare = 2 * (target.registers > 16)  # LLVM spills from a large tile that needs every register
    return (target.registers - 1 - spare) // vectors - 1


def fits_registers(scalars: int, vectors: int, target: Target) -> bool:
    return scalars <= most_scalars(vectors, target)


def vector_counts(columns: int) -> range:
    """The widths of a register tile that a default considers. One vector leaves a load for every multiply-add."""
    return range(min(columns, 2), min(columns, 4) + 1)


def outer_product_cycles(scalars: int, vectors: int, *, overlapped: bool = False) -> float:
    """Bound by multiply-adds, by loads or, unless one sum overlaps the next, by latency. Loads always cost a little."""
    loads = (scalars + vectors) / FMAS_PER_CYCLE
    return max(scalars * vectors / FMAS_PER_CYCLE, loads, 0 if overlapped else FMA_LATENCY + 0.5) + loads / 8
