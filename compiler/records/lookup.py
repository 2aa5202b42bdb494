"""Which record, if any, a kernel takes."""

import functools
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import TYPE_CHECKING

from ..ir.arrangement import CHOICES, Arrangement, anchor_of
from ..ir.graph import Graph
from ..ir.layers import Templated
from ..ir.sizes import typical
from ..target import CudaTarget, Device
from .file import Record, parse_records, this_processor

if TYPE_CHECKING:
    from ..schedules.template import Template

# What a record must gain to displace the default: as a finalist, and on one timing, where the run was cut short.
_FINALIST_GAIN, _UNCONFIRMED_GAIN = 1.02, 1.15


def winners(records: Sequence[Record]) -> list[Record]:
    """Of one kernel's records on one machine, those that beat the default, best first."""
    failed = {record.choice for record in records if record.error is not None and not record.default}
    timed = sorted(
        (r for r in _since_default_changed(records) if r.seconds and r.choice not in failed),
        key=lambda r: r.seconds or 0,
    )
    if finalists := [record for record in timed if record.gain]:
        gains = {
            choice: statistics.median(record.gain or 0 for record in finalists if record.choice == choice)
            for choice in {record.choice for record in finalists}
        }
        ahead = [record for record in finalists if gains[record.choice] > _FINALIST_GAIN]
        return sorted(ahead, key=lambda record: -gains[record.choice])
    bar = next((record.seconds for record in timed if record.default and record.seconds), math.inf)
    return [record for record in timed if (record.seconds or 0) * _UNCONFIRMED_GAIN < bar]


def _since_default_changed(records: Sequence[Record]) -> list[Record]:
    """Those that were measured against the latest default. Each record follows its default in the file."""
    defaults = [record.choice for record in records if record.default]
    kept, is_current = [], len(set(defaults)) < 2
    for record in records:
        if record.default:
            is_current = record.choice == defaults[-1]
        if is_current:
            kept.append(record)
    return kept


class Log:
    """Records, by kernel."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.exact: dict[tuple[str, Templated], list[Record]] = defaultdict(list)
        for record in records:
            self.exact[record.target, record.kernel].append(record)
        self.bare: dict[tuple[str, Templated], list[Record]] = defaultdict(list)
        for (target, kernel), own in self.exact.items():
            self.bare[target, kernel.bare()] += own


class Lookup:
    """The user's records come before the shipped ones, and the same description before the bare operator."""

    def __init__(self, own: Iterable[Record] = (), *, shipped: bool = True, processor: str | None = None) -> None:
        self._processor = processor or this_processor()
        self._own = Log(own)
        self._logs = [self._own, _shipped_log(self._processor)] if shipped else [self._own]
        self.own_matches = 0  # look-ups that the user's records answered

    def find(self, kernel: Templated, target: Device, algorithm: str, threads: int) -> "Template | None":
        """None means the default. An open kernel takes the records of its typical sizes."""
        given, kernel = kernel, typical(kernel)
        key, bare_key = (target.name, kernel), (target.name, kernel.bare())
        logs = self._logs
        if isinstance(target, CudaTarget) and len(logs) > 1:  # the machine that compiles seldom has the GPU
            logs = [self._own, _shipped_log(None)]
        matches = [(log, log.exact.get(key)) for log in logs]
        matches += [(log, log.bare.get(bare_key)) for log in logs]
        for log, records in matches:
            if records:
                self.own_matches += log is self._own
                best = winners(self._nearest(records, threads))
                found = _first_usable(best, kernel, target, algorithm, warn=log is self._own)
                # Only the user can say that the typical sizes matter more than those around them.
                return None if found and log is not self._own and found.fits_one_size(given) else found
        return None

    def arrangement(self, graph: Graph, target: Device, threads: int) -> Arrangement:
        """Of a simplified graph. Only the user's records have any."""
        if not self._own.exact or not (anchor := anchor_of(graph)) or (target.name, anchor) not in self._own.exact:
            return Arrangement()
        self.own_matches += 1
        for record in winners(self._nearest(self._own.exact[target.name, anchor], threads)):
            if all(repr(value) in map(repr, CHOICES.get(name, ())) for name, value in record.knobs.items()):
                return Arrangement(**record.knobs)
            warnings.warn(f"{record.place} has an arrangement that this voxc lacks; it is skipped", stacklevel=2)
        return Arrangement()

    def _nearest(self, records: Sequence[Record], threads: int) -> list[Record]:
        """Times compare only within one kernel, processor and thread count. Of equals, the last in the file counts."""

        def distance(record: Record) -> tuple[bool, float]:
            return record.processor != self._processor, abs(math.log(record.threads / threads))

        near = min(reversed(records), key=distance)
        return [r for r in records if (r.processor, r.threads, r.kernel) == (near.processor, near.threads, near.kernel)]


def _first_usable(
    records: Sequence[Record], kernel: Templated, target: Device, algorithm: str, warn: bool
) -> "Template | None":
    from .knobs import Space, Unusable  # it imports TVM

    space = Space(kernel, target)
    for record in records:
        try:
            if (template := space.validated(record)).is_direct or algorithm == "auto":
                return template
        except Unusable as problem:
            if warn and record.kernel == kernel:
                warnings.warn(f"{record.place} {problem}; it is skipped", stacklevel=2)
    return None


def shipped_records(processor: str | None = None) -> list[Record]:
    """Those of one processor, or all. A file holds one processor's, so the others are not parsed."""
    records = []
    for file in sorted(resources.files("voxc.autotune_logs").iterdir(), key=lambda file: file.name):
        if file.name.endswith(".jsonl") and (processor is None or file.name == log_name(processor)):
            records += parse_records(file.read_bytes(), file.name)[0]
    return [record for record in records if processor in (None, record.processor)]


def log_name(processor: str) -> str:
    return "-".join("".join(letter if letter.isalnum() else " " for letter in processor.lower()).split()) + ".jsonl"


@functools.cache
def _shipped_log(processor: str | None) -> Log:
    return Log(shipped_records(processor))
