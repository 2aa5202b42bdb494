"""Checks and times a tuner's candidates, as a process of its own."""

import json
import math
import pickle
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._arrays import Array, Port, Spec
from .._cuda.code import CudaExecutable
from .._errors import VoxcError
from .._files import Contents, whole_file
from .._manifest import Manifest
from .._module import Module
from .._system.memory import Area
from .._system.process import expect_trouble
from .accuracy import relative_error

_PERIOD = 65537  # seeded values repeat, since drawing a whole volume takes longer than timing a kernel on it
_LONE_TURN, _SHARED_TURN = 0.1, 0.025  # seconds
_LEAST_RUNS = 3


@dataclass(frozen=True)
class Package:
    """A whole model, or one kernel over flat arrays, whose weights are left out and drawn where it is measured."""

    manifest: Manifest
    libraries: dict[str, bytes]
    weights: Spec | None  # if they are constant
    weight_scale: float


@dataclass(frozen=True)
class Job:
    reference: Package
    candidates: tuple[Package, ...]
    threads: int
    error_limit: float
    time_limit: float  # seconds for the candidates
    reference_time_limit: float
    sweep_bytes: int = 0  # to read before each run, so that the weights are cold
    rounds: int = 1
    hopeless: float = math.inf  # a candidate this slow is timed only once


def save_reference(job: Job, folder: Path) -> None:
    module = _load(job.reference, job.threads)
    outputs = _blank_outputs(module)
    module.run(_inputs(module, job.reference), outputs)
    for number, values in enumerate(outputs.values()):
        with whole_file(folder / str(number)) as file:
            file.write(values.reshape(-1).view(np.uint8).data)


def measure(job: Job, folder: Path) -> list[list[float] | str]:
    """For each candidate, its best time in each round, or why it is wrong."""
    modules = [_load(package, job.threads) for package in job.candidates]
    inputs, outputs = _inputs(modules[0], job.candidates[0]), _blank_outputs(modules[0])
    ports = enumerate(map(Port, job.reference.manifest["outputs"]))
    expected = {port.name: np.memmap(folder / str(at), port.dtype, "r", shape=port.shape) for at, port in ports}
    sweep = np.ones(job.sweep_bytes // 8, np.int64)

    def run(module: Module) -> float:
        if module._is_for_gpu:  # between events, so that the copies are left out
            return sum(module._profile(inputs))
        if job.sweep_bytes:
            sweep.max()
            for values in inputs.values():  # in a network, the kernel before has just written them
                values[-job.sweep_bytes // values.itemsize // 4 :].view(np.uint8).max()
        start = time.perf_counter()
        module.run(inputs, outputs)
        return time.perf_counter() - start

    def turn(module: Module) -> float:
        lone = job.rounds == 1
        end, times = time.perf_counter() + (_LONE_TURN if lone else _SHARED_TURN), [run(module)]
        while times[0] < job.hopeless and (len(times) < _LEAST_RUNS * lone or time.perf_counter() < end):
            times.append(run(module))
        return min(times)

    results: list[list[float] | str] = []
    for module in modules:
        for values in outputs.values():
            _blank(values)
        module.run(inputs, outputs)
        error = max(relative_error(values, expected[name]) for name, values in outputs.items())
        results.append([] if error <= job.error_limit else f"wrong: its error is {error:.1e}")
    for _ in range(job.rounds):
        for module, result in zip(modules, results):
            if isinstance(result, list):
                result.append(turn(module))
    return results


def _load(package: Package, threads: int) -> Module:
    weights = b""
    if package.weights:
        weights = _seeded(package.weights, -package.weight_scale, package.weight_scale).tobytes()
    (variant,) = package.manifest["variants"]
    files = {variant["weights"]: weights.ljust(variant["weights_bytes"], b"\0"), **package.libraries}
    module = Module(Contents.in_memory(package.manifest, files), threads)
    if isinstance(native := module._load(), CudaExecutable):
        native.calls.uploads_outputs = True
    return module


def _inputs(module: Module, package: Package) -> Mapping[str, Array]:
    """The source has a mean, as after a ReLU. Results stay small, so that no activation saturates and hides them."""
    ranges = {"source": (-0.25, 0.5), "weights": (-package.weight_scale, package.weight_scale)}
    inputs = {spec.name: _seeded(spec, *ranges.get(spec.name, (-0.5, 0.5))) for spec in module.inputs}
    for name in filter(lambda name: name.startswith("pick"), inputs):  # an index into a list
        inputs[name].fill(0)
    return inputs


def _seeded(spec: Spec, low: float, high: float) -> Array:
    """The same numbers in float32 and in float64."""
    values, seed = _allocate(spec).reshape(-1), sum(spec.name.encode())
    rng, period = np.random.default_rng(seed), _PERIOD + 2 * seed
    drawn = rng.integers(-4, 5, period) if values.dtype.kind in "iu" else rng.uniform(low, high, period).astype("f")
    drawn = drawn > 0 if values.dtype == bool else drawn.astype(values.dtype)
    for start in range(0, len(values), period):
        values[start : start + period] = drawn[: len(values) - start]
    return values.reshape(spec.shape)


def _blank_outputs(module: Module) -> dict[str, Array]:
    return {spec.name: _blank(_allocate(spec)) for spec in module.outputs}


def _blank(values: Array) -> Array:
    """Shows both an element that was not written, and a write into the gaps of a slice."""
    values.fill(85 if values.dtype.kind in "iu" else np.nan)
    return values


def _allocate(spec: Spec) -> Array:
    """On the same kind of pages as a module's arena."""
    dtype = np.dtype(spec.dtype)
    area = Area(math.prod(spec.shape) * dtype.itemsize, f"the array {spec.name!r}")
    return np.frombuffer(area.bytes, dtype).reshape(spec.shape)


def _main() -> None:
    action, folder, seconds = sys.argv[1:]
    expect_trouble(float(seconds) + 1)  # a hang ends even if the tuner was killed
    job = pickle.load(sys.stdin.buffer)
    try:
        print(json.dumps((save_reference if action == "reference" else measure)(job, Path(folder))))
    except VoxcError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
