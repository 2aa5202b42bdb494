"""Whole networks, from planar input to planar output."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import voxc_runtime
from voxc.cli.arrays import random_inputs, read_inputs, write_npz
from voxc.cli.shapes import at_shapes
from voxc_runtime import VoxcError
from voxc_runtime._arrays import Array
from voxc_runtime._measuring.accuracy import network_limit

from . import float64, networks
from .measure import (
    BFLOAT16,
    FLOAT32,
    ONNX_RUNTIME,
    OPENVINO,
    PYTORCH,
    VOXC,
    Result,
    Settings,
    Side,
    check,
    check_bfloat16,
    time_in_turns,
)
from .sides import onnx_runtime_side, openvino_side, pytorch_network_sides, voxc_side

_VOXC = [sys.executable, "-m", "voxc"]

# A process inherits its parent's peak, so a small one stands between this one and the command.
_PRINT_PEAK = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)"""


class Checked(NamedTuple):
    """A network's sides in one precision, of which voxc's is the first."""

    sides: list[Side]
    errors: list[float]
    facts: dict[str, float]


def benchmark_network(name: str, settings: Settings, precisions: Collection[str] = (FLOAT32,)) -> list[Result]:
    """A result for each precision. All sides take the same turns, and voxc in float32 is always among them."""
    checked = checked_network(name, settings, precisions=precisions)
    errors = {side: error for each in checked.values() for side, error in zip(each.sides, each.errors)}
    timings = dict(zip(errors, time_in_turns(list(errors), list(errors.values()), settings.rounds)))
    results = []
    for precision, (sides, _, facts) in checked.items():
        group = "networks"
        if precision != FLOAT32:
            float32_ms = timings[checked[FLOAT32].sides[0]].ms
            facts = facts | {"float32_ms": float32_ms, "gain": float32_ms / timings[sides[0]].ms}
            group += f" in {precision}"
        if precision in precisions:
            results.append(Result(name, group, "float64", [timings[side] for side in sides], facts, "", precision))
    return results


def checked_network(
    name: str, settings: Settings, volume: tuple[int, ...] | None = None, precisions: Collection[str] = (FLOAT32,)
) -> dict[str, Checked]:
    """By precision. Where float32 is not asked for, it has voxc alone."""
    network, x = networks.build(name, volume)
    inputs, reference = {"x": x.numpy()}, [float64.reference(network, x)]
    with tempfile.TemporaryDirectory() as folder:
        networks.export(network, x, model := Path(folder, f"{name}.onnx"))
        # It has no bfloat16 convolution for a processor, so its one side serves both precisions.
        onnx_runtime = [onnx_runtime_side(model, inputs, settings.threads)] if ONNX_RUNTIME in settings.peers else []

        def sides_in(precision: str, peers: Collection[str]) -> tuple[list[Side], dict[str, float]]:
            module_file = Path(folder, f"{precision}.voxc")
            seconds = compile_seconds(model, module_file, settings, ["--precision", precision])
            sides = [voxc_side(voxc_runtime.load(module_file, threads=settings.threads), inputs)]
            sides += onnx_runtime if ONNX_RUNTIME in peers else []
            sides += [openvino_side(model, inputs, settings.threads, precision=precision)] if OPENVINO in peers else []
            sides += pytorch_network_sides(network, x, precision) if PYTORCH in peers else []
            return sides, {"compile_seconds": seconds}

        sides, facts = sides_in(FLOAT32, settings.peers if FLOAT32 in precisions else ())
        checked = {FLOAT32: Checked(sides, check(name, sides, reference, network_limit(FLOAT32)), facts)}
        if BFLOAT16 in precisions:
            sides, facts = sides_in(BFLOAT16, {*settings.peers, PYTORCH})  # autocast gives a limit, timed or not
            errors = dict(zip(sides, check_bfloat16(f"{name} in {BFLOAT16}", sides, reference)))
            for library, fact in ((PYTORCH, "pytorch_error"), (OPENVINO, "openvino_error")):
                if of_library := [error for side, error in errors.items() if side.library == library]:
                    facts[fact] = max(of_library)
            sides = [side for side in sides if side.library in (VOXC, *settings.peers)]
            checked[BFLOAT16] = Checked(sides, [errors[side] for side in sides], facts)
    return checked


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
