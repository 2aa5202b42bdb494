"""The whole path, from a model to a module."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from voxc_runtime import ArgumentError, Module, VoxcError

from .autotune.lookup import Lookup
from .autotune.records import read_records, records_path
from .export import build_module
from .export.link import find_compiler
from .target import load_target

if TYPE_CHECKING:
    import onnx

    from .ops._builder import Builder

ALGORITHMS = ("auto", "direct")


def check_algorithm(algorithm: str) -> None:
    if algorithm not in ALGORITHMS:
        raise ArgumentError(f"algorithm must be 'auto' or 'direct', not {algorithm!r}")


def compile_model(
    model: "str | os.PathLike[str] | onnx.ModelProto | Builder",
    target: str | os.PathLike[str] = "host",
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    records: str | os.PathLike[str] | None = None,
    *,
    algorithm: str = "auto",
    dump: str | os.PathLike[str] | None = None,
    cc: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Module:
    check_algorithm(algorithm)
    no_records = isinstance(records, str) and records.strip().lower() == "none"
    own_records = [] if records is None or no_records else read_records(records_path(records))
    processor = load_target(os.fspath(target))
    find_compiler(cc, processor)
    folder = None if dump is None else Path(dump)
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise VoxcError(f"Cannot make the folder {folder}: {error.strerror}. Dump to another one.") from error

    # Importing TVM takes seconds, so it waits until the arguments are known to be good.
    from .frontend import import_model
    from .graph.lower import lower

    graph, lookup = import_model(model, input_shapes, folder), Lookup(own_records, shipped=not no_records)
    program = lower(graph, processor, algorithm, dump=folder, progress=progress, records=lookup)
    if records is not None and not no_records and not lookup.own_matches:
        warnings.warn(
            f"{records} has no record for this model's kernels on {processor.name}; "
            "tune with the same target and input shapes",
            stacklevel=3,
        )
    return build_module(program, processor, cc=cc, dump=folder)
