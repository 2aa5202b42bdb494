"""The command line of the benchmarks for NVIDIA GPUs. Only `networks` and `layers` need a GPU."""

import itertools
import sys
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from voxc.export.cuda import SpillWarning
from voxc.ir.precision import PRECISIONS
from voxc.ir.program import Program
from voxc.target import CudaTarget, load_target, runs_here, shipped_targets
from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import new_app, run_app

from ..graphs import build_module, lower
from ..layer_file import REFERENCE_LAYERS, read_layers
from .bundle import write_bundle
from .cases import layer_cases, network_cases
from .counts import count
from .jobs import Case, label
from .models import USUAL_NETWORKS, check_names, is_network, network_graph, network_names
from .passes import PASSES, graph_of
from .runner import ROUNDS, run

app = new_app("Check and time on an NVIDIA GPU, or make a bundle that does so elsewhere.")

Names = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", show_default=False)]
Targets = Annotated[list[str] | None, typer.Option("--target", help="Every shipped GPU by default.")]
Precisions = Annotated[list[str] | None, typer.Option("--precision", help="All three by default.")]
LayerFile = Annotated[Path, typer.Option(help="Your own layers, written as in layers.toml.")]
LocalTarget = Annotated[str | None, typer.Option(help="That of this machine's GPU by default.")]
Candidates = Annotated[int, typer.Option(min=1, help="For each kernel of a layer, the default included.")]
Rounds = Annotated[int, typer.Option(min=1)]
Compiles = Annotated[bool, typer.Option("--compile/--no-compile", help="Time PyTorch under torch.compile too.")]


@app.command()
def networks(
    names: Names = None,
    target: LocalTarget = None,
    precisions: Precisions = None,
    rounds: Rounds = ROUNDS,
    compiles: Compiles = True,
) -> None:
    """Check networks on this machine's GPU, and time them beside PyTorch."""
    check_names(names or [])
    with tempfile.TemporaryDirectory() as folder:
        cases = network_cases(names or USUAL_NETWORKS, _local_gpu(target), _precisions(precisions), Path(folder))
        raise typer.Exit(not run(_built(cases), Path(folder), None, rounds, compiles, None))


@app.command()
def layers(
    names: Names = None,
    file: LayerFile = REFERENCE_LAYERS,
    target: LocalTarget = None,
    precisions: Precisions = None,
    rounds: Rounds = ROUNDS,
    compiles: Compiles = True,
    candidates: Candidates = 1,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Tuning records are appended here.")] = None,
) -> None:
    """Check each layer's forward pass and gradients on this machine's GPU, and time them beside cuDNN."""
    chosen = read_layers(file, names or ())
    with tempfile.TemporaryDirectory() as folder:
        cases = layer_cases(chosen, _local_gpu(target), _precisions(precisions), candidates, Path(folder))
        raise typer.Exit(not run(_built(cases), Path(folder), output, rounds, compiles, None))


@app.command()
def bundle(
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to run there, with `python FILE`.")],
    names: Names = None,
    file: LayerFile = REFERENCE_LAYERS,
    target: str = "cuda-sm90",
    precisions: Precisions = None,
    candidates: Candidates = 4,
) -> None:
    """Networks, layers or their groups in one file, for a GPU elsewhere. `networks` and `layers` name all of each."""
    words, gpu, chosen = names or ["networks", "layers"], _gpu(target), _precisions(precisions)
    of_networks = dict.fromkeys([*USUAL_NETWORKS * ("networks" in words), *filter(network_names().__contains__, words)])
    others = [word for word in words if word not in (*of_networks, "networks")]
    of_layers = read_layers(file, () if "layers" in others else others) if others else []
    with tempfile.TemporaryDirectory() as folder:
        cases = _built(network_cases(list(of_networks), gpu, chosen, Path(folder)))
        cases += _built(layer_cases(of_layers, gpu, chosen, candidates, Path(folder)))
        write_bundle(cases, Path(folder), output)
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


def _local_gpu(name: str | None) -> CudaTarget:
    if name:
        return _gpu(name)
    if not (fitting := list(filter(runs_here, _gpus(None)))):
        raise VoxcError("this machine has no GPU that voxc has a target for; use `bundle` to time on another machine")
    return fitting[-1]


def _built(cases: Iterable[Case]) -> list[Case]:
    built = []
    for case in cases:
        print(f"{label(case)}: compiled", file=sys.stderr, flush=True)
        built.append(case)
    return built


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
