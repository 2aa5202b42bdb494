"""The facts of a processor, which is all that a schedule may know of it."""

import contextlib
import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, ClassVar

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import Card, architecture, card_of, cpu_features, read_toml, this_system, user_path

from .prices import HIGHEST_PRICE, KINDS, LOWEST_PRICE, NOMINAL, Work


@dataclass(frozen=True)
class CpuTarget:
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
    multiply_by_lane: bool = False  # a multiply-add can take one factor from any lane of a register
    masked_loads: bool = True
    prefetch_hides_l3: bool = True  # what overflows the second cache costs little beside the arithmetic
    streams_stores: bool = False  # a large result is faster if it is stored past the caches
    prices: Work = NOMINAL
    bfloat16_dot: str | None = None  # the instruction that multiplies bfloat16s, faster than float32s
    # What a module in bfloat16 is built for in this target's place, the best first.
    in_bfloat16: tuple["CpuTarget", ...] = field(default=(), repr=False, compare=False)


@dataclass(frozen=True)
class DpuTarget:
    """An accelerator beside a processor, which runs the module."""

    name: str
    description: str
    host: CpuTarget

    @property
    def triple(self) -> str:
        return self.host.triple

    @property
    def features(self) -> tuple[str, ...]:
        return self.host.features


@dataclass(frozen=True)
class CudaTarget:
    name: str
    description: str
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    multiply_adds_per_cycle: int  # in float32, on one multiprocessor
    shared_bytes: int  # of one multiprocessor
    l2_bytes: int
    memory_bytes_per_cycle: int
    triple: str  # of its host
    tensor_multiply_adds_per_cycle: int  # of 16-bit numbers into float32, on one multiprocessor, by `mma.sync`
    vector_bytes: ClassVar[int] = 32  # a sector of memory, which neighbouring threads should fill

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}"

    @property
    def features(self) -> tuple[str, ...]:
        return (self.architecture,)

    @property
    def block_shared_bytes(self) -> int:
        """The most that one block may ask for. The driver keeps 1 KB of each block's for itself."""
        return self.shared_bytes - (1 << 10)

    @property
    def has_async_copies(self) -> bool:
        """From global memory to shared memory."""
        return self.capability >= 80

    @property
    def resident_blocks(self) -> int:
        return _RESIDENT.get(self.capability, _MOST_RESIDENT)[0]

    @property
    def resident_threads(self) -> int:
        return _RESIDENT.get(self.capability, _MOST_RESIDENT)[1]


Device = CpuTarget | CudaTarget  # what kernels are scheduled for
Target = Device | DpuTarget

# The blocks and the threads that a multiprocessor holds at once, by capability, as cuda_occupancy.h and ptxas have it.
_MOST_RESIDENT = (32, 2048)
_RESIDENT = {
    75: (16, 1024),
    **dict.fromkeys((86, 87, 88), (16, 1536)),
    **dict.fromkeys((89, 101, 110, 120, 121), (24, 1536)),
}

_KEYS = tuple(fact.name for fact in fields(CpuTarget) if fact.name not in ("name", "in_bfloat16"))
_SWITCHES = ("multiply_by_lane", "masked_loads", "prefetch_hides_l3", "streams_stores")  # they may be left out
_NEWER = "newer"  # the table of the facts that differ on a processor with more features
# With the architecture and the vector bytes that each needs. The last is plain arithmetic, and no faster than float32.
_DOT_INSTRUCTIONS = {"vdpbf16ps": ("x86_64", 64), "bfmmla": ("aarch64", 16), "portable": None}
_TENSOR_RATE = "tensor_multiply_adds_per_cycle"  # left out, it is the least that any card with tensor cores has
_TOLD_BY_THE_DRIVER = ("multiprocessors", "shared_bytes", "l2_bytes", "memory_bytes_per_cycle")

