"""The commands, and their options."""

import itertools
import json
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

import voxc_runtime
from voxc_runtime import VoxcError
from voxc_runtime._toolchain import (
    add_segment_command,
    card_of,
    check_destinations,
    check_module_destination,
    check_nifti_output,
    compile_progress,
    files_of,
    format_shape,
    is_nifti,
    new_app,
    print_table,
    print_warning,
    read_manifest,
    say,
    user_path,
    variant_names,
)

from ..export.for_c import export_module
from ..options import Options
from ..target import FAMILIES, load_target, load_targets, runs_here, shipped_targets
from ..tasks import compile_any, files_of_any, is_trained
from . import options, tuning
from .arrays import (
    plan_outputs,
    random_inputs,
    read_inputs,
    read_inputs_and_grids,
    shared_grid,
    split_name,
    write_outputs,
)
from .shapes import at_shapes, model_shapes
from .summary import print_offloading, print_open_sizes, print_summary, summarize
from .task_summary import inspect_task
from .timing import print_timing, time_module, with_shares_of_peak
from .verification import compare, onnx_runtime_outputs

app = new_app("Compile volumetric networks into fast native modules, and run them.")


def _print_version(asked: bool) -> None:
    if asked:
        say(f"voxc {metadata.version('voxc')}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command("compile")
def compile_command(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", readable=False, help="The .voxc to write.")],
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="host, cuda, a name from 'voxc targets', or a TOML file. Repeatable."),
    ] = None,
    system: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="linux, windows or macos. By default, this one. Repeatable."),
    ] = None,
    input_shapes: options.InputShapes = None,
    typical_shapes: options.TypicalShapes = None,
    assume_any_size: options.AssumeAnySize = False,
    folds: Annotated[
        str | None, typer.Option(metavar="0,1", help="Which folds of an nnU-Net to average. By default, every one.")
    ] = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="NAME", help="The file in each fold, if not checkpoint_final.pth.")
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="TOML on how to prepare scans for the model.")
    ] = None,
    orient: Annotated[
        str | None, typer.Option(metavar="RAS", help="How the training files lie. `segment` turns scans to that.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="DIR", help="TotalSegmentator's, if not where it keeps them.")
    ] = None,
    configuration: Annotated[
        str | None, typer.Option(metavar="2d,3d_fullres", help="Of an nnU-Net's data set or zip. By default, its best.")
    ] = None,
    records: Annotated[
        str | None,
        typer.Option(metavar="FILE|none", help="Apply these tuning records, or ignore even the shipped ones."),
    ] = None,
    precision: options.Precision = "float32",
    algorithm: options.Algorithm = "auto",
    dump: Annotated[Path | None, typer.Option(metavar="DIR", help="Write each stage of the compiler here.")] = None,
    cc: Annotated[str | None, typer.Option(metavar="PATH", help="A C compiler to link with, if not voxc's.")] = None,
    dpu_library: Annotated[
        str | None, typer.Option(metavar="PATH", help="Your build of the DPU's routines, a .a or a .so.")
    ] = None,
) -> None:
    """Compile an ONNX model, an nnU-Net folder, a MONAI bundle or a task into a module."""
    start = time.perf_counter()
    model, output, dump = user_path(model), user_path(output), dump and user_path(dump)
    shapes, typical = model_shapes(model, input_shapes, typical_shapes)
    named = [user_path(path) for path in (*(target or ()), recipe, records, cc, dpu_library) if path]
    check_module_destination(output, itertools.chain(named, files_of_any(model)))
    with compile_progress() as progress:
        settings = Options(
            target or "host", records, algorithm, dump, cc, dpu_library, progress, system=system, precision=precision
        )
        module = compile_any(
            model,
            shapes,
            settings,
            typical_shapes=typical or None,
            assume_any_size=assume_any_size,
            folds=folds,
            checkpoint=checkpoint,
            recipe=recipe,
            orient=orient,
            weights=weights,
            configuration=configuration,
        )
    module.save(output)
    manifest = module._manifest
    built_for = " and ".join(variant_names(manifest["variants"]))
    seconds = time.perf_counter() - start
    if "task" in manifest:
        say(f"Wrote {output} for {built_for}: a task of {len(manifest['models'])} model(s) in {seconds:.1f} s")
        return
    of_folds = f" and {len(manifest['folds'])} fold(s)" if "folds" in manifest else ""
    say(f"Wrote {output} for {built_for}: {len(manifest['kernels'])} kernel(s){of_folds} in {seconds:.1f} s")
    if "sizes" in manifest:
        print_open_sizes(manifest)
    print_offloading(manifest)


