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

TIMED_SHARE = 5  # one size in so many is called twice as the arena grows, and as many afterwards


def smallest_shapes(channels: int, steps: tuple[int, ...], count: int) -> list[tuple[int, ...]]:
    """Small calls are quick, and a millisecond does not drown in their noise."""
    multiples = sorted(itertools.product(range(1, 17), repeat=4), key=math.prod)[:count]
    return [(batch, channels, *(own * step for own, step in zip(volume, steps))) for batch, *volume in multiples]


def measure(module: voxc_runtime.Module, shapes: list[tuple[int, ...]]) -> dict[str, float]:
    """First some sizes in the order of their arenas, up to the largest, and then the others in no order."""
    values = np.random.default_rng(0).standard_normal(max(map(math.prod, shapes)), np.float32)
    probe = module._load().probe()  # which leaves nothing behind for a call
    first, *shapes = sorted(shapes, key=lambda shape: probe.describe((shape,))["arena_bytes"])
    growing = shapes[::-TIMED_SHARE][::-1]
    others = [shape for shape in shapes if shape not in growing]
    random.Random(0).shuffle(others)

    def ms(shape: tuple[int, ...]) -> float:
        start = time.perf_counter()
        module(values[: math.prod(shape)].reshape(shape))
        return 1000 * (time.perf_counter() - start)

    def extra_ms(name: str, timed: list[tuple[int, ...]]) -> dict[str, float]:
        extra = sorted(ms(shape) - ms(shape) for shape in timed)
        return {f"{name}_median_ms": statistics.median(extra), f"{name}_high_ms": extra[len(extra) * 95 // 100]}

    ms(first)  # it starts the threads
    costs = extra_ms("growing", growing)
    before = _resident_bytes()
    costs |= extra_ms("grown", others[: len(growing)])
    for shape in others[len(growing) :]:
        ms(shape)
    return {"sizes": 1 + len(shapes), **costs, "resident_growth_bytes": _resident_bytes() - before}


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


if __name__ == "__main__":
    path, threads, count, *steps = sys.argv[1:]
    loaded = voxc_runtime.load(path, int(threads))
    print(json.dumps(measure(loaded, smallest_shapes(loaded.inputs[0].shape[1], tuple(map(int, steps)), int(count)))))