# Wide enough for any real processor, and narrow enough to catch a size given in bits or kilobytes.
_RANGES = {
    "vector_bytes": (16, 64),
    "registers": (16, 32),
    "l1_bytes": (4 << 10, 1 << 20),
    "l2_bytes": (32 << 10, 1 << 27),
    "l3_bytes": (32 << 10, 1 << 32),
    "l3_bytes_per_cycle": (1, 256),
    "memory_bytes_per_cycle": (1, 256),
    "capability": (75, 200),
    "multiprocessors": (1, 1024),
    "multiply_adds_per_cycle": (32, 1024),
    "tensor_multiply_adds_per_cycle": (0, 1 << 14),
    "shared_bytes": (48 << 10, 1 << 20),
    "device_bytes_per_cycle": (8, 1 << 15),
}


# Names for several targets in one module. The best comes first, since the runtime takes the first that fits.
FAMILIES = {"x86": ("x86-avx512", "x86-avx2")}


def load_targets(name_or_path: str | Path) -> list[Target]:
    """One target, or each of a family's."""
    members = FAMILIES.get(name_or_path) if isinstance(name_or_path, str) else None
    return [load_target(member) for member in members or [name_or_path]]


def load_target(name_or_path: str | Path) -> Target:
    """The target for "host" or "cuda", for the name of a shipped target, or for the path of a TOML file."""
    if name_or_path == "cuda":
        return gpu_target(card_of())
    return _host_target() if name_or_path == "host" else _read_target(_find_file(name_or_path))


def gpu_target(card: Card | None) -> CudaTarget:
    """With the card's own sizes, and the rates of the nearest shipped target, which the driver does not tell."""
    shipped = sorted(
        (each for each in shipped_targets() if isinstance(each, CudaTarget)), key=lambda each: each.capability
    )
    if card is None:
        raise VoxcError(
            "the target cuda is this machine's NVIDIA GPU, and none was found; check `nvidia-smi` and "
            f"CUDA_VISIBLE_DEVICES, or for another machine name its target: {', '.join(each.name for each in shipped)}"
        )
    if card.capability < (least := _RANGES["capability"][0]):
        raise VoxcError(
            f"{card.name} has compute capability {card.capability / 10}, and voxc needs {least / 10} or more; "
            "compile the model for the processor"
        )
    nearest = next((each for each in reversed(shipped) if each.capability <= card.capability), shipped[0])
    facts: dict[str, Any] = {key: getattr(card, key) for key in _TOLD_BY_THE_DRIVER if getattr(card, key)}
    facts |= {} if card.capability >= 80 else {_TENSOR_RATE: 0}
    return replace(
        nearest, name=f"cuda-sm{card.capability}", description=card.name, capability=card.capability, **facts
    )


def shipped_targets() -> list[Target]:
    """Less those that need this machine as their host, if no shipped processor describes it."""
    targets = []
    for file in _shipped_files().values():
        with contextlib.suppress(_UnknownHost):
            targets.append(_read_target(file))
    return targets


def shipped_forms(name: str) -> list[Device]:
    """The devices that a record of this target may have been measured with. They differ in their defaults."""
    devices = [each for each in shipped_targets() if not isinstance(each, DpuTarget)]
    with_newer = [each for each in devices if isinstance(each, CpuTarget) and each.in_bfloat16]
    devices += [form for each in with_newer for form in (_on_newer(each), each.in_bfloat16[0])]
    return [each for each in devices if each.name == name]


def device_of(target: Target) -> Device:
    return target.host if isinstance(target, DpuTarget) else target


def architecture_of(target: Target) -> str:
    """As Linux names it."""
    return target.triple.partition("-")[0].replace("arm64", "aarch64")


def runs_here(target: Target) -> bool:
    if not isinstance(target, CpuTarget) and this_system() != "linux":
        return False
    if isinstance(target, CudaTarget):
        return (card := card_of()) is not None and card.capability >= target.capability
    return architecture_of(target) == architecture() and cpu_features().issuperset(target.features)


class _UnknownHost(VoxcError):
    pass


def _shipped_files() -> dict[str, Traversable]:
    files = {Path(file.name).stem: file for file in resources.files("voxc.targets").iterdir() if _is_toml(file.name)}
    return dict(sorted(files.items()))


def _is_toml(name: str) -> bool:
    return name.lower().endswith(".toml")


