"""Rewrites by which a convolution reads a padded or an enlarged tensor from the original."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..codegen.affine import affine
from ..ir.formulas import Extend
from ..ir.graph import Node, Tensor
from ..ir.operators import Convolution, Shape, TransposedConvolution, in_3d
from ..ir.sizes import bounds, is_open, typical
from ..ir.transposed import by_phase
from ..schedules.template import Template
from .calls import has_blind_filter
from .meanings import loaded, lookup, only_formula
from .rewriter import Rewriter, Rule

_WIDEST_MARGIN = 4  # where the lanes run along the width, each element of it costs a blend
_WIDE, _MOST_APART, _LARGE = 64, 8, 4e9  # channels, phases and operations


def absorptions(templates: Sequence[type[Template]]) -> list[Rule]:
    """The rules that suit these templates for convolutions."""
    rules: list[Rule] = [extension_into_convolution] * any(template.extends_padding for template in templates)
    if any(template.wants_phases_apart for template in templates):
        return [*rules, functools.partial(enlargement_into_convolution, _pays_apart), phases_apart]
    return [*rules, functools.partial(enlargement_into_convolution, _pays_together)]


def extension_into_convolution(graph: Rewriter, node: Node) -> Tensor | None:
    layer, pad = node.operator, graph.producers.get(node.inputs[0]) if node.inputs else None
    if type(layer) is not Convolution or any(layer.before + layer.after) or not pad:
        return None
    if not isinstance(extension := pad.operator, Extend) or pad.inputs[0].shape[:2] != pad.outputs[0].shape[:2]:
        return None
    (x,), before = pad.inputs, in_3d(extension.before[2:], 0)
    volume = in_3d(x.shape[2:])
    after = tuple(whole - size - first for whole, size, first in zip(layer.volume, volume, before))
    if is_open((before, after)) or max(before + after) > _WIDEST_MARGIN:
        return None
    if extension.mode == "wrap" and any(bounds(size)[0] < max(ends) for size, *ends in zip(volume, before, after)):
        return None
    wider = replace(layer, volume=volume, before=before, after=after, padding_mode=extension.mode)
    return graph.emit(wider, [x, node.inputs[1]], node.outputs[0].shape)


def enlargement_into_convolution(
    pays: Callable[[Convolution, TransposedConvolution], bool], graph: Rewriter, node: Node
) -> Tensor | None:
    """Taps that fall on copies of one voxel have their weights added, which makes it a transposed convolution.

    Its phases round differently, so only the zeros of a border keep a norm from scaling that up on a blank volume.
    """
    if type(layer := node.operator) is not Convolution or {*layer.stride, *layer.dilation, layer.groups} != {1}:
        return None
    (x, weights), enlarging = node.inputs, graph.private(node.inputs[0])
    if weights.data is None or x.dtype not in ("float32", "float64") or not np.isfinite(weights.data).all():
        return None
    is_bordered = any(map(any, layer.border_taps)) and not is_open((layer.before, layer.after))
    if not is_bordered or not (found := _repeated(enlarging)):
        return None
    source, factors = found[0], in_3d(found[1][2:])
    crops = [tuple(taps - 1 - pad for taps, pad in zip(layer.kernel, own)) for own in (layer.before, layer.after)]
    if found[1][:2] != (1, 1) or min(map(min, crops)) < 0 or any(f > taps for f, taps in zip(factors, layer.kernel)):
        return None
    summed = weights.data.reshape(layer.weight_shape).astype(np.float64).swapaxes(0, 1)[..., ::-1, ::-1, ::-1]
    for axis, factor in enumerate(factors, 2):
        margins = (
            [(shift, factor - 1 - shift) if own == axis else (0, 0) for own in range(5)] for shift in range(factor)
        )
        summed = np.sum([np.pad(summed, own) for own in margins], axis=0)
    transposed = TransposedConvolution(
        batch=layer.batch,
        channels=layer.channels,
        filters=layer.filters,
        volume=in_3d(source.shape[2:]),
        kernel=summed.shape[2:],
        stride=factors,
        before=crops[0],
        after=crops[1],
    )
    if not pays(layer, transposed) or has_blind_filter(layer, weights):
        return None
    shape = (*summed.shape[:2], *summed.shape[7 - len(x.shape) :])
    return graph.emit(transposed, [source, Tensor.constant(summed.reshape(shape), x.dtype)], node.outputs[0].shape)


def phases_apart(graph: Rewriter, node: Node) -> Tensor | None:
    if not isinstance(layer := node.operator, TransposedConvolution) or layer.apart or not _is_faster_apart(layer):
        return None
    return graph.emit(replace(layer, apart=True), node.inputs, node.outputs[0].shape)


def _pays_apart(layer: Convolution, transposed: TransposedConvolution) -> bool:
    return _is_faster_apart(transposed)


def _pays_together(layer: Convolution, transposed: TransposedConvolution) -> bool:
    """Phases that share a kernel compute one more voxel on each axis, which can cost a small volume the gain."""
    flops = sum(part.flops * math.prod(axis.count for axis in phases) for part, phases in by_phase(transposed))
    return typical(flops) < typical(layer.flops)


def _is_faster_apart(layer: TransposedConvolution) -> bool:
    """Phases that share a kernel have more weights than its cache holds, and an extra tile on each axis.

    A kernel for each takes seconds to compile, which only a large layer repays.
    """
    overlaps = all(taps >= 2 * stride or stride == 1 for taps, stride in zip(layer.kernel, layer.stride))
    is_wide = min(layer.group_channels, layer.group_filters) >= _WIDE
    return overlaps and is_wide and math.prod(layer.stride) <= _MOST_APART and typical(layer.flops) >= _LARGE


def _repeated(node: Node | None) -> tuple[Tensor, Shape] | None:
    """The input, and how many times the output has each element of it along each axis."""
    formula = node and only_formula(node)
    if not node or not formula or formula.reducer or not (x := loaded(node, formula.value)):
        return None
    shape = node.outputs[0].shape
    if len(shape) != len(x.shape) or is_open(factors := tuple(whole // size for whole, size in zip(shape, x.shape))):
        return None
    for at, own, size, whole, factor in zip(formula.value.indices, formula.indices, x.shape, shape, factors):
        if size * factor != whole:
            return None
        if table := lookup(node, at):
            if is_open(whole) or not np.array_equal(table[0], np.arange(whole) // factor) or not own.same_as(table[1]):
                return None
        elif size != 1 and affine(at, {}) != affine(own, {}) // factor:
            return None
    return (x, factors) if max(factors) > 1 else None
