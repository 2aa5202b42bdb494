"""The operating systems that a module can be built for, and which targets go with each."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import SYSTEMS, this_system

from .target import CpuTarget, CudaTarget, DpuTarget, Target, architecture_of, load_target, load_targets

Targets = str | os.PathLike[str] | Target | Sequence[str | os.PathLike[str]]
_Kind = TypeVar("_Kind", bound=Target)


@dataclass(frozen=True)
class System:
    suffix: str  # of a shared library
    triples: dict[str, str]  # LLVM's, by architecture
    usual: str = "host"  # the target that stands in for a host of another architecture


KNOWN = {
    "linux": System(".so", {"x86_64": "x86_64-linux-gnu", "aarch64": "aarch64-linux-gnu"}),
    "windows": System(".dll", {"x86_64": "x86_64-w64-windows-gnu"}, "x86"),
    "macos": System(".dylib", {"aarch64": "arm64-apple-macos11"}, "neoverse-n1"),  # the M1 has all that it needs
}


def system_for(target: Target) -> str:
    return "windows" if "windows" in target.triple else "macos" if "apple" in target.triple else "linux"


def fits(target: Target, system: str) -> bool:
    is_movable = isinstance(target, CpuTarget) and system in KNOWN
    return system == system_for(target) or (is_movable and architecture_of(target) in KNOWN[system].triples)


def on_system(target: _Kind, system: str) -> _Kind:
    """The same processor under a system that it `fits`."""
    if system == system_for(target):
        return target
    changes: dict[str, Any] = {"triple": KNOWN[system].triples[architecture_of(target)]}
    return replace(target, **changes)


def in_precision(target: Target, precision: str) -> list[Target]:
    """The variants that stand for it, the best first. Only a newer processor has dot products of bfloat16s."""
    if not isinstance(target, CpuTarget) or precision != "bfloat16" or system_for(target) == "macos":
        return [target]
    return [on_system(each, system_for(target)) for each in target.in_bfloat16] or [target]


def choose_targets(target: Targets, system: str | Sequence[str] | None = None) -> list[Target]:
    """One for each variant of a module, the best of each system first, since the runtime takes the first that fits."""
    if isinstance(target, Target) and not system:
        return [target]
    processors = [target] if isinstance(target, Target) else _listed(target)
    if not isinstance(processors[0], CpuTarget) and this_system() != "linux":
        raise VoxcError(f"a module for {processors[0].name} is built only on Linux; compile it there")
    if not system:
        return [on_system(each, _default_system(each)) for each in processors]
    systems, chosen, is_default = _systems(system), [], target in ("host", ["host"], ("host",))
    for name in systems:
        own = [each for each in processors if fits(each, name)]
        if not own and is_default:
            own = load_targets(KNOWN[name].usual)
        if not own:
            raise ArgumentError(_mismatch(processors[0], name))
        chosen += [on_system(each, name) for each in own]
    for each in processors:
        if not is_default and not any(fits(each, name) for name in systems):
            raise ArgumentError(_mismatch(each, systems[0]))
    return chosen


def _default_system(target: Target) -> str:
    """The one that the target's file names, unless that is Linux and this system has such processors too."""
    return this_system() if system_for(target) == "linux" and fits(target, this_system()) else system_for(target)


def _listed(target: Any) -> list[Target]:
    names = target if isinstance(target, list | tuple) else [target]
    if not names or not all(isinstance(name, str | os.PathLike) for name in names):
        raise ArgumentError(f"the target must be a name or a path, or a list of those, not {target!r}")
    loaded = list(dict.fromkeys(each for name in names for each in load_targets(os.fspath(name))))
    if "cuda" in names:  # this machine's GPU stands for the shipped target of its name
        found = load_target("cuda")
        loaded = [each for each in loaded if each == found or each.name != found.name or each.name not in names]
    if len(loaded) == 1:
        return loaded
    if others := [each.name for each in loaded if isinstance(each, DpuTarget)]:
        raise ArgumentError(f"{others[0]} is an accelerator, which shares a module with no other target; name it alone")
    if len({each.name.lower() for each in loaded}) < len(loaded):
        raise ArgumentError("two different targets have the same name; rename one of their files")
    gpus = sorted((each for each in loaded if isinstance(each, CudaTarget)), key=lambda each: -each.capability)
    processors = [each for each in loaded if isinstance(each, CpuTarget)]
    return [*gpus, *sorted(processors, key=lambda each: (-each.vector_bytes, -len(each.features)))]


def _systems(system: Any) -> list[str]:
    names = system if isinstance(system, list | tuple) else [system]
    for name in names:
        if not isinstance(name, str) or name.lower() not in KNOWN:
            raise ArgumentError(f"there is no system {name!r}; use one or more of {', '.join(KNOWN)}")
    return list(dict.fromkeys(name.lower() for name in names))


def _mismatch(target: Target, system: str) -> str:
    if not isinstance(target, CpuTarget):
        return f"a module for {target.name} runs only on Linux; leave out the system {system}"
    return (
        f"a module for {SYSTEMS[system]} needs a target for {' or '.join(KNOWN[system].triples)}, and {target.name} is "
        f"for {architecture_of(target)}; give each system a target and each target a system, as in "
        "--target x86 --target arm64 --system windows --system macos"
    )
