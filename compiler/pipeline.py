"""The one driver: from a graph, or from a model, to a module."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from voxc_runtime import ArgumentError, Module
from voxc_runtime._toolchain import Offloading, Recipe, read_recipe, unpinned

from .dpu.library import read_library
from .export import Variant, build_variants, join_folds
from .export.tools import check_compilers
from .frontend.bundles.bundle import Bundle, is_bundle
from .frontend.folders import trained_folder
from .frontend.nnunet.folder import Folds, is_folder
from .frontend.scores import has_channels_last, scores_shape
from .frontend.sizes.shapes import InputShapes, TypicalShapes
from .ir.graph import Graph
from .ir.limits import check_graph
from .options import Options
from .records.file import read_records, records_path
from .records.lookup import Lookup
from .systems import choose_targets, in_precision, system_for
from .target import DpuTarget, device_of


def compile_model(
    model: Any,
    input_shapes: InputShapes | None,
    options: Options,
    *,
    typical_shapes: TypicalShapes | None = None,
    assume_any_size: bool = False,
    folds: Folds | None = None,
    checkpoint: str | None = None,
    recipe: str | os.PathLike[str] | None = None,
    orient: str | None = None,
) -> Module:
    """The arguments are any that `voxc.compile` takes."""
    if is_folder(model) and not is_bundle(model):
        if recipe is not None:
            raise ArgumentError("an nnU-Net folder has its recipe in its plans; give a recipe only with other models")
        folder = trained_folder(model, input_shapes, folds, checkpoint, typical_shapes)
        folder.check_trainer()
        planned = folder.recipe if orient is None else folder.recipe.trained_in(orient)
        return join_folds((fold, compile_graph(partial(folder.graph, fold), options, planned)) for fold in folder.folds)
    if folds is not None or checkpoint is not None:
        is_file = isinstance(model, str | os.PathLike) and not is_folder(model)
        what = f"{model} is not a folder" if is_file else "this model is not one"
        raise ArgumentError(f"folds and a checkpoint are chosen only from a trained nnU-Net folder, and {what}")
    given = None if recipe is None else read_recipe(recipe)
    if is_bundle(model):
        graph, given = Bundle(model).imported(input_shapes, typical_shapes, options.dump_folder(), given)
        return compile_graph(graph, options, given if orient is None else given.trained_in(orient))
    if orient is not None:
        given = (given or Recipe(axes=None)).trained_in(orient)

    def imported() -> Graph:
        from .frontend.models import import_model

        graph = import_model(model, input_shapes, options.dump_folder(), typical_shapes, assume_any_size)
        if given:
            given.check_fits(*scores_shape(graph))
        return graph

    return compile_graph(imported, options, given)


def compile_graph(graph: Graph | Callable[[], Graph], options: Options, recipe: Recipe | None = None) -> Module:
    return build_variants(lower_variants(graph, options, recipe is not None), recipe)


def lower_variants(graph: Graph | Callable[[], Graph], options: Options, with_job: bool = False) -> list[Variant]:
    """A program for each of the targets. Importing a model and TVM takes seconds, so each waits for the checks."""
    records = options.records
    no_records = isinstance(records, str) and records.strip().lower() == "none"
    lookup = Lookup(
        [] if records is None or no_records else read_records(records_path(records)), shipped=not no_records
    )
    named = choose_targets(options.target, options.system)
    targets = [each for target in named for each in in_precision(target, options.precision)]
    check_compilers(options.cc, targets)
    library, folder = read_library(options.dpu_library, targets[0]), options.dump_folder()
    check_graph(graph := graph if isinstance(graph, Graph) else graph())

    from .graph.passes import checked, simplified
    from .graph.score_kinds import score_kinds
    from .lower.steps import lower

    for target in targets if graph.sizes else ():
        if isinstance(target, DpuTarget):
            raise ArgumentError(
                f"the target {target.name} takes only fixed shapes, and the sizes {', '.join(graph.sizes.names)} are "
                "open; give each a number with --input-shape, or compile for a CPU or a GPU"
            )

    with_job = with_job and not has_channels_last(graph)  # the job's kernels know only the other order
    graph, variants = simplified(graph, options), []
    for target in targets:
        name = target.name + f"-{system_for(target)}" * (system_for(target) != system_for(targets[0]))
        own = replace(options, dump=Path(folder, name)) if folder and len(targets) > 1 else options
        share, facts = graph, Offloading()
        if isinstance(target, DpuTarget):
            from .dpu.partition import partition

            share, facts = partition(graph, target, library, own)
            checked(share, "2-partition", own)
        with unpinned():
            program = lower(share, device_of(target), own, lookup, with_job)
        variants.append(Variant(program, target, own, facts, library.bundled, score_kinds(graph)))
    if records is not None and not no_records and not lookup.own_matches:
        names = " or ".join(dict.fromkeys(each.name for each in targets))
        warnings.warn(
            f"{records} has no record for this model's kernels on {names}; tune with the same target and input shapes",
            stacklevel=5,
        )
    return variants
