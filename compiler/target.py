"""The facts of a processor, which is all that a schedule may know of it."""

import difflib
import platform
import tomllib
from dataclasses import dataclass, fields
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._host import cpu_features


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    triple: str
    cpu: str  # LLVM's name for the instruction set
    features: tuple[str, ...]  # what a processor needs, as /proc/cpuinfo names it
    vector_bytes: int
    registers: int  # vector registers
    l1_bytes: int  # data cache of one core
    l2_bytes: int
    l3_bytes: int  # what one process can count on
    l3_bytes_per_cycle: int  # for one core
    memory_bytes_per_cycle: int


_KEYS = tuple(field.name for field in fields(Target) if field.name != "name")

# Wide enough for any real processor, and narrow enough to catch a size given in bits or kilobytes.
_RANGES = {
    "vector_bytes": (16, 64),
    "registers": (16, 32),
    "l1_bytes": (4 << 10, 1 << 20),
    "l2_bytes": (32 << 10, 1 << 27),
    "l3_bytes": (32 << 10, 1 << 32),
    "l3_bytes_per_cycle": (1, 256),
    "memory_bytes_per_cycle": (1, 256),
}


def load_target(name_or_path: str | Path) -> Target:
    """The target for "host", for the name of a shipped target, or for the path of a TOML file."""
    if name_or_path == "host":
        return _host_target()
    shipped = {target.name: target for target in shipped_targets()}
    if isinstance(name_or_path, str) and name_or_path in shipped:
        return shipped[name_or_path]
    path = Path(name_or_path).expanduser()
    if path.suffix.lower() != ".toml" and not path.is_file():
        names = ", ".join(["host", *shipped])
        raise ArgumentError(f"there is no target '{name_or_path}'; use one of {names}, or the path of a TOML file")
    return _read_target(path)


def shipped_targets() -> list[Target]:
    files = resources.files("voxc.targets").iterdir()
    return sorted((_read_target(file) for file in files if file.name.endswith(".toml")), key=lambda each: each.name)


def runs_here(target: Target) -> bool:
    return target.triple.partition("-")[0] == platform.machine() and cpu_features().issuperset(target.features)


def _host_target() -> Target:
    shipped = shipped_targets()
    usable = [target for target in shipped if runs_here(target)]
    if not usable:
        plainest = min(shipped, key=lambda target: len(target.features))
        missing = ", ".join(sorted(set(plainest.features) - cpu_features()))
        raise VoxcError(
            f"no shipped target runs on this {platform.machine()} processor ({plainest.name} needs "
            f"{missing or plainest.triple}); to compile for another machine, name its target: "
            + ", ".join(target.name for target in shipped)
        )
    return max(usable, key=lambda target: (target.vector_bytes, len(target.features)))


def _read_target(file: Traversable) -> Target:
    try:
        facts = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise VoxcError(f"cannot read the target file {file}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise VoxcError(f"the target file {file} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise VoxcError(f"the target file {file} is not valid TOML: {error}; correct it") from error
    if problems := _problems(facts):
        raise VoxcError(f"in the target file {file}, " + "; ".join(problems))
    features = tuple(feature.strip().lower() for feature in facts["features"])
    return Target(name=Path(file.name).stem, **{**facts, "features": features})


def _problems(facts: dict[str, Any]) -> list[str]:
    problems = []
    missing = [key for key in _KEYS if key not in facts]
    for key, value in facts.items():
        if key not in _KEYS:
            similar = difflib.get_close_matches(key.lower(), missing, n=1)
            problems.append(f"the key '{key}' is unknown: " + (f"write '{similar[0]}'" if similar else "remove it"))
        elif expected := _unmet_requirement(key, value):
            problems.append(f"'{key}' must be {expected}, not {value!r}")
    if missing:
        problems.append("add the missing " + ", ".join(f"'{key}'" for key in missing))
    if not problems and not facts["l1_bytes"] <= facts["l2_bytes"] <= facts["l3_bytes"]:
        problems.append("the caches must grow: l1_bytes <= l2_bytes <= l3_bytes (with no L3, repeat l2_bytes)")
    return problems


def _unmet_requirement(key: str, value: object) -> str | None:
    if key == "features":
        valid = isinstance(value, list) and all(isinstance(item, str) and len(item.split()) == 1 for item in value)
        return None if valid else 'a list of names, such as ["avx2", "fma"]'
    if key == "description":
        return None if isinstance(value, str) else "text in quotes"
    if key in ("triple", "cpu"):
        return None if isinstance(value, str) and value.split() == [value] else "one word in quotes, as LLVM names it"
    lowest, highest = _RANGES[key]
    if type(value) is not int or not lowest <= value <= highest:
        return f"a whole number from {lowest} to {highest}"
    return "a power of two" if key == "vector_bytes" and value.bit_count() != 1 else None
