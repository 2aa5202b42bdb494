"""One run of `voxc tune`, from its arguments to its results."""

import contextlib
import itertools
import math
import numbers
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import MAX_THREADS, check_apart, user_path

from ..export.tools import check_compilers
from ..frontend.model_files import files_of_model
from ..ir.graph import Graph
from ..options import check_precision
from ..records.file import append_records, read_records_to_extend, records_path
from ..records.lookup import Lookup
from ..systems import fits, in_precision, on_system
from ..target import DpuTarget, Target, architecture_of, device_of, load_target
from .fleet import FleetRunner, parse_address
from .plot import check_plot, plot_curve
from .progress import live_progress
from .runner import LocalRunner, Machine, Runner

if TYPE_CHECKING:
    import onnx
    from torch import nn

    from .tasks import Task

_TRIALS_PER_KERNEL = 32
# Each layout or fusion costs a compile of the whole model, so a smaller budget all goes to the kernels.
_ARRANGING_SECONDS, _ARRANGING_TRIALS, _ARRANGING_SHARE = 300, 200, 0.2


def tune(
    model: "str | os.PathLike[str] | onnx.ModelProto | nn.Module | list[Graph]",
    output: str | os.PathLike[str],
    target: str | os.PathLike[str] = "host",
    input_shapes: Mapping[str, Sequence[int | str]] | None = None,
    *,
    typical_shapes: Mapping[str, Sequence[int]] | None = None,
    assume_any_size: bool = False,
    precision: str = "float32",
    threads: int | None = None,
    trials: int | None = None,
    time_limit: float | None = None,
    plot: str | os.PathLike[str] | None = None,
    tracker: str | None = None,
    key: str | None = None,
) -> list[dict[str, Any]]:
    """As `voxc.tune` describes it. Graphs that each run on their own may stand for the model."""
    start = time.monotonic()
    _check_numbers(threads, trials, time_limit)
    check_precision(precision)
    if (tracker is None) != (key is None):
        raise ArgumentError("a tracker and a key go together; give both to measure on servers, or neither")
    address = None if tracker is None else parse_address(tracker)
    processor, path = load_target(os.fspath(target)), records_path(output)
    if isinstance(processor, DpuTarget):
        raise ArgumentError(f"a DPU has no knobs; tune for its host, {processor.host.name}, whose records it uses")
    check_compilers(None, [processor])
    if path.exists() and not path.is_file():
        raise VoxcError(f"{path} is not a regular file; name a .jsonl file for the records")
    records = read_records_to_extend(path)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise VoxcError(f"cannot write {path}; name a file in a folder that exists and is writable")
    picture = None if plot is None else check_plot(plot, path)
    check_apart([*filter(None, (path, picture))], itertools.chain([user_path(target)], files_of_model(model)))

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="voxc-", ignore_cleanup_errors=True)))
        runner: Runner = FleetRunner(address, key or "") if address else LocalRunner(folder)
        _check_machine(runner.machine, processor)
        fitting = (each for each in in_precision(processor, precision) if runner.machine.features >= {*each.features})
        processor = device_of(next(fitting, processor))
        processor = on_system(processor, runner.machine.system)

        # Importing TVM takes seconds, so it waits until the arguments are known to be good.
        from ..frontend.models import import_model
        from .arrangements import try_arrangements
        from .builders import Builders
        from .tasks import extract_tasks
        from .trials import Trials
        from .tuner import Tuner

        builders = stack.enter_context(contextlib.closing(Builders(folder)))
        graphs = (
            model
            if isinstance(model, list)
            else [import_model(model, input_shapes, None, typical_shapes, assume_any_size)]
        )
        append_records(path, [])
        measuring = Trials(builders, runner, int(threads or runner.machine.threads), path)
        if (time_limit or math.inf) >= _ARRANGING_SECONDS and (trials is None or trials >= _ARRANGING_TRIALS):
            deadline = start + _ARRANGING_SHARE * (time_limit or math.inf)
            for graph in graphs:
                records += try_arrangements(graph, processor, runner, measuring.threads, path, records, deadline)
        lookup = Lookup(records, processor=runner.machine.name_for(processor))
        every_task = (
            task for graph in graphs for task in extract_tasks(graph, processor, lookup, measuring.threads, precision)
        )
        tasks = list({task.kernel: task for task in every_task}.values())
        tuner = Tuner(tasks, measuring, records)
        most = trials if trials is not None else math.inf if time_limit else _TRIALS_PER_KERNEL * len(tasks)
        with live_progress(tasks, most) as measuring.on_record:
            tuner.run(most, start + (time_limit or math.inf))
    if picture:
        plot_curve(tasks, path, picture)
    return list(map(_result, tasks))


def _check_numbers(threads: object, trials: object, time_limit: object) -> None:
    for name, value, least, most in (("threads", threads, 1, MAX_THREADS), ("trials", trials, 0, 10**9)):
        is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if value is not None and not (is_whole and least <= value <= most):  # type: ignore[operator]
            raise ArgumentError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    is_real = isinstance(time_limit, numbers.Real) and not isinstance(time_limit, bool)
    if time_limit is not None and not (is_real and 0 < time_limit < math.inf):  # type: ignore[operator]
        raise ArgumentError(f"the time limit must be a positive number of seconds, not {time_limit!r}")


def _check_machine(machine: Machine, target: Target) -> None:
    has_processor = machine.architecture == architecture_of(target) and machine.features.issuperset(target.features)
    if not has_processor or not fits(target, machine.system):
        raise VoxcError(
            f"{machine.processor} cannot run code for {target.name}, and tuning must run it; "
            "name that processor's own target, or measure on other machines with --tracker and --key"
        )


def _result(task: "Task") -> dict[str, Any]:
    template, default_seconds, tuned_seconds = task.verdict()
    return {
        "name": task.summary.name,
        "operator": task.summary.operator,
        "shape": task.summary.shape,
        "calls": task.calls,
        "trials": task.trials,
        "template": template.name,
        "knobs": template.knobs,
        "default_seconds": default_seconds,
        "tuned_seconds": tuned_seconds,
    }
