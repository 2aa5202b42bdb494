"""Stems and depthwise layers by plain multiply-adds, out of a slab. A lane has 8 filters, and stores them at once."""

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....ir.precision import HALVES, Precision
from ....ir.view import View
from ....target import CudaTarget
from ....te_ops.operands import Array
from ....te_ops.scalars import evaluate
from ....te_ops.stages import TAPS, Expr, Index, at_most
from ...columns import column_count
from ...template import ceil_div
from ..cost import Cost, view_bytes
from ..steps.windows import Columns
from ..warps.estimate import MEMORY_LATENCY, ending_instructions, filling_instructions
from ..warps.families import FEWEST_CHANNELS, MOST_WARPS, OfWarps, box_space, useful
from ..warps.filling import Box, Filling, input_at
from ..warps.results import Results, result_run
from ..warps.slab import UNIT_CHANNELS, UNIT_WORDS, Reach, Slab
from ..warps.statements import Code, Memory, all_of, below, pick, ravel, unravel
from ..warps.statistics import statistics_words
from ..warps.tensors import WORD_BYTES, Arguments, Tensor, moved, numbers_of, run_length
from ..warps.tiling import Seat, Tiling

_MOST_SHARED_TAPS = 7  # each takes 8 registers
_SPARE_REGISTERS = 56
_FEWEST_FILTERS = 16
Inputs = Callable[[Expr, Sequence[Expr]], Sequence[Expr]]  # of a channel and a slot, one for each of a lane's filters


