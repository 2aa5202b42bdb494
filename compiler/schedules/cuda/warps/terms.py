"""The order in which a convolution's sum meets its terms, and the weights packed in that order."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ....codegen.cuda import THREADS
from ....ir.precision import Precision
from ....te_ops.stages import Expr
from ...packing import PackedFormat
from ...template import ceil_div
from ..cost import WARP
from .atom import MMA, in_parts
from .slab import UNIT_CHANNELS, UNIT_WORDS, chunk_channel
from .statements import Code, Memory, all_of, below, unravel
from .tensors import Tensor
from .tiling import dealt_column


@dataclass(frozen=True)
class Terms:
    """A *round* takes one filling of the slab: a chunk of channels, under a *piece* of the kernel.

    A *step* of it takes 16 of those channels, for one tap, or for all the taps along the axis `shared`.
    """

    kernel: tuple[int, ...]
    piece: tuple[int, ...]  # along each axis, all the taps or one
    shared: int | None
    channels: int
    chunk: int

    @functools.cached_property
    def _round_sizes(self) -> list[int]:
        return [ceil_div(self.channels, self.chunk), *(taps // some for taps, some in zip(self.kernel, self.piece))]

    @functools.cached_property
    def _step_sizes(self) -> list[int]:
        return [self.chunk // MMA.terms, *(1 if axis == self.shared else taps for axis, taps in enumerate(self.piece))]

    @property
    def rounds(self) -> int:
        return math.prod(self._round_sizes)

    @property
    def steps(self) -> int:
        return math.prod(self._step_sizes)

    @property
    def step_taps(self) -> int:
        return 1 if self.shared is None else self.piece[self.shared]

    def of_round(self, number: Expr) -> tuple[Expr, Sequence[Expr]]:
        """Its first channel, and the first tap of its piece."""
        chunk, *taps = unravel(number, self._round_sizes)
        return chunk * self.chunk, taps

    def of_step(self, number: Expr) -> tuple[Expr, list[Expr]]:
        """Its first group of channels in the chunk, and its first tap in the piece."""
        sixteen, *taps = unravel(number, self._step_sizes)
        return sixteen * (MMA.terms // UNIT_CHANNELS), taps


@dataclass(frozen=True)
class LaneWeights(PackedFormat):
    """Each lane reads its words of two MMAs as 16 bytes, straight from the cache. Past the true weights it is 0."""

    terms: Terms
    precision: Precision
    run: int  # of the tiling

    @staticmethod
    def axes_for(groups: int, tiles: int, warp_columns: int, terms: Terms, precision: Precision) -> dict[str, int]:
        steps = {"step": terms.rounds * terms.steps, "tap": terms.step_taps, "part": precision.parts}
        pairs = warp_columns // (2 * MMA.columns)
        return {"group": groups, "tile": tiles, **steps, "pair": pairs, "lane": WARP, "word": UNIT_WORDS}

    @property
    def dtype(self) -> str:
        return "uint32"

    def schedule(self) -> Any:
        code, axes, terms = Code(), self.axes, self.terms
        given, packed = Tensor(code, "given", self.weights), Memory(code, "packed", list(axes.values()), self.dtype)
        sizes = [size for axis, size in axes.items() if axis != "part"]
        _, filters, channels, *_ = self.weights.shape
        counts = [axis.count for axis in self.phases]
        with code.launch(ceil_div(math.prod(sizes), THREADS), THREADS) as (block, thread):
            group, tile, step, tap, pair, lane, word = map(code.named, unravel(block * THREADS + thread, sizes))
            (second, of_mma), (round_, in_round) = unravel(word, [2, 2]), unravel(step, [terms.rounds, terms.steps])
            in_mma, term = MMA.right_word(lane, of_mma)
            holders, odd = unravel(in_mma, [4, 2])
            in_warp = dealt_column(self.run, holders, 2 * (2 * pair + second) + odd)
            column = code.named(tile * axes["pair"] * 2 * MMA.columns + in_warp, "column")
            *phase, filter_ = unravel(column, [*counts, filters]) if math.prod(counts) > 1 else (0, 0, 0, column)
            (first_channel, piece), (first_group, taps) = terms.of_round(round_), terms.of_step(in_round)
            if terms.shared is not None:
                taps[terms.shared] = tap
            places = zip(self.phases, piece, taps, phase)
            given_taps = [axis.first_tap + (start + at) * axis.tap_step + shift for axis, start, at, shift in places]
            eight, element = unravel(term, [2, UNIT_CHANNELS])
            channel = first_channel + chunk_channel(terms.chunk, self.precision.parts, first_group + eight, element)
            with code.when(below(group, axes["group"])):
                two = [
                    tirx.if_then_else(
                        all_of(below(at, channels), below(column, filters * math.prod(counts))),
                        given[(group, filter_, at, *given_taps)],
                        tirx.const(0, "float32"),
                    )
                    for at in (channel, channel + 1)
                ]
                for part, value in enumerate(in_parts(code, self.precision, *two)):
                    packed[group, tile, step, tap, part, pair, lane, word] = value
        return code.function([given.memory, packed])
