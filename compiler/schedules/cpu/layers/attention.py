"""Attention that holds one block of scores at a time, and rescales its sums whenever a row's maximum grows.

The lanes run along the queries. So the softmax needs no sum across lanes, a head of any size fills the vectors, and
keys and values are read as scalars from where they lie.

In bfloat16 both products are dot products of pairs. The weights are cut short to 16 bits, and their total is taken
afterwards, so that what they all lose cancels.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from tvm import tirx

from ....ir.kernel import item_bytes
from ....ir.layers import Attention, LayerKernel
from ....ir.sizes import Size, typical
from ....target import CpuTarget
from ....te_ops.dots import dot
from ....te_ops.functions import decay, greater, let, like, unless_nan
from ....te_ops.scalars import evaluate
from ....te_ops.stages import Expr, at_most, index, unravel
from ...loops import Statement, grid, loop, pieces
from ...nest import CACHE_LINE, prefetch
from ...scratch import Array, Position, Scratch, using
from ...template import even_part
from ..estimate import ENOUGH_TASKS
from ..steps.result import element_of
from .memory import Arguments
from .pairs import WORD, Factor, Prepared, Scalars, takes_pairs, truncated_pair
from .tile import TILE_CHOICES, Tiled, register_tile

_SHORT_HEAD = 32
_ONES = 0x3F803F80  # two bfloat16s


@dataclass(frozen=True)
class BlockAttention(Tiled):
    name = "attention"
    computes = Attention
    choices: ClassVar = {**TILE_CHOICES, "keys": (24, 48, 96, 192, 384)}

    keys: int = 96  # of a block: its scores and a strip of queries then take half of the first cache

    @classmethod
    def default(cls, kernel: LayerKernel, target: CpuTarget) -> Self:
        """After a short sum, what is done to the scores needs half of the registers."""
        return cls(rows=min(cls.rows, target.registers // 4)) if kernel.inputs[0].shape[-1] <= _SHORT_HEAD else cls()

    def schedule(self, kernel: LayerKernel, target: CpuTarget) -> Any:
        arguments = Arguments(kernel, target)
        *batch, queries, channels = kernel.result.shape
        width = self.vectors * arguments.lanes
        width = width if isinstance(queries, Size) else min(width, queries)
        # The strips of one task share each block of keys and values while it is in cache.
        strips, heads = pieces(queries, width), math.prod(batch)
        strip_bytes = (kernel.inputs[0].shape[-1] + channels) * width * item_bytes(arguments.dtype)
        most = min(target.l2_bytes // 4 // strip_bytes, typical(strips * heads) // ENOUGH_TASKS)
        together = even_part(typical(strips), most)
        parts = pieces(strips, together)
        kind = _PairedTask if takes_pairs(kernel, 3, target) else _Task

        def task(number: Expr) -> Statement:
            head, first = number // index(parts), number % index(parts) * together
            count = together if strips % together == 0 else tirx.min(index(strips) - first, index(together))
            return kind(self, kernel, arguments, target, head, first, width, together).statement(count)

        return arguments.function(loop(heads * parts, task, tirx.ForKind.PARALLEL))


class _Task:
    _TOGETHER = 1  # the terms in a step of a product
    _WORD: str | None = None  # the dtype that holds them

    def __init__(
        self,
        knobs: BlockAttention,
        kernel: LayerKernel,
        arguments: Arguments,
        target: CpuTarget,
        head: Expr,
        first: Expr,
        width: int,
        strips: int,
    ) -> None:
        assert isinstance(kernel.operator, Attention)
        self._layer, self._arguments, self._target = kernel.operator, arguments, target
        self._first, self._width, self._dtype = first, width, arguments.dtype
        *batch, self._queries, self._channels = kernel.result.shape
        self._keys, self._terms = kernel.inputs[1].shape[-2:]
        arrays = zip([*arguments.inputs, arguments.result], [*self._layer.batches, batch], strict=True)
        self._heads = {array: unravel(head, shape) if shape else [] for array, shape in arrays}
        lists = enumerate(self._layer.listed, 2 + self._layer.adjust.inputs)
        self._picks = {arguments.inputs[at]: number for number, at in lists}
        self._rows = knobs.most_rows(target)
        self._rows = self._rows if isinstance(self._keys, Size) else min(self._rows, self._keys)
        keys = knobs.keys if isinstance(self._keys, Size) else even_part(self._keys, knobs.keys)
        self._block = pieces(keys, self._rows) * self._rows
        self._scaled = Scratch("queries", [strips, self._steps(self._terms), width], self._WORD or self._dtype)
        self._sums = Scratch("sums", [strips, self._channels, width], self._dtype)
        self._tops, self._totals = (Scratch(name, [strips, width], self._dtype) for name in ("tops", "totals"))
        self._scores = Scratch("scores", [self._rows + self._block + self._TOGETHER - 1, width], self._dtype)

    def statement(self, strips: int | Expr) -> Statement:
        def block(number: Expr) -> Statement:
            first = number * self._block
            count = self._block if self._keys % self._block == 0 else at_most(index(self._keys) - first, self._block)
            (taking_keys, keys), (taking_values, values) = self._keys_and_values(first, count)
            attending = loop(strips, lambda strip: self._attend(strip, first, count, keys, values))
            return tirx.stmt_seq(taking_keys, taking_values, attending)

        scratch = [self._scaled, self._sums, self._tops, self._totals, self._scores]
        blocks = loop(pieces(self._keys, self._block), block)
        return using(scratch, loop(strips, self._begin), blocks, loop(strips, self._finish))

    def _steps(self, terms: Any) -> Any:
        return pieces(terms, self._TOGETHER)

    def _place(self, array: Array, row: Expr, column: Expr) -> Position:
        head = [self._read(self._picks[array], row, 0)] if array in self._picks else self._heads[array]
        return [*head, row, column]

    def _read(self, number: int, row: Expr, column: Expr) -> Expr:
        array = self._arguments.inputs[number]
        return array(*self._place(array, row, column))

    def _query(self, strip: Expr, lane: Expr) -> Expr:
        return element_of(self._first + strip, lane, self._queries, self._width)

    def _keys_and_values(self, first: Expr, count: int | Expr) -> tuple[Prepared, Prepared]:
        """Of a block: by key and step, and by channel and step within the block."""
        nothing = tirx.Evaluate(0)
        return (nothing, partial(self._read, 1)), (nothing, lambda channel, key: self._read(2, first + key, channel))

    def _take_queries(self, strip: Expr) -> Statement:
        def transpose(at: Sequence[Expr]) -> Statement:
            lane, term = at
            value = self._read(0, self._query(strip, lane), term)
            return self._scaled.store([strip, term, lane], value * like(value, self._layer.scale))

        return grid([self._width, self._terms], transpose)

    def _as_score(self, product: Expr) -> Expr:
        return product

    def _weights(self, count: int | Expr, top: Scratch, total: Scratch) -> Prepared:
        """By step and lane. They are added to the total."""
        scores = self._scores

        def raise_(row: Expr) -> Statement:
            return tirx.stmt_seq(
                scores.fill([row], lambda lane: decay(scores(row, lane) - top(lane))),
                total.fill([], lambda lane: total(lane) + scores(row, lane)),
            )

        return loop(count, lambda key: raise_(key + self._rows)), lambda key, lane: scores(key + self._rows, lane)

    def _begin(self, strip: Expr) -> Statement:
        """The maximum starts finite, so that a block of masked keys weighs 0, and not NaN."""
        return tirx.stmt_seq(
            self._take_queries(strip),
            loop(self._channels, lambda channel: self._sums.cleared(strip, channel)),
            self._tops.fill([strip], lambda _: tirx.const(float(np.finfo(self._dtype).min), self._dtype)),
            self._totals.cleared(strip),
        )

    def _attend(self, strip: Expr, first: Expr, count: int | Expr, keys: Scalars, values: Scalars) -> Statement:
        """A NaN may be lost from the maximum, but reaches the total."""
        top, fading, total = (Scratch(name, [self._width], self._dtype) for name in ("top", "fading", "total"))
        tops, totals = self._tops, self._totals
        raising, weights = self._weights(count, top, total)

        def weigh(start: Expr, rows: int) -> Statement:
            def add(row: int, part: Scratch) -> Statement:
                at = [strip, start + row]
                return self._sums.fill(at, lambda lane: self._sums(*at, lane) * fading(lane) + part(lane))

            shape, steps = [rows, self._width], self._steps(count)
            return register_tile(shape, steps, lambda row, step: values(start + row, step), weights, add)

        rows = even_part(self._channels, self._rows)
        whole, rest = divmod(self._channels, rows)
        return using(
            [top, fading, total],
            top.fill([], lambda lane: tops(strip, lane)),
            loop(pieces(count, self._rows), lambda tile: self._score(strip, first, tile, top, keys)),
            fading.fill([], lambda lane: decay(tops(strip, lane) - top(lane))),
            tops.fill([strip], top),
            total.cleared(),
            raising,
            totals.fill([strip], lambda lane: totals(strip, lane) * fading(lane) + total(lane)),
            loop(whole, lambda tile: weigh(tile * rows, rows)),
            *([weigh(index(whole * rows), rest)] if rest else []),
        )

    def _score(self, strip: Expr, first: Expr, tile: Expr, top: Scratch, keys: Scalars) -> Statement:
        """One register tile. The last steps back, perhaps to before its block, for which the scores have room."""
        operands, scores = range(3, 2 + self._layer.adjust.inputs), self._scores

        def key(row: int) -> Expr:
            return element_of(first // self._rows + tile, index(row), self._keys, self._rows)

        def keep(row: int, product: Scratch) -> Statement:
            def adjusted(lane: Expr) -> Expr:
                others = (self._read(number, key(row), self._query(strip, lane)) for number in operands)
                return evaluate(self._layer.adjust, [self._as_score(product(lane)), *others])

            return tirx.stmt_seq(
                *(ask for number in operands for ask in self._prefetches(number, strip, key(row) + self._block)),
                product.fill([], adjusted),
                scores.fill([key(row) - first + self._rows], product),
                top.fill([], lambda lane: greater(top(lane), product(lane))),
            )

        shape, steps = [self._rows, self._width], self._steps(self._terms)
        return register_tile(shape, steps, lambda row, step: keys(key(row), step), partial(self._scaled, strip), keep)

    def _prefetches(self, number: int, strip: Expr, key: Expr) -> list[Statement]:
        """A strip takes too little of each row of a large mask for the processor to see what comes next."""
        array = self._arguments.inputs[number]
        size, view = item_bytes(array.view.dtype), typical(array.view)
        if 1 in view.shape[-2:] or view.span * size < self._target.l2_bytes // 2:
            return []
        start, first = tirx.BufferLoad(array.buffer, [index(0)]), (self._first + strip) * self._width
        lines = range(0, self._width, CACHE_LINE // size)
        return [prefetch(start, array.offset(self._place(array, key, first + own)), into_l1=False) for own in lines]

    def _finish(self, strip: Expr) -> Statement:
        result, sums, totals = self._arguments.result, self._sums, self._totals

        def inverse(total: Expr) -> Expr:
            one = like(total, 1)
            return one / total if self._layer.zeroed == "none" else one / tirx.Select(total <= like(one, 0), one, total)

        def write(lane: Expr) -> Statement:
            def store(channel: Expr) -> Statement:
                value = sums(strip, channel, lane) * totals(strip, lane)
                return result.store(self._place(result, self._query(strip, lane), channel), value)

            repairs = [self._without_weights(strip, lane)] if self._layer.zeroed == "nan" else []
            return tirx.stmt_seq(*repairs, loop(self._channels, store))

        return tirx.stmt_seq(totals.fill([strip], lambda lane: inverse(totals(strip, lane))), loop(self._width, write))

    def _without_weights(self, strip: Expr, lane: Expr) -> Statement:
        """If the row has a NaN. Weights of 0 still pass on a NaN among the values."""
        zero, one, sums = tirx.const(0, self._dtype), tirx.const(1, self._dtype), self._sums
        is_void = Scratch("is_void", [1], self._dtype)

        def channel(number: Expr) -> Statement:
            def add(key: Expr) -> Statement:
                return sums.store(at, sums(*at) + let(zero, lambda zero: zero * self._read(2, key, number)))

            at = [strip, number, lane]
            return tirx.stmt_seq(sums.store(at, zero), loop(self._keys, add))

        again = tirx.stmt_seq(self._totals.store([strip, lane], one), loop(self._channels, channel))
        asking = is_void.store([0], let(self._totals(strip, lane), lambda total: unless_nan(total, zero, one)))
        return using([is_void], asking, tirx.IfThenElse(is_void(0) > zero, again, None))


class _PairedTask(_Task):
    """The scale follows the product, since scaled queries would be rounded a second time."""

    _TOGETHER = 2
    _WORD = WORD

    def _factor(self, number: int, summed: int, place: Callable[[Expr, Expr], tuple[Expr, Expr]]) -> Factor:
        array = self._arguments.inputs[number]
        return Factor(array, summed, lambda line, term: self._place(array, *place(line, term)))

    def _keys_and_values(self, first: Expr, count: int | Expr) -> tuple[Prepared, Prepared]:
        start = tirx.max(tirx.min(first, index(self._keys - self._rows)), index(0))  # the last tile steps back
        keys = self._factor(1, -1, lambda key, term: (start + key, term))
        values = self._factor(2, -2, lambda channel, key: (first + key, channel))
        packing, word = keys.as_words(first + count - start, self._terms, (self._block, self._terms))
        return (
            (packing, lambda key, step: word(key - start, step)),
            values.as_words(self._channels, count, (self._channels, self._block)),
        )

    def _take_queries(self, strip: Expr) -> Statement:
        queries = self._factor(0, -1, lambda lane, term: (self._query(strip, lane), term))
        return queries.packing(
            self._width, self._terms, lambda lane, step, word: self._scaled.store([strip, step, lane], word)
        )

    def _as_score(self, product: Expr) -> Expr:
        return product * like(product, self._layer.scale)

    def _weights(self, count: int | Expr, top: Scratch, total: Scratch) -> Prepared:
        scores, words = self._scores, Scratch("weights", [self._steps(self._block), self._width], WORD)

        def raise_(step: Expr) -> Statement:
            def word(lane: Expr) -> Expr:
                rows = (2 * step + half + self._rows for half in range(2))
                return truncated_pair(*(decay(scores(row, lane) - top(lane), rough=True) for row in rows))

            adding = total.fill([], lambda lane: total(lane) + dot(words(step, lane), tirx.const(_ONES, WORD)))
            return tirx.stmt_seq(words.fill([step], word), adding)

        # An odd key's partner weighs nothing.
        masking = scores.fill([index(count) + self._rows], lambda _: tirx.const(-math.inf, self._dtype))
        return using([words], masking, loop(self._steps(count), raise_)), words
