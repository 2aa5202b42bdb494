"""A kernel's arguments as tensor expressions: reading with the prologue, and finishing with the epilogue."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from tvm import tirx

from ..ir.kernel import Applied, Kernel, arithmetic_dtype
from ..ir.operators import Convolution
from ..ir.view import View
from .functions import dtype_of, is_float, let, like, maximum, narrow, storage_dtype, widen
from .scalars import evaluate
from .stages import Element, Expr, Stage, extended, guarded, index, placeholder, within

Position = Sequence[Expr]  # (n, c, d, h, w)


class Array:
    """Memory behind a view."""

    def __init__(self, name: str, view: View) -> None:
        self.view = view
        self.stage = placeholder(name, {"element": view.span or 1}, storage_dtype(view.dtype))

    def load(self, position: Position) -> Expr:
        return self.stage({"element": self.view.offset(position)})

    def __getitem__(self, position: Position) -> Expr:
        return widen(self.load(position), self.view.dtype)


class Operands:
    def __init__(self, kernel: Kernel, arrays: Mapping[str, Array] | None = None) -> None:
        self.kernel = kernel
        self.dtype = arithmetic_dtype(kernel.dtype)
        self.arrays = arrays or {name: Array(name, view) for name, view in kernel.signature.reads.items()}
        self.source, self.gradient = self.arrays.get("source"), self.arrays.get("gradient")

    def parameters(self, **made: Stage | None) -> list[Stage]:
        """In the order of the kernel's signature. `made` has the packed weights, and all that the kernel writes."""
        reads, writes = self.kernel.signature
        return [made.get(name) or self.arrays[name].stage for name in (*reads, *writes)]

    def by_channel(self, name: str) -> Element:
        return lambda at: self.arrays[name][(at.channel,)]

    def constant(self, number: float) -> Expr:
        return tirx.const(number, self.dtype)

    def read(self, position: Position) -> Expr:
        return self.prepare(self.source[position], position) if self.source else self.constant(0)

    def read_padded(self, position: Position, fill: float = 0, *, lanes_differ: bool = False) -> Expr:
        """`fill` outside the volume. `lanes_differ` says that some lanes of a vector may be inside and some not."""
        assert self.source
        if isinstance(layer := self.kernel.operator, Convolution) and layer.padding_mode != "zeros":
            return self._read_extended(layer, position, lanes_differ)
        voxel, volume = position[2:], self.source.view.shape[2:]
        inside = tirx.all(*(tirx.all(index(at) >= 0, index(at) < size) for at, size in zip(voxel, volume)))
        if not lanes_differ:
            return tirx.if_then_else(inside, self.read(position), self.constant(fill))
        value = widen(guarded(inside, self.source.load(position)), self.source.view.dtype)
        if self.kernel.prologue or fill:
            # Loaded outside the select: inside it, the simplifier would take the guard for granted.
            return let(value, lambda value: tirx.Select(inside, self.prepare(value, position), self.constant(fill)))
        return value

    def _read_extended(self, layer: Convolution, position: Position, lanes_differ: bool) -> Expr:
        """Lanes along the width stay one load, and those in the padding are then filled in one by one."""
        assert self.source
        source, (*outer, w), width = self.source, position, layer.volume[2]
        row = [
            *outer[:2],
            *(extended(index(at), size, layer.padding_mode) for at, size in zip(outer[2:], layer.volume)),
        ]

        def element(at: Expr) -> Expr:
            return source[(*row, extended(index(at), width, layer.padding_mode))]

        if not lanes_differ:
            return self.prepare(element(w), position)
        inside = widen(guarded(within([w], [width]), source.load((*row, w))), source.view.dtype)
        past = [(index(w) >= index(at), at) for at in (width + step for step in range(max(layer.after[2], 1)))]
        ahead = [(index(w) <= index(-1 - step), -1 - step) for step in range(layer.before[2])]

        def filled(value: Expr, margin: Sequence[tuple[Expr, int]]) -> Expr:
            if not margin:
                return let(value, lambda value: self.prepare(value, position))
            (is_there, at), *rest = margin
            return let(value, lambda old: let(element(at), lambda new: filled(tirx.Select(is_there, new, old), rest)))

        return filled(inside, [*past, *ahead])

    def finish(self, value: Expr, position: Position) -> Expr:
        return narrow(self._through_epilogue(value, position), self.kernel.dtype)

    def finish_window(self, value: Callable[[Sequence[int]], Expr], first: Position) -> Expr:
        """The largest in a window of the kernel's pool. `value` takes a step from its first voxel along each axis."""
        pool, volume = self.kernel.pool, self.kernel.finished_volume
        assert pool
        may_overhang = [size != count * taps for size, count, taps in zip(volume, pool.out_volume, pool.kernel)]

        def member(steps: Sequence[int]) -> Expr:
            voxel = [at + step for at, step in zip(first[2:], steps)]
            finished = self._through_epilogue(value(steps), (*first[:2], *voxel))
            ends = [index(at) < size for at, size, step, may in zip(voxel, volume, steps, may_overhang) if step and may]
            return tirx.if_then_else(tirx.all(*ends), finished, self.constant(-math.inf)) if ends else finished

        members = map(member, itertools.product(*map(range, pool.kernel)))
        return narrow(functools.reduce(maximum, members), self.kernel.dtype)

    def _through_epilogue(self, value: Expr, position: Position) -> Expr:
        inputs = [value, *self._operands("epilogue", self.kernel.epilogue, position)]
        return evaluate(self.kernel.epilogue.expression, inputs, self.kernel.dtype)

    def prepare(self, value: Expr, position: Position) -> Expr:
        inputs = [value, *self._operands("prologue", self.kernel.prologue, position)]
        precision = self.kernel.precision
        value = evaluate(self.kernel.prologue.expression, inputs, precision.operand if precision else None)
        return _unfused(value) if self.kernel.prologue and is_float(value) and self.kernel.is_level else value

    def _operands(self, name: str, applied: Applied, position: Position) -> list[Expr]:
        return [self.arrays[f"{name}{number}"][position] for number in range(len(applied.operands))]


def _unfused(value: Expr) -> Expr:
    """A plain product would be fused into a transform's difference, which then is not 0 for equal values."""
    if isinstance(value, tirx.Let):
        return tirx.Let(value.var, value.value, _unfused(value.body))
    if isinstance(value, tirx.Mul):
        return tirx.call_intrin(dtype_of(value), "tirx.fma", value.a, value.b, like(value, 0))
    return value


def pooled(kernel: Kernel, position: Position) -> Position:
    """The element of the result that a position of the epilogue goes into."""
    if not kernel.pool:
        return position
    return (*position[:2], *(at // taps for at, taps in zip(position[2:], kernel.pool.kernel)))


def destination(kernel: Kernel, voxel: Sequence[Expr], phase: Sequence[Expr] = (0, 0, 0)) -> list[Expr]:
    """Where an output of the kernel's convolution lands in the result."""
    return [axis.start + at * axis.step + own for axis, at, own in zip(kernel.phases, voxel, phase)]
