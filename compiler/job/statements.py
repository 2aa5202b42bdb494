"""What the job's kernels are written with. Every size and stride is an argument, so one build serves any scan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from ..ir.kernel import item_bytes
from ..schedules.loops import Statement, registers
from ..te_ops.stages import Expr, index

_ANY_LENGTH = 1 << 48


class Memory:
    """Elements at any offset from an address. With `strides`, it is a box whose voxels each start a run of them."""

    def __init__(self, buffer: Any, strides: Sequence[Expr] = ()) -> None:
        self.buffer, self.strides = buffer, strides

    def __getitem__(self, offset: Expr) -> Expr:
        return tirx.BufferLoad(self.buffer, [index(offset)])

    def offset(self, at: Expr) -> Expr:
        """An element of a table of indices."""
        return self[at].astype("int64")

    def at(self, *position: Expr) -> Expr:
        return sum((step * stride for step, stride in zip(position, self.strides)), index(0))

    def vector(self, offset: Expr, width: int) -> Expr:
        return tirx.BufferLoad(self.buffer, [tirx.Ramp(index(offset), index(1), width)])

    def put(self, offset: Expr, value: Expr) -> Statement:
        width = tvm.DataType(str(value.ty.dtype)).lanes
        return tirx.BufferStore(
            self.buffer, value, [tirx.Ramp(index(offset), index(1), width) if width > 1 else index(offset)]
        )


class Arguments:
    """A kernel's arguments, in the order in which it asks for them. The caller gives a 64-bit word for each."""

    def __init__(self) -> None:
        self.variables: list[Any] = []
        self.declarations: list[Statement] = []

    def integers(self, count: int) -> list[Expr]:
        for _ in range(count):
            self.variables.append(tirx.Var(f"word{len(self.variables)}", "int64"))
        return self.variables[len(self.variables) - count :]

    def integer(self) -> Expr:
        return self.integers(1)[0]

    def real(self) -> Expr:
        """A float32, as its bits."""
        return tirx.reinterpret("float32", self.integer().astype("uint32"))

    def memory(self, name: str, dtype: str = "float32", axes: int = 0) -> Memory:
        """An address, and then the strides of its axes, in elements."""
        buffer = tirx.decl_buffer([index(_ANY_LENGTH)], dtype, name, data_alignment=item_bytes(dtype))
        self.variables.append(pointer := tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(dtype))))
        self.declarations.append(tirx.DeclBuffer(buffer, data=pointer))
        return Memory(buffer, self.integers(axes))


@dataclass(frozen=True)
class Work:
    """The body is done at each point of a grid, in any order. Each extent is one of the arguments."""

    extents: Sequence[Expr]
    body: Callable[..., Statement]


def steps(*statements: Statement) -> Statement:
    return tirx.stmt_seq(*statements)


def named(values: Sequence[Expr], body: Callable[..., Statement]) -> Statement:
    """Computes each value once."""
    names = [tirx.Var("value", str(value.ty.dtype)) for value in values]
    return steps(*map(tirx.Bind, names, values), body(*names))


def local(width: int, dtype: str, body: Callable[[Memory], Statement]) -> Statement:
    buffer = registers(width, dtype)
    return steps(tirx.AllocBuffer(buffer), body(Memory(buffer)))


def either(condition: Expr, then: Statement, otherwise: Statement) -> Statement:
    return tirx.IfThenElse(condition, then, otherwise)


def pieces(extent: Expr, length: int) -> Expr:
    return tirx.Div(extent + (length - 1), index(length))


def real(number: float) -> Expr:
    return tirx.const(number, "float32")


def whole(number: int) -> Expr:
    return tirx.const(number, "int32")
