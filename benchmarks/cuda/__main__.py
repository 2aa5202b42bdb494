"""The command line of the benchmarks for NVIDIA GPUs. Neither command needs a GPU."""

import tempfile
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from voxc.export.cuda import SpillWarning
from voxc.frontend.models import import_model
from voxc.ir.program import Program
from voxc.target import CudaTarget, load_target
from voxc_runtime import ArgumentError
from voxc_runtime._toolchain import new_app, run_app

from ..graphs import build_module, lower
from ..layer_file import REFERENCE_LAYERS, read_layers
from .bundle import write_bundle
from .passes import PASSES, graph_of

app = new_app("Compile for NVIDIA GPUs, and make a bundle to time on one.")

Names = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", show_default=False)]
_NETWORKS = ("unet", "r3d18", "c3d", "separable")


@app.command()
def bundle(
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to run there, with `python FILE`.")],
    names: Names = None,
    file: Annotated[Path, typer.Option(help="Your own layers, written as in layers.toml.")] = REFERENCE_LAYERS,
    target: str = "cuda-sm90",
    candidates: Annotated[int, typer.Option(min=1, help="For each kernel, the default included.")] = 6,
) -> None:
    """Each layer's forward pass and gradients, chosen by name or by group; all of them by default."""
    write_bundle(read_layers(file, names or ()), _gpu(target), candidates, output, print)
    print(f"{output}: {output.stat().st_size / 1e6:.1f} MB")


@app.command()
def spills(
    names: Names = None,
    targets: Annotated[list[str] | None, typer.Option("--target", help="Both shipped ones by default.")] = None,
) -> None:
    """Compile networks, ONNX files and `layers` with nvcc, and fail if a default kernel spills registers."""
    spilled = 0
    for name in names or (*_NETWORKS, "layers"):
        for target in map(_gpu, targets or ("cuda-sm80", "cuda-sm90")):
            program = _program(name, target)
            with warnings.catch_warnings(record=True, action="always", category=SpillWarning) as caught:
                build_module(program, target)
            messages = [str(each.message) for each in caught or () if each.category is SpillWarning]
            launches = {stage.symbol for step in program.prepare + program.run for stage in step.code.stages}
            print(
                f"{name}, {target.name}: {len(launches)} kernels, {len(messages)} spill",
                *messages,
                sep="\n  ",
                flush=True,
            )
            spilled += len(messages)
    raise typer.Exit(bool(spilled))


def _gpu(name: str) -> CudaTarget:
    if not isinstance(target := load_target(name), CudaTarget):
        raise ArgumentError(f"{name} is not a GPU; name cuda-sm80, cuda-sm90 or a file like theirs")
    return target


def _program(name: str, target: CudaTarget) -> Program:
    if name.endswith(".onnx"):
        return lower(import_model(name, None), target)
    if name in _NETWORKS:
        from .. import networks  # it imports PyTorch

        with tempfile.TemporaryDirectory() as folder:
            networks.export(*networks.build(name), Path(folder, "model.onnx"))
            return _program(str(Path(folder, "model.onnx")), target)
    layers = read_layers(REFERENCE_LAYERS, () if name == "layers" else [name])
    programs = [lower(graph_of(layer.operator, which, target), target) for layer in layers for which in PASSES]
    parts = ("inputs", "outputs", "prepare", "run")  # one program, for one call of nvcc
    joined: list[Any] = [sum((getattr(program, part) for program in programs), ()) for part in parts]
    return Program(*joined)


if __name__ == "__main__":
    run_app(app, "python -m benchmarks.cuda")