def _find_file(name_or_path: str | Path, folder: Path = Path()) -> Traversable:
    shipped = _shipped_files()
    if isinstance(name_or_path, str) and name_or_path in shipped:
        return shipped[name_or_path]
    if isinstance(name_or_path, str) and name_or_path in FAMILIES:
        raise ArgumentError(f"'{name_or_path}' is several targets; name {' or '.join(FAMILIES[name_or_path])}")
    path = folder / user_path(name_or_path)
    if not _is_toml(path.name) and not path.is_file():
        names = ", ".join(["host", "cuda", *shipped, *FAMILIES])
        raise ArgumentError(f"there is no target '{name_or_path}'; use one of {names}, or the path of a TOML file")
    return path


def _host_target() -> CpuTarget:
    shipped = [_processor(file, _read_facts(file)) for file in _shipped_files().values() if _is_processor(file)]
    usable = [target for target in shipped if runs_here(target)]
    if not usable:
        plainest = min(shipped, key=lambda own: (not own.triple.startswith(architecture()), len(own.features)))
        missing = ", ".join(sorted(set(plainest.features) - cpu_features()))
        raise _UnknownHost(
            f"no shipped target runs on this {architecture()} processor ({plainest.name} needs "
            f"{missing or plainest.triple}); to compile for another machine, name its target: "
            + ", ".join(target.name for target in shipped)
        )
    best = max(usable, key=lambda target: (target.vector_bytes, len(target.features)))
    return _on_newer(best) if any(map(runs_here, best.in_bfloat16[:1])) else replace(best, in_bfloat16=())


def _on_newer(target: CpuTarget) -> CpuTarget:
    """With the newer processor's prices, but the name that its records have, and only the features of float32."""
    newer = target.in_bfloat16[0]
    kept: dict[str, Any] = {fact: getattr(target, fact) for fact in ("name", "features", "bfloat16_dot")}
    return replace(newer, in_bfloat16=(newer,), **kept)


def _read_target(file: Traversable) -> Target:
    facts = _read_facts(file)
    kind = facts.pop("kind", "cpu")
    if not isinstance(kind, str) or kind not in _KINDS:
        _refuse(file, [f"'kind' must be {' or '.join(map(repr, _KINDS))}, not {kind!r}"])
    return _KINDS[kind](file, facts)


def _is_processor(file: Traversable) -> bool:
    return bool(_read_facts(file).get("kind", "cpu") == "cpu")


def _read_facts(file: Traversable) -> dict[str, Any]:
    return read_toml(file, "target file")


def _processor(file: Traversable, facts: dict[str, Any]) -> CpuTarget:
    facts.pop("kind", None)
    changes = facts.pop(_NEWER, None)
    target = _with_facts(file, facts)
    if changes is None:
        return target
    if not isinstance(changes, dict) or not {"features", "bfloat16_dot"} <= changes.keys():
        _refuse(file, [f"'{_NEWER}' must be a table with 'features' and 'bfloat16_dot'"])
    newer = _with_facts(file, facts | changes)
    newer = replace(newer, name=f"{target.name}-bf16", features=(*target.features, *newer.features))
    return replace(target, in_bfloat16=(newer, target))


def _with_facts(file: Traversable, facts: dict[str, Any]) -> CpuTarget:
    _refuse(file, _problems(facts, _KEYS))
    if not facts["l1_bytes"] <= facts["l2_bytes"] <= facts["l3_bytes"]:
        _refuse(file, ["the caches must grow: l1_bytes <= l2_bytes <= l3_bytes (with no L3, repeat l2_bytes)"])
    features = tuple(feature.strip().lower() for feature in facts["features"])
    prices = replace(NOMINAL, **facts.get("prices", {}))
    target = CpuTarget(name=Path(file.name).stem, **{**facts, "features": features, "prices": prices})
    needs = _DOT_INSTRUCTIONS.get(target.bfloat16_dot or "")
    if needs and needs != (architecture_of(target), target.vector_bytes):
        _refuse(file, [f"{target.bfloat16_dot} is an instruction of {needs[0]} with vectors of {needs[1]} bytes"])
    return target


