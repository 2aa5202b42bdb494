"""Results as Markdown or JSON."""

import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib import metadata
from typing import Any

from voxc.target import load_target
from voxc_runtime._system.host import processor_name
from voxc_runtime._toolchain import format_shape

from .measure import ONNX_RUNTIME, OPENVINO, PEERS, PYTORCH, VOXC, Result, Settings
from .scaling import Scaling
from .sizes import OpenAgainstFixed

_DISTRIBUTIONS = {VOXC: "voxc", PYTORCH: "torch", ONNX_RUNTIME: "onnxruntime", OPENVINO: "openvino"}
_FACTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "gflop": ("GFLOP", lambda value: f"{value:.2f}"),
    "compile_seconds": ("compile, s", lambda value: f"{value:.0f}"),
    "pytorch_peak_bytes": ("PyTorch's peak, MB", lambda value: f"{value / 1e6:.0f}"),
    "peak_bytes": ("peak, MB", lambda value: f"{value / 1e6:.0f}"),
    "label_agreement": ("same labels", lambda value: f"{value:.5%}"),
}


def comparison(results: Sequence[Result], settings: Settings, as_json: bool) -> str:
    libraries = [library for library in (*PEERS, VOXC) if results[0].best(library)]
    machine = _machine(settings, libraries)
    groups: dict[str, list[float]] = {}
    for result in results:
        if result.ratio:
            groups.setdefault(result.group, []).append(result.ratio)
    means = {group: statistics.geometric_mean(ratios) for group, ratios in groups.items()}
    if as_json:
        entries = [asdict(result) | {"ratio": result.ratio} for result in results]
        return json.dumps({**machine, "results": entries, "geometric_means": means}, indent=2)

    facts = list(results[0].facts)
    rows = [["name", *libraries, "ratio", "error", *(_FACTS[fact][0] for fact in facts)]]
    for result in results:
        error = max(timing.error for timing in result.timings if timing.library == VOXC)
        rows.append(
            [
                result.name,
                *(_ms(timing.ms) for timing in map(result.best, libraries) if timing),
                f"{result.ratio:.2f}x" if result.ratio else "",
                f"{error:.1e}",
                *(_FACTS[fact][1](result.facts[fact]) for fact in facts),
            ]
        )
    legend = f"Times are in ms. The ratio is to the fastest peer, and voxc's error is against {results[0].reference}."
    summaries = [
        f"- {group}: geometric mean {means[group]:.2f}x over {len(ratios)}, lowest {min(ratios):.2f}x"
        for group, ratios in groups.items()
        if len(ratios) > 1
    ]
    return "\n".join([_heading(machine), legend, "", _table(rows), "", *summaries]).rstrip()


def growth(results: Sequence[Scaling], settings: Settings, as_json: bool) -> str:
    machine = _machine(settings, [VOXC])
    if as_json:
        return json.dumps({**machine, "results": [asdict(result) for result in results]}, indent=2)
    rows = [["name", "small", "large", "small, ms", "large, ms", "ratio", "error"]]
    for result in results:
        sizes = [*map(format_shape, result.volumes), *map(_ms, result.ms)]
        rows.append([result.name, *sizes, f"{result.ratio:.1f}x", f"{result.error:.1e}"])
    legend = "The ratio is of the times at exactly ten times the voxels, and the error is against float64."
    return "\n".join([_heading(machine), legend, "", _table(rows)])


def open_sizes(results: Sequence[OpenAgainstFixed], settings: Settings, as_json: bool) -> str:
    machine = _machine(settings, [VOXC])
    if as_json:
        return json.dumps({**machine, "results": [asdict(result) for result in results]}, indent=2)

    def pair(values: Sequence[float], unit: float = 1) -> list[str]:
        return [" / ".join(_ms(value / unit) for value in values), f"{values[1] / values[0]:.2f}x"]

    rows = [["name", "volume", "ms", "ratio", "peak, MB", "ratio", "compile, s", "ratio", "error"]]
    costs = [["name", "sizes", "median, ms", "95th percentile, ms", "growth of memory, MB"]]
    for result in results:
        for each in result.comparisons:
            pairs = [*pair(each.ms), *pair(each.peak_bytes, 1e6), *pair(each.compile_seconds)]
            rows.append([result.name, format_shape(each.volume), *pairs, f"{each.error:.1e}"])
        count, median, high, grown = result.new_sizes.values()
        costs.append([result.name, str(count), f"{median:.2f}", f"{high:.2f}", f"{grown / 1e6:.1f}"])
    legend = "Each pair is fixed / open, and a network's first volume is the typical one. The error is against PyTorch."
    second = "What the first call at a size takes more than the next, and how much memory grows after the largest size:"
    return "\n".join([_heading(machine), legend, "", _table(rows), "", second, "", _table(costs)])


def details(result: Result) -> str:
    """Every variant's time, for the person who waits."""
    times = "; ".join(f"{timing.library} ({timing.variant}) {_ms(timing.ms)}" for timing in result.timings)
    return f"{result.name}: " + (f"{result.ratio:.2f}x; " if result.ratio else "") + times


def _machine(settings: Settings, libraries: Sequence[str]) -> dict[str, Any]:
    return {
        "processor": processor_name(),
        "target": load_target("host").name,
        "threads": settings.threads,
        "rounds": settings.rounds,
        "algorithm": settings.algorithm,
        "versions": {library: metadata.version(_DISTRIBUTIONS[library]) for library in libraries},
    }


def _heading(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{library} {version}" for library, version in machine["versions"].items())
    setup = "{processor} ({target}), threads {threads}, rounds {rounds}, algorithm {algorithm}".format(**machine)
    return f"{setup}.\n{versions}."


def _ms(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(3, *map(len, column)) for column in zip(*rows))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in (rows[0], rule, *rows[1:]))
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)
