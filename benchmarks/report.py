"""Results as Markdown or JSON."""

import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from typing import Any

from voxc.target import load_target
from voxc_runtime._system.host import processor_name
from voxc_runtime._toolchain import format_shape

from .against import OTHER, THIS, Comparison
from .measure import BFLOAT16, ONNX_RUNTIME, OPENVINO, PEERS, PYTORCH, VOXC, Result, Settings
from .scaling import Scaling
from .sizes import OpenAgainstFixed

_DISTRIBUTIONS = {VOXC: "voxc", PYTORCH: "torch", ONNX_RUNTIME: "onnxruntime", OPENVINO: "openvino"}
_FACTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "pytorch_error": ("PyTorch's error", lambda value: f"{value:.1e}"),
    "openvino_error": ("OpenVINO's error", lambda value: f"{value:.1e}"),
    "float32_ms": ("voxc in float32", lambda value: _ms(value)),
    "gain": ("gain", lambda value: f"{value:.2f}x"),
    "gflop": ("GFLOP", lambda value: f"{value:.2f}"),
    "share_of_limit": ("of the limit", lambda value: f"{value:.0%}"),
    "compile_seconds": ("compile, s", lambda value: f"{value:.0f}"),
    "pytorch_peak_bytes": ("PyTorch's peak, MB", lambda value: f"{value / 1e6:.0f}"),
    "peak_bytes": ("peak, MB", lambda value: f"{value / 1e6:.0f}"),
    "label_agreement": ("same labels", lambda value: f"{value:.5%}"),
}


def comparison(results: Sequence[Result], settings: Settings, as_json: bool) -> str:
    """A table for each precision."""
    libraries = [library for library in (*PEERS, VOXC) if results[0].best(library)]
    machine = _machine(settings, libraries)
    if as_json:
        return _ratios_as_json(machine, results)
    precisions = dict.fromkeys(result.precision for result in results)
    groups = ([result for result in results if result.precision == precision] for precision in precisions)
    return "\n\n".join(_in_one_precision(group, libraries, machine) for group in groups)


def _in_one_precision(results: Sequence[Result], libraries: Sequence[str], machine: dict[str, Any]) -> str:
    facts = [fact for fact in _FACTS if fact in results[0].facts]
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
    if results[0].precision == BFLOAT16:
        legend += "\nIn bfloat16: PyTorch is under autocast, OpenVINO at its default, and ONNX Runtime in float32."
    return _ratios_as_markdown(machine, legend, rows, results)


def two_checkouts(results: Sequence[Comparison], roots: Mapping[str, str], settings: Settings, as_json: bool) -> str:
    machine = _machine(settings, [VOXC])
    if as_json:
        return _ratios_as_json(machine | {"checkouts": roots}, results)
    caches = ["empty cache, s", "warm cache, s"] if results[0].compile_seconds[THIS] else []
    rows = [["name", OTHER, THIS, "ratio", "difference", *caches]]
    for result in results:
        times = [_ms(result.ms(OTHER)), _ms(result.ms(THIS)), f"{result.ratio:.2f}x"]
        pairs = zip(result.compile_seconds[OTHER], result.compile_seconds[THIS], strict=True)
        difference = max(timing.error for timing in result.timings)
        rows.append([result.name, *times, f"{difference:.1e}", *(f"{other:.1f} / {this:.1f}" for other, this in pairs)])
    legend = f"Times are in ms. The ratio is how many times faster this ({roots[THIS]}) is than other ({roots[OTHER]})."
    return _ratios_as_markdown(machine, legend + " Compile times are other / this." * bool(caches), rows, results)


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


def details(result: Result | Comparison) -> str:
    """Every variant's time, for the person who waits."""
    times = "; ".join(f"{timing.library} ({timing.variant}) {_ms(timing.ms)}" for timing in result.timings)
    precision = f" in {BFLOAT16}" * (isinstance(result, Result) and result.precision == BFLOAT16)
    return f"{result.name}{precision}: " + (f"{result.ratio:.2f}x; " if result.ratio else "") + times


def _ratios_by_group(results: Sequence[Result | Comparison]) -> dict[str, list[float]]:
    groups: dict[str, list[float]] = {}
    for result in results:
        if result.ratio:
            groups.setdefault(result.group, []).append(result.ratio)
    return groups


def _ratios_as_json(machine: dict[str, Any], results: Sequence[Result | Comparison]) -> str:
    entries = [asdict(result) | {"ratio": result.ratio} for result in results]
    means = {group: statistics.geometric_mean(ratios) for group, ratios in _ratios_by_group(results).items()}
    return json.dumps({**machine, "results": entries, "geometric_means": means}, indent=2)


def _ratios_as_markdown(
    machine: dict[str, Any], legend: str, rows: list[list[str]], results: Sequence[Result | Comparison]
) -> str:
    if results[0].shape:
        rows = [[*row, shape] for row, shape in zip(rows, ["layer", *(each.shape for each in results)], strict=True)]
    summaries = [
        f"- {group}: geometric mean {statistics.geometric_mean(each):.2f}x over {len(each)}, lowest {min(each):.2f}x"
        for group, each in _ratios_by_group(results).items()
        if len(each) > 1
    ]
    return "\n".join([_heading(machine), legend, "", _table(rows), "", *summaries]).rstrip()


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