@app.command()
def run(
    module_file: options.ModuleFile,
    inputs: options.Inputs,
    outputs: Annotated[
        list[str],
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .npy or NIfTI file, NAME=FILE, or a .npz for all. Repeatable."
        ),
    ],
    threads: options.Threads = None,
) -> None:
    """Run a module on arrays in files."""
    module = _load_network(module_file, threads)
    plan = plan_outputs(outputs, module)
    sources = [split_name(text, [spec.name for spec in module.inputs])[1] for text in inputs]
    check_destinations([path for path, _ in plan], [user_path(module_file), *itertools.chain(*map(files_of, sources))])
    arrays, grids = read_inputs_and_grids(inputs, module)
    module = module._at([array.shape for array in arrays.values()])
    volumes = {path: names[0] for path, names in plan if is_nifti(path)}
    grid = shared_grid(grids) if volumes else None
    for path, name in volumes.items():
        check_nifti_output(path, next(spec.shape for spec in module.outputs if spec.name == name), grid)
    start = time.perf_counter()
    results = module.run(arrays)
    seconds = time.perf_counter() - start
    del module, arrays  # writing a .npz takes memory of its own
    write_outputs(plan, results, grid)
    say(f"Ran in {seconds:.3f} s")
    for path, names in plan:
        contents = (f"{name} {format_shape(results[name].shape)} {results[name].dtype}" for name in names)
        say(f"Wrote {path}: {', '.join(contents)}")


def _compile_trained(
    model: Path, choices: Mapping[str, Any], progress: Callable[[int, int], None]
) -> voxc_runtime.Module | None:
    if not is_trained(model):
        return None
    given = dict(choices)
    options = Options(given.pop("target") or "host", progress=progress, precision=given.pop("precision") or "float32")
    return compile_any(model, None, options, **given)


add_segment_command(app, _compile_trained)


def _load_network(module_file: Path, threads: int | None = None) -> voxc_runtime.Module:
    module = voxc_runtime.load(module_file, threads)
    module._load()  # which a task refuses
    return module


@app.command()
def verify(
    module_file: options.ModuleFile,
    model: options.Model,
    inputs: options.OptionalInputs = None,
    input_shapes: options.CallShapes = None,
) -> None:
    """Check a module against ONNX Runtime."""
    if inputs and input_shapes:
        raise typer.BadParameter("it is for random inputs; leave it out with --input", param_hint="--input-shape")
    module = _load_network(module_file)
    arrays = read_inputs(inputs, module) if inputs else random_inputs(at_shapes(module, input_shapes))
    references = onnx_runtime_outputs(user_path(model), module, arrays)
    precision = module._manifest.get("precision")
    if not compare(module.run(arrays), references, "ONNX Runtime", precision):
        remedy = {"float16": "--precision bfloat16", "bfloat16": "--precision float32"}.get(precision or "")
        raise VoxcError(
            f"{module_file} does not match {model}; check that it was compiled from this model, and if the input "
            f"has a very wide range, compile with {remedy or '--algorithm direct'}"
        )


@app.command()
def bench(
    module_file: options.ModuleFile,
    input_shapes: options.CallShapes = None,
    threads: options.Threads = None,
    profile: Annotated[bool, typer.Option("--profile", help="Time each kernel, against the peaks.")] = False,
    as_json: options.Json = False,
) -> None:
    """Time a module on random input."""
    module = _load_network(module_file, threads)
    sized = at_shapes(module, input_shapes)
    report = time_module(sized, random_inputs(sized), profile)
    if profile:
        report = with_shares_of_peak(report, module)
    if module._is_open:
        shapes = {spec.name: spec.shape for spec in sized.inputs}
        report |= {"input_shapes": shapes, "arena_bytes": sized._manifest["arena_bytes"]}
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_timing(report)


@app.command()
def inspect(module_file: options.ModuleFile, as_json: options.Json = False) -> None:
    """Describe a module, without loading its code."""
    manifest = read_manifest(module_file)
    if "task" in manifest:
        inspect_task(module_file, as_json)
    elif as_json:
        print(json.dumps(summarize(manifest), indent=2))
    else:
        print_summary(manifest)


@app.command()
def export(
    module_file: options.ModuleFile,
    folder: Annotated[Path, typer.Argument(metavar="DIR", readable=False, help="The folder to write.")],
    name: Annotated[
        str | None, typer.Option(metavar="organs", help="Give the model a header, a C++ class and a CMake package.")
    ] = None,
) -> None:
    """Write a module's library, headers and weights, for C and C++."""
    folder = user_path(folder)
    exported = export_module(module_file, folder, name)
    say(f"Wrote {folder}: {', '.join(exported.files)}")
    for part in exported.left_out:
        print_warning(part)


app.command()(tuning.tune)
app.command()(tuning.serve)


@app.command()
def targets() -> None:
    """List the targets, and which of them run here."""
    shipped = shipped_targets()
    host = load_target("host").name if any(map(runs_here, shipped)) else None
    rows = [
        [target.name, "yes (host)" if target.name == host else "yes" if runs_here(target) else "no", target.description]
        for target in shipped
    ]
    for name, members in FAMILIES.items():
        runs = "yes" if any(map(runs_here, load_targets(name))) else "no"
        rows.append([name, runs, f"{' and '.join(members)} in one module, chosen at load"])
    card = card_of()
    rows.append(["cuda", "yes" if card else "no", f"This machine's NVIDIA GPU{f': {card.name}' if card else ''}"])
    print_table(["target", "runs here", "description"], rows)


@app.command()
def demo(
    target: Annotated[
        str, typer.Option(metavar="NAME", help="cuda checks this machine's GPU, in each precision.")
    ] = "host",
) -> None:
    """Compile, run, check and time a small 3D U-Net."""
    from .demo import run_demo

    run_demo(target)
