"""One module with open sizes, against modules that are fixed for each size."""

import json
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

import voxc_runtime
from voxc_runtime._measuring.accuracy import network_limit
from voxc_runtime._toolchain import format_shape

from . import networks, new_sizes
from .measure import Settings, check, time_in_turns
from .models import as_a_user, compile_seconds, peak_bytes_of_run
from .sides import voxc_side

Volume = tuple[int, ...]


@dataclass(frozen=True)
class Volumes:
    third: Volume
    triple: Volume
    steps: Volume  # of the many small sizes


VOLUMES = {
    "unet": Volumes((48, 64, 96), (144, 144, 128), (16, 16, 16)),
    "r3d18": Volumes((11, 78, 78), (23, 162, 162), (2, 14, 14)),
    "c3d": Volumes((11, 78, 78), (23, 162, 162), (2, 14, 14)),
    "separable": Volumes((11, 156, 156), (23, 324, 324), (2, 14, 14)),
}


@dataclass(frozen=True)
class Comparison:
    """Each pair is the fixed module's, and then the open one's."""

    volume: Volume
    ms: tuple[float, ...]
    peak_bytes: tuple[int, ...]
    compile_seconds: tuple[float, ...]
    error: float


@dataclass(frozen=True)
class OpenAgainstFixed:
    name: str
    comparisons: list[Comparison]  # the typical volume is first
    new_sizes: dict[str, float]
    once_grown: dict[str, float]  # the cost of a new size whose arena is no larger than an earlier one's


def benchmark_sizes(name: str, settings: Settings, size_count: int) -> OpenAgainstFixed:
    (network, usual), own = networks.build(name), VOLUMES[name]
    lead, comparisons = tuple(usual.shape[:2]), []
    with tempfile.TemporaryDirectory() as folder:
        model, open_file, fixed_file = (Path(folder, file) for file in ("model.onnx", "open.voxc", "fixed.voxc"))
        _export_open(network, usual, model)
        open_seconds = compile_seconds(model, open_file, settings, [f"--typical-shape={format_shape(usual.shape)}"])
        module = voxc_runtime.load(open_file, settings.threads)
        for volume in (tuple(usual.shape[2:]), own.third, own.triple):
            x = torch.randn(lead + volume)
            inputs = {"x": x.numpy()}
            seconds = compile_seconds(model, fixed_file, settings, [f"--input-shape={format_shape(x.shape)}"])
            fixed = voxc_runtime.load(fixed_file, settings.threads)
            sides = [voxc_side(fixed, inputs, "fixed"), voxc_side(module, inputs, "open")]
            with torch.no_grad():
                errors = check(name, sides, [network(x).numpy()], network_limit("float32"))
            ms = tuple(timing.ms for timing in time_in_turns(sides, errors, settings.rounds))
            peaks = tuple(peak_bytes_of_run(file, inputs, settings.threads) for file in (fixed_file, open_file))
            comparisons.append(Comparison(volume, ms, peaks, (seconds, open_seconds), max(errors)))
            print(f"{name}: {comparisons[-1]}", file=sys.stderr)
        numbers = map(str, (settings.threads, size_count, *own.steps))
        costs = json.loads(as_a_user([sys.executable, "-P", new_sizes.__file__, str(open_file), *numbers]))
    once_grown = {key: costs.pop(key) for key in ("grown_median_ms", "grown_high_ms")}
    print(f"{name}: a new size once the arena has grown: {once_grown}", file=sys.stderr)
    return OpenAgainstFixed(name, comparisons, costs, once_grown)


def _export_open(network: nn.Module, example: Tensor, path: Path) -> None:
    """With the older exporter, which makes no assumptions about the sizes."""
    axes = {"x": {0: "N", 2: "D", 3: "H", 4: "W"}}
    with warnings.catch_warnings(action="ignore"):  # of its age, and of instance norms
        torch.onnx.export(network, (example,), path, input_names=["x"], dynamic_axes=axes, dynamo=False)
