"""Times a module, as a whole and by kernel."""

import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, TypeVar

from voxc_runtime import Module, VoxcError
from voxc_runtime._toolchain import Array, format_shape, print_table, processor_name, say

from .peaks import Peaks, measure_peaks
from .summary import format_bytes

_T = TypeVar("_T")

_LEAST_RUNS, _MOST_RUNS = 3, 1000
_SECONDS = 1.0
_SHARES = {"arithmetic_share": "arithmetic", "bandwidth_share": "bandwidth"}


def time_module(module: Module, inputs: Mapping[str, Array], by_kernel: bool) -> dict[str, Any]:
    outputs = module.run(inputs)  # the first run also pays for its pages

    def run_once() -> float:
        start = time.perf_counter()
        module.run(inputs, out=outputs)
        return time.perf_counter() - start

    seconds = _repeat(run_once)
    kernels = module._manifest["kernels"]
    report = {
        "processor": module._load().device.name if module._is_for_gpu else processor_name(),
        "target": module._manifest["target"],
        "threads": module.threads,
        "runs": len(seconds),
        "best_ms": 1000 * min(seconds),
        "median_ms": 1000 * statistics.median(seconds),
        "flops": sum(kernel["flops"] for fold in module._folds() for kernel in fold._manifest["kernels"]),
    }
    if by_kernel:
        profiles = _repeat(lambda: module._profile(inputs))
        report["kernels"] = [{**kernel, "ms": 1000 * min(times)} for kernel, times in zip(kernels, zip(*profiles))]
    return report


def with_shares_of_peak(report: Mapping[str, Any], module: Module) -> dict[str, Any]:
    """The report is one by kernel. A share is None where the kernel has no count, or the peak is not known."""
    moved = [(kernel.get("read_bytes", 0), kernel.get("written_bytes", 0)) for kernel in report["kernels"]]
    peaks: Peaks | None = None
    if any(map(any, moved)) and module._manifest["device"] == "cpu":
        try:
            peaks = measure_peaks(module.threads, max(map(sum, moved)))
        except VoxcError as error:
            warnings.warn(f"the machine's peaks are not measured: {error}", stacklevel=2)

    kernels = []
    for kernel, own in zip(report["kernels"], moved):
        least = (peaks.arithmetic_ms(kernel["done_flops"]), peaks.memory_ms(*own)) if peaks else (0, 0)
        shares = (ms / kernel["ms"] if ms and kernel["ms"] else None for ms in least)
        kernels.append(kernel | dict(zip(_SHARES, shares)))
    return {**report, "kernels": kernels, "peaks": asdict(peaks) if peaks else None}


def print_timing(report: Mapping[str, Any]) -> None:
    if "kernels" in report:
        total = sum(kernel["ms"] for kernel in report["kernels"])
        shares = _SHARES if "peaks" in report else {}
        rows = (
            [
                kernel["name"],
                kernel["operator"],
                format_shape(kernel["shape"]),
                kernel["template"],
                f"{kernel['ms']:.3f}",
                f"{kernel['ms'] / total:.1%}" if total else "",
                f"{kernel['flops'] / kernel['ms'] / 1e6:.0f}" if kernel["flops"] and kernel["ms"] else "",
                *(f"{kernel[share]:.0%}" if kernel[share] else "" for share in shares),
            ]
            for kernel in report["kernels"]
        )
        numeric = ["ms", "share", "GFLOP/s", *shares.values()]
        print_table(["kernel", "operator", "shape", "template", *numeric], rows, numeric)
        say()
    if peaks := report.get("peaks"):
        rates = peaks["copy_gb_per_s"]
        largest = f"{rates[-1]:.0f} in a working set of {format_bytes(peaks['working_set_bytes'][-1])}"
        say(f"Peaks: {peaks['gflops']:.0f} GFLOP/s; a copy moves up to {max(rates):.0f} GB/s, and {largest}")
    if "input_shapes" in report:
        shapes = " ".join(f"{name}={format_shape(shape)}" for name, shape in report["input_shapes"].items())
        say(f"At {shapes}, with an arena of {format_bytes(report['arena_bytes'])}")
    rate = f", {report['flops'] / report['best_ms'] / 1e6:.1f} GFLOP/s" if report["flops"] else ""
    say(f"Best {report['best_ms']:.3f} ms{rate}; median {report['median_ms']:.3f} ms of {report['runs']} runs")
    say(f"{report['processor']}, {report['target']}, threads: {report['threads']}")


def _repeat(measure: Callable[[], _T]) -> list[_T]:
    results: list[_T] = []
    end = time.perf_counter() + _SECONDS
    while len(results) < _LEAST_RUNS or (len(results) < _MOST_RUNS and time.perf_counter() < end):
        results.append(measure())
    return results
