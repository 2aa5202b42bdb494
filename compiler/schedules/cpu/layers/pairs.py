"""The factors of a layer's products as words of two bfloat16s, which are neighbours in the sum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ....ir.layers import LayerKernel
from ....ir.precision import Precision
from ....target import CpuTarget
from ....te_ops.dots import pair
from ....te_ops.functions import rounded_to_bfloat16
from ....te_ops.stages import Expr, index
from ...loops import Statement, grid, loop, when
from ...scratch import Array, Position, Scratch

WORD = "uint32"
Scalars = Callable[[Expr, Expr], Expr]  # of a line, and a step of the sum
Prepared = tuple[Statement, Scalars]  # with what must run before they are read


def takes_pairs(kernel: LayerKernel, factors: int, target: CpuTarget) -> bool:
    """Whether the products of its first `factors` inputs may be dot products of bfloat16s."""
    are_halves = all(view.dtype == "bfloat16" for view in kernel.inputs[:factors])
    return bool(target.bfloat16_dot) and (are_halves or kernel.precision == Precision("bfloat16"))


@dataclass(frozen=True)
class Factor:
    """A matrix in an array. `place` has a line and a term of the sum, whose axis in the array is `summed`."""

    array: Array
    summed: int
    place: Callable[[Expr, Expr], Position]

    @property
    def is_along_terms(self) -> bool:
        return self.array.view.strides[self.summed] == 1

    def word(self, line: Expr, number: Expr) -> Expr:
        return pair(self._bits(line, 2 * number), self._bits(line, 2 * number + 1))

    def packing(
        self, lines: int | Expr, terms: int | Expr, store: Callable[[Expr, Expr, Expr], Statement]
    ) -> Statement:
        """`store` gets a line, a word's number and the word. An odd term is paired with 0.

        The loops are plain ones in the array's order, which LLVM vectorises for any count.
        """

        def whole(at: Sequence[Expr]) -> Statement:
            line, number = at if self.is_along_terms else at[::-1]
            return store(line, number, self.word(line, number))

        def last(line: Expr) -> Statement:
            return store(line, index(terms // 2), pair(self._bits(line, index(terms - 1)), tirx.const(0, "uint16")))

        extents = [lines, terms // 2]
        pairs = grid(extents if self.is_along_terms else extents[::-1], whole)
        return tirx.stmt_seq(pairs, when(tirx.EQ(index(terms) % 2, index(1)), loop(lines, last)))

    def as_it_is(self) -> Prepared:
        return tirx.Evaluate(0), lambda line, term: self.array(*self.place(line, term))

    def as_words(self, lines: int | Expr, terms: int | Expr, room: tuple[int, int]) -> Prepared:
        """`room` has the most lines and terms. Words that lie ready in the array are read there."""
        if self.is_along_terms and self.array.view.dtype == "bfloat16" and isinstance(terms, int) and terms % 2 == 0:
            return tirx.Evaluate(0), self.word
        order = slice(None, None, 1 if self.is_along_terms else -1)
        words = Scratch("words", [room[0], (room[1] + 1) // 2][order], WORD)
        packing = self.packing(lines, terms, lambda line, number, word: words.store([line, number][order], word))
        return tirx.stmt_seq(tirx.AllocBuffer(words.buffer), packing), lambda *at: words(*at[order])

    def _bits(self, line: Expr, term: Expr) -> Expr:
        """LLVM cannot vectorise a loop around the instruction that rounds."""
        position = self.place(line, term)
        is_ready = self.array.view.dtype == "bfloat16"
        return self.array.stored(*position) if is_ready else rounded_to_bfloat16(self.array(*position))


def truncated_pair(low: Expr, high: Expr) -> Expr:
    """The upper halves of two float32s, which takes two cheap instructions."""
    low, high = (tirx.reinterpret(WORD, half) for half in (low, high))
    return low >> tirx.const(16, WORD) | high & tirx.const(0xFFFF0000, WORD)
