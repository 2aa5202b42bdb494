"""The whole path, from a model to a module."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from voxc_runtime import ArgumentError, Module, VoxcError
from voxc_runtime._system.affinity import unpinned

from .dpu.library import read_library
from .export import Variant, build_variants
from .export.link import find_compiler
from .records.file import read_records, records_path
from .records.lookup import Lookup
from .target import DpuTarget, device_of, load_targets

if TYPE_CHECKING:
    import onnx
    from torch import nn

    from .frontend.definitions.builder import Builder

ALGORITHMS = ("auto", "direct")


def check_algorithm(algorithm: str) -> None:
    if algorithm not in ALGORITHMS:
        raise ArgumentError(f"algorithm must be 'auto' or 'direct', not {algorithm!r}")


def compile_model(
    model: "str | os.PathLike[str] | onnx.ModelProto | nn.Module | Builder",
    target: str | os.PathLike[str] = "host",
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    records: str | os.PathLike[str] | None = None,
    *,
    algorithm: str = "auto",
    dump: str | os.PathLike[str] | None = None,
    cc: str | None = None,
    dpu_library: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Module:
    check_algorithm(algorithm)
    no_records = isinstance(records, str) and records.strip().lower() == "none"
    own_records = [] if records is None or no_records else read_records(records_path(records))
    processors = load_targets(os.fspath(target))
    find_compiler(cc, processors[0])
    library = read_library(dpu_library, processors[0])
    folders = [_dump_folder(dump, processor.name if len(processors) > 1 else "") for processor in processors]

    # Importing TVM takes seconds, so it waits until the arguments and the model are known to be good.
    from .frontend.models import import_model
    from .ir.limits import check_graph

    lookup, variants = Lookup(own_records, shipped=not no_records), []
    for processor, folder in zip(processors, folders):
        graph = import_model(model, input_shapes, folder)  # a new one, since lowering rewrites it
        check_graph(graph)
        from .lower.steps import lower

        host, facts = device_of(processor), {}
        if isinstance(processor, DpuTarget):
            from .dpu.partition import partition

            facts = partition(graph, processor, library, cc, folder)
        with unpinned():
            program = lower(graph, host, algorithm, dump=folder, progress=progress, records=lookup)
        variants.append(Variant(program, processor, folder, facts, library.bundled))
    if records is not None and not no_records and not lookup.own_matches:
        warnings.warn(
            f"{records} has no record for this model's kernels on {' or '.join(each.name for each in processors)}; "
            "tune with the same target and input shapes",
            stacklevel=3,
        )
    return build_variants(variants, cc)


def _dump_folder(dump: str | os.PathLike[str] | None, part: str) -> Path | None:
    if dump is None:
        return None
    folder = Path(os.path.expanduser(dump), part)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise VoxcError(f"Cannot make the folder {folder}: {error.strerror}. Dump to another one.") from error
    return folder
