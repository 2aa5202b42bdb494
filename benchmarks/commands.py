"""The command line of the benchmarks."""

import dataclasses
import itertools
import json
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer

from voxc.cli import options
from voxc_runtime._system.host import default_threads
from voxc_runtime._toolchain import new_app

from . import networks as reference_networks
from . import report, zoo
from .against import OTHER, THIS, compare, compile_layers, compile_networks
from .checkouts import Checkout
from .coverage import check_network
from .drawn_layers import draw_layers
from .gradients import GRADIENTS, benchmark_gradients
from .layer_file import REFERENCE_LAYERS, Layer, chosen_layers, read_layers
from .layers import benchmark_layer
from .measure import BFLOAT16, FLOAT32, PEERS, Result, Settings
from .models import benchmark_model, benchmark_network
from .modern import MODERN
from .scaling import benchmark_scaling
from .sides import LAYOUTS
from .sizes import VOLUMES, benchmark_sizes
from .training import benchmark_training
from .whole_scan import benchmark_whole_scan

app = new_app("Time voxc beside PyTorch, ONNX Runtime and OpenVINO, after checking every result.")

Names = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", show_default=False)]
Rounds = Annotated[int, typer.Option(min=1, help="How many turns each side gets.")]
LayerFile = Annotated[Path | None, typer.Option("--file", help="Your own layers, written as in layers.toml.")]
Seed = Annotated[int | None, typer.Option(help="In place of layers.toml, 40 layers that this seed draws.")]
Peers = Annotated[
    list[str] | None,
    typer.Option("--peer", help="Only this peer: pytorch, onnxruntime, openvino or none. Repeatable."),
]


@app.command()
def layers(
    names: Names = None,
    file: LayerFile = None,
    seed: Seed = None,
    threads: options.Threads = None,
    rounds: Rounds = Settings.rounds,
    algorithm: options.Algorithm = "auto",
    peers: Peers = None,
    as_json: options.Json = False,
) -> None:
    """Single layers, chosen by name or by group; all of them by default."""
    settings = _settings(threads, rounds, algorithm, peers)
    _print((benchmark_layer(layer, settings) for layer in _layers(names, file, seed)), settings, as_json)


