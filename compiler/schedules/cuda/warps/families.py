"""What the templates on a warp's instructions have in common: which kernels they take, and how they find a default."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from ....ir.kernel import Kernel
from ....ir.precision import HALVES
from ....target import CudaTarget
from ...template import ceil_div
from ..cost import CostedTemplate, round_up
from .atom import MMA, tensor_cores_pay, tensor_precision

FEWEST_CHANNELS = 5  # fewer are a stem, whose raw intensities have a large mean and would fill little of an MMA
MOST_WARPS = 8  # of a block, so that each thread may have all its registers
_LEAST_CAPABILITY = 80


class OfWarps(CostedTemplate):
    turns: ClassVar[Sequence[Sequence[str]]] = ()  # the knobs that a default varies together

    @classmethod
    def objection(cls, kernel: Kernel, target: CudaTarget) -> str | None:
        if target.capability < _LEAST_CAPABILITY:
            return "the target lacks its instructions"
        is_float = all(view.dtype in ("float32", *HALVES) for view in kernel.views.values())
        return None if is_float else f"it takes no {kernel.dtype}"

    @classmethod
    def precedence(cls, kernel: Kernel, target: CudaTarget) -> int:
        """Where one suits, it is the faster. The other templates' estimates are too rough to compare with."""
        return 1

    @classmethod
    def descended(cls, starts: Iterable[Self], kernel: Kernel, target: CudaTarget) -> Self:
        """A space that is too large to weigh whole is searched a group of knobs at a time, from legal starts."""
        space, found = cls.space(kernel, target), []
        for start in starts:
            best: Any = start
            for names in [*cls.turns] * 2:
                changes = itertools.product(*(space[name] for name in names))
                best = cls.best([best, *(replace(best, **dict(zip(names, each))) for each in changes)], kernel, target)
            found.append(best)
        return cls.best(found, kernel, target)


class OnTensorCores(OfWarps):
    @classmethod
    def objection(cls, kernel: Kernel, target: CudaTarget) -> str | None:
        if not target.tensor_multiply_adds_per_cycle:
            return "the target has no tensor cores"
        return super().objection(kernel, target)

    @classmethod
    def suits(cls, kernel: Kernel, target: CudaTarget) -> bool:
        return kernel.convolution.group_channels >= FEWEST_CHANNELS

    @classmethod
    def precedence(cls, kernel: Kernel, target: CudaTarget) -> int:
        """The peaks decide between it and plain multiply-adds."""
        assert (precision := tensor_precision(kernel))
        sizes = (kernel.convolution.group_channels, kernel.phase_count * kernel.convolution.group_filters)
        filled = math.prod(size / round_up(size, MMA.terms) for size in sizes)
        return 1 if tensor_cores_pay(precision, filled, target) else -1


def useful(choices: Sequence[int], size: int) -> list[int]:
    """Less those that would be half empty."""
    return [each for each in choices if each < 2 * size] or [choices[0]]


def patch_widths(volume: Sequence[int]) -> list[int]:
    return [width for width in (4, 8, 16) if MMA.rows // width < 2 * volume[1]]


def box_space(volume: Sequence[int], patches: Sequence[int]) -> dict[str, Sequence[Any]]:
    """The knobs of a `Tiling` that make its box."""
    counts = [useful((1, 2, 4, 7, 8), ceil_div(size, least)) for size, least in zip(volume, (1, 1, 4))]
    return {
        "width": patch_widths(volume),
        "along": [axis for axis in range(3) if volume[axis] > 1] or [2],
        "patches": patches,
        "warps": [each for each in itertools.product(*counts) if math.prod(each) <= MOST_WARPS],
    }
