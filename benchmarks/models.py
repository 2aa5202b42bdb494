"""Whole networks, from planar input to planar output."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

import voxc_runtime
from voxc.cli.arrays import random_inputs, read_inputs, write_npz
from voxc.cli.shapes import at_shapes
from voxc_runtime import VoxcError
from voxc_runtime._arrays import Array
from voxc_runtime._measuring.accuracy import network_limit

from . import float64, networks
from .measure import ONNX_RUNTIME, OPENVINO, PYTORCH, Result, Settings, Side, check, time_in_turns
from .sides import onnx_runtime_side, openvino_side, pytorch_network_sides, voxc_side

_VOXC = [sys.executable, "-m", "voxc"]

# A process inherits its parent's peak, so a small one stands between this one and the command.
_PRINT_PEAK = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)"""


def benchmark_network(name: str, settings: Settings) -> Result:
    sides, errors, seconds = checked_network(name, settings)
    timings = time_in_turns(sides, errors, settings.rounds)
    return Result(name, "networks", "float64", timings, {"compile_seconds": seconds})


def checked_network(
    name: str, settings: Settings, volume: tuple[int, ...] | None = None
) -> tuple[list[Side], list[float], float]:
    """The sides, their errors, and the seconds that voxc took to compile."""
    network, x = networks.build(name, volume)
    inputs = {"x": x.numpy()}
    with tempfile.TemporaryDirectory() as folder:
        model, module_file = Path(folder, f"{name}.onnx"), Path(folder, f"{name}.voxc")
        networks.export(network, x, model)
        seconds = compile_seconds(model, module_file, settings)
        sides = [voxc_side(voxc_runtime.load(module_file, threads=settings.threads), inputs)]
        sides += _onnx_peers(model, inputs, settings)
    if PYTORCH in settings.peers:
        sides += pytorch_network_sides(network, x)
    return sides, check(name, sides, [float64.reference(network, x)], network_limit("float32")), seconds


def benchmark_model(model: Path, files: Sequence[str], shapes: Sequence[str], settings: Settings) -> Result:
    """Any ONNX file. It has no float64 reference, so ONNX Runtime's result stands for one."""
    with tempfile.TemporaryDirectory() as folder:
        module_file = Path(folder, "model.voxc")
        facts = {
            "compile_seconds": compile_seconds(model, module_file, settings, [f"--input-shape={s}" for s in shapes])
        }
        module = voxc_runtime.load(module_file, threads=settings.threads)
        inputs = read_inputs(files, module) if files else random_inputs(at_shapes(module, ()))
        facts["peak_bytes"] = peak_bytes_of_run(module_file, inputs, settings.threads)
    reference = onnx_runtime_side(model, inputs, settings.threads).call()
    sides = [voxc_side(module, inputs), *_onnx_peers(model, inputs, settings)]
    errors = check(model.stem, sides, reference, max(network_limit(array.dtype) for array in reference))
    if _is_segmentation(reference[0], inputs):
        facts["label_agreement"] = float(np.mean(sides[0].call()[0].argmax(1) == reference[0].argmax(1)))
    return Result(model.stem, "models", ONNX_RUNTIME, time_in_turns(sides, errors, settings.rounds), facts)


def _is_segmentation(scores: Array, inputs: Mapping[str, Array]) -> bool:
    return scores.ndim > 3 and scores.shape[1] > 1 and any(x.shape[2:] == scores.shape[2:] for x in inputs.values())


def _onnx_peers(model: Path, inputs: Mapping[str, Array], settings: Settings) -> list[Side]:
    sides = []
    if ONNX_RUNTIME in settings.peers:
        sides.append(onnx_runtime_side(model, inputs, settings.threads))
    if OPENVINO in settings.peers:
        sides.append(openvino_side(model, inputs, settings.threads))
    return sides


def compile_seconds(model: Path, module_file: Path, settings: Settings, more: Sequence[str] = ()) -> float:
    """The seconds that the whole command takes with an empty cache."""
    options = ["--records", "none", "--algorithm", settings.algorithm, *more]
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        as_a_user([*_VOXC, "compile", str(model), "-o", str(module_file), *options], VOXC_CACHE_DIR=cache)
        return time.perf_counter() - start


def peak_bytes_of_run(module_file: Path, inputs: Mapping[str, Array], threads: int) -> int:
    """The peak resident memory of `voxc run`."""
    source, result = module_file.with_name("in.npz"), module_file.with_name("out.npz")
    with source.open("wb") as file:
        write_npz(file, inputs)
    command = [*_VOXC, "run", str(module_file), "-i", str(source), "-o", str(result), "--threads", str(threads)]
    return peak_bytes_of(command)


def peak_bytes_of(command: Sequence[str]) -> int:
    return 1024 * int(as_a_user([sys.executable, "-c", _PRINT_PEAK, *command]))


def as_a_user(command: Sequence[str], folder: Path | None = None, /, **variables: str) -> str:
    """Run a command without the benchmarks' malloc settings, and return what it prints."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")} | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise VoxcError(done.stderr.strip().removeprefix("error: ") or f"voxc ended with status {done.returncode}")
    return done.stdout
