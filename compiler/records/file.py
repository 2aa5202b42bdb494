"""The file of tuning records: JSON Lines, appended as they come."""

import codecs
import functools
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import cpuinfo, processor_name

from ..ir.layers import Templated
from .codec import decode, encode

VERSION = 1

# Concatenating a file that does not end in a newline puts two records on one line.
_RECORD_START = re.compile(rb'(?=\{"version")')
_FIRST_KEYS = b'{"version":%d,"target":' % VERSION
_PROCESSOR_NUMBERS = {"cpu family": "family", "model": "model", "CPU implementer": "implementer", "CPU part": "part"}


@dataclass(frozen=True, eq=False)
class Record:
    target: str
    processor: str
    threads: int
    template: str
    knobs: dict[str, Any]
    kernel: Templated
    seconds: float | None = None
    error: str | None = None  # in place of the time
    default: bool = False  # these were the default knobs
    gain: float | None = None  # of a finalist: how many times faster than the default it surely is
    cold: bool = False  # the weights were out of the caches
    place: str = field(default="", repr=False)  # the file and line

    @functools.cached_property
    def choice(self) -> str:
        """Equal for equal templates and knobs."""
        return json.dumps([self.template, self.knobs], sort_keys=True)

    def line(self) -> bytes:
        own = {f.name: getattr(self, f.name) for f in fields(self) if f.repr and getattr(self, f.name) != f.default}
        del own["kernel"]
        entry = {"version": VERSION, **own, "kernel": self.kernel}
        return json.dumps(entry, separators=(",", ":"), default=encode).encode() + b"\n"


def this_processor() -> str:
    """With its numbers, since a cloud may give several generations the same name."""
    numbers = [f"{word} {cpuinfo()[key]}" for key, word in _PROCESSOR_NUMBERS.items() if key in cpuinfo()]
    return ", ".join([processor_name(), *numbers])


def records_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"expected the path of a file of tuning records, not {path!r}")
    return Path(os.path.expanduser(path))


def read_records(path: Path) -> list[Record]:
    """Warns of each line that it skips."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise VoxcError(f"cannot read {path}: {error.strerror}; give the file that `voxc tune` writes") from error
    records, problems = parse_records(data, str(path))
    if problems and not records and not _RECORD_START.search(data) and not b'{"version"'.startswith(data.strip()):
        raise VoxcError(
            f"{path} holds no tuning records ({problems[0]}); "
            "give a file that `voxc tune` wrote, saved as UTF-8 with one record on each line"
        )
    for problem in problems:
        warnings.warn(f"{problem}; it is skipped", stacklevel=2)
    return records


def read_records_to_extend(path: Path) -> list[Record]:
    """The file's records so far. An archive, or other JSON, may hold what looks like one, and must be kept."""
    if not path.exists():
        return []
    records = read_records(path)
    start = path.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip()
    is_begun = _FIRST_KEYS.startswith(start.splitlines()[0][: len(_FIRST_KEYS)]) if start else True
    if not (is_begun or (records and (path.suffix.lower() == ".jsonl" or start.startswith(b"{")))):
        raise VoxcError(f"{path} is not a file of tuning records, so it is kept; name a .jsonl file for the records")
    return records


def parse_records(data: bytes, label: str) -> tuple[list[Record], list[str]]:
    records, problems = [], []
    for number, line in enumerate(data.replace(codecs.BOM_UTF8, b"").splitlines(), 1):
        place = f"line {number} of {label}"
        for text in filter(bytes.strip, _RECORD_START.split(line)):
            try:
                records.append(_parse(text, place))
            except ValueError as error:
                problems.append(f"{place} {error}")
    return records, problems


def append_records(path: Path, records: Iterable[Record]) -> None:
    """One write, which a kill cannot undo. A torn last line is closed first."""
    try:
        with path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * torn + b"".join(record.line() for record in records))
    except OSError as error:
        raise VoxcError(
            f"cannot write {path}: {error.strerror or error}; name a file in a writable folder that has room"
        ) from error


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-12 < value < 1e12


_REQUIREMENTS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(("target", "processor", "template", "error"), ("text", lambda value: isinstance(value, str))),
    **dict.fromkeys(("knobs", "kernel"), ("an object", lambda value: isinstance(value, dict))),
    **dict.fromkeys(("seconds", "gain"), ("a positive number", _is_positive)),
    **dict.fromkeys(("default", "cold"), ("true or false", lambda value: isinstance(value, bool))),
    "threads": ("a positive whole number", lambda value: type(value) is int and _is_positive(value)),
}
_REQUIRED = [own.name for own in fields(Record) if own.default is MISSING]


def _parse(text: bytes, place: str) -> Record:
    """Keys that this version does not know are ignored."""
    try:
        entry = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise ValueError("is not whole, valid JSON") from error
    if not isinstance(entry, dict) or "version" not in entry:
        raise ValueError("is not a tuning record")
    if entry["version"] != VERSION:
        raise ValueError(f"has version {entry['version']!r}, and this voxc reads version {VERSION}")
    known = {key: entry[key] for key in _REQUIREMENTS if entry.get(key) is not None}
    for key in (*_REQUIRED, "error" if "error" in known else "seconds"):
        if key not in known:
            raise ValueError(f"has no '{key}'")
    for key, value in known.items():
        expected, holds = _REQUIREMENTS[key]
        if not holds(value):
            raise ValueError(f"has {value!r} for '{key}', which must be {expected}")
    if "error" in known:
        known |= {"seconds": None, "gain": None}
    known["kernel"] = _kernel(json.dumps(known["kernel"]))
    return Record(**known, place=place)


@functools.lru_cache(maxsize=1024)
def _kernel(text: str) -> Templated:
    try:
        kernel: Templated = decode(json.loads(text))
        hash((kernel, kernel.bare()))
    except Exception as error:  # the descriptions validate what the compiler makes, not what a text editor can
        raise ValueError("describes a kernel that this version of voxc does not know") from error
    return kernel
