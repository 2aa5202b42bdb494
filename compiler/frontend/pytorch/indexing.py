"""Translations of the operators of PyTorch that make tensors, or move their elements."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ir.sizes import Size, Undecided, is_open, larger, smaller
from ..sizes.translations import positions
from .writer import Untranslatable, Value, Writer, translates

_END = 2**63 - 1  # of any axis
OUT_OF_RANGE = 2**62  # an index that fails the call on any axis, even with an offset added
_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_SCATTERS = {"sum": "add", "mean": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _filled(g: Writer, fill: Any) -> Value:
    return g.Expand(g.of_type(fill, g.result.dtype), g.shape)


# The result's shape and dtype are known, and say all that these arguments do.
translates("full full_like")(lambda g, _, fill_value, dtype: _filled(g, fill_value))
translates("scalar_tensor")(lambda g, number, dtype: g.of_type(number, g.result.dtype))
translates("empty empty_like empty_strided")(lambda g, _, stride=None, dtype=None: _filled(g, 0))
translates("empty_permuted")(lambda g, _, physical_layout, dtype: _filled(g, 0))
translates("clone alias detach lift_fresh_copy resolve_conj resolve_neg")(lambda g, x: x)
translates("_to_copy prims.convert_element_type")(lambda g, x, dtype: x)
translates("view _unsafe_view")(lambda g, x, size: x.reshape(g.shape))
translates("unsqueeze")(lambda g, x, dim: x.reshape(g.shape))
translates("expand")(lambda g, x, size: x if x.shape == g.shape else g.Expand(x, g.shape))
translates("copy")(lambda g, x, src: src if src.shape == g.shape else g.Expand(src, g.shape))
translates("permute")(lambda g, x, dims: x.permute([axis % x.rank for axis in dims]))
translates("repeat")(lambda g, x, repeats: g.Tile(x.reshape([1] * (len(repeats) - x.rank) + x.shape), repeats))
translates("_neg_view")(lambda g, x: -x)


@translates("squeeze")
def squeeze(g: Writer, x: Value, dim: Any = None) -> Value:
    """The trace keeps an open axis, which PyTorch would drop where it is 1."""
    axes = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    for size in (x.shape[axis] for axis in axes if x.rank):
        if isinstance(size, Size):
            g.symbols.require(size - 1, "positive", f"a squeeze drops the axis of size {size} only where that is 1")
    return x.reshape(g.shape)


@translates("prims.broadcast_in_dim")
def broadcast(g: Writer, x: Value, shape: list[int], broadcast_dimensions: list[int]) -> Value:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return g.Expand(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _part(g: Writer, x: Value, axis: int, start: int, end: int, step: int = 1) -> Value:
    return g.Slice(x, [start], [end], [axis], [step])


@translates("slice")
def slice_(g: Writer, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    if is_open((x.shape[dim], start, end)):
        return x if x.shape == g.shape else _part(g, x, dim, start or 0, _END if end is None else end, step)
    kept = range(x.shape[dim])[start:end:step]
    return x if len(kept) == x.shape[dim] else _part(g, x, dim, kept.start, kept.stop, step)


@translates("select")
def select(g: Writer, x: Value, dim: int, index: int | Value) -> Value:
    if isinstance(index, Value):
        return g.Gather(x, index.to(torch.int64), axis=dim)
    index += x.shape[dim] * g.symbols.is_negative(index)
    g.symbols.require(smaller(index + 1, x.shape[dim] - index), "positive", f"the model picks the position {index}")
    return _part(g, x, dim, index, index + 1).reshape(g.shape)


@translates("split_with_sizes")
def split(g: Writer, x: Value, split_sizes: list[int], dim: int) -> list[Value]:
    return [_part(g, x, dim, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(split_sizes)])]


@translates("cat", "promoted")
def concatenate(g: Writer, tensors: list[Value], dim: int) -> Value:
    return g.Concat(*(part for part in tensors if not part.is_empty), axis=dim)


@translates("flip")
def flip(g: Writer, x: Value, dims: list[int]) -> Value:
    if not x.rank or not dims:
        return x
    return g.Slice(x, [-1] * len(dims), [-x.shape[axis] - 1 for axis in dims], dims, [-1] * len(dims))


@translates("roll")
def roll(g: Writer, x: Value, shifts: list[int], dims: list[int]) -> Value:
    sizes, x = (x.shape, x) if dims else ([math.prod(x.shape)], x.reshape([-1]))
    for shift, axis in zip(shifts, dims or [0], strict=True):
        if is_open((shift, sizes[axis])):  # either part may be empty
            x = g.Gather(x, g.Mod(positions(g, sizes[axis]) - shift, sizes[axis]), axis=axis)
        elif cut := -shift % sizes[axis]:
            x = g.Concat(_part(g, x, axis, cut, sizes[axis]), _part(g, x, axis, 0, cut), axis=axis)
    return x if dims else x.reshape(g.shape)


@translates("slice_scatter", "promoted")
def slice_scatter(g: Writer, x: Value, src: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    size = x.shape[dim]
    if is_open((size, start, end)):
        return _open_slice_scatter(g, x, src, dim % x.rank, start or 0, step)
    written = range(size)[start:end:step]
    if not written:
        return x
    if step == 1:
        return g.Concat(_part(g, x, dim, 0, written.start), src, _part(g, x, dim, written.stop, size), axis=dim)
    places = [size + written.index(at) if at in written else at for at in range(size)]
    return g.Gather(g.Concat(x, src, axis=dim), places, axis=dim)


def _open_slice_scatter(g: Writer, x: Value, src: Value, axis: int, start: int, step: int) -> Value:
    """Not as a concatenation, since what lies before or after the slice may be empty."""
    size, count = x.shape[axis], src.shape[axis]
    if src.is_empty or size == count:
        return x if src.is_empty else src
    past = positions(g, size) - (larger(start + size, 0) if g.symbols.is_negative(start) else start)
    is_written = ~(past < 0) & (past < count * step) & g.Equal(g.Mod(past, step), 0)
    spread = g.Gather(src, g.Min(g.Max(past, 0) / step, count - 1), axis=axis)
    return g.Where(is_written.reshape([size, *[1] * (x.rank - axis - 1)]), spread, x)


def _numbered(x: Value) -> Tensor:
    return torch.arange(math.prod(x.shape), device="cpu").reshape(x.shape)


def _written(g: Writer, x: Value, places: Any, values: Value, reduction: str = "none") -> Value:
    """`places` are in x when it is flat."""
    return g.ScatterElements(x.reshape([-1]), places, values.reshape([-1]), reduction=reduction).reshape(x.shape)


def _stored_at(x: Value, size: list[int], stride: list[int], offset: int | None) -> Tensor:
    """Which of x's elements these strides reach in its memory."""
    own = x.example
    if not all(isinstance(each, int) for each in (*own.shape, *own.stride(), own.storage_offset(), *size, *stride)):
        raise Undecided
    start = 0 if offset is None else offset - own.storage_offset()
    spans = [sum((n - 1) * step for n, step in zip(*each)) for each in ((x.shape, own.stride()), (size, stride))]
    memory = torch.full([max(spans[0], start + spans[1]) + 1], -1, device="cpu")
    memory[torch.arange(len(memory), device="cpu").as_strided(x.shape, own.stride())] = _numbered(x)
    if start < 0 or (places := memory.as_strided(size, stride, start)).min() < 0:
        raise Untranslatable("reads memory outside its tensor; take it from the whole tensor, not from a slice")
    return places


