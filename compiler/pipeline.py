"""The one driver: from a graph, or from a model, to a module."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from voxc_runtime import Module
from voxc_runtime._toolchain import Offloading, unpinned

from .dpu.library import read_library
from .export import Variant, build_variants
from .export.link import find_compiler
from .ir.graph import Graph
from .ir.limits import check_graph
from .options import Options
from .records.file import read_records, records_path
from .records.lookup import Lookup
from .target import DpuTarget, Target, device_of, load_targets


def compile_model(model: Any, input_shapes: Mapping[str, Sequence[int]] | None, options: Options) -> Module:
    """`model` is any that `voxc.compile` takes."""
    from .frontend.models import import_model

    return compile_graph(lambda: import_model(model, input_shapes, options.dump_folder()), options)


def compile_graph(graph: Graph | Callable[[], Graph], options: Options) -> Module:
    return build_variants(lower_variants(graph, options))


def lower_variants(graph: Graph | Callable[[], Graph], options: Options) -> list[Variant]:
    """A program for each of the targets. Importing a model and TVM takes seconds, so each waits for the checks."""
    records, target = options.records, options.target
    no_records = isinstance(records, str) and records.strip().lower() == "none"
    lookup = Lookup(
        [] if records is None or no_records else read_records(records_path(records)), shipped=not no_records
    )
    targets = [target] if isinstance(target, Target) else load_targets(os.fspath(target))
    find_compiler(options.cc, targets[0])
    library, folder = read_library(options.dpu_library, targets[0]), options.dump_folder()
    check_graph(graph := graph if isinstance(graph, Graph) else graph())

    from .graph.passes import checked, simplified
    from .lower.steps import lower

    graph, variants = simplified(graph, options), []
    for target in targets:
        own = replace(options, dump=Path(folder, target.name)) if folder and len(targets) > 1 else options
        share, facts = graph, Offloading()
        if isinstance(target, DpuTarget):
            from .dpu.partition import partition

            share, facts = partition(graph, target, library, own)
            checked(share, "2-partition", own)
        with unpinned():
            program = lower(share, device_of(target), own, lookup)
        variants.append(Variant(program, target, own, facts, library.bundled))
    if records is not None and not no_records and not lookup.own_matches:
        warnings.warn(
            f"{records} has no record for this model's kernels on {' or '.join(each.name for each in targets)}; "
            "tune with the same target and input shapes",
            stacklevel=5,
        )
    return variants
