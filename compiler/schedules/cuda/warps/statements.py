"""A thread's code as TIR, a statement at a time. Indices have 32 bits, but for offsets into a huge or open tensor.

An open size has 64 bits, and so has any arithmetic with it. Through `integer`, `below`, `unravel`, or as the count of a
loop or a launch, it has 32, and a call in which it would pass `MAX_COUNT` is refused.
"""

import contextlib
import copy
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import tirx

from ....codegen.cuda import AS_WRITTEN, COUNTED, DYNAMIC_SHARED
from ....codegen.formulas import find
from ....ir.sizes import Size, bounds
from ....te_ops.open_sizes import atom_of
from ....te_ops.stages import Expr, index

Condition = Any  # an expression, or a bool where the answer is known before the kernel runs


def integer(value: Expr) -> Expr:
    if isinstance(value, Size):
        return index(value).astype("int32")
    return tirx.const(value, "int32") if isinstance(value, int) else value


def unravel(flat: Expr, sizes: Sequence[int]) -> list[Expr]:
    """The row-major indices of a number that is not negative. The first is not wrapped."""
    indices: list[Expr] = []
    for size in reversed(sizes[1:]):
        if size == 1:
            rest = 0
        elif isinstance(flat, int) and not isinstance(size, Size):
            flat, rest = divmod(flat, size)
        else:  # without a sign, dividing by a constant takes fewer instructions
            unsigned, divisor = (integer(each).astype("uint32") for each in (flat, size))
            flat, rest = (part(unsigned, divisor).astype("int32") for part in (tirx.Div, tirx.Mod))
        indices.append(rest)
    return [flat, *reversed(indices)]


def at_most(at: Expr, limit: int) -> Expr:
    return tirx.min(integer(at), integer(limit))


def ravel(indices: Sequence[Expr], sizes: Sequence[int]) -> Expr:
    return sum(at * math.prod(sizes[axis + 1 :]) for axis, at in enumerate(indices))


def below(at: Expr, size: int) -> Condition:
    """Whether an index is from 0 to under the size, by one comparison."""
    if isinstance(at, int) and not isinstance(size, Size):
        return 0 <= at < size
    return tirx.call_pure_extern("bool", "voxc_below", integer(at), integer(size))


def all_of(*conditions: Condition) -> Condition:
    if any(each is False for each in conditions):
        return False
    unknown = [each for each in conditions if each is not True]
    return functools.reduce(tirx.And, unknown) if unknown else True


def any_of(*conditions: Condition) -> Condition:
    if any(each is True for each in conditions):
        return True
    unknown = [each for each in conditions if each is not False]
    return functools.reduce(tirx.Or, unknown) if unknown else False


