"""From the jobs' outcomes to a table, its means, and tuning records."""

import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .jobs import EMULATOR, NETWORK, TF32, VOXC, Case, Job, Outcome, label

_COLUMNS = (
    *("name", "pass", "precision", "template", "default", "best"),
    *("PyTorch", "compiled", "TF32", "TF32, compiled", "to PyTorch", "to the fastest", "error", "limit"),
)


def is_timed(outcome: Outcome) -> bool:
    return not isinstance(outcome, str) and "seconds" in outcome


def records_of(case: Case, outcome: dict[str, Any], gpu: str) -> list[dict[str, Any]]:
    """Each kernel's default comes first. A gain holds in three rounds of every four."""
    records: dict[str, dict[str, Any]] = {}  # a kernel with few choices repeats them
    for number, (entries, error) in enumerate(zip(case["records"], outcome["errors"])):
        found: list[dict[str, Any]] = []
        if is_timed(outcome):
            for times, default in zip(outcome["seconds"][number], outcome["seconds"][0], strict=True):
                gain = float(np.quantile(np.divide(default, times), 0.25))
                found.append({"seconds": float(f"{statistics.median(times):.4g}"), "gain": round(gain, 3)})
        elif error > outcome["limit"]:
            found = [{"error": f"wrong: its error is {error:.1e}"}] * len(entries)
        for entry, facts in zip(entries if found else (), found, strict=True):
            records.setdefault(json.dumps(entry), {**entry, "processor": gpu, **facts})
    return list(records.values())


def report(cases: Sequence[Case], outcomes: Mapping[Job, Outcome], gpu: str) -> str:
    where = f"Times are microseconds on {gpu}."
    if gpu == EMULATOR:
        where = "THESE ARE NO GPU'S TIMES: voxc ran on the emulator, and PyTorch on the processor."
    lines = [f"{where} A ratio is PyTorch's time over voxc's best.", "", _line(_COLUMNS), "|---" * len(_COLUMNS) + "|"]
    ratios: dict[str, list[list[float | None]]] = {}
    for number, case in enumerate(cases):
        cells, of_case = _row(cases, number, outcomes)
        lines.append(_line([case["name"], case["pass"], case["precision"], *cells]))
        if case["pass"] != NETWORK:
            ratios.setdefault(f"{case['group']} {case['pass']} {case['precision']}", []).append(of_case)
    lines.append("")
    for heading, rows in ratios.items():
        to_same, to_fastest = map(_mean_and_least, zip(*rows))
        lines.append(f"- {heading}: to PyTorch, {to_same}; to the fastest, {to_fastest}")
    for job, outcome in outcomes.items():
        if job.side != VOXC and isinstance(outcome, str):
            lines.append(f"- {label(cases[job.case])} lacks {job.side}{', compiled' * job.compiled}: {outcome}")
    return "\n".join(lines)


def _row(cases: Sequence[Case], number: int, outcomes: Mapping[Job, Outcome]) -> tuple[list[str], list[float | None]]:
    """Its cells, and its ratios: to PyTorch in the same precision, and to the fastest of that, float32 and TF32."""
    case, ours = cases[number], outcomes[Job(number, VOXC)]
    if isinstance(ours, str):
        return [f"FAILED: {ours}"], [None, None]
    if not is_timed(ours):
        errors = ", ".join(f"{error:.1e}" for error in ours["errors"])
        return [f"WRONG: errors {errors}, and the limit is {ours['limit']:.1e}"], [None, None]
    peers = {
        (job.side, job.compiled): outcome["seconds"]
        for job, outcome in outcomes.items()
        if job.side in (case["precision"], "float32", TF32)
        and (cases[job.case]["name"], cases[job.case]["pass"]) == (case["name"], case["pass"])
        and not isinstance(outcome, str)
    }
    shown = [peers.get((side, compiled)) for side in (case["precision"], TF32) for compiled in (False, True)]
    medians = np.median(ours["seconds"], axis=2)
    default, best = float(medians[0].sum()), float(medians.min(0).sum())
    same = min(filter(None, shown[:2]), default=None)
    ratios = [same / best, min(peers.values()) / best] if same else [None, None]
    return [
        case["records"][medians.sum(1).argmin()][-1]["template"] if case["records"] else "",
        *(f"{1e6 * seconds:.1f}" if seconds else "" for seconds in (default, best, *shown)),
        *(f"{ratio:.2f}" if ratio else "" for ratio in ratios),
        *(f"{error:.1e}" for error in (max(ours["errors"]), ours["limit"])),
    ], ratios


def _mean_and_least(ratios: Sequence[Any]) -> str:
    if not all(ratios):
        return "incomplete"
    return f"{statistics.geometric_mean(ratios):.2f}x in the mean and {min(ratios):.2f}x at the least"


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
