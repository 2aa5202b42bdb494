"""What one thread of attention does: scores, masks, the running softmax and the result."""

import functools
import math
import operator

import numpy as np
from tvm import tirx

from ....ir.sizes import common_divisor
from ....te_ops.functions import like, unless_nan
from ....te_ops.scalars import evaluate
from ....te_ops.stages import Expr
from ..cost import WARP
from ..warps.atom import MMA
from ..warps.statements import Code, Memory, at_most, below, integer, unravel
from ..warps.tensors import Arguments
from .attention_plan import Plan
from .lanes import across_lanes, weight
from .multipliers import Share
from .panels import Factor, arrive

_ROW_LANES = 4  # that hold a row of sums


class AttentionThread:
    def __init__(self, code: Code, arguments: Arguments, plan: Plan, block: Expr, thread: Expr) -> None:
        self._code, self._plan, self._layer, knobs = code, plan, plan.layer, plan.knobs
        self._inputs = [arguments[name] for name in plan.kernel.signature.reads]
        self._result, self._dtype = arguments["result"], plan.scoring.precision.accumulator
        self._key_count, self._rows = plan.kernel.inputs[1].shape[-2], knobs.queries // 8
        head, down, across = map(code.named, unravel(block, plan.grid))
        self._warp, part, self._lane = map(code.named, unravel(thread, [knobs.warps, knobs.head_warps, WARP]))
        self._part, self._first_query = part, code.named(down * plan.panels[0].side)
        self._first_channel = code.named(across * knobs.channels)
        shapes = [*self._layer.batches, self._result.view.shape[:-2]]
        self._batches = [[code.named(at) for at in unravel(head, shape)] if shape else [] for shape in shapes]
        for picks, number in enumerate(self._layer.listed, 2 + self._layer.adjust.inputs):
            self._batches[number] = [code.value(self._inputs[picks][[*self._batches[picks], 0, 0]].astype("int32"))]
        stages = min(plan.rounds, 2)
        self._queries, self._keys, self._values = (
            Factor(code, panel, source, batch, thread, plan.threads, count)
            for panel, source, batch, count in zip(plan.panels, self._inputs, self._batches, (stages, stages, 1))
        )

    def run(self) -> None:
        """The maximum starts finite, so that a block of masked keys weighs 0, and not NaN."""
        code, plan = self._code, self._plan
        sums = plan.weighing.zeros(code, "sums")
        tops, totals = (code.registers(name, [self._rows], self._dtype) for name in ("tops", "totals"))
        with code.loop(self._rows, "row") as row:
            tops[row], totals[row] = float(np.finfo(self._dtype).min), 0
        if plan.rounds == 1:
            self._queries.fill(0, self._first_query, 0)
            self._keys.fill(0, 0, 0)
        with code.loop(plan.blocks, "block", unrolled=False) as number:
            first = code.named(number * plan.knobs.keys, "first")
            scores = self._scores(first)
            scale = self._adjust(scores, first)
            fading = self._raise(scores, scale, tops, totals)
            plan.weighing.weigh(
                code, self._lane, sums, fading, scores, Share(self._values, self._part * plan.weighing.tiles)
            )
        self._finish(sums, totals)

    def _scores(self, first: Expr) -> Memory:
        """The block's values arrive while it multiplies, and the next block's keys during what follows."""
        code, plan, knobs = self._code, self._plan, self._plan.knobs
        term = self._part * (plan.scoring.terms // 8)
        queries, keys = Share(self._queries, self._warp * self._rows, term), Share(self._keys, 0, term)

        def fill(stage: Expr, number: Expr) -> None:
            self._queries.fill(stage, self._first_query, number * knobs.terms)
            self._keys.fill(stage, first, number * knobs.terms)

        arrive(code, self._queries, self._keys)
        self._values.fill(0, self._first_channel, first)
        if plan.rounds > 1:
            scores = plan.scoring.whole_sum(code, self._lane, queries, keys, plan.rounds, fill)
        else:
            plan.scoring.multiply(code, self._lane, scores := plan.scoring.zeros(code, "scores"), queries, keys)
        count = math.prod(scores.shape)
        if is_shared := knobs.head_warps > 1:
            parts = code.shared("parts", [knobs.warps, knobs.head_warps, count, WARP], self._dtype)
            with code.loop(count, "score") as at:
                parts[self._warp, self._part, at, self._lane] = scores.flat()[at]
        arrive(code, self._values)
        with code.when(plan.rounds == 1 and first + knobs.keys < integer(self._key_count)):
            self._keys.fill(0, first + knobs.keys, 0)
        if is_shared:
            with code.loop(count, "score") as at:
                each = (parts[self._warp, part, at, self._lane] for part in range(knobs.head_warps))
                scores.flat()[at] = functools.reduce(operator.add, each)
        return scores

    def _channel(self, tile: Expr, odd: Expr) -> Expr:
        """That of one of the lane's columns."""
        first = self._first_channel + 8 * (self._part * self._plan.weighing.tiles + tile)
        return self._code.named(first + 2 * MMA.sums_of(self._lane)[1] + odd, "channel")

    def _query(self, row: Expr) -> Expr:
        """That of one of the lane's rows."""
        first, (lane, _) = self._first_query + self._warp * self._plan.knobs.queries, MMA.sums_of(self._lane)
        return first + (lane * self._rows + row if self._queries.panel.interleaved > 1 else 8 * row + lane)

    def _adjust(self, scores: Memory, first: Expr) -> float:
        """Applies the masks, and gives the scale that is left for the exponential to apply."""
        code, layer, (_, pair) = self._code, self._layer, MMA.sums_of(self._lane)
        is_plain = not layer.adjust.steps and layer.scale > 0
        with code.when(not is_plain), code.loop(scores.shape[1], "tile") as tile, code.loop(2, "odd") as odd:
            key = code.named(first + 8 * tile + 2 * pair + odd, "key")
            operands = [self._operand(number, key) for number in range(3, 2 + layer.adjust.inputs)]
            for row in range(self._rows):
                score = scores[at := _place(row, tile, odd)]
                inputs = [score * like(score, layer.scale), *(values[row] for values in operands)]
                scores[at] = evaluate(layer.adjust, inputs).astype(self._dtype)
        end = integer(self._key_count)
        is_ragged = self._key_count % self._plan.knobs.keys != 0 and first + self._plan.knobs.keys > end
        with code.when(is_ragged), code.loop(scores.shape[1], "tile") as tile, code.loop(2, "odd") as odd:  # noqa: SIM117
            with code.when(first + 8 * tile + 2 * pair + odd >= end):
                for row in range(self._rows):
                    scores[_place(row, tile, odd)] = -math.inf
        return layer.scale if is_plain else 1

    def _operand(self, number: int, key: Expr) -> list[Expr]:
        """For each of the lane's rows. A key or a query past the end stands in for the last."""
        operand, batch = self._inputs[number], self._batches[number]
        keys, queries = operand.view.shape[-2:]
        length = common_divisor(self._queries.panel.interleaved, queries)
        key = key if keys % self._plan.knobs.keys == 0 else at_most(key, keys - 1)
        starts = (at_most(self._query(row), queries - length) for row in range(0, self._rows, length))
        return [value for at in starts for value in operand.read([*batch, key, at], length, axis=len(batch) + 1)]

    def _raise(self, scores: Memory, scale: float, tops: Memory, totals: Memory) -> Memory:
        """Turns scores into weights, and gives what each row's earlier sums fade by.

        A NaN is lost from the maximum, but reaches the total. A lane totals only its own weights.
        """
        code = self._code
        fading = code.registers("fading", [self._rows], self._dtype)
        with code.loop(self._rows, "row") as row:
            top, total = (code.registers(name, [1], self._dtype) for name in ("top", "total"))
            top[0], total[0] = tops[row], 0
            with code.loop(scores.shape[1], "tile") as tile, code.loop(2, "odd") as odd:
                top[0] = tirx.max(top[0], scores[_place(row, tile, odd)])
            top[0] = across_lanes(code, top[0], tirx.max, _ROW_LANES)
            with code.loop(scores.shape[1], "tile") as tile, code.loop(2, "odd") as odd:
                at = _place(row, tile, odd)
                scores[at] = weight(scores[at] - top[0], scale)
                total[0] += scores[at]
            fading[row] = weight(tops[row] - top[0], scale)
            tops[row], totals[row] = top[0], totals[row] * fading[row] + total[0]
        return fading

    def _finish(self, sums: Memory, totals: Memory) -> None:
        code, batch, (queries, channels) = self._code, self._batches[-1], self._result.view.shape[-2:]
        length = math.gcd(2, channels)
        with code.loop(self._rows, "row") as row:
            total, query = across_lanes(code, totals[row], operator.add, _ROW_LANES), code.named(self._query(row))
            one = like(total, 1)
            divisor = total if self._layer.zeroed == "none" else tirx.Select(total <= like(one, 0), one, total)
            inverse = code.value(one / divisor)
            with code.when(queries % self._queries.panel.side == 0 or below(query, queries)):
                with code.loop(sums.shape[1], "tile") as tile, code.loop(2 // length, "odd") as odd:
                    channel = self._channel(tile, odd)
                    with code.when(channels % self._plan.knobs.channels == 0 or below(channel, channels)):
                        values = [sums[_place(row, tile, odd + step)] * inverse for step in range(length)]
                        self._result.write([*batch, query, channel], values, len(batch) + 1)
                if self._layer.zeroed == "nan":
                    with code.when(code.value(unless_nan(total, integer(0), integer(1))) > 0):
                        self._without_weights(query)

    def _without_weights(self, query: Expr) -> None:
        """Writes a row that has a NaN again. Weights of 0 still pass on a NaN among the values."""
        code = self._code
        with code.loop(2 * self._plan.weighing.tiles, "column", unrolled=False) as column:
            channel = self._channel(*unravel(column, [0, 2]))
            with code.when(below(channel, self._result.view.shape[-1])):
                zero, total = code.value(tirx.const(0, self._dtype)), code.registers("total", [1], self._dtype)
                total.clear()
                with code.loop(self._key_count, "key", unrolled=False) as key:
                    total[0] += zero * self._inputs[2][[*self._batches[2], key, channel]]
                self._result[[*self._batches[-1], query, channel]] = total[0]


def _place(row: Expr, tile: Expr, odd: Expr) -> tuple[Expr, ...]:
    """Of one of a lane's rows and columns, among its sums."""
    patch, lower = unravel(row, [0, 2])
    return patch, tile, 2 * lower + odd