@dataclass(frozen=True)
class _SlabDirect(OfWarps):
    computes = Convolution
    gathers_statistics = True
    extends_padding = True

    width: int  # of a patch of 16 voxels
    along: int  # the axis of a warp's line of patches; one load serves all the taps along it
    patches: int  # of a warp
    warps: tuple[int, ...]  # of a block, along D, H and W

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        return box_space(kernel.convolution.out_volume, (1, 2, 3, 4))

    @classmethod
    def default(cls, kernel: Kernel, target: CudaTarget) -> Self:
        return cls.descended([cls._smallest(kernel, target)], kernel, target)

    @classmethod
    def _smallest(cls, kernel: Kernel, target: CudaTarget) -> Self:
        return cls(**{name: choices[0] for name, choices in cls.space(kernel, target).items()})

    @abc.abstractmethod
    def _tiling(self, kernel: Kernel) -> Tiling: ...

    @abc.abstractmethod
    def _slab_words(self, kernel: Kernel, slab: Slab) -> int: ...

    @abc.abstractmethod
    def _instructions(self, kernel: Kernel, slab: Slab, threads: int) -> tuple[float, float]:
        """Those of a thread to fill the slab, and to load its inputs for one slot."""

    @abc.abstractmethod
    def _fill(
        self, code: Code, arguments: Arguments, kernel: Kernel, seat: Seat, slab: Slab, shared: Memory
    ) -> Inputs: ...

    def is_legal(self, kernel: Kernel, target: CudaTarget) -> bool:
        return self._tiling(kernel).threads <= 32 * MOST_WARPS and super().is_legal(kernel, target)

    def costs(self, kernel: Kernel, target: CudaTarget) -> list[Cost]:
        layer, tiling = kernel.convolution, self._tiling(kernel)
        slab, line = self._slab(kernel, tiling), self._line(kernel, tiling)
        filling, loading = self._instructions(kernel, slab, tiling.threads)
        sums = tiling.lane_rows * tiling.lane_columns
        step = line.taps * (sums + 2 * tiling.lane_columns) + 2 * len(line.loads(tiling.patch_starts)) * loading + 12
        steps = layer.group_channels * math.prod(layer.kernel) // line.taps
        registers = sums + line.taps * tiling.lane_columns + _SPARE_REGISTERS
        instructions = filling + steps * step + ending_instructions(kernel, tiling)
        shared, traffic = self._shared_words(kernel, tiling) * WORD_BYTES, view_bytes(kernel.source, kernel.result)
        return [Cost(tiling.blocks, tiling.threads, registers, instructions, traffic, shared, True, MEMORY_LATENCY)]

    def schedule(self, kernel: Kernel, target: CudaTarget) -> Any:
        code, layer, tiling, packed = (
            Code(),
            kernel.convolution,
            self._tiling(kernel),
            self.packed_format(kernel, target),
        )
        arguments, slab, line = Arguments(code, kernel, packed), self._slab(kernel, tiling), self._line(kernel, tiling)
        weights = Tensor(code, "weights", View.planar(arguments.weights.shape, "float32"), arguments.weights.flat())
        results = Results(code, arguments, kernel, tiling)
        stepped = [taps // (line.taps if axis == self.along else 1) for axis, taps in enumerate(layer.kernel)]
        with code.launch(tiling.blocks, tiling.threads) as (block, thread):
            seat, shared = tiling.seat(code, block, thread), code.shared("slab", [self._shared_words(kernel, tiling)])
            inputs = self._fill(code, arguments, kernel, seat, slab, shared)
            code.barrier()
            total = code.registers("total", [tiling.lane_rows, tiling.lane_columns])
            total.clear()
            first = [code.named(at - start) for at, start in zip(seat.first_voxel(), seat.origin)]
            with code.loop(layer.group_channels * math.prod(stepped), unrolled=False) as step:
                channel, *taps = map(code.named, unravel(step, [layer.group_channels, *stepped]))
                taps = [at if count > 1 else 0 for at, count in zip(taps, stepped)]
                start = [at + pick(tap, reach.tap_slots) for at, tap, reach in zip(first, taps, slab.reaches)]
                held = code.registers("taps", [line.taps, tiling.lane_columns])
                with code.loop(line.taps, "tap") as tap, code.loop(tiling.lane_columns // tiling.run, "run") as run:
                    position = (seat.group, channel, *moved(taps, self.along, tap), seat.column(run * tiling.run))
                    for number, weight in enumerate(weights.read(position, tiling.run, axis=-1)):
                        held[tap, run * tiling.run + number] = weight
                for slot, served in line.loads(tiling.patch_starts).items():
                    with code.loop(2, "lower") as lower:
                        place = [at + ahead for at, ahead in zip(moved(start, self.along, slot), seat.row_step(lower))]
                        values = code.registers("inputs", [tiling.lane_columns])
                        for number, value in enumerate(inputs(channel, place)):
                            values[number] = value
                        for tap, patch in served:
                            with code.loop(tiling.lane_columns, "column") as column:
                                total[2 * patch + lower, column] += values[column] * held[tap, column]
            results.write(seat, lambda row, column: total[row, column], shared)
        results.finish()
        return arguments.function()

    def packed_format(self, kernel: Kernel, target: CudaTarget) -> "_ByTap":
        layer, tiling = kernel.convolution, self._tiling(kernel)
        axes = {"group": tiling.groups, "channel": layer.group_channels, **dict(zip(TAPS, layer.kernel))}
        return _ByTap.of(kernel, {**axes, "column": tiling.column_blocks * tiling.block_columns})

    def _slab(self, kernel: Kernel, tiling: Tiling) -> Slab:
        layer = kernel.convolution
        reaches = tuple(map(Reach, tiling.box, layer.kernel, layer.stride, layer.dilation))
        return Slab(reaches, tiling.warp_columns, 1, self.width)

    def _line(self, kernel: Kernel, tiling: Tiling) -> Reach:
        """With the taps that a step takes along a warp's line."""
        reach = self._slab(kernel, tiling).reaches[self.along]
        return reach if reach.taps <= _MOST_SHARED_TAPS else Reach(reach.outputs)

    def _shared_words(self, kernel: Kernel, tiling: Tiling) -> int:
        return max(self._slab_words(kernel, self._slab(kernel, tiling)), statistics_words(kernel, tiling))


@dataclass(frozen=True)
class Stem(_SlabDirect):
    """The slab is float32 in any precision, since raw intensities have a large mean."""

    name = "stem"
    turns = (("width", "along", "patches"), ("patches", "warps", "filter_warps"))

    filter_warps: int  # of a block, which share its slab

    @classmethod
    def suits(cls, kernel: Kernel, target: CudaTarget) -> bool:
        layer, is_last = kernel.convolution, kernel.views["result"].is_channels_last
        is_stem = layer.group_channels < FEWEST_CHANNELS and layer.group_filters >= _FEWEST_FILTERS and is_last
        return is_stem and cls._smallest(kernel, target).is_legal(kernel, target)

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        return {**super().space(kernel, target), "filter_warps": useful((1, 2, 4), ceil_div(column_count(kernel), 32))}

    def _tiling(self, kernel: Kernel) -> Tiling:
        layer, columns = kernel.convolution, column_count(kernel)
        filters = min((32, 16), key=lambda count: ceil_div(columns, count) * count)
        box = (self.width, self.along, self.patches, self.warps)
        warps = (filters, self.filter_warps, result_run(kernel, filters))
        return Tiling(layer.batch, layer.groups, columns, layer.out_volume, *box, *warps)

    def _slab_words(self, kernel: Kernel, slab: Slab) -> int:
        return kernel.convolution.group_channels * math.prod(slab.shape)

    def _instructions(self, kernel: Kernel, slab: Slab, threads: int) -> tuple[float, float]:
        return ceil_div(self._slab_words(kernel, slab), threads) * (30 + len(kernel.prologue)), 2

    def _fill(self, code: Code, arguments: Arguments, kernel: Kernel, seat: Seat, slab: Slab, shared: Memory) -> Inputs:
        layer, threads, source = kernel.convolution, seat.tiling.threads, arguments["source"]
        sizes, words = [layer.group_channels, *slab.shape], self._slab_words(kernel, slab)
        with code.loop(turns := ceil_div(words, threads), "turn", unrolled=turns <= 16) as turn:
            word = code.named(turn * threads + seat.thread, "word")
            with code.when(words % threads == 0 or below(word, words)):
                channel, *slot = map(code.named, unravel(word, sizes))
                inputs = (
                    start + reach.input(at) for start, reach, at in zip(_first_input(layer, seat), slab.reaches, slot)
                )
                voxel, inside = zip(
                    *(input_at(code, at, size, layer.padding_mode) for at, size in zip(inputs, layer.volume))
                )
                position = (seat.sample, seat.group * layer.group_channels + channel, *voxel)
                value = code.registers("value", [1])
                value.clear()
                with code.when(all_of(*inside)):
                    operands = (each[position] for each in arguments.operands("prologue", kernel.prologue))
                    value[0] = evaluate(kernel.prologue.expression, [source[position], *operands])
                shared[word] = tirx.reinterpret("uint32", value[0])

        def inputs_of(channel: Expr, slot: Sequence[Expr]) -> Sequence[Expr]:
            word = code.value(shared[ravel([channel, *slot], sizes)])
            return numbers_of("float32", [word]) * seat.tiling.lane_columns

        return inputs_of


@dataclass(frozen=True)
class Depthwise(_SlabDirect):
    """For a source of 16 bits, whose 8 channels at one slot are one access."""

    name = "depthwise"
    turns = (("width", "along", "patches"), ("patches", "warps"))

    @classmethod
    def objection(cls, kernel: Kernel, target: CudaTarget) -> str | None:
        if (kernel.convolution.group_channels, column_count(kernel)) != (1, 1):
            return "a group has more than one channel, filter or phase"
        return super().objection(kernel, target) if kernel.views["source"].dtype in HALVES else "its source is wide"

    @classmethod
    def suits(cls, kernel: Kernel, target: CudaTarget) -> bool:
        channels = kernel.convolution.channels
        is_in_runs = channels >= _FEWEST_FILTERS and run_length(kernel.views["source"], channels) > 1
        return is_in_runs and cls._smallest(kernel, target).is_legal(kernel, target)

    def _tiling(self, kernel: Kernel) -> Tiling:
        layer, box = kernel.convolution, (self.width, self.along, self.patches, self.warps)
        return Tiling(layer.batch, 1, layer.channels, layer.out_volume, *box, 4 * UNIT_CHANNELS, 1, UNIT_CHANNELS)

    def _slab_words(self, kernel: Kernel, slab: Slab) -> int:
        return slab.units * UNIT_WORDS

    def _instructions(self, kernel: Kernel, slab: Slab, threads: int) -> tuple[float, float]:
        source, channels = kernel.views["source"], kernel.convolution.channels
        return filling_instructions(slab, source, channels, Precision(source.dtype), kernel.prologue, threads), 14

    def _fill(self, code: Code, arguments: Arguments, kernel: Kernel, seat: Seat, slab: Slab, shared: Memory) -> Inputs:
        layer, source = kernel.convolution, arguments["source"]
        threads = (Precision(source.view.dtype), seat.thread, seat.tiling.threads)
        prologue = (kernel.prologue, arguments.operands("prologue", kernel.prologue), layer.padding_mode)
        filling = Filling(code, slab, shared, source, layer.channels, *threads, *prologue)
        box = Box(0, seat.sample, 0, seat.tile * slab.chunk, _first_input(layer, seat))
        filling.start(box)
        filling.finish(box)

        def inputs_of(_: Expr, slot: Sequence[Expr]) -> Sequence[Expr]:
            words = code.registers("words", [UNIT_WORDS], "uint32")
            code.call("voxc_load_16", words.address(), shared.address(UNIT_WORDS * slab.unit(0, seat.lane & 3, slot)))
            return numbers_of(source.view.dtype, [words[number] for number in range(UNIT_WORDS)])

        return inputs_of


@dataclass(frozen=True)
class _ByTap(Columns):
    """For a depthwise layer the columns are its groups."""

    def schedule(self) -> Any:
        def element(given: Array, at: Index) -> Expr:
            groups = self.weights.shape[0]
            if self.axes["group"] == groups:
                return self.element(given, at.group, at.column, at.channel, at.on(TAPS))
            return self.element(given, at_most(at.column, groups - 1), at.group, at.channel, at.on(TAPS))

        return self.moved(element)


def _first_input(layer: Convolution, seat: Seat) -> list[Expr]:
    return [at * stride - before for at, stride, before in zip(seat.origin, layer.stride, layer.before)]
