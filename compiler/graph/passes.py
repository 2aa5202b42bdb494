"""The passes, in order. Each makes a new graph, which is verified and may be dumped."""

from functools import partial

from ..ir.arrangement import Arrangement
from ..ir.graph import Graph, Tensor
from ..ir.layers import Attention, MatMul, RowNorm, Softmax
from ..ir.text import graph_text
from ..ir.verify import verify
from ..options import Options
from ..schedules.backend import backend_of
from ..schedules.choice import convolution_templates, layers_of
from ..target import CpuTarget, Device
from .absorb import absorptions
from .attention import attention
from .calls import Call, kernel_calls
from .chains import with_expansions
from .checks import with_index_checks
from .expand import expansions
from .fuse import fuse_epilogues, fuse_generic, fuse_prologues, fuse_scalars
from .layout import Place, place_tensors
from .moves import MOVES
from .pools import with_pools
from .precision import stored_as, with_precision
from .products import matmul
from .rewriter import Rule, rewritten
from .rows import row_norm, softmax
from .rules import RULES, fewer_views
from .skips import fuse_skips


def simplified(graph: Graph, options: Options) -> Graph:
    """What every target starts from, and what an accelerator takes its share of."""
    return checked(with_index_checks(rewritten(checked(graph, "0-import", options), RULES)), "1-simplify", options)


def as_calls(graph: Graph, target: Device, options: Options) -> tuple[Graph, dict[Tensor, Place], list[Call]]:
    layers, convolutions = layers_of(target), convolution_templates(target)
    # Beside dot products, reading whole masks from the third cache would add a third to attention's time.
    lists_rows = isinstance(target, CpuTarget) and bool(target.bfloat16_dot)
    attending = partial(attention, lists_rows=lists_rows)
    rules: dict[type, Rule] = {Attention: attending, RowNorm: row_norm, Softmax: softmax}
    detections = [rule for layer, rule in rules.items() if layer in layers]
    graph = checked(
        rewritten(graph, [fewer_views, *MOVES, *detections, *absorptions(convolutions)]), "3-detect", options
    )
    later = [matmul] if MatMul in layers else []  # attention has had its pick of the products by then
    graph = checked(rewritten(graph, [*later, *expansions(layers)]), "3-expand", options)
    arrangement = options.arrangement or Arrangement()
    graph = checked(fuse_epilogues(graph), "4-fuse-epilogues", options)
    graph = checked(fuse_scalars(graph), "5-fuse-scalars", options)
    if any(template.prepares_cheaply for template in convolutions):
        graph = checked(fuse_skips(graph, arrangement.prologues), "5-fuse-skips", options)
    graph = checked(fuse_prologues(graph, arrangement.prologues), "6-fuse-prologues", options)
    narrow: set[Tensor] = set()
    if options.precision in backend_of(target).faster_halves(target):
        graph, narrow = with_precision(graph, options.precision)
    graph = checked(stored_as(fuse_generic(graph), narrow, options.precision), "7-fuse-generic", options)
    graph, places = place_tensors(graph, target, arrangement.planar)
    calls = kernel_calls(checked(graph, "8-layout", options), places, target, arrangement.statistics)
    outputs = {places[tensor].pointer.buffer for tensor in graph.outputs.values()}
    if any(template.pools for template in convolutions):
        calls = with_pools(calls, outputs, target, options.algorithm)
    if any(template.expands for template in convolutions):
        calls = with_expansions(calls, outputs, target, arrangement.expansions)
    return graph, places, calls


def checked(graph: Graph, stage: str, options: Options) -> Graph:
    options.write_dump(f"graph-{stage}.txt", lambda: graph_text(graph))
    verify(graph, stage)
    return graph
