"""Fills a slab from a tensor: a block's threads copy a box, apply the prologue, and round to the operands' parts."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ....ir.kernel import Applied
from ....ir.precision import Precision
from ....ir.view import View
from ....te_ops.stages import Expr, extended
from ...template import ceil_div
from .prologues import Prologue
from .slab import UNIT_CHANNELS, UNIT_WORDS, Slab, chunk_channel
from .statements import Code, Condition, Memory, all_of, below, integer, unravel
from .tensors import Tensor, numbers_of, run_length, words_in_registers

_SHALLOW = 3  # planes; with fewer, a thread's divisions for each of its lines would outweigh its copies
_MOST_UNROLLED = 16  # units of a thread


@dataclass(frozen=True)
class Box:
    """What one filling takes, and where it goes."""

    unit: Expr  # the slab's first, in shared memory
    sample: Expr
    group: Expr  # of the convolution
    channel: Expr  # the chunk's first, in that group
    origin: Sequence[Expr]  # the first input, which may lie in the padding


def is_copied(view: View, channels: int, precision: Precision) -> bool:
    """Whether a tensor's bytes can go straight to shared memory, where its parts then take just their room."""
    is_as_wide = view.dtype == ("float32" if precision.parts == 2 else precision.operand)
    return is_as_wide and run_length(view, channels) == UNIT_CHANNELS // precision.parts


def input_at(code: Code, at: Expr, size: int, padding_mode: str) -> tuple[Expr, Condition]:
    """Along one axis, the input that a place stands for, and whether there is one."""
    if padding_mode != "zeros":
        at, size = (integer(each).astype("int64") for each in (at, size))
        return code.named(extended(at, size, padding_mode).astype("int32")), True
    return at, below(at, size)


