"""The command line of the benchmarks for NVIDIA GPUs. None needs a GPU."""

import itertools
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from voxc.export.cuda import SpillWarning
from voxc.ir.precision import PRECISIONS
from voxc.ir.program import Program
from voxc.target import CudaTarget, load_target, shipped_targets
from voxc_runtime import ArgumentError
from voxc_runtime._toolchain import new_app, run_app

from ..graphs import build_module, lower
from ..layer_file import REFERENCE_LAYERS, read_layers
from .bundle import write_bundle
from .counts import count
from .models import USUAL_NETWORKS, is_network, network_graph
from .passes import PASSES, graph_of

app = new_app("Compile for NVIDIA GPUs, and make a bundle to time on one.")

Names = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", show_default=False)]
Targets = Annotated[list[str] | None, typer.Option("--target", help="Every shipped GPU by default.")]
Precisions = Annotated[list[str] | None, typer.Option("--precision", help="All three by default.")]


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
def spills(names: Names = None, targets: Targets = None, precisions: Precisions = None) -> None:
    """Compile networks, ONNX files and `layers` with nvcc, and fail if a default kernel spills registers."""
    settings, spilled = list(itertools.product(_gpus(targets), _precisions(precisions))), 0
    for name in names or (*USUAL_NETWORKS, "layers"):
        graph = network_graph(name) if is_network(name) else None
        for target, precision in settings:
            program = lower(graph, target, precision=precision) if graph else _of_layers(name, target, precision)
            with warnings.catch_warnings(record=True, action="always", category=SpillWarning) as caught:
                build_module(program, target)
            messages = [str(each.message) for each in caught or () if each.category is SpillWarning]
            launches = {stage.symbol for step in program.prepare + program.run for stage in step.code.stages}
            heading = f"{name}, {target.name}, {precision}: {len(launches)} kernels, {len(messages)} spill"
            print(heading, *messages, sep="\n  ", flush=True)
            spilled += len(messages)
    raise typer.Exit(bool(spilled))


@app.command()
def counts(names: Names = None, targets: Targets = None, precisions: Precisions = None) -> None:
    """The share of a network's multiply-adds on tensor cores, and its passes that only gather statistics."""
    settings = list(itertools.product(_gpus(targets), _precisions(precisions)))
    print("| network | target | precision | on tensor cores | passes for statistics alone |\n" + "|---" * 5 + "|")
    for name in names or USUAL_NETWORKS:
        graph = network_graph(name)
        for target, precision in settings:
            share, passes = count(graph, target, precision)
            print(f"| {name} | {target.name} | {precision} | {share:.1%} | {passes} |", flush=True)


def _gpu(name: str) -> CudaTarget:
    if not isinstance(target := load_target(name), CudaTarget):
        raise ArgumentError(f"{name} is not a GPU; name cuda-sm80, cuda-sm90 or a file like theirs")
    return target


def _gpus(names: list[str] | None) -> list[CudaTarget]:
    shipped = [target for target in shipped_targets() if isinstance(target, CudaTarget)]
    return [*map(_gpu, names or ())] or sorted(shipped, key=lambda target: target.capability)


def _precisions(names: list[str] | None) -> list[str]:
    if unknown := [name for name in names or () if name not in PRECISIONS]:
        raise ArgumentError(f"'{unknown[0]}' is not a precision; choose from {', '.join(PRECISIONS)}")
    return [name for name in PRECISIONS if not names or name in names]


def _of_layers(name: str, target: CudaTarget, precision: str) -> Program:
    """One program for all their passes, and so one call of nvcc."""
    layers = read_layers(REFERENCE_LAYERS, () if name == "layers" else [name])
    graphs = (graph_of(layer.operator, which, target, precision) for layer in layers for which in PASSES)
    programs, parts = [lower(graph, target) for graph in graphs], ("inputs", "outputs", "prepare", "run")
    joined: list[Any] = [sum((getattr(program, part) for program in programs), ()) for part in parts]
    return Program(*joined)


if __name__ == "__main__":
    run_app(app, "python -m benchmarks.cuda")
