"""Tries other layouts and fusions on the whole model, before its kernels are tuned."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from voxc_runtime._toolchain import Job, Package, network_limit

from ..graph.passes import as_calls, simplified
from ..ir.arrangement import ARRANGEMENT, CHOICES, Arrangement, anchor_of
from ..ir.graph import Graph
from ..options import Options
from ..pipeline import compile_graph
from ..records.file import Record, append_records
from ..target import CpuTarget, Device
from .runner import OUT_OF_TIME, Runner
from .trials import FINAL_ROUNDS, with_result

_TIME_LIMIT = 600  # seconds


def try_arrangements(
    graph: Graph, target: Device, runner: Runner, threads: int, output: Path, known: Sequence[Record], deadline: float
) -> list[Record]:
    """The records that it adds to the file. Each arrangement has default knobs, and all are timed in turns."""
    simple, machine = simplified(graph, Options()), (target.name, runner.machine.name_for(target), threads)
    anchor, takes_floats = anchor_of(simple), all("float" in tensor.dtype for tensor in graph.inputs.values())
    if not (anchor and takes_floats and isinstance(target, CpuTarget)) or graph.sizes:
        return []
    if any(own.kernel == anchor and (own.target, own.processor, own.threads) == machine for own in known):
        return []
    arrangements = distinct_arrangements(simple, target)
    halfway = (time.monotonic() + deadline) / 2  # the other half is for measuring
    in_time = (own for own in arrangements if len(arrangements) > 1 and time.monotonic() < halfway)
    if len(packages := tuple(_whole(graph, target, own) for own in in_time)) < 2:
        return []
    job = Job(packages[0], packages, threads, network_limit(anchor.dtype), _TIME_LIMIT, _TIME_LIMIT)
    ((_, results),) = runner.run([replace(job, rounds=FINAL_ROUNDS)], deadline)
    if isinstance(base := results[0], str):
        if base != OUT_OF_TIME:
            warnings.warn(f"other layouts and fusions are not tried: {base}", stacklevel=2)
        return []
    records = [
        with_result(Record(*machine, ARRANGEMENT, asdict(own), anchor, default=own == Arrangement()), result, base)
        for own, result in zip(arrangements, results)
    ]
    append_records(output, records)
    return records


def distinct_arrangements(graph: Graph, target: Device) -> list[Arrangement]:
    """The default, and then each change of one choice that gives the simplified graph other kernels."""
    changes = ({name: value} for name, values in CHOICES.items() for value in values)
    by_kernels: dict[object, Arrangement] = {}
    for own in dict.fromkeys([Arrangement(), *(Arrangement(**change) for change in changes)]):  # type: ignore[arg-type]
        calls = as_calls(graph, target, Options(arrangement=own))[2]
        by_kernels.setdefault(tuple(call.kernel for call in calls), own)
    return list(by_kernels.values())


def _whole(graph: Graph, target: Device, arrangement: Arrangement) -> Package:
    contents = compile_graph(graph, Options(target, "none", arrangement=arrangement))._contents
    return Package(contents.manifest, {name: contents.read(name) for name in contents.manifest["files"]}, None, 1.0)
