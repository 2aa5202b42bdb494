"""What this machine gives at best, measured on the spot, and a kernel's share of that."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from voxc_runtime import Module

from ..export import Variant, build_variants
from ..ir.program import Buffer, Pointer, Program, Step, Summary
from ..ops._modules import stored_module
from ..target import CpuTarget, load_target

_SMALLEST_BYTES, _LARGEST_BYTES = 64 << 10, 512 << 20  # of a working set; the largest is past nearly any cache
_REPEATED_BYTES = 64 << 20  # up to here a sweep is short, and its first pass may find the caches cold
_PASSES = 3
_PRODUCTS_PER_THREAD = 64  # about 2 ms
_SECONDS, _LEAST_RUNS = 0.5, 2  # the first run pays for its pages
_SWEEPS = ("write", "read", "copy")


@dataclass(frozen=True)
class Peaks:
    """Each rate is that of all the threads together. A copy's bytes are half read and half written."""

    gflops: float  # in float32
    working_set_bytes: Sequence[int]
    read_gb_per_s: Sequence[float]
    write_gb_per_s: Sequence[float]
    copy_gb_per_s: Sequence[float]

    def arithmetic_ms(self, flops: float) -> float:
        return flops / self.gflops / 1e6

    def memory_ms(self, read: int, written: int) -> float:
        """Reads and writes overlap as in a copy, and what is left of either runs alone."""
        both, place, sizes = min(read, written), math.log(max(read + written, 1)), np.log(self.working_set_bytes)
        parts = (
            (2 * both, self.copy_gb_per_s),
            (read - both, self.read_gb_per_s),
            (written - both, self.write_gb_per_s),
        )
        return sum(size / float(np.interp(place, sizes, rates)) / 1e6 for size, rates in parts)


def measure_peaks(threads: int, most_bytes: int) -> Peaks:
    """For working sets of up to `most_bytes`."""
    sizes = [_SMALLEST_BYTES]
    while sizes[-1] < min(most_bytes, _LARGEST_BYTES):
        sizes.append(2 * sizes[-1])
    target = load_target("host")
    assert isinstance(target, CpuTarget)
    module = stored_module(("peaks", target, threads, sizes), lambda: _build(target, threads, sizes))
    module.threads = threads

    runs: list[list[float]] = []
    end = time.perf_counter() + _SECONDS
    while len(runs) < _LEAST_RUNS or time.perf_counter() < end:
        runs.append(module._profile({}))
    best: dict[tuple[str, int], float] = {}
    for kernel, seconds in zip(module._manifest["kernels"], map(min, zip(*runs)), strict=True):
        key = (kernel["name"], moved := kernel["read_bytes"] + kernel["written_bytes"])
        best[key] = max(best.get(key, 0), (kernel["flops"] or moved) / max(seconds, 1e-9) / 1e9)
    write, read, copy = ([best[name, size] for size in sizes] for name in _SWEEPS)
    return Peaks(best["product", 0], sizes, read, write, copy)


def _build(target: CpuTarget, threads: int, sizes: Sequence[int]) -> Module:
    return build_variants([Variant(Program((), (), (), tuple(peak_steps(target, threads, sizes))), target)])


def peak_steps(target: CpuTarget, threads: int, sizes: Sequence[int]) -> Iterator[Step]:
    from ..schedules.cpu import compile_function, peaks  # a module from the cache needs no TVM

    functions = {
        "product": peaks.product(target),
        "write": peaks.writing(target, reads=False),
        "read": peaks.reading(target),
        "copy": peaks.writing(target, reads=True),
    }
    codes = {name: compile_function(function, target, f"peak_{name}") for name, function in functions.items()}

    def step(name: str, tasks: int, reads: Sequence[Buffer], result: Buffer, **counts: int) -> Step:
        (stage,) = codes[name].stages
        code = replace(codes[name], stages=(replace(stage, tasks=tasks),))
        summary = replace(Summary(name, name, (), "peak", {}, 0), **counts)  # type: ignore[arg-type]
        return Step(code, tuple(map(Pointer, reads)), (Pointer(result),), summary)

    tile, over = peaks.product_axes(target)
    totals, tasks = math.prod(tile.values()), threads * _PRODUCTS_PER_THREAD
    ones = np.ones(totals * over["step"], np.float32)
    flops = 2 * tasks * totals * math.prod(over.values())
    product = step("product", tasks, [Buffer(ones.nbytes, ones)] * 2, Buffer(4 * tasks * totals), flops=flops)
    yield from [product] * _PASSES

    swept, copied = Buffer(max(sizes)), Buffer(max(sizes) // 2)
    sums = Buffer(max(sizes) // peaks.SWEEP_TASK_BYTES * target.vector_bytes)
    for size in sizes:
        tasks, passes = size // peaks.SWEEP_TASK_BYTES, _PASSES if size <= _REPEATED_BYTES else 1
        yield from [step("write", tasks, [], swept, written_bytes=size)] * passes
        yield from [step("read", tasks, [swept], sums, read_bytes=size)] * passes
        yield from [step("copy", tasks // 2, [swept], copied, read_bytes=size // 2, written_bytes=size // 2)] * passes
