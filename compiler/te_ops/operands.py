"""A kernel's arguments as tensor expressions: reading with the prologue, and finishing with the epilogue."""

from collections.abc import Sequence

from tvm import tirx

from ..ir.kernel import Applied, Kernel
from ..ir.view import View
from .functions import arithmetic_dtype, elementwise, is_float, let, narrow, storage_dtype, widen
from .stages import Expr, Stage, guarded, index, placeholder

Position = Sequence[Expr]  # (n, c, d, h, w)


class Array:
    """Memory behind a view."""

    def __init__(self, name: str, view: View) -> None:
        self.view = view
        self.stage = placeholder(name, {"element": max(view.span, 1)}, storage_dtype(view.dtype))

    def load(self, position: Position) -> Expr:
        return self.stage({"element": self.view.offset(position)})

    def __getitem__(self, position: Position) -> Expr:
        return widen(self.load(position), self.view.dtype)


class Operands:
    def __init__(self, kernel: Kernel) -> None:
        def arrays(name: str, steps: tuple[Applied, ...]) -> list[Array | None]:
            return [_array(f"{name}{number}", step.operand) for number, step in enumerate(steps)]

        self.kernel = kernel
        self.dtype = arithmetic_dtype(kernel.dtype)
        self.source = _array("source", kernel.source)
        self.gradient = _array("gradient", kernel.gradient)
        self._prologue, self._epilogue = arrays("prologue", kernel.prologue), arrays("epilogue", kernel.epilogue)

    def parameters(self, weights: Stage | None) -> list[Stage]:
        source, *others = (
            array and array.stage for array in (self.source, self.gradient, *self._prologue, *self._epilogue)
        )
        return [stage for stage in (source, weights, *others) if stage]

    def constant(self, number: float) -> Expr:
        return tirx.const(number, self.dtype)

    def read(self, position: Position) -> Expr:
        return self._before(self.source[position], position) if self.source else self.constant(0)

    def read_padded(self, position: Position, fill: float = 0, *, lanes_differ: bool = False) -> Expr:
        """`fill` outside the volume. `lanes_differ` says that some lanes of a vector may be inside and some not."""
        assert self.source
        voxel, volume = position[2:], self.source.view.shape[2:]
        inside = tirx.all(*(tirx.all(index(at) >= 0, index(at) < size) for at, size in zip(voxel, volume)))
        if not lanes_differ:
            return tirx.if_then_else(inside, self.read(position), self.constant(fill))
        value = widen(guarded(inside, self.source.load(position)), self.source.view.dtype)
        if self.kernel.prologue or fill:
            # Loaded outside the select: inside it, the simplifier would take the guard for granted.
            return let(value, lambda value: tirx.Select(inside, self._before(value, position), self.constant(fill)))
        return value

    def finish(self, value: Expr, position: Position) -> Expr:
        return narrow(_apply(self.kernel.epilogue, self._epilogue, value, position), self.kernel.dtype)

    def _before(self, value: Expr, position: Position) -> Expr:
        steps, last = self.kernel.prologue, self._prologue[-1] if self._prologue else None
        if not (last and steps[-1].operator.function == "multiply" and is_float(value) and self.kernel.is_level):
            return _apply(steps, self._prologue, value, position)
        # A plain product would be fused into a transform's difference, which then is not 0 for equal values.
        value = _apply(steps[:-1], self._prologue, value, position)
        return tirx.call_intrin(self.dtype, "tirx.fma", value, last[position], self.constant(0))


def _array(name: str, view: View | None) -> Array | None:
    return Array(name, view) if view else None


def _apply(steps: tuple[Applied, ...], operands: list[Array | None], value: Expr, position: Position) -> Expr:
    for step, operand in zip(steps, operands):
        value = elementwise(step.operator, value, operand[position] if operand else None)
    return value


def weight(weights: Array, kernel: Kernel, filter_: Sequence[Expr], phase: Sequence[Expr], tap: Sequence[Expr]) -> Expr:
    """`filter_` is (group, output channel in the group, input channel in the group)."""
    taps = [axis.first_tap + at * axis.tap_step + own for axis, at, own in zip(kernel.phases, tap, phase)]
    return weights[(*filter_, *taps)]


def destination(kernel: Kernel, voxel: Sequence[Expr], phase: Sequence[Expr] = (0, 0, 0)) -> list[Expr]:
    """Where an output of the kernel's convolution lands in the result."""
    return [axis.start + at * axis.step + own for axis, at, own in zip(kernel.phases, voxel, phase)]
