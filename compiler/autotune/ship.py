"""Boils files of records down into autotune_logs/: `python -m voxc.autotune.ship FILE...`."""

import dataclasses
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from voxc_runtime._toolchain import new_app, run_app, say, whole_file

from ..ir.arrangement import ARRANGEMENT
from ..records.file import Record, read_records
from ..records.knobs import Space, Unusable
from ..records.lookup import log_name, winners
from ..schedules.template import Template
from ..target import shipped_forms

_forms = functools.cache(shipped_forms)

app = new_app("Keep each kernel's default and its winner, and a few trials for the cost model to start from.")


def boil_down(records: Iterable[Record], trials: int) -> list[Record]:
    """A compile takes the same knobs from the result as from the whole, where the finals were held."""
    kept = []
    for group in _grouped(own for own in records if _forms(own.target) and own.template != ARRANGEMENT).values():
        if defaults := [record for record in group if record.default and record.seconds]:
            if not (space := space_with_default(defaults[-1])):
                warnings.warn(f"the default has changed since {defaults[-1].place}; tune again", stacklevel=2)
                space = Space(group[0].kernel, _forms(group[0].target)[0])
            # With a gain, the default says that only finalists may displace it.
            kept.append(dataclasses.replace(defaults[-1], gain=1.0))
            kept += [record for record in winners(group) if record.gain and _usable(record, space)][:1]
            timed = [r for r in group if r.seconds and not (r.gain or r.default) and _usable(r, space)]
            kept += _spread(sorted(timed, key=lambda record: record.seconds or 0), trials)
    return kept


def space_with_default(record: Record) -> Space | None:
    """That of the shipped target whose default the record is, if it still is one's."""
    spaces = (Space(record.kernel, target) for target in _forms(record.target))
    return next((space for space in spaces if _usable(record, space) == space.default), None)


@app.command()
def main(
    files: list[Path],
    folder: Annotated[Path | None, typer.Option(help="autotune_logs/ by default.")] = None,
    trials: Annotated[int, typer.Option(min=0, help="How many trials to keep of each kernel.")] = 6,
) -> None:
    """The files' kernels replace their namesakes in the log of their processor. Its other kernels stay."""
    folder = folder or Path(str(resources.files("voxc.autotune_logs")))
    fresh = boil_down([record for file in files for record in read_records(file)], trials)
    for name in sorted({log_name(record.processor) for record in fresh}):
        path = folder / name
        groups = _grouped(read_records(path) if path.exists() else [])
        groups |= _grouped(record for record in fresh if log_name(record.processor) == name)
        with whole_file(path) as file:
            size = file.write(b"".join(record.line() for group in groups.values() for record in group))
        won = sum(bool(winners(group)) for group in groups.values())
        say(f"Wrote {path}: {len(groups)} kernels, {won} of them faster than the default, {size / 1e3:.0f} kB")


def _grouped(records: Iterable[Record]) -> dict[object, list[Record]]:
    groups: dict[object, list[Record]] = defaultdict(list)
    for record in records:
        groups[record.kernel, record.target, record.processor, record.threads].append(record)
    return groups


def _usable(record: Record, space: Space) -> Template | None:
    try:
        return space.validated(record)
    except Unusable:
        return None


def _spread(records: Sequence[Record], count: int) -> list[Record]:
    """From the fastest to the slowest."""
    if len(records) <= count:
        return list(records)
    return [records[step * (len(records) - 1) // max(count - 1, 1)] for step in range(count)]


if __name__ == "__main__":
    run_app(app, "python -m voxc.autotune.ship")