@dataclass(frozen=True)
class Filling:
    """A thread takes one group of channels at a few slots. A barrier must follow `finish`, and none need precede it."""

    code: Code
    slab: Slab
    shared: Memory  # of words
    source: Tensor
    channels: int  # of one of the convolution's groups
    precision: Precision
    thread: Expr
    threads: int
    prologue: Applied = Applied()
    operands: Sequence[Tensor] = ()
    padding_mode: str = "zeros"

    def start(self, box: Box) -> None:
        """Begins the copies that need no register. They land during the work that follows."""
        if not self._is_copied:
            return
        runs = self._runs(box, UNIT_CHANNELS // self.slab.parts)
        with self._slots(box) as (slot, voxel, inside):
            for part, (channel, exists) in enumerate(runs):
                address = self.source.address((box.sample, channel, *voxel))
                self.code.call("voxc_copy_async", self._address(box, part, slot), address, all_of(inside, exists))
        self.code.call("voxc_commit_copies")

    def finish(self, box: Box) -> None:
        """In place, and only on what this thread copied. The padding stays zero."""
        code, length = self.code, run_length(self.source.view, self.channels)
        runs = self._runs(box, min(length, UNIT_CHANNELS // self.slab.parts))
        length = UNIT_CHANNELS // len(runs)
        by_operand = [
            [
                value
                for channel, exists in runs
                for value in operand.read((box.sample, channel, 0, 0, 0), length, exists)
            ]
            for operand in self.operands
        ]
        by_channel = [[values[element] for values in by_operand] for element in range(UNIT_CHANNELS)]
        prologue = Prologue(code, self.prologue.expression, by_channel, self.source.view.dtype)
        exist = [exists if self.prologue else True for _, exists in runs for _ in range(length)]
        if self._is_copied:
            code.call("voxc_wait_copies", 0)
            if self.prologue or self.slab.parts > 1:
                with self._slots(box) as (slot, _, inside), code.when(inside):
                    self._store(box, slot, prologue.words(self._copied(box, slot), exist, self.precision))
            return
        with self._slots(box) as (slot, voxel, inside):
            reads = (self.source.read((box.sample, at, *voxel), length, all_of(inside, exists)) for at, exists in runs)
            kept = [all_of(inside, exists) for exists in exist] if self.prologue else exist
            self._store(box, slot, prologue.words([value for run in reads for value in run], kept, self.precision))

    @property
    def _is_copied(self) -> bool:
        return is_copied(self.source.view, self.channels, self.precision)

    @property
    def _line_and_group(self) -> Sequence[Expr]:
        """Neighbouring threads read neighbouring bytes."""
        lines = self.threads // self.slab.groups
        if self.source.view.is_channels_last:
            return unravel(self.thread, [lines, self.slab.groups])
        return unravel(self.thread, [self.slab.groups, lines])[::-1]

    def _runs(self, box: Box, length: int) -> list[tuple[Expr, Condition]]:
        """The first channel of each of the thread's runs, and whether the run exists."""
        slab, runs = self.slab, []
        for element in range(0, UNIT_CHANNELS, length):
            channel = self.code.named(
                box.channel + chunk_channel(slab.chunk, slab.parts, self._line_and_group[1], element), "channel"
            )
            runs.append(
                (box.group * self.channels + channel, self.channels % slab.chunk == 0 or below(channel, self.channels))
            )
        return runs

    @contextlib.contextmanager
    def _slots(self, box: Box) -> Iterator[tuple[Sequence[Expr], Sequence[Expr], Condition]]:
        """A loop over the thread's slots. It has the same few in every plane, so it divides only for the first."""
        code, (deep, high, wide), lines = self.code, self.slab.shape, self.threads // self.slab.groups
        turns, width = ceil_div(high * wide, lines), self.slab.reaches[2].slots
        with code.loop(turns, "turn", unrolled=deep < _SHALLOW and turns * deep <= _MOST_UNROLLED) as turn:
            y, x = map(code.named, unravel(turn * lines + self._line_and_group[0], [high, wide]), "yx")
            with code.when(all_of(high * wide % lines == 0 or below(y, high), wide == width or below(x, width))):
                (h, has_row), (w, has_column) = self._input(box, 1, y), self._input(box, 2, x)
                in_plane = code.named(all_of(has_row, has_column), "inside")
                with code.loop(deep, "z", unrolled=deep <= _MOST_UNROLLED) as z:
                    d, has_plane = self._input(box, 0, z)
                    yield (z, y, x), (d, h, w), all_of(in_plane, has_plane)

    def _input(self, box: Box, axis: int, slot: Expr) -> tuple[Expr, Condition]:
        at, size = box.origin[axis] + self.slab.reaches[axis].input(slot), self.source.view.shape[2 + axis]
        return input_at(self.code, at, size, self.padding_mode)

    def _address(self, box: Box, part: int, slot: Sequence[Expr]) -> Expr:
        return self.shared.address(UNIT_WORDS * (box.unit + self.slab.unit(part, self._line_and_group[1], slot)))

    def _copied(self, box: Box, slot: Sequence[Expr]) -> list[Expr]:
        words = self.code.registers("copied", [self.slab.parts * UNIT_WORDS], "uint32")
        for part in range(self.slab.parts):
            self.code.call("voxc_load_16", words.address(part * UNIT_WORDS), self._address(box, part, slot))
        return numbers_of(self.source.view.dtype, [words[number] for number in range(words.shape[0])])

    def _store(self, box: Box, slot: Sequence[Expr], parts: Sequence[Sequence[Expr]]) -> None:
        for part, words in enumerate(parts):
            held = words_in_registers(self.code, words)
            self.code.call("voxc_store_16", self._address(box, part, slot), held.address())


@contextlib.contextmanager
def rounds(
    code: Code, count: Expr, slabs: int, fillings: Callable[[Expr], Sequence[tuple[Filling, Box]]]
) -> Iterator[Expr]:
    """A loop whose body finds the slabs of its round filled. With two sets, the next round's copies land meanwhile."""

    def start(number: Expr) -> None:
        for filling, box in fillings(number):
            filling.start(box)

    start(0)
    with code.loop(count, "round", unrolled=False) as number:
        for filling, box in fillings(number):
            filling.finish(box)
        code.barrier()
        with code.when(number + 1 < count if slabs == 2 else False):
            start(number + 1)
        yield number
        with code.when(number + 1 < count if slabs == 1 else False):
            code.barrier()
            start(number + 1)
