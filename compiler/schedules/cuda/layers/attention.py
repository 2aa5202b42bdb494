"""Attention that holds one block of scores in registers, and rescales its sums whenever a row's maximum grows.

A row's scores lie in four lanes of a warp, and become the next product's left factor where they are. A block's warps
share the panels of keys and values. The sums of a wide head would not fit one warp's registers, so several warps take
a part of its terms and of its channels each, and add up their scores.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import tirx

from ....ir.layers import Attention, LayerKernel
from ....target import CudaTarget
from ....te_ops.functions import like, unless_nan
from ....te_ops.scalars import evaluate
from ....te_ops.stages import Expr
from ...template import ceil_div
from ..cost import WARP, Cost, round_up, view_bytes
from ..warps.atom import MMA
from ..warps.estimate import SCHEDULERS, with_phases
from ..warps.statements import Code, Memory, below, integer, unravel
from ..warps.tensors import WORD_BYTES, Arguments, run_length
from .family import OfLayer, up_to
from .lanes import across_lanes, weight
from .multipliers import Multiplier, Share, multiplier_of, tensor_precision_of
from .panels import Factor, Panel, arrive, transposed

_SPARE_REGISTERS = 56  # addresses, and a filling's numbers on their way
_SCORE_INSTRUCTIONS = 8  # its maximum, difference, scale, sum and rounding, and the wait for the exponential
_ROW_INSTRUCTIONS = 16  # for each block: two shuffles, and the fading
_ROW_LANES = 4
_NARROW_HEAD = 64  # one warp takes it whole
_MOST_WARPS = 8  # each thread may then have all of its 255 registers
_MOST_WIDE_TERMS = 128  # that a warp sums from zero; a tensor core truncates, and the exponential amplifies the drift


@dataclass(frozen=True)
class BlockAttention(OfLayer):
    name = "attention"
    computes = Attention

    tensor_cores: bool
    queries: int  # of a warp
    warps: int  # of a block, along the queries
    head_warps: int  # that share a head
    keys: int  # of a block of scores
    terms: int  # of a head, in one panel; if that is all of them, the queries stay in shared memory
    channels: int  # of a block; the blocks that share a wider head each compute its scores

    @classmethod
    def space(cls, kernel: LayerKernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        (queries, channels), (keys, terms) = kernel.result.shape[-2:], kernel.inputs[1].shape[-2:]
        return {
            "tensor_cores": (True, False) if tensor_precision_of(kernel, kernel.inputs[:3], target) else (False,),
            "queries": up_to((16, 32), queries),
            "warps": up_to((1, 2, 4, 8), ceil_div(queries, MMA.rows)),
            "head_warps": up_to((1, 2, 4), ceil_div(max(terms, channels), _NARROW_HEAD)),
            "keys": up_to((16, 32, 48, 64, 128), keys),
            "terms": _pieces(terms, (32, 64, 128, 256, 512)),
            "channels": _pieces(channels, (64, 128, 256, 512)),
        }

    def is_legal(self, kernel: LayerKernel, target: CudaTarget) -> bool:
        if self.warps * self.head_warps > _MOST_WARPS:
            return False
        scoring = _Plan.of(self, kernel, target).scoring
        step = scoring.step * self.head_warps
        is_accurate = not scoring.is_wide or scoring.terms <= _MOST_WIDE_TERMS
        return self.terms % step == self.channels % step == 0 and is_accurate and super().is_legal(kernel, target)

    def costs(self, kernel: LayerKernel, target: CudaTarget) -> list[Cost]:
        plan, warps = _Plan.of(self, kernel, target), self.warps * self.head_warps
        scoring, weighing, (queries, keys, values) = plan.scoring, plan.weighing, plan.panels
        refilled = [keys] if plan.rounds == 1 else [queries, keys]
        exchanged = scoring.sum_registers * (self.head_warps > 1)
        shared = (
            min(plan.rounds, 2) * (queries.bytes + keys.bytes) + values.bytes + exchanged * plan.threads * WORD_BYTES
        )
        moved = view_bytes(*kernel.inputs, kernel.result)
        launch = Cost(math.prod(plan.grid), plan.threads, plan.registers, 0, moved, shared)
        scores, rows = self.queries * self.keys // WARP, self.queries // 8
        each = _SCORE_INSTRUCTIONS + 4 * (weighing.precision.parts - 1) + 2 * len(plan.layer.adjust.steps)
        softmax = scores * each + rows * _ROW_INSTRUCTIONS + weighing.sum_registers
        a_round = scoring.cycles(target, 0, sum(panel.source_bytes for panel in refilled) / warps)
        weighed = weighing.cycles(target, softmax, values.source_bytes / warps) + exchanged * (1 + self.head_warps)
        filling = plan.rounds * sum(panel.filling_instructions(plan.threads) for panel in refilled)
        filling += values.filling_instructions(plan.threads)
        waits = plan.rounds * keys.waits(plan.threads, SCHEDULERS * a_round) + values.waits(
            plan.threads, SCHEDULERS * a_round
        )
        work = (plan.blocks * each for each in (plan.rounds * a_round + weighed, filling, waits))
        return [with_phases(launch, target, *work)]

    def schedule(self, kernel: LayerKernel, target: CudaTarget) -> Any:
        code, plan = Code(), _Plan.of(self, kernel, target)
        arguments = Arguments(code, kernel)
        with code.launch(math.prod(plan.grid), plan.threads) as (block, thread):
            _Thread(code, arguments, plan, block, thread).run()
        return arguments.function()


def _pieces(size: int, widths: Sequence[int]) -> list[int]:
    """The widths that cut a head evenly, and the whole head in steps of 8 and of 16."""
    even = (round_up(ceil_div(size, ceil_div(size, most)), step) for most in widths for step in (8, MMA.terms))
    return sorted(set(even))


@dataclass(frozen=True)
class _Plan:
    knobs: BlockAttention
    kernel: LayerKernel
    layer: Attention
    scoring: Multiplier
    weighing: Multiplier
    panels: tuple[Panel, Panel, Panel]  # of the queries, the keys and the values

    @classmethod
    def of(cls, knobs: BlockAttention, kernel: LayerKernel, target: CudaTarget) -> "_Plan":
        assert isinstance(layer := kernel.operator, Attention)
        queries, keys, values = kernel.inputs[:3]
        precision = tensor_precision_of(kernel, kernel.inputs[:3], target) if knobs.tensor_cores else None
        # The exponential turns a score's absolute error into a relative one, so scores need all of float32's bits.
        exact = replace(precision, parts=3) if precision and precision.parts > 1 else precision
        scoring = multiplier_of(kernel, exact, knobs.queries, knobs.keys, knobs.terms // knobs.head_warps)
        weighing = multiplier_of(kernel, precision, knobs.queries, knobs.channels // knobs.head_warps, knobs.keys)
        operands = kernel.inputs[3 : 2 + layer.adjust.inputs]
        has_runs = any(run_length(view, view.shape[-1], len(view.shape) - 1) > 1 for view in operands)
        copies, interleaved = target.has_async_copies, knobs.queries // 8 if has_runs else 1
        panels = (
            Panel(queries, knobs.queries * knobs.warps, knobs.terms, scoring.precision, copies, interleaved),
            Panel(keys, knobs.keys, knobs.terms, scoring.precision, copies),
            Panel(transposed(values), knobs.channels, knobs.keys, weighing.precision, copies),
        )
        return cls(knobs, kernel, layer, scoring, weighing, panels)

    @property
    def grid(self) -> list[int]:
        *batch, queries, channels = self.kernel.result.shape
        return [math.prod(batch), ceil_div(queries, self.panels[0].side), ceil_div(channels, self.knobs.channels)]

    @property
    def threads(self) -> int:
        return self.knobs.warps * self.knobs.head_warps * WARP

    @property
    def blocks(self) -> int:
        """Of scores."""
        return ceil_div(self.kernel.inputs[1].shape[-2], self.knobs.keys)

    @property
    def rounds(self) -> int:
        """The panels that a block of scores takes."""
        return ceil_div(self.kernel.inputs[1].shape[-1], self.knobs.terms)

    @property
    def registers(self) -> int:
        scoring, weighing = self.scoring, self.weighing
        partials = scoring.sum_registers * (scoring.is_wide and self.rounds > 1)
        weighed = weighing.sum_registers * weighing.weighing_tiles // weighing.tiles * weighing.is_wide
        operands = scoring.sum_registers // 2 * (self.layer.adjust.inputs - 1)
        passing = max(partials + scoring.factor_registers, weighed + weighing.factor_registers, operands)
        rows = 3 * scoring.sum_registers // (2 * scoring.tiles)
        return weighing.sum_registers + scoring.sum_registers + rows + passing + _SPARE_REGISTERS


class _Thread:
    def __init__(self, code: Code, arguments: Arguments, plan: _Plan, block: Expr, thread: Expr) -> None:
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
        with code.when(plan.rounds == 1 and first + knobs.keys < self._key_count):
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
        is_ragged = self._key_count % self._plan.knobs.keys != 0 and first + self._plan.knobs.keys > self._key_count
        with code.when(is_ragged), code.loop(scores.shape[1], "tile") as tile, code.loop(2, "odd") as odd:  # noqa: SIM117
            with code.when(first + 8 * tile + 2 * pair + odd >= self._key_count):
                for row in range(self._rows):
                    scores[_place(row, tile, odd)] = -math.inf
        return layer.scale if is_plain else 1

    def _operand(self, number: int, key: Expr) -> list[Expr]:
        """For each of the lane's rows. A key or a query past the end stands in for the last."""
        operand, batch = self._inputs[number], self._batches[number]
        keys, queries = operand.view.shape[-2:]
        length = math.gcd(self._queries.panel.interleaved, queries)
        key = key if keys % self._plan.knobs.keys == 0 else tirx.min(key, keys - 1)
        starts = (tirx.min(self._query(row), queries - length) for row in range(0, self._rows, length))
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
