"""From a TOML file that names one operator of `voxc.ops` to a graph."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from voxc_runtime import ArgumentError
from voxc_runtime._toolchain import read_toml, user_path

from ...ir.graph import Graph
from .arrays import ArraySpec, dtype_name
from .builder import Builder
from .registry import ARRAYS, find_operator, suggestion
from .settings import shape_of

_VOLUMES = ("input", "grad_output", "indices", "columns", "arrays")  # what `channels_last` applies to


def import_operator(path: str | os.PathLike[str], input_shapes: Mapping[str, Sequence[int]] | None = None) -> Graph:
    """`input_shapes` replaces shapes of the file."""
    entries = read_toml(user_path(path), "operator file")
    try:
        build = _build(entries, input_shapes or {})
    except ArgumentError as error:
        raise ArgumentError(f"in the operator file {path}, {error}") from None
    return build.graph()


def _build(entries: dict[str, Any], input_shapes: Mapping[str, Sequence[int]]) -> Builder:
    if tables := [key for key, value in entries.items() if isinstance(value, dict)]:
        raise ArgumentError(f"[{tables[0]}] is a table; write every key at the top level, and each array as its shape")
    if "operator" not in entries:
        found = f" (it has {', '.join(entries)})" if entries else ""
        raise ArgumentError(f"the key 'operator' is missing{found}; add a line such as operator = \"conv3d\"")
    operator = find_operator(entries.pop("operator"))
    dtype, channels_last = dtype_name(entries.pop("dtype", "float32")), entries.pop("channels_last", False)
    if not isinstance(channels_last, bool):
        raise ArgumentError(f"channels_last must be true or false, not {channels_last!r}")
    if "algorithm" in entries:
        raise ArgumentError("'algorithm' is an option of the compiler; remove it, and compile with --algorithm")
    known = ["dtype", "channels_last", *(name for name in operator.signature.parameters if not name.startswith("_"))]
    for key in entries:
        if key not in known:
            raise ArgumentError(f"the key {key!r} is unknown{suggestion(key, known)}; use {', '.join(known)}")

    unused, checker = dict(input_shapes), Builder(operator.name, operator.rank, ())

    def spec(key: str, name: str, shape: Any) -> ArraySpec:
        shape = shape_of(checker, name, unused.pop(name, shape))
        return ArraySpec(shape, "int64" if key == "indices" else dtype, channels_last and key in _VOLUMES)

    for key, value in entries.items():
        if key == "arrays" and isinstance(value, list):
            entries[key] = [spec(key, f"arrays[{number}]", shape) for number, shape in enumerate(value)]
        elif key in ARRAYS:
            entries[key] = spec(key, key, value)
    if unused:
        arrays = ", ".join(key for key in entries if key in ARRAYS)
        raise ArgumentError(f"there is no array {next(iter(unused))!r} to give a shape to; its arrays are {arrays}")
    return operator.apply((), entries)