@app.command()
def networks(
    names: Names = None,
    threads: options.Threads = None,
    rounds: Rounds = Settings.rounds,
    algorithm: options.Algorithm = "auto",
    peers: Peers = None,
    precisions: Annotated[
        list[str] | None, typer.Option("--precision", help="float32 (the default) or bfloat16. Repeatable.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """The reference networks: unet, r3d18, c3d and separable. By name, the others that README.md lists."""
    _require_known(precisions or [], [FLOAT32, BFLOAT16])
    settings = _settings(threads, rounds, algorithm, peers)
    by_name = (benchmark_network(name, settings, precisions or [FLOAT32]) for name in _network_names(names))
    _print(itertools.chain.from_iterable(by_name), settings, as_json)


@app.command()
def model(
    file: options.Model,
    inputs: options.OptionalInputs = None,
    input_shapes: options.InputShapes = None,
    threads: options.Threads = None,
    rounds: Rounds = Settings.rounds,
    algorithm: options.Algorithm = "auto",
    peers: Peers = None,
    as_json: options.Json = False,
) -> None:
    """Any ONNX file, checked against ONNX Runtime."""
    settings = _settings(threads, rounds, algorithm, peers)
    _print([benchmark_model(file, inputs or (), input_shapes or (), settings)], settings, as_json)


@app.command()
def coverage(
    names: Names = None,
    opset: Annotated[int | None, typer.Option(min=11, help="Export to ONNX first, with this operator set.")] = None,
    legacy: Annotated[bool, typer.Option("--legacy", help="Export with PyTorch's older exporter.")] = False,
) -> None:
    """Check that MONAI's networks and others compile, and match PyTorch. Nothing is timed."""
    _require_known(names or [], list(zoo.ZOO))
    print("| network | input | kernels | error | PyTorch's error |\n|---|---|--:|--:|--:|")
    for name in names or zoo.ZOO:
        print(check_network(name, opset, legacy), flush=True)


@app.command()
def gradients(
    names: Names = None,
    file: LayerFile = None,
    seed: Seed = None,
    threads: options.Threads = None,
    rounds: Rounds = Settings.rounds,
    algorithm: options.Algorithm = "auto",
    as_json: options.Json = False,
) -> None:
    """Input and weight gradients of single layers, beside PyTorch; all layers by default."""
    settings = _settings(threads, rounds, algorithm, ["pytorch"])
    chosen = _layers(names, file, seed)
    _print((result for layer in chosen for result in benchmark_gradients(layer, settings)), settings, as_json)


@app.command()
def against(
    other: Annotated[Path, typer.Argument(help="Another checkout of voxc, with its own .venv.")],
    workload: Annotated[Literal["networks", "layers", "gradients"], typer.Argument()] = "networks",
    names: Names = None,
    file: LayerFile = None,
    seed: Seed = None,
    layout: Annotated[
        Literal["planar", "channels-last"] | None, typer.Option(help="Only this one, for layers.")
    ] = None,
    keep: Annotated[Path | None, typer.Option(help="A folder that keeps both sides' modules for later runs.")] = None,
    compile_times: Annotated[bool, typer.Option(help="Compile twice, from an empty and a warm cache.")] = True,
    python: Annotated[Path | None, typer.Option(help="The other checkout's, if it is not in .venv.")] = None,
    threads: options.Threads = None,
    rounds: Annotated[int, typer.Option(min=0, help="How many turns each side gets; 0 only compiles.")] = 3,
    algorithm: options.Algorithm = "auto",
    as_json: options.Json = False,
) -> None:
    """This checkout against another, on networks, layers or gradients, chosen as in those commands."""
    if workload == "networks" and (file or layout or seed is not None):
        raise typer.BadParameter("--file, --seed and --layout are for layers and gradients; name one of those")
    if not rounds and not keep:
        raise typer.BadParameter("--rounds 0 only compiles, so give --keep a folder for the modules")
    settings = _settings(threads, rounds, algorithm, ["none"])
    with tempfile.TemporaryDirectory() as temporary:
        folder = keep or Path(temporary)
        sides = {
            OTHER: Checkout(other, python or other / ".venv" / "bin" / "python", folder, compile_times),
            THIS: Checkout(Path(__file__).parents[1], Path(sys.executable), folder, compile_times),
        }
        if workload == "networks":
            cases = compile_networks(_network_names(names), sides, folder, algorithm)
        else:
            wanted = GRADIENTS if workload == "gradients" else [None]
            cases = compile_layers(
                _layers(names, file, seed), wanted, [layout] if layout else [*LAYOUTS], sides, algorithm
            )
        results = []
        for case in cases if rounds else ():
            results.append(compare(case, sides, settings))
            print(report.details(results[-1]), file=sys.stderr)
    if results:
        print(report.two_checkouts(results, {side: str(each.root) for side, each in sides.items()}, settings, as_json))


@app.command()
def training(
    size: Annotated[int, typer.Option(min=32, help="Voxels along each axis; a multiple of 16.")] = 64,
    threads: options.Threads = None,
    rounds: Rounds = Settings.rounds,
    as_json: options.Json = False,
) -> None:
    """A training step of unet beside PyTorch, and the peak memory of each."""
    if size % 16:
        raise typer.BadParameter(f"unet halves its input four times, so --size must be a multiple of 16, not {size}")
    settings = _settings(threads, rounds, "auto", ["pytorch"])
    _print([benchmark_training(size, settings)], settings, as_json)


@app.command()
def scaling(
    names: Names = None,
    threads: options.Threads = None,
    rounds: Rounds = Settings.rounds,
    algorithm: options.Algorithm = "auto",
    as_json: options.Json = False,
) -> None:
    """Ten times the voxels, on reference layers or on unet; unet_32 and unet by default."""
    settings = _settings(threads, rounds, algorithm, None)
    results = [benchmark_scaling(name, settings) for name in names or ("unet_32", "unet")]
    print(report.growth(results, settings, as_json))


@app.command()
def sizes(
    names: Names = None,
    count: Annotated[int, typer.Option(min=10, max=5000, help="How many new sizes to call each network at.")] = 500,
    threads: options.Threads = None,
    rounds: Rounds = Settings.rounds,
    algorithm: options.Algorithm = "auto",
    as_json: options.Json = False,
) -> None:
    """A module with open sizes against fixed ones, on unet, r3d18, c3d and separable."""
    _require_known(names or [], list(VOLUMES))
    settings = _settings(threads, rounds, algorithm, None)
    print(report.open_sizes([benchmark_sizes(name, settings, count) for name in names or VOLUMES], settings, as_json))


@app.command()
def search(
    names: Names = None,
    file: Annotated[Path, typer.Option(help="The measured candidates. A run resumes it.")] = Path("search.jsonl"),
    candidates: Annotated[int, typer.Option(min=2, help="How many to measure of each kernel.")] = 150,
    seeds: Annotated[int, typer.Option(min=1, help="How often to replay each search.")] = 51,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """The tuner's search against random search, on dense, strided, pointwise, depthwise and narrow."""
    from .search import KERNELS, as_markdown, measure_tables, replay

    _require_known(names or [], list(KERNELS))
    rows = replay(measure_tables(names or list(KERNELS), candidates, threads or default_threads(), file), seeds)
    print(json.dumps(rows, indent=2) if as_json else as_markdown(rows, seeds))


@app.command()
def tune(
    output: Annotated[Path, typer.Option("--output", "-o", help="The records. A run resumes them.")],
    names: Names = None,
    threads: options.Threads = None,
    trials: Annotated[int | None, typer.Option(min=0, help="For each network, and for all layers together.")] = None,
    time_limit: Annotated[float | None, typer.Option(help="Seconds, likewise.")] = None,
) -> None:
    """Tune reference networks, layers and groups of layers; all of them by default."""
    from voxc.cli.tuning import print_results

    from .tuning import tune_workloads

    for name, results in tune_workloads(names or (), output, threads=threads, trials=trials, time_limit=time_limit):
        print(f"\n{name}")
        print_results(results)


@app.command()
def prices(
    names: Names = None,
    file: Annotated[Path, typer.Option(help="The measured candidates. A run resumes it.")] = Path("prices.jsonl"),
    seed: Annotated[int, typer.Option(help="It draws the layers.")] = 1,
    candidates: Annotated[int, typer.Option(min=0, help="How many to measure of each kernel; 0 only fits.")] = 7,
    threads: options.Threads = None,
) -> None:
    """Fit this processor's prices for the cost model, and print them as a target file takes them."""
    from .prices import fitted_table, measure_contenders

    if candidates:
        measure_contenders(_layers(names, None, seed), candidates, threads or default_threads(), file)
    print(fitted_table(file))


@app.command()
def scan(
    convention: Annotated[str, typer.Option(help="monai or nnunet.")] = "monai", threads: options.Threads = None
) -> None:
    """The time and peak memory of `voxc segment` on 512x512x300 voxels, with 105 classes."""
    print(benchmark_whole_scan(convention, threads or default_threads()))


@app.command()
def nnunet(
    large: Annotated[bool, typer.Option("--large", help="512x512x600 voxels and 118 classes, for voxc alone.")] = False,
    classes: Annotated[int | None, typer.Option(min=2, help="In place of 25, or of 118 with --large.")] = None,
    no_peer: Annotated[bool, typer.Option("--no-peer", help="Leave out nnU-Net's predictor, which is slow.")] = False,
    threads: options.Threads = None,
) -> None:
    """From a raw CT file to a file of labels: stage by stage, and beside nnU-Net's own predictor."""
    from .nnunet import LARGE, USUAL, benchmark_nnunet  # the other commands need no nnU-Net

    job = LARGE if large else USUAL
    job = dataclasses.replace(job, classes=classes or job.classes, has_peer=job.has_peer and not no_peer)
    print(benchmark_nnunet(job, threads or default_threads()))


@app.command()
def totalsegmentator(threads: options.Threads = None) -> None:
    """From a raw CT file to a file of 117 labels by five models, beside TotalSegmentator's own pipeline."""
    from .totalsegmentator import TOTAL, benchmark_totalsegmentator

    print(benchmark_totalsegmentator(TOTAL, threads or default_threads()))


@app.command()
def chart() -> None:
    """Draw the README's chart again, from docs/performance.md."""
    from .chart import DOCS, draw_chart

    draw_chart(DOCS / "performance.md", DOCS / "speed.svg")


@app.command()
def export(folder: Path, names: Names = None) -> None:
    """Write the reference networks to a folder, as ONNX."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in _network_names(names):
        reference_networks.export(*reference_networks.build(name), folder / f"{name}.onnx")


def _settings(threads: int | None, rounds: int, algorithm: str, peers: list[str] | None) -> Settings:
    by_option = {peer.lower().replace(" ", ""): peer for peer in PEERS}
    chosen = [peer.lower() for peer in peers or by_option]
    _require_known(chosen, [*by_option, "none"])
    threads = threads or default_threads()
    torch.set_num_threads(threads)
    return Settings(threads, rounds, algorithm, tuple(peer for key, peer in by_option.items() if key in chosen))


def _layers(names: list[str] | None, file: Path | None, seed: int | None) -> list[Layer]:
    if seed is None:
        return read_layers(file or REFERENCE_LAYERS, names or ())
    if file:
        raise typer.BadParameter("--seed draws layers in place of those of --file; give one of the two")
    return chosen_layers(draw_layers(seed), names or (), f"the draw of seed {seed}")


def _network_names(names: list[str] | None) -> list[str]:
    known = list(reference_networks.NETWORKS)
    _require_known(names or [], [*known, *reference_networks.LARGE, *zoo.TIMED, *MODERN])
    return names or known


def _require_known(names: list[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise typer.BadParameter(f"'{name}' is not one of {', '.join(known)}")


def _print(pending: Iterable[Result], settings: Settings, as_json: bool) -> None:
    results = []
    for result in pending:
        print(report.details(result), file=sys.stderr)
        results.append(result)
    print(report.comparison(results, settings, as_json))
