"""Finds and reads the postprocessing that nnU-Net chose by cross-validation."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from voxc_runtime import VoxcError
from voxc_runtime._toolchain import KeepLargest

from .pickles import BAD_PICKLE, read_pickle
from .values import Value

MAX_BYTES = 1 << 20  # a step for each of 1,000 labels takes 50 kB

_NAME = "postprocessing.pkl"
_FUNCTION = "remove_all_but_largest_component_from_segmentation"
# Its module is __main__ where nnU-Net's file was run as a script.
_STEPS = {f"{module}.{_FUNCTION}" for module in ("nnunetv2.postprocessing.remove_connected_components", "__main__")}
_SCALARS = {f"numpy.{core}.multiarray.scalar" for core in ("core", "_core")}


def find_postprocessing(folder: Path, folds: Collection[str]) -> tuple[KeepLargest, ...]:
    """The steps for these folds, or else the folder's, or else those that were found with other folds."""
    chosen = set(folds)
    of_folds = {path: set(path.parent.name.split("_")[3:]) for path in folder.glob(f"crossval_results_folds_*/{_NAME}")}
    of_one = [path for fold in folds for path in folder.glob(f"fold_{fold}/validation/{_NAME}")]
    choices = (
        [path for path, found_with in of_folds.items() if found_with == chosen],
        list(folder.glob(_NAME)),
        of_one if len(chosen) == 1 else [],
        [path for path, found_with in of_folds.items() if found_with > chosen],
        [*of_folds, *of_one],
    )
    paths = sorted(next(filter(None, choices), []))
    found = set(map(read_postprocessing, paths))
    if len(found) > 1:
        raise VoxcError(
            f"{' and '.join(map(str, paths))} have different steps, and none is for just the folds {', '.join(folds)}; "
            f"choose its folds with --folds, or copy the one that you want into {folder}"
        )
    return found.pop() if found else ()


def read_postprocessing(path: Path) -> tuple[KeepLargest, ...]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise VoxcError(f"cannot read {path}: {error.strerror}; copy the whole of the trained folder") from error
    if len(data) > MAX_BYTES:
        raise VoxcError(f"{path} has over {MAX_BYTES:,} bytes, which is the limit; check the file")
    try:
        content = read_pickle(data, lambda name: _stand_in(name, path))
    except VoxcError:
        raise
    except BAD_PICKLE as error:
        raise VoxcError(f"{path} is not a whole pickle ({str(error)[:200]}); copy it again") from error
    functions, settings = Value(content, path).elements(2)
    if not all(isinstance(function.raw, _Function) for function in functions.elements()):
        raise functions.error(f"a list of nnU-Net's {_FUNCTION}")
    return tuple(map(_step, settings.elements(len(functions.raw))))


def _step(settings: Value) -> KeepLargest:
    """Labels and regions in a list are taken together, as the labels of one region are."""
    if not set(settings.members()) <= {"labels_or_regions", "background_label"}:
        raise settings.error("labels_or_regions, and perhaps background_label")
    labels = [label.whole(0) for region in _listed(settings.get("labels_or_regions")) for label in _listed(region)]
    return KeepLargest(tuple(sorted(set(labels))), settings.get("background_label", 0).whole(0))


def _listed(value: Value) -> list[Value]:
    return value.elements() if isinstance(value.raw, list | tuple) else [value]


class _Function:
    """Stands for nnU-Net's one step."""

    __slots__ = ()


class _Dtype:
    """Stands for a NumPy integer type, since nnU-Net's labels are NumPy's scalars."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code, self.is_big_endian = code, False

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.is_big_endian = state[1] == ">"

    def number(self, data: bytes) -> int | str:
        if not re.fullmatch("[iu][1248]", self.code):
            return f"a NumPy scalar of type {self.code}"
        return int.from_bytes(data, "big" if self.is_big_endian else "little", signed=self.code[0] == "i")


def _stand_in(name: str, path: Path) -> object:
    """Each is a new object, since a pickle can set attributes."""
    if name in _STEPS:
        return _Function()
    if name in _SCALARS:
        return lambda dtype, data: _Dtype.number(dtype, data)
    if name == "numpy.dtype":
        return lambda *arguments: _Dtype(*arguments)
    if name == "_codecs.encode":  # how protocol 2 holds bytes
        return lambda text, encoding: str.encode(text, "latin-1")
    raise VoxcError(
        f"{path} names {name[:100]!r}, which is no part of nnU-Net's postprocessing, so it is refused, and nothing in "
        "it was run; move the file out of the folder to compile without postprocessing"
    )
