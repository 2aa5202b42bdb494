"""What this machine is, and how much of it this process may use."""

import functools
import itertools
import math
import os
import platform
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import macos
from .affinity import allowed_processors

if sys.platform == "win32":
    from . import windows

SYSTEMS = {"linux": "Linux", "windows": "Windows", "macos": "macOS"}

_CPUINFO = Path("/proc/cpuinfo")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def this_system() -> str:
    return {"win32": "windows", "darwin": "macos"}.get(sys.platform, sys.platform)


def architecture() -> str:
    """Of this process, as Linux names it. Windows may be emulating it on another processor."""
    name = sysconfig.get_platform().removeprefix("win-") if sys.platform == "win32" else platform.machine()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def system_of(variant: Mapping[str, Any]) -> str:
    return str(variant.get("system", "linux"))


def variant_names(variants: Sequence[Mapping[str, Any]]) -> list[str]:
    """With their systems, unless all are for this one."""
    if all(system_of(variant) == this_system() for variant in variants):
        return [variant["target"] for variant in variants]
    return [f"{variant['target']} ({SYSTEMS.get(name := system_of(variant), name)})" for variant in variants]


def _platform_name(system: str, architecture: str) -> str:
    return f"{SYSTEMS.get(system, system)} on {architecture}"


def cpu_features() -> frozenset[str]:
    return frozenset((cpuinfo().get("flags") or cpuinfo().get("Features", "")).split())


def processor_name() -> str:
    return cpuinfo().get("model name") or architecture()


def default_threads() -> int:
    """The processors that this process may run on, or fewer where a container's quota or OMP_NUM_THREADS says so."""
    asked = re.fullmatch(r"\s*\+?0*([1-9][0-9]{0,8})\s*(,.*)?", os.environ.get("OMP_NUM_THREADS", ""))
    outermost = [int(asked[1])] if asked else []  # a list has a number for each level of nesting
    return min([len(allowed_processors()), *_cpu_quotas(), *outermost])


def why_unfit(variant: Mapping[str, Any]) -> str | None:
    """What keeps this machine from running one variant of a module, if anything does."""
    if variant["device"] not in ("cpu", "cuda"):  # a GPU is checked at load, since asking starts its driver
        return f"needs the device {variant['device']!r}, which this version of voxc_runtime does not support"
    if (wanted := (system_of(variant), variant["architecture"])) != (here := (this_system(), architecture())):
        return f"is for {_platform_name(*wanted)}, and this is {_platform_name(*here)}"
    if missing := sorted(set(variant["features"]) - cpu_features()):
        return f"needs {', '.join(missing)}, which this processor ({processor_name()}) lacks"
    return None


@functools.cache
def cpuinfo() -> dict[str, str]:
    if sys.platform == "win32":
        return windows.cpuinfo()
    if sys.platform == "darwin":
        return macos.cpuinfo(architecture())
    first_processor = _text(_CPUINFO).partition("\n\n")[0]
    fields = (line.partition(":") for line in first_processor.splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}


def _cpu_quotas() -> Iterator[int]:
    """In whole processors, of this process's control group and of each one above it."""
    for line in _text(_OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # version 1 or 2
        own = Path(group.lstrip("/"))
        for mount, folder in itertools.product(_cpu_mounts() if controllers else [_CGROUP_ROOT], (own, *own.parents)):
            words = " ".join(_text(mount / folder / name) for name in names).split()
            if len(words) == 2 and all(word.isdigit() for word in words):  # "max" and -1 mean no limit
                yield max(1, math.ceil(int(words[0]) / int(words[1])))


def _cpu_mounts() -> list[Path]:
    """Version 1 has a folder named for its controllers, whose order need not be the kernel's."""
    return [folder for folder in _CGROUP_ROOT.glob("*cpu*") if "cpu" in folder.name.split(",")]


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
