"""Where a box of the input lies in shared memory. Each tap of a convolution is then only another address."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ....te_ops.stages import Expr
from ..cost import round_up
from .statements import ravel, select, unravel

UNIT_BYTES, UNIT_CHANNELS, UNIT_WORDS = 16, 8, 4
_BANK_UNITS = 8  # so many units fill the banks once, and a quarter of a warp accesses them together


@dataclass(frozen=True)
class Reach:
    """The inputs that a box reads along one axis. Each has a slot, and neighbouring outputs read neighbouring slots.

    So the phases of a stride lie apart, and so do taps that a dilation keeps from sharing any input.
    """

    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1

    @property
    def slots(self) -> int:
        return max(self.tap_slots) + self.outputs

    @functools.cached_property
    def tap_slots(self) -> list[int]:
        """For each tap, the slot that the box's first output reads."""
        slots, last, end = [0] * self.taps, None, 0
        for tap in sorted(range(self.taps), key=lambda tap: tap * self.dilation % self.stride):
            steps, rest = (self.outputs, 0) if last is None else divmod((tap - last) * self.dilation, self.stride)
            slots[tap] = end if rest or not 0 < steps < self.outputs else end - self.outputs + steps
            last, end = tap, slots[tap] + self.outputs
        return slots

    def loads(self, starts: Sequence[int]) -> dict[int, list[tuple[int, int]]]:
        """For outputs at these places, the taps and the outputs that each slot serves, in the order of the input."""
        served = defaultdict(list)
        for tap, slot in enumerate(self.tap_slots):
            for number, start in enumerate(starts):
                served[slot + start].append((tap, number))
        return dict(sorted(served.items(), key=lambda each: self.input(each[0])))

    def input(self, slot: Expr) -> Expr:
        """How far a slot's input is from the first that the box reads."""
        shift: Expr = 0
        known = 0
        for first, tap in sorted(zip(self.tap_slots, range(self.taps))):
            if (own_shift := tap * self.dilation - first * self.stride) != known:
                shift, known = select(slot >= first, own_shift, shift), own_shift
        return slot * self.stride + shift


@dataclass(frozen=True)
class Slab:
    """It is `[part][group of 8 channels][z][y][x]`, in units of 16 bytes.

    Eight neighbouring slots are 128 contiguous bytes at any offset, so no tap has a bank conflict.
    """

    reaches: tuple[Reach, ...]
    chunk: int  # channels
    parts: int
    row: int = _BANK_UNITS  # the slots of a row that are read together; with 4, those of the next row come too

    @property
    def groups(self) -> int:
        return self.chunk // UNIT_CHANNELS

    @functools.cached_property
    def shape(self) -> tuple[int, int, int]:
        """With each row padded where two are read together, so that they fall on different banks."""
        deep, high, wide = (reach.slots for reach in self.reaches)
        return deep, high, wide if self.row >= _BANK_UNITS else round_up(wide - self.row, _BANK_UNITS) + self.row

    @functools.cached_property
    def group_units(self) -> int:
        """Padded so that the threads that fill neighbouring groups of a few slots meet no bank twice."""
        skew = max(_BANK_UNITS // self.groups, 1) % _BANK_UNITS
        return round_up(math.prod(self.shape) - skew, _BANK_UNITS) + skew

    @property
    def units(self) -> int:
        return self.parts * self.groups * self.group_units

    def unit(self, part: Expr, group: Expr, slot: Sequence[Expr]) -> Expr:
        return (part * self.groups + group) * self.group_units + ravel(slot, self.shape)


def chunk_channel(chunk: int, parts: int, group: Expr, element: Expr) -> Expr:
    """Which channel of a chunk is an element of a group.

    In two parts, a group first holds two units of float32. They come from the two halves of the chunk, so that
    neighbouring threads copy neighbouring bytes.
    """
    part, within = unravel(element, [parts, UNIT_CHANNELS // parts])
    return part * (chunk // parts) + group * (UNIT_CHANNELS // parts) + within
