"""`voxc demo`: the whole path on a small network, with nothing to download."""

import tempfile
import time
from pathlib import Path

import voxc_runtime
from voxc_runtime import VoxcError
from voxc_runtime._toolchain import compile_progress, format_shape, say

from ..options import Options
from ..pipeline import compile_model
from .demo_network import small_unet, synthetic_volume
from .summary import format_bytes
from .timing import print_timing, time_module
from .verification import compare


def run_demo() -> None:
    # Windows may keep a folder until the last of its files is closed, so this one outlives the module.
    with tempfile.TemporaryDirectory(prefix="voxc-", ignore_cleanup_errors=True) as folder:
        _demonstrate(Path(folder, "unet.voxc"))


def _demonstrate(path: Path) -> None:
    volume = synthetic_volume(48)
    say(f"Building a 3D U-Net with random weights, and a synthetic volume of {format_shape(volume.shape[2:])}")
    model, reference = small_unet(volume)
    start = time.perf_counter()
    with compile_progress() as progress:
        compile_model(model, None, Options(progress=progress)).save(path)
        size = path.stat().st_size
        module = voxc_runtime.load(path)
    say(f"Compiled it into a module of {format_bytes(size)} in {time.perf_counter() - start:.1f} s")

    inputs = {"volume": volume}
    if not compare(module.run(inputs), {"scores": reference}, "NumPy in float64"):
        raise VoxcError("the result is wrong, which is a fault in voxc; report it with the output of 'voxc targets'")
    say()
    print_timing(time_module(module, inputs, by_kernel=True))
