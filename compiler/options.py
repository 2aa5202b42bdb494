"""All that a compile may be told."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import user_path, whole_file

from .ir.arrangement import Arrangement
from .ir.layers import Templated
from .ir.precision import PRECISIONS
from .systems import Targets

if TYPE_CHECKING:
    from .schedules.template import Template

# Those of a dump's names that a person might give a file too. The graph's stages are always written before them.
_COMMON_NAMES = ("entry.c", "dpu.c", "kernels.cu", "kernels.txt", "memory-plan.txt")


@dataclass(frozen=True)
class Options:
    """As `voxc.compile` describes them."""

    target: Targets = "host"
    records: str | os.PathLike[str] | None = None
    algorithm: str = "auto"
    dump: str | os.PathLike[str] | None = None
    cc: str | None = None
    dpu_library: str | os.PathLike[str] | None = None
    progress: Callable[[int, int], None] = lambda done, total: None  # counts kernels
    forced: Mapping[Templated, "Template"] = field(default_factory=dict)  # in place of a record or the default
    system: str | Sequence[str] | None = None
    arrangement: Arrangement | None = None  # likewise
    precision: str = "float32"
    is_lean: bool = False  # a processor's defaults also weigh the memory of their packed weights

    def __post_init__(self) -> None:
        if self.algorithm not in ("auto", "direct"):
            raise ArgumentError(f"algorithm must be 'auto' or 'direct', not {self.algorithm!r}")
        check_precision(self.precision)
        if self.dump is not None:
            _check_dump_folder(user_path(self.dump))

    def dump_folder(self) -> Path | None:
        if self.dump is None:
            return None
        folder = user_path(self.dump)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise VoxcError(f"cannot make the folder {folder}: {error.strerror}; dump to another one") from error
        return folder

    def write_dump(self, name: str, text: str | Callable[[], str]) -> None:
        if folder := self.dump_folder():
            with whole_file(folder / name) as file:
                file.write((text if isinstance(text, str) else text()).encode(errors="backslashreplace"))


def check_precision(precision: object) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ArgumentError(f"precision must be 'float32', 'float16' or 'bfloat16', not {precision!r}")


def _check_dump_folder(folder: Path) -> None:
    taken = [name for name in _COMMON_NAMES if os.path.lexists(folder / name)]
    if taken and not any(folder.glob("graph-[0-9]-*.txt")):
        raise VoxcError(f"{folder / taken[0]} is not from an earlier dump, so it is kept; dump to another folder")