def _dpu(file: Traversable, facts: dict[str, Any]) -> Target:
    _refuse(file, _problems(facts, ("description", "host")))
    return DpuTarget(Path(file.name).stem, facts["description"], _host_beside(file, facts["host"]))


def _cuda(file: Traversable, facts: dict[str, Any]) -> Target:
    own = ("description", "capability", "multiprocessors", "multiply_adds_per_cycle", "shared_bytes", "l2_bytes")
    _refuse(file, _problems(facts, (*own, "device_bytes_per_cycle", _TENSOR_RATE)))
    has_mma = facts["capability"] >= 80
    if facts.setdefault(_TENSOR_RATE, 2 * facts["multiply_adds_per_cycle"] * has_mma) and not has_mma:
        _refuse(file, [f"'{_TENSOR_RATE}' must be 0, since voxc uses tensor cores only from capability 80"])
    bandwidth = facts.pop("device_bytes_per_cycle")
    host = f"{architecture()}-linux-gnu"
    return CudaTarget(Path(file.name).stem, memory_bytes_per_cycle=bandwidth, triple=host, **facts)


# By the value of a file's `kind`. Each checks its own keys.
_KINDS: dict[str, Callable[[Traversable, dict[str, Any]], Target]] = {"cpu": _processor, "dpu": _dpu, "cuda": _cuda}


def _host_beside(file: Traversable, name_or_path: str) -> CpuTarget:
    """The processor that an accelerator's file names. A path is relative to that file."""
    if name_or_path == "host":
        return _host_target()
    host = _find_file(name_or_path, Path(str(file)).parent)
    if not _is_processor(host):
        _refuse(file, [f"'host' must name a processor, and {name_or_path!r} is an accelerator"])
    return _processor(host, _read_facts(host))


def _refuse(file: Traversable, problems: Sequence[str]) -> None:
    if problems:
        raise VoxcError(f"in the target file {file}, " + "; ".join(problems))


def _problems(facts: dict[str, Any], keys: Sequence[str]) -> list[str]:
    problems = []
    absent = [key for key in keys if key not in facts]
    for key, value in facts.items():
        if key not in keys:
            similar = difflib.get_close_matches(key.lower(), [*absent, "kind"], n=1)
            problems.append(f"the key '{key}' is unknown: " + (f"write '{similar[0]}'" if similar else "remove it"))
        elif expected := _unmet_requirement(key, value):
            problems.append(f"'{key}' must be {expected}, not {value!r}")
    if missing := [key for key in absent if key not in (*_SWITCHES, "prices", "bfloat16_dot", _TENSOR_RATE)]:
        problems.append("add the missing " + ", ".join(f"'{key}'" for key in missing))
    return problems


def _is_price(value: Any) -> bool:
    return type(value) in (int, float) and bool(LOWEST_PRICE <= value <= HIGHEST_PRICE)


def _unmet_requirement(key: str, value: object) -> str | None:
    if key == "features":
        valid = isinstance(value, list) and all(isinstance(item, str) and len(item.split()) == 1 for item in value)
        return None if valid else 'a list of names, such as ["avx2", "fma"]'
    if key == "prices":
        valid = isinstance(value, dict) and all(kind in KINDS and _is_price(own) for kind, own in value.items())
        return None if valid else f"a table of numbers from {LOWEST_PRICE} to {HIGHEST_PRICE} for {', '.join(KINDS)}"
    if key in _SWITCHES:
        return None if isinstance(value, bool) else "true or false"
    if key == "bfloat16_dot":
        return None if value in list(_DOT_INSTRUCTIONS) else " or ".join(map(repr, _DOT_INSTRUCTIONS))
    if key in ("description", "host"):
        return None if isinstance(value, str) else "text in quotes"
    if key in ("triple", "cpu"):
        return None if isinstance(value, str) and value.split() == [value] else "one word in quotes, as LLVM names it"
    lowest, highest = _RANGES[key]
    if type(value) is not int or not lowest <= value <= highest:
        return f"a whole number from {lowest} to {highest}"
    return "a power of two" if key == "vector_bytes" and value.bit_count() != 1 else None