def select(condition: Condition, chosen: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return tirx.Select(condition, integer(chosen), integer(otherwise))


def pick(which: Expr, options: Sequence[int]) -> Expr:
    """`options[which]`, by a multiplication where they are evenly spaced."""
    if len(steps := {after - before for before, after in zip(options, options[1:])}) < 2:
        return options[0] + which * sum(steps)
    result: Expr = options[0]
    for number, option in list(enumerate(options))[1:]:
        result = select(which >= number, option, result)
    return result


def as_float(word: Expr) -> Expr:
    return tirx.reinterpret("float32", word)


def as_word(number: Expr) -> Expr:
    return tirx.reinterpret("uint32", number)


class Memory:
    """A row-major array. Assigning to an element adds a statement to the code."""

    def __init__(self, code: "Code", name: str, shape: Sequence[int], dtype: str, scope: str = "global") -> None:
        self._code, self.shape, self.dtype = code, tuple(shape), dtype
        self.buffer = tirx.decl_buffer([index(math.prod(shape))], dtype, name, scope=scope)

    def __getitem__(self, at: Expr | tuple[Expr, ...]) -> Expr:
        return tirx.BufferLoad(self.buffer, [self._flat(at)])

    def __setitem__(self, at: Expr | tuple[Expr, ...], value: Expr) -> None:
        value = tirx.const(value, self.dtype) if isinstance(value, int | float) else value
        self._code.add(tirx.BufferStore(self.buffer, value, [self._flat(at)]))

    def address(self, *at: Expr) -> Expr:
        """Of an element. The indices that are left out at the end are 0."""
        return tirx.address_of(self[at])

    def flat(self) -> "Memory":
        """The same array with one axis."""
        flat = copy.copy(self)
        flat.shape = (math.prod(self.shape),)
        return flat

    def clear(self) -> None:
        with self._code.loop(math.prod(self.shape)) as element:
            self.flat()[element] = 0

    def _flat(self, at: Expr | tuple[Expr, ...]) -> Expr:
        indices = at if isinstance(at, tuple) else (at,)
        if bounds(math.prod(self.shape))[1] >= 1 << 31:
            indices = tuple(index(each).astype("int64") for each in indices)
        flat = integer(ravel(indices, self.shape))
        if self.buffer.scope() != "global":
            return flat
        # Added in 64 bits, a constant becomes part of the instruction. Inside the sum it would cost two more.
        varying, constant = (integer(part).astype("int64") for part in self._code.apart(flat))
        return varying + constant


class Code:
    """The launches of one kernel. Each `with` block becomes a loop, a branch or a launch."""

    def __init__(self) -> None:
        self._blocks: list[list[Any]] = [[]]
        self._unrolled: set[Expr] = set()  # the variables of such loops
        self._counted: dict[int, None] = {}

    def add(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def counts(self, *sizes: int) -> None:
        """Notes that indices of 32 bits run up to these sizes."""
        self._counted |= dict.fromkeys(size for size in sizes if isinstance(size, Size))

    def call(self, name: str, *arguments: Expr) -> None:
        """A function of `targets/cuda_warp.h` or `targets/cuda_kernels.h`."""
        self.add(tirx.Evaluate(tirx.call_extern("void", name, *map(_argument, arguments))))

    def result_of(self, name: str, *arguments: Expr, dtype: str = "float32") -> Expr:
        """The same, for one that gives a value. It is called here, and once."""
        return self.value(tirx.call_extern(dtype, name, *map(_argument, arguments)))

    def barrier(self) -> None:
        self.add(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))

    def named(self, index: Expr, name: str = "at") -> Expr:
        """An index or a condition that is computed here, and once."""
        if isinstance(index, int | Size | tirx.IntImm | tvm.ir.Var):
            return index
        variable = tirx.Var(name, str(index.ty.dtype))
        self.add(tirx.Bind(variable, index))
        return variable

    def unhoisted(self, index: Expr) -> Expr:
        """The same, but nvcc moves nothing that follows from it out of a loop, where it would hold registers.

        Nor does it compute it again in each branch that uses it.
        """
        return self.named(tirx.call_extern(str(integer(index).ty.dtype), "voxc_opaque", integer(index)))

    def apart(self, index: Expr) -> tuple[Expr, Expr]:
        """An index as the sum of what varies, and of what all threads share once the loops are unrolled."""
        if isinstance(index, tirx.Add | tirx.Sub):
            combine = operator.add if isinstance(index, tirx.Add) else operator.sub
            varying, constant = map(combine, self.apart(index.a), self.apart(index.b))
        elif isinstance(index, tirx.Mul) and all(map(atom_of, find(index.b, tvm.ir.Var))):
            varying, constant = (part * index.b for part in self.apart(index.a))
        elif isinstance(index, tirx.Cast) and str(index.ty.dtype) == "int64":
            varying, constant = (part.astype("int64") for part in self.apart(index.value))
        else:
            zero = tirx.const(0, str(index.ty.dtype))
            is_known = all(each in self._unrolled or atom_of(each) for each in find(index, tvm.ir.Var))
            varying, constant = (zero, index) if is_known else (index, zero)
        return varying, constant

    def value(self, number: Expr, name: str = "value") -> Expr:
        """A number that is computed here, and once. Unlike an index, it may come from a scalar expression."""
        held = self.registers(name, [1], str(number.ty.dtype))
        held[0] = number
        return held[0]

    def registers(self, name: str, shape: Sequence[int], dtype: str = "float32") -> Memory:
        """An array stays in registers only if every loop that indexes it is unrolled."""
        return self._allocated(name, shape, dtype, "local")

    def shared(self, name: str, shape: Sequence[int], dtype: str = "uint32") -> Memory:
        """A launch has one such array, which may be as large as the target allows."""
        return self._allocated(name, shape, dtype, DYNAMIC_SHARED)

    def workspace(self, name: str, shape: Sequence[int], dtype: str = "float32") -> Memory:
        """Memory that the launches share. It is made outside them."""
        return self._allocated(name, shape, dtype, "global")

    @contextlib.contextmanager
    def loop(self, count: Expr, name: str = "step", *, unrolled: bool = True) -> Iterator[Expr]:
        """nvcc does the unrolling, so that the source stays short."""
        if isinstance(count, int) and count == 1:
            yield 0
            return
        variable = tirx.Var(name, "int32")
        self._unrolled.update([variable] * unrolled)
        with self._block() as body:
            yield variable
        kind, notes = (tirx.ForKind.UNROLLED, {}) if unrolled else (tirx.ForKind.SERIAL, {"disable_unroll": 1})
        self.add(tirx.For(variable, integer(0), integer(count), kind, _joined(body), None, notes))

    @contextlib.contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        with self._block() as body:
            yield
        if condition is True:
            self._blocks[-1] += body
        elif condition is not False:
            self.add(tirx.IfThenElse(condition, _joined(body), None))

    @contextlib.contextmanager
    def launch(self, blocks: int, threads: int) -> Iterator[tuple[Expr, Expr]]:
        """Gives the number of the block, and that of the thread in it."""
        block, thread = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
        with self._block() as body:
            yield block, thread
        axis = tirx.IterVar(tvm.ir.Range(0, threads), thread, tirx.IterVar.ThreadIndex, "threadIdx.x")
        inner = tirx.For(thread, integer(0), integer(threads), tirx.ForKind.THREAD_BINDING, _joined(body), axis)
        self.add(tirx.For(block, integer(0), integer(blocks), tirx.ForKind.PARALLEL, inner))

    def function(self, parameters: Sequence[Memory]) -> Any:
        (statements,) = self._blocks
        function = tirx.PrimFunc([each.buffer for each in parameters], _joined(statements))
        return function.with_attrs({AS_WRITTEN: True, COUNTED: list(map(index, self._counted))})

    def _allocated(self, name: str, shape: Sequence[int], dtype: str, scope: str) -> Memory:
        memory = Memory(self, name, shape, dtype, scope)
        self.add(tirx.AllocBuffer(memory.buffer))
        return memory

    @contextlib.contextmanager
    def _block(self) -> Iterator[list[Any]]:
        self._blocks.append([])
        yield self._blocks[-1]
        self._blocks.pop()


def _argument(value: Expr) -> Expr:
    return tirx.const(value, "bool") if isinstance(value, bool) else integer(value)


def _joined(statements: Sequence[Any]) -> Any:
    return tirx.stmt_seq(*statements) if statements else tirx.Evaluate(0)
