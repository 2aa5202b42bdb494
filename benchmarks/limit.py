"""How near a layer comes to what this machine's arithmetic and memory allow."""

import math
from collections.abc import Sequence

import numpy as np

from voxc.cli.peaks import Peaks, measure_peaks
from voxc_runtime import Module
from voxc_runtime._arrays import Spec

from .layer_file import Layer
from .measure import Side, Timing


def layer_facts(layer: Layer, sides: Sequence[Side], timings: Sequence[Timing]) -> dict[str, float]:
    """The peaks are measured just after the layer, since a machine's speed drifts in a long run."""
    ours = ((timing.ms, side.module) for side, timing in zip(sides, timings, strict=True) if side.module)
    ms, module = min(ours, key=lambda pair: pair[0])
    peaks = measure_peaks(module.threads, sum(least_bytes(module)))
    return {"gflop": layer.operator.flops / 1e9, "share_of_limit": least_ms(module, layer.operator.flops, peaks) / ms}


def least_ms(module: Module, plain_flops: int, peaks: Peaks) -> float:
    """Waste does not raise the limit: neither arithmetic beyond the plain formula's, nor a copy between layouts."""
    done = sum(kernel["done_flops"] for kernel in module._manifest["kernels"])
    return max(peaks.arithmetic_ms(min(done, plain_flops)), peaks.memory_ms(*least_bytes(module)))


def least_bytes(module: Module) -> tuple[int, int]:
    """Read and written. A stride may skip some of the input, and several kernels may each read all of it."""
    read = sum(kernel["read_bytes"] for kernel in module._manifest["kernels"] if kernel["flops"])
    return min(read, _bytes(module.inputs) + module._manifest["packed_bytes"]), _bytes(module.outputs)


def _bytes(ports: Sequence[Spec]) -> int:
    return sum(math.prod(map(int, port.shape)) * np.dtype(port.dtype).itemsize for port in ports)
