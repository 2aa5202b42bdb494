"""The resources of a CUDA template's launches, which give its cost and its legality."""

import abc
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from typing_extensions import TypeVar

from ...codegen.cuda import THREADS, VECTOR_BYTES
from ...ir.kernel import Kernel
from ...ir.layers import Templated
from ...ir.view import View
from ...target import CudaTarget
from ...te_ops.functions import storage_dtype
from ..template import Template, ceil_div, element_bytes

# The same on every GPU that a target may name.
WARP = 32
BLOCK_THREADS = 1024
BLOCK_SHARED_BYTES = 48 << 10  # without asking the driver for more
THREAD_REGISTERS = 255
REGISTER_FILE = 1 << 16  # of a multiprocessor, and the most for a block

_LAUNCH_CYCLES = 4000
_LATENCY_WARPS = 3  # with this many on it, a multiprocessor runs at half its speed

_Kernel = TypeVar("_Kernel", bound=Templated, default=Kernel)


@dataclass(frozen=True)
class Cost:
    """Of one launch."""

    blocks: int
    threads: int
    registers: int  # of a thread
    instructions: float  # of a thread, each counted as the multiply-adds that it displaces
    moved_bytes: float
    shared_bytes: int = 0
    is_dynamic: bool = False  # its shared memory, which may then be all that the target allows
    waits: float = 0  # cycles in which a block leaves the busiest unit idle, and which only another block can use
    latency_warps: float = _LATENCY_WARPS

    @classmethod
    def of_threads(
        cls, count: int, registers: int, instructions: float, moved_bytes: float, threads: int = THREADS
    ) -> Self:
        return cls(ceil_div(count, threads), threads, registers, instructions, moved_bytes)

    def fits(self, gpu: CudaTarget) -> bool:
        return (
            WARP <= self.threads <= BLOCK_THREADS
            and self.shared_bytes <= (gpu.block_shared_bytes if self.is_dynamic else BLOCK_SHARED_BYTES)
            and self.registers <= min(THREAD_REGISTERS, REGISTER_FILE // self.threads)
            and self.blocks < 1 << 31
        )

    def warps(self, gpu: CudaTarget) -> float:
        """At work on a multiprocessor."""
        blocks = min(
            ceil_div(self.blocks, gpu.multiprocessors),
            gpu.resident_blocks,
            gpu.resident_threads // self.threads,
            REGISTER_FILE // (self.registers * self.threads),
            gpu.shared_bytes
            // max(self.shared_bytes + self.is_dynamic * (gpu.shared_bytes - gpu.block_shared_bytes), 1),
        )
        return max(blocks, 1) * self.threads / WARP

    def cycles(self, gpu: CudaTarget) -> float:
        threads, warps = ceil_div(self.blocks, gpu.multiprocessors) * self.threads, self.warps(gpu)
        computing = threads * self.instructions / gpu.multiply_adds_per_cycle * (1 + self.latency_warps / warps)
        computing += threads / (WARP * warps) * self.waits
        rate = gpu.memory_bytes_per_cycle * (2 if self.moved_bytes < gpu.l2_bytes / 2 else 1)
        return math.hypot(computing, self.moved_bytes / rate) + _LAUNCH_CYCLES


class CostedTemplate(Template[CudaTarget, _Kernel]):
    """Knobs that need more threads, registers or shared memory than a block has are illegal, and are never built."""

    @abc.abstractmethod
    def costs(self, kernel: _Kernel, target: CudaTarget) -> list[Cost]:
        """The launch that does the multiplications comes first."""

    def is_legal(self, kernel: _Kernel, target: CudaTarget) -> bool:
        return all(cost.fits(target) for cost in self.costs(kernel, target))

    def cycles(self, kernel: _Kernel, target: CudaTarget) -> float:
        return sum(cost.cycles(target) for cost in self.costs(kernel, target))

    def features(self, kernel: _Kernel, target: CudaTarget) -> dict[str, float]:
        main, *others = self.costs(kernel, target)
        return {
            "waves": main.blocks / target.multiprocessors,
            "threads": main.threads,
            "warps": main.warps(target),
            "register_share": main.registers / THREAD_REGISTERS,
            "shared_share": main.shared_bytes / target.shared_bytes,
            "l2_share": main.moved_bytes / target.l2_bytes,
            "launches": 1 + len(others),
        }


def words(kernel: Kernel) -> int:
    """The registers that a number takes."""
    return element_bytes(kernel) // 4


def vector_lanes(kernel: Kernel) -> int:
    return VECTOR_BYTES // element_bytes(kernel)


def channel_lanes(view: View, channels: int) -> int:
    """How many channels one access can take, from runs of `channels`. The layout pass aligns a view's start."""
    size = np.dtype(storage_dtype(view.dtype)).itemsize
    lanes = VECTOR_BYTES // size
    steps = [channels, *(step for extent, step in zip(view.shape, view.strides) if extent not in (0, 1) and step != 1)]
    return lanes if size >= 4 and view.is_channels_last and not any(step % lanes for step in steps) else 1


def view_bytes(*views: View | None) -> int:
    return sum(math.prod(view.shape) * np.dtype(storage_dtype(view.dtype)).itemsize for view in views if view)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
