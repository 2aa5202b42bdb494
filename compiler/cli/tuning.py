"""`voxc tune` and `voxc serve`."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from voxc_runtime._toolchain import format_shape, joined_command, print_table, say, unpinned, user_path

from . import options
from .shapes import model_shapes

_TRACKER = typer.Option("--tracker", metavar="HOST:PORT", help="TVM's RPC tracker.")
_KEY = typer.Option("--key", metavar="KEY", help="The name that like machines share at the tracker.")


def tune(
    model: options.Model,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", readable=False, help="The .jsonl of records. A run resumes it."),
    ],
    target: Annotated[
        str, typer.Option("--target", metavar="TARGET", help="host, a name from 'voxc targets', or a TOML file.")
    ] = "host",
    input_shapes: options.InputShapes = None,
    typical_shapes: options.TypicalShapes = None,
    assume_any_size: options.AssumeAnySize = False,
    precision: options.Precision = "float32",
    threads: options.Threads = None,
    trials: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="In all, the file's included. 32 a kernel by default.")
    ] = None,
    time_limit: Annotated[float | None, typer.Option(metavar="SECONDS", help="Stop after about this long.")] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="Draw the curve, as .png, .svg or .pdf.")
    ] = None,
    tracker: Annotated[str | None, _TRACKER] = None,
    key: Annotated[str | None, _KEY] = None,
) -> None:
    """Search for the fastest knobs of each kernel."""
    from ..autotune import session

    model = user_path(model)
    shapes, typical = model_shapes(model, input_shapes, typical_shapes)
    settings: dict[str, Any] = {"threads": threads, "trials": trials, "time_limit": time_limit}
    settings |= {"typical_shapes": typical or None, "assume_any_size": assume_any_size}
    settings |= {"precision": precision, "plot": plot, "tracker": tracker, "key": key}
    try:
        with unpinned():  # XGBoost's OpenMP may have pinned this thread
            results = session.tune(model, output, target, shapes, **settings)
    except KeyboardInterrupt:
        print(f"Stopped. What was measured is in {output}; the same command goes on from there.", file=sys.stderr)
        raise
    if results:
        print_results(results)
        if not any(row["trials"] for row in results) and trials != 0:
            say("No candidate was tried. The same command goes on from here, and a longer --time-limit goes further.")
        same = ["--target", target] * (target != "host") + [f"--input-shape={text}" for text in input_shapes or ()]
        same += [f"--typical-shape={text}" for text in typical_shapes or ()]
        same += ["--assume-any-size"] * assume_any_size + ["--precision", precision] * (precision != "float32")
        command = ["voxc", "compile", str(model), "-o", f"{model.stem}.voxc", *same, "--records", str(output)]
        say(f"Apply the records with: {joined_command(command)}")
    else:
        say(f"{model} has no kernel with knobs to tune.")


def serve(
    tracker: Annotated[str, _TRACKER],
    key: Annotated[str, _KEY],
    host: Annotated[
        str, typer.Option("--host", metavar="HOST", help="Where to listen. Whoever reaches it can run any code here.")
    ] = "127.0.0.1",
) -> None:
    """Measure candidates for a tuner elsewhere."""
    from ..autotune import fleet, server

    server.serve(fleet.parse_address(tracker), key, host, say)


def print_results(results: Sequence[Mapping[str, Any]]) -> None:
    def times(default: float | None, tuned: float | None) -> list[str]:
        if not (default and tuned):
            return ["not measured", "", ""]
        return [f"{1000 * default:.3f}", f"{1000 * tuned:.3f}", f"{default / tuned:.2f}x"]

    rows = [
        [
            *(row["name"], row["operator"], format_shape(row["shape"]), row["template"]),
            *(str(row["calls"]), str(row["trials"]), *times(row["default_seconds"], row["tuned_seconds"])),
        ]
        for row in results
    ]
    measured = [row for row in results if row["default_seconds"] and row["tuned_seconds"]]
    totals = (sum(row["calls"] * row[key] for row in measured) for key in ("default_seconds", "tuned_seconds"))
    rows.append(["total", "", "", "", "", str(sum(row["trials"] for row in results)), *times(*totals)])
    numeric = ["calls", "trials", "default ms", "tuned ms", "gain"]
    print_table(["kernel", "operator", "shape", "template", *numeric], rows, numeric)
