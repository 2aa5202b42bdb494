"""Tensor expressions whose axes have names, so that a formula mentions only the indices that it changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import te, tirx

from ..ir.sizes import Size, bounds, smaller
from .open_sizes import expression_of

Expr = Any
Axes = Mapping[str, int]

VOXEL = ("d", "h", "w")
TAPS = ("tap_d", "tap_h", "tap_w")


def _marker(name: str, effect: Any) -> str:
    for key, value in {"TVectorizable": True, "TCallEffectKind": effect.value, "TScriptPrinterName": name}.items():
        tvm.ir.register_op_attr(f"tirx.{name}", key, value)
    return f"tirx.{name}"


# `guarded(condition, load)`: the load where the condition holds and 0 elsewhere, lane by lane. TVM's own
# `if_then_else` would turn a vector loop into a scalar one. Each backend lowers this in its own way.
GUARDED = _marker("voxc_guarded", tirx.CallEffectKind.Pure)
# The value of a `Let`. It looks like a load, which TVM's simplifier leaves where it is.
NAMED = _marker("voxc_named", tirx.CallEffectKind.ReadState)
# `usually(condition, a, b)`: a select on open sizes alone. A task tests it once, and `b` has slow code of its own.
USUALLY = _marker("voxc_usually", tirx.CallEffectKind.Pure)
# A sum of products that may be spoilt by a NaN or an infinity which is none of its own terms: see `codegen/alarms.py`.
WATCHED = _marker("voxc_watched", tirx.CallEffectKind.Pure)
# `quotient(a, size)` and `remainder(a, size)` for an open size, hidden from TVM's analyser, which may fail on them.
QUOTIENT, REMAINDER = (_marker(name, tirx.CallEffectKind.Pure) for name in ("voxc_quotient", "voxc_remainder"))
# The bits of a float32 as a bfloat16, and the functions of `dots.py`: see `codegen/bfloat16.py`.
ROUNDED, PAIR, DOT = (_marker(f"voxc_{name}", tirx.CallEffectKind.Pure) for name in ("rounded", "pair", "dot"))
ZIPPED, UNZIPPED = (_marker(f"voxc_{name}", tirx.CallEffectKind.Pure) for name in ("zipped", "unzipped"))
# `streamed(value, place, count)` is stored, and `copied(load, place)` reads it back: see `codegen/streams.py`.
STREAMED, COPIED = (_marker(f"voxc_{name}", tirx.CallEffectKind.Pure) for name in ("streamed", "copied"))

ALWAYS = tirx.const(True, "bool")


class Index(dict[str, Expr]):
    """A point of a stage: `at.row` is its index on the axis "row"."""

    def __getattr__(self, axis: str) -> Expr:
        return self[axis]

    def on(self, axes: Sequence[str]) -> list[Expr]:
        return [self[axis] for axis in axes]

    def but(self, **changes: Expr) -> "Index":
        return Index(self, **changes)


Element = Callable[[Index], Expr]  # the formula of one element


@dataclass(frozen=True, eq=False)
class Stage:
    """Its axes are in the order of storage. A schedule is free to loop over them in another."""

    name: str
    axes: Axes
    tensor: Any
    reduced: Axes = field(default_factory=dict)

    def __call__(self, at: Mapping[str, Expr], **changes: Expr) -> Expr:
        merged = {**at, **changes}
        return self.tensor[tuple(index(merged[axis]) for axis in self.axes)].asobject()


def index(value: Expr) -> Expr:
    """Indices have 64 bits, since a tensor may have more than 2^31 elements."""
    if isinstance(value, Size):
        return expression_of(value)
    return tirx.const(value, "int64") if isinstance(value, int) else value


def placeholder(name: str, axes: Axes, dtype: str) -> Stage:
    return Stage(name, axes, te.placeholder([index(size) for size in axes.values()], dtype, name))


def compute(name: str, axes: Axes, formula: Callable[[Index], Expr]) -> Stage:
    shape = [index(size) for size in axes.values()]
    tensor = te.compute(shape, lambda *at: formula(Index(zip(axes, at))), name=name, varargs_names=list(axes))
    return Stage(name, axes, tensor)


def reduce(name: str, axes: Axes, over: Axes, term: Callable[[Index], Expr], reducer: Any = te.sum) -> Stage:
    loops = {axis: te.reduce_axis((index(0), index(size)), axis) for axis, size in over.items()}
    variables = {axis: loop.var for axis, loop in loops.items()}
    if not over:
        return compute(name, axes, term)
    stage = compute(name, axes, lambda at: reducer(term(at.but(**variables)), axis=list(loops.values())))
    return Stage(name, axes, stage.tensor, over)


def unravel(flat: Expr, sizes: Sequence[int]) -> list[Expr]:
    """Row-major indices. The first is not wrapped, so it shows when `flat` is past the end."""
    indices = []
    for size in reversed(sizes[1:]):
        indices.append(flat % size)
        flat = flat // size
    return [flat, *reversed(indices)]


def at_most(value: Expr, limit: int) -> Expr:
    return smaller(value, limit) if isinstance(value, int | Size) else tirx.min(value, index(limit))


def within(indices: Sequence[Expr], sizes: Sequence[int]) -> Expr:
    return tirx.all(*(tirx.all(index(at) >= 0, index(at) < size) for at, size in zip(indices, sizes, strict=True)))


def extended(at: Expr, size: int, mode: str) -> Expr:
    """The element that a position stands for under ONNX's padding, if it is less than `size` outside. Else any one."""
    last = index(size - 1)
    if mode == "reflect":
        at = tirx.min(tirx.max(at, -at), 2 * last - at)
    elif mode == "wrap":
        at = at + index(size) * (
            tirx.min(tirx.max(-at, index(0)), index(1)) - tirx.min(tirx.max(at - last, index(0)), index(1))
        )
    return tirx.max(tirx.min(at, last), index(0))


def choose(which: Expr, options: Sequence[Expr]) -> Expr:
    """`options[which]`. The selects vanish once the loop over `which` is unrolled."""
    result = options[-1]
    for number in reversed(range(len(options) - 1)):
        result = tirx.Select(tirx.EQ(which, index(number)), options[number], result)
    return result


def guarded(condition: Expr, load: Expr) -> Expr:
    return tirx.call_intrin(str(load.ty.dtype), GUARDED, condition, load)


def watched(value: Expr) -> Expr:
    return tirx.call_intrin(str(value.ty.dtype), WATCHED, value)


def usually(least: int, size: int, value: Expr, otherwise: Expr) -> Expr:
    """`value`, where the size is at least `least`."""
    if bounds(size)[0] >= least:
        return value
    return tirx.call_intrin("int64", USUALLY, index(size) >= least, index(value), index(otherwise))


def opaque(condition: Expr) -> Expr:
    """Hidden from TVM, which would else shrink the buffers behind it to an open size."""
    return tirx.call_llvm_pure_intrin("bool", "llvm.expect", condition, ALWAYS)


def unbounded(value: Expr) -> Expr:
    """An index hidden likewise, so that a stage which is read through it is computed whole, at a fixed extent."""
    return tirx.call_llvm_pure_intrin("int64", "llvm.expect", value, index(0))


def ravel(at: Mapping[str, Expr], axes: Axes) -> Expr:
    """The row-major offset of a point. An axis that `at` leaves out counts as 0."""
    flat: Expr = 0
    for axis, size in axes.items():
        flat = flat * size + at.get(axis, 0)
    return flat
