"""Where a convention puts its windows, and how it weighs their voxels."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .._arrays import Array

# PyTorch's names, and NumPy's.
PAD_MODES: dict[str, Literal["constant", "reflect", "edge", "wrap"]] = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


@dataclass(frozen=True)
class Convention:
    overlap: float
    blend: str
    axes: str
    spread: Callable[[int, int, float], list[int]]  # the starts, from the last start, the window and the overlap
    centre: Callable[[int], float]  # of the Gaussian
    least_weight: float

    def starts(self, length: int, window: int, overlap: float) -> list[int]:
        """Along one axis. A window that is longer than the axis starts before it, in the padding."""
        return self.spread(length - window, window, overlap) if length > window else [-((window - length) // 2)]

    def gaussian(self, window: Sequence[int]) -> Array:
        bells = [np.exp(-0.5 * ((np.arange(size) - self.centre(size)) / (size / 8)) ** 2) for size in window]
        weights: Array = np.maximum(functools.reduce(np.multiply.outer, bells), self.least_weight)
        return weights.astype(np.float32)


def _stepped(last: int, window: int, overlap: float) -> list[int]:
    return [*range(0, last, max(1, int(window * (1 - overlap)))), last]


def _even(last: int, window: int, overlap: float) -> list[int]:
    steps = math.ceil(last / (window * (1 - overlap)))
    return [round(last / steps * step) for step in range(steps + 1)]


CONVENTIONS = {
    "monai": Convention(0.25, "constant", "xyz", _stepped, lambda size: (size - 1) / 2, 1e-3),
    # nnU-Net replaces the weights that its float16 rounds to zero. The least is exp(-24), which float32 holds.
    "nnunet": Convention(0.5, "gaussian", "zyx", _even, lambda size: size // 2, 0),
}
