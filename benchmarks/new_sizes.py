"""Calls a module at many sizes, as a process of its own with the runtime alone, and prints what that cost as JSON."""

import itertools
import json
import math
import mmap
import random
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import voxc_runtime

TIMED_SHARE = 5  # one size in so many is called twice


def smallest_shapes(channels: int, steps: tuple[int, ...], count: int) -> list[tuple[int, ...]]:
    """Ascending. Small calls are quick, and a millisecond does not drown in their noise."""
    multiples = sorted(itertools.product(range(1, 17), repeat=4), key=math.prod)[:count]
    return [(batch, channels, *(own * step for own, step in zip(volume, steps))) for batch, *volume in multiples]


def measure(module: voxc_runtime.Module, shapes: list[tuple[int, ...]]) -> dict[str, float]:
    """The timed sizes come first and ascend to the largest, so their first calls include the growth of the arena."""
    values = np.random.default_rng(0).standard_normal(math.prod(shapes[-1]), np.float32)

    def ms(shape: tuple[int, ...]) -> float:
        start = time.perf_counter()
        module(values[: math.prod(shape)].reshape(shape))
        return 1000 * (time.perf_counter() - start)

    ms(shapes[0])  # it starts the threads
    timed = shapes[:0:-TIMED_SHARE][::-1]
    extra = sorted(ms(shape) - ms(shape) for shape in timed)
    before, others = _resident_bytes(), [shape for shape in shapes if shape not in timed]
    random.Random(0).shuffle(others)
    for shape in others:
        ms(shape)
    return {
        "sizes": len(shapes),
        "median_extra_ms": statistics.median(extra),
        "high_extra_ms": extra[len(extra) * 95 // 100],
        "resident_growth_bytes": _resident_bytes() - before,
    }


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


if __name__ == "__main__":
    path, threads, count, *steps = sys.argv[1:]
    loaded = voxc_runtime.load(path, int(threads))
    print(json.dumps(measure(loaded, smallest_shapes(loaded.inputs[0].shape[1], tuple(map(int, steps)), int(count)))))