@translates("as_strided")
def as_strided(g: Writer, x: Value, size: list[int], stride: list[int], storage_offset: int | None) -> Value:
    places = _stored_at(x, size, stride, storage_offset)
    return x if places.equal(_numbered(x)) else g.Gather(x.reshape([-1]), places)


@translates("as_strided_scatter", "promoted")
def strided_scatter(g: Writer, x: Value, src: Value, size: Any, stride: Any, storage_offset: int | None) -> Value:
    return _written(g, x, _stored_at(x, size, stride, storage_offset).flatten(), src)


@translates("diagonal")
def diagonal(g: Writer, x: Value, offset: int, dim1: int, dim2: int) -> Value:
    return g.Gather(x.reshape([-1]), _numbered(x).diagonal(offset, dim1, dim2))


@translates("diagonal_scatter", "promoted")
def diagonal_scatter(g: Writer, x: Value, src: Value, offset: int, dim1: int, dim2: int) -> Value:
    places = _numbered(x).diagonal(offset, dim1, dim2).flatten()
    return _written(g, x, places, src) if len(places) else x


@translates("unfold")
def unfold(g: Writer, x: Value, dimension: int, size: int, step: int) -> Value:
    if not x.rank:
        return x.reshape(g.shape)
    axis = dimension % x.rank
    windows = g.Gather(x, torch.arange(x.shape[axis], device="cpu").unfold(0, size, step), axis=axis)
    return windows.permute([*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


@translates("pad constant_pad_nd")
def padded(g: Writer, x: Value, pad: list[int], mode: str = "constant", value: Any = None) -> Value:
    pairs = [(0, 0)] * (x.rank - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    before, after = ([pair[side] for pair in pairs] for side in (0, 1))
    fill = [g.of_type(value or 0, x.dtype)] * (mode == "constant")
    if mode == "circular" or all(larger(size, 0) == size for size in pad):
        return g.Pad(x, before + after, *fill, mode=_PADDINGS[mode]) if any(pad) else x
    # PyTorch reflects what it is about to crop too.
    grown = g.Pad(x, [larger(0, size) for size in before + after], *fill, mode=_PADDINGS[mode])
    starts = [larger(0, -size) for size in before]
    return g.Slice(grown, starts, [start + size for start, size in zip(starts, g.shape)])


def _padded_by(mode: str, g: Writer, x: Value, padding: list[int]) -> Value:
    return padded(g, x, padding, mode)


for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    translates(f"{_name}_pad1d {_name}_pad2d {_name}_pad3d")(functools.partial(_padded_by, _mode))


def _from_start(g: Writer, index: Value) -> Value:
    """For an operator that refuses a negative index, which ONNX would count from the end."""
    index = index.to(torch.int64)
    return Value(g, g.Where(index < 0, OUT_OF_RANGE, index).name, torch.int64, index.example)


@translates("index_select")
def index_select(g: Writer, x: Value, dim: int, index: Value) -> Value:
    return g.Gather(x, _from_start(g, index).reshape([math.prod(index.shape)]), axis=dim) if x.rank else x


@translates("embedding")
def embedding(
    g: Writer, weight: Value, indices: Value, padding_idx: Any, scale_grad_by_freq: Any, sparse: Any
) -> Value:
    """The last three concern only gradients."""
    return g.Gather(weight, _from_start(g, indices))


@translates("gather")
def gather(g: Writer, x: Value, dim: int, index: Value) -> Value:
    x, index = (value.reshape(value.shape or [1]) for value in (x, _from_start(g, index)))
    return g.GatherElements(x, index, axis=dim).reshape(g.shape)


def _unmasked(g: Writer, index: Value | None) -> Sequence[Value | None]:
    """A mask, as the places that it picks along each of its axes."""
    if index is None or index.dtype not in (torch.bool, torch.uint8):
        return [index]
    if index.name not in g.constants:
        raise Untranslatable("has a mask, so its shape depends on the data; use torch.where")
    return [g.constant(places) for places in g.constants[index.name].nonzero().T]


def _indexed(g: Writer, x: Value, indices: Sequence[Value | None]) -> tuple[Value, Value, list[int], list[int]]:
    """x with its indexed axes first and as one; the places along that axis; the order of x's axes there; and the order
    that PyTorch gives to the axes of what is picked."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes, others = list(given), [axis for axis in range(x.rank) if axis not in given]
    places, is_outside = g.constant(0), g.constant(False, torch.bool)
    for axis, index in given.items():
        index, size = index.to(torch.int64), x.shape[axis]
        index = g.Where(index < 0, index + size, index)
        places, is_outside = places * size + index, is_outside | (index < 0) | (index > size - 1)
    places = g.Where(is_outside, OUT_OF_RANGE, places)
    rank = max(index.rank for index in given.values())
    lead = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # neighbours stay where they are
    order = [*range(rank, rank + lead), *range(rank), *range(rank + lead, rank + len(others))]
    return x.permute(axes + others).reshape([-1, *(x.shape[axis] for axis in others)]), places, axes + others, order


@translates("index _unsafe_index")
def index(g: Writer, x: Value, indices: list[Value | None]) -> Value:
    indices = [part for each in indices for part in _unmasked(g, each)]
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    if len(given) == 1:
        return g.Gather(x, given[0][1], axis=given[0][0])
    rows, places, _, order = _indexed(g, x, indices)
    return g.Gather(rows, places).permute(order)


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@translates("index_put _unsafe_index_put")
def index_put(g: Writer, x: Value, indices: list[Value | None], values: Value, accumulate: bool) -> Value:
    values = values.to(x.dtype)
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    axis, mask = given[0]
    if len(given) == 1 and mask.dtype == torch.bool:
        rest = x.rank - axis - mask.rank
        if math.prod(values.shape[: max(0, values.rank - rest)]) == 1:  # the same for every place
            values = values.reshape(values.shape[max(0, values.rank - rest) :])
            return g.Where(mask.reshape(mask.shape + [1] * rest), x + values if accumulate else values, x)
    indices = [part for each in indices for part in _unmasked(g, each)]
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    rows, places, axes, order = _indexed(g, x, indices)
    picked = g.symbols.shape(torch.broadcast_shapes(*(each.example.shape for _, each in given)))  # type: ignore[no-untyped-call]
    if not math.prod(picked):
        return x
    sizes = picked + [x.shape[axis] for axis in axes[len(given) :]]
    values = g.Expand(values.reshape(values.shape[max(0, values.rank - len(sizes)) :]), [sizes[at] for at in order])
    values = values.permute(_inverse(order)).reshape([-1, *sizes[len(picked) :]])
    rows = g.ScatterND(rows, places.reshape([-1, 1]), values, reduction="add" if accumulate else "none")
    return rows.reshape([x.shape[axis] for axis in axes]).permute(_inverse(axes))


@translates("scatter scatter_reduce")
def scatter(
    g: Writer,
    x: Value,
    dim: int,
    index: Value,
    src: Any = None,
    value: Any = None,
    reduce: str = "",
    include_self: bool = True,
) -> Value:
    if index.is_empty:
        return x
    own, shape = x.shape or [1], index.shape or [1]
    x, index = x.reshape(own), _from_start(g, index).reshape(shape)

    def into(target: Value, update: Any, reduction: str) -> Value:
        update = g.Expand(g.of_type(update, target.dtype), shape)
        return g.ScatterElements(target, index, update, axis=dim, reduction=reduction)

    update = value if src is None else g.Slice(src.reshape(src.shape or [1]), [0] * len(shape), shape)
    if not include_self:  # one of the updates stands in for x where that changes no extreme
        x = into(x, {"add": 0, "mul": 1}.get(_SCATTERS[reduce], update), "none")
    result = into(x, update, _SCATTERS.get(reduce, "none"))
    if reduce == "mean":
        count = g.Max(into(g.Expand(g.constant(int(include_self), x.dtype), own), 1, "add"), 1)
        result = (result if x.dtype.is_floating_point else result - g.Mod(result, count)) / count
    return result.reshape(g.shape)


translates("scatter_add")(lambda g, x, dim, index, src: scatter(g, x, dim, index, src, reduce="add"))
