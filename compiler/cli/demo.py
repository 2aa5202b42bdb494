"""`voxc demo`: the whole path on a small network, with nothing to download."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import onnx

import voxc_runtime
from voxc_runtime import Module, VoxcError
from voxc_runtime._toolchain import Array, compile_progress, format_shape, say

from ..ir.precision import PRECISIONS
from ..options import Options
from ..pipeline import compile_model
from ..systems import choose_targets
from ..target import CudaTarget
from .demo_network import small_unet, synthetic_volume
from .summary import format_bytes
from .timing import print_timing, time_module
from .verification import compare

_SIDE = 48  # of the volume


def run_demo(target_name: str = "host") -> None:
    """On a GPU it checks each precision, and a CUDA graph."""
    on_gpu = isinstance(choose_targets(target_name)[0], CudaTarget)
    volume = synthetic_volume(_SIDE)
    say(f"Building a 3D U-Net with random weights, and a synthetic volume of {format_shape(volume.shape[2:])}")
    model, reference = small_unet(volume)
    # Windows may keep a folder until the last of its files is closed, so this one outlives the modules.
    with tempfile.TemporaryDirectory(prefix="voxc-", ignore_cleanup_errors=True) as folder:
        wrong = []
        for precision in PRECISIONS if on_gpu else ["float32"]:
            if on_gpu:
                say(f"\nIn {precision}:")
            module = _compiled(model, Options(target_name, precision=precision), Path(folder, f"{precision}.voxc"))
            if not _is_right(module, volume, reference):
                wrong.append(precision)
                continue
            say()
            print_timing(time_module(module, {"volume": volume}, by_kernel=True))
    if wrong:
        raise VoxcError(
            f"the result is wrong in {' and '.join(wrong)}, which is a fault in voxc; "
            "report it with the output of 'voxc targets'"
        )


def _compiled(model: onnx.ModelProto, options: Options, path: Path) -> Module:
    start = time.perf_counter()
    with compile_progress() as progress:
        compile_model(model, None, replace(options, progress=progress)).save(path)
        size = path.stat().st_size
        module = voxc_runtime.load(path)
    say(f"Compiled it into a module of {format_bytes(size)} in {time.perf_counter() - start:.1f} s")
    return module


def _is_right(module: Module, volume: Array, reference: Array) -> bool:
    results = {"scores": module(volume)}
    if module._is_for_gpu:
        results["scores from a CUDA graph"] = _replayed(module, volume)
    return compare(results, dict.fromkeys(results, reference), "NumPy in float64", module._manifest.get("precision"))


def _replayed(module: Module, volume: Array) -> Array:
    executable = module._load()
    device, scores = executable.device, executable.ports[1][0].allocate()
    with device.stream(1) as stream:
        x, y, arena = (
            device.allocate(size, "the demo") for size in (volume.nbytes, scores.nbytes, executable.arena_bytes(stream))
        )
        replay = device.record(lambda: executable.enqueue([x.address, y.address], arena.address, stream), stream)
        device.upload(x.address, volume, stream)
        device.clear(y.address, y.size, stream)
        replay()
        device.download(scores, y.address, stream)
    return scores
