"""A kernel's tensors in global memory, read and written in runs of neighbouring channels."""

import copy
from collections.abc import Sequence
from typing import Any

from tvm import tirx

from ....codegen.cuda import VECTOR_BYTES
from ....ir.kernel import Applied, arithmetic_dtype, item_bytes
from ....ir.layers import Templated
from ....ir.precision import HALVES
from ....ir.sizes import bounds, common_divisor, is_open
from ....ir.view import View
from ....te_ops.functions import narrow, storage_dtype, widen
from ....te_ops.stages import Expr
from ...packing import PackedFormat
from .atom import packed, unpacked
from .statements import Code, Condition, Memory, as_float, as_word, integer

Position = Sequence[Expr]
WORD_BYTES = 4


def run_length(view: View, multiple: int, axis: int = 1) -> int:
    """How many neighbours along an axis one access can take, where runs start at multiples of `multiple`.

    The layout pass aligns the start of a view.
    """
    if view.strides[axis] != 1:
        return 1
    others = (
        step
        for other, (size, step) in enumerate(zip(view.shape, view.strides))
        if other != axis % len(view.shape) and size not in (0, 1)
    )
    return common_divisor(VECTOR_BYTES // item_bytes(view.dtype), multiple, *others)


class Tensor:
    def __init__(self, code: Code, name: str, view: View, memory: Memory | None = None) -> None:
        self._code, self.view = code, view
        self.memory = memory or Memory(code, name, [view.span], storage_dtype(view.dtype))
        self._start: Expr = 0

    def seen_from(self, origin: Position) -> "Tensor":
        """With positions that count from there. An open tensor's offset of it is computed here, and once."""
        seen, start = copy.copy(self), self.offset(origin)
        seen._start = self._code.unhoisted(start) if is_open(self.view) else start
        return seen

    def offset(self, position: Position) -> Expr:
        dtype = "int64" if bounds(self.view.span)[1] >= 1 << 30 else "int32"  # with room for positions that lie outside
        view, indices = self.view, [integer(at).astype(dtype) for at in position]
        self._code.counts(*(size for at, size in zip(position, view.shape) if str(integer(at).ty.dtype) == "int32"))
        if len(view.shape) == 5 and is_open(view.strides[2:]):  # two factors of 32 bits take one instruction, not three
            steps = (integer(step).astype(dtype) if is_open(step) else step for step in view.strides[2:])
            axes = zip(indices, view.shape, (*view.strides[:2], *steps), view.strides)
            return self._start + sum(at * step for at, size, step, stride in axes if size != 1 and stride)
        return self._start + view.offset(indices)

    def address(self, position: Position) -> Expr:
        return self.memory.address(self.offset(position))

    def __getitem__(self, position: Position) -> Expr:
        return widen(self.memory[self.offset(position)], self.view.dtype)

    def __setitem__(self, position: Position, value: Expr) -> None:
        self.memory[self.offset(position)] = narrow(value, self.view.dtype)

    def read(self, position: Position, count: int, exists: Condition = True, axis: int = 1) -> list[Expr]:
        """`count` neighbours from a multiple of that number on, ready for arithmetic. They are 0 unless they exist."""
        code, dtype, values = self._code, self.view.dtype, list[Expr]()
        length = self._length(count, axis)
        for start in range(0, count, length):
            here = moved(position, axis, start)
            if length == 1:
                zero = tirx.const(0, arithmetic_dtype(dtype))
                values.append(code.value(self[here] if exists is True else tirx.if_then_else(exists, self[here], zero)))
                continue
            size = length * item_bytes(dtype)
            words = code.registers("words", [size // WORD_BYTES], "uint32")
            if exists is not True:
                words.clear()
            with code.when(exists):
                code.call(f"voxc_read_{size}", words.address(), self.address(here))
            values += numbers_of(dtype, [words[number] for number in range(size // WORD_BYTES)])
        return values

    def write(self, position: Position, values: Sequence[Expr], axis: int = 1) -> list[Expr]:
        """Neighbours from a multiple of their number on. It gives them as they are stored, after rounding."""
        code, dtype, stored = self._code, self.view.dtype, list[Expr]()
        length = self._length(len(values), axis)
        for start in range(0, len(values), length):
            here, run = moved(position, axis, start), values[start : start + length]
            if length == 1:
                self.memory[self.offset(here)] = element = code.value(narrow(run[0], dtype))
                stored.append(widen(element, dtype))
                continue
            made = list(map(as_word, run)) if dtype == "float32" else [packed(dtype, *two) for two in pairs(run)]
            words = words_in_registers(code, made)
            code.call(f"voxc_write_{len(made) * WORD_BYTES}", self.address(here), words.address())
            stored += numbers_of(dtype, [words[number] for number in range(len(made))])
        return stored

    def _length(self, count: int, axis: int) -> int:
        return run_length(self.view, count, axis) if self.view.dtype in ("float32", *HALVES) else 1


class Arguments:
    """A kernel's tensors by their names in its signature, and its packed weights."""

    def __init__(self, code: Code, kernel: Templated, weights: PackedFormat | None = None) -> None:
        reads, writes = kernel.signature
        self._code = code
        self._tensors = {name: Tensor(code, name, view) for name, view in (reads | writes).items()}
        self._parameters = {name: tensor.memory for name, tensor in self._tensors.items()}
        if weights:
            self.weights = Memory(code, "weights", list(weights.axes.values()), weights.dtype)
            self._parameters["weights"] = self.weights

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def operands(self, name: str, applied: Applied) -> list[Tensor]:
        """Those of the "prologue" or of the "epilogue"."""
        return [self[f"{name}{number}"] for number in range(len(applied.operands))]

    def function(self) -> Any:
        return self._code.function(list(self._parameters.values()))


def pairs(values: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
    return list(zip(values[::2], values[1::2]))


def numbers_of(dtype: str, words: Sequence[Expr]) -> list[Expr]:
    """The float32 values of words that hold a float32 each, or two 16-bit floats."""
    return [number for word in words for number in ([as_float(word)] if dtype == "float32" else unpacked(dtype, word))]


def words_in_registers(code: Code, words: Sequence[Expr]) -> Memory:
    held = code.registers("words", [len(words)], "uint32")
    for number, word in enumerate(words):
        held[number] = word
    return held


def moved(position: Position, axis: int, step: Expr) -> list[Expr]:
    return [at + step if number == axis % len(position) else at for number, at in enumerate(position)]
