"""The curve of a model's time against the trials spent on it."""

import importlib.util
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import check_destinations, whole_file

from ..records.file import parse_records

if TYPE_CHECKING:
    from .tasks import Task

_FORMATS = (".png", ".svg", ".pdf")


def check_plot(plot: object, records: Path) -> Path:
    if not isinstance(plot, str | os.PathLike) or Path(plot).suffix.lower() not in _FORMATS:
        raise ArgumentError(f"cannot plot into {plot!s}; give a name that ends in {', '.join(_FORMATS)}")
    if not importlib.util.find_spec("matplotlib"):
        raise VoxcError("a plot needs matplotlib; install it with `pip install matplotlib`")
    path = Path(os.path.expanduser(plot))
    check_destinations([path], [records])
    return path


def curve(tasks: "Sequence[Task]", records: Path) -> list[float]:
    """The seconds of all measured kernels: with the defaults, and then with the best so far after each trial."""
    best = {task: task.default_seconds for task in tasks}
    best = {task: seconds for task, seconds in best.items() if math.isfinite(seconds)}
    owners = {record.line(): task for task in best for record in task.records if not (record.gain or record.default)}
    totals = [sum(task.calls * seconds for task, seconds in best.items())]
    for record in parse_records(records.read_bytes(), "")[0]:  # for their order
        if task := owners.get(record.line()):
            best[task] = min(best[task], record.seconds or math.inf)
            totals.append(sum(task.calls * seconds for task, seconds in best.items()))
    return totals


def plot_curve(tasks: "Sequence[Task]", records: Path, path: Path) -> None:
    from matplotlib.figure import Figure

    milliseconds = [1000 * seconds for seconds in curve(tasks, records)]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.step(range(len(milliseconds)), milliseconds, where="post", label="best so far, before retiming")
    axes.axhline(milliseconds[0], color="grey", linestyle="--", label="defaults")
    axes.set(xlabel="trials", ylabel="ms, all measured kernels", xlim=(0, max(len(milliseconds) - 1, 1)))
    axes.legend()
    with whole_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
