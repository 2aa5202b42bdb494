"""Kernels that memory bounds, where a thread takes a run of 16 bytes: an epilogue alone, pooling and statistics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from ....codegen.cuda import THREADS, VECTOR_BYTES
from ....ir.kernel import Copy, Kernel, Moments, item_bytes
from ....ir.operators import Pooling
from ....ir.sizes import common_divisor
from ....ir.view import View
from ....target import CudaTarget
from ....te_ops.functions import lowest, maximum
from ....te_ops.operands import Operands
from ....te_ops.pooling import window as pooling
from ....te_ops.scalars import evaluate
from ....te_ops.stages import Expr
from ...template import ceil_div
from ..cost import WARP, Cost, view_bytes
from ..warps.families import OfWarps, useful
from ..warps.results import result_run
from ..warps.statements import Code, all_of, at_most, below, integer, unravel
from ..warps.statistics import Statistics, statistics_words
from ..warps.tensors import WORD_BYTES, Arguments, Position, run_length
from ..warps.tiling import Tiling

_RUN = VECTOR_BYTES // 2
_UNROLLED_TAPS = 27
_FEWEST_CHANNELS = 16


def _inner_axis(view: View) -> int:
    return 1 if view.is_channels_last else 4


def _is_in_runs(view: View, axis: int) -> bool:
    return run_length(view, common_divisor(view.shape[axis], _RUN), axis) * item_bytes(view.dtype) == VECTOR_BYTES


@dataclass(frozen=True)
class _InRuns(OfWarps):
    """Neighbouring threads have neighbouring runs of 8 results."""

    @classmethod
    def objection(cls, kernel: Kernel, target: CudaTarget) -> str | None:
        result = kernel.views["result"]
        if result.shape[axis := _inner_axis(result)] % _RUN or not all(
            _is_in_runs(view, axis) for view in kernel.views.values()
        ):
            return "its tensors do not lie in runs of 16 bytes"
        return None if _moves_bits(kernel) else super().objection(kernel, target)

    @classmethod
    def suits(cls, kernel: Kernel, target: CudaTarget) -> bool:
        """A warp's accesses of 4 bytes fill whole lines of the cache already."""
        return any(item_bytes(view.dtype) == 2 for view in kernel.views.values())

    @staticmethod
    def _count(kernel: Kernel) -> int:
        return math.prod(kernel.views["result"].shape) // _RUN

    @staticmethod
    def _position(code: Code, kernel: Kernel, run: Expr) -> Position:
        result = kernel.views["result"]
        order = [0, 2, 3, 4, 1] if result.is_channels_last else [0, 1, 2, 3, 4]
        *outer, inner = (result.shape[axis] for axis in order)
        *indices, last = unravel(run, [*outer, inner // _RUN])
        return [code.named([*indices, last * _RUN][order.index(axis)]) for axis in range(5)]

    @staticmethod
    def _finished(
        code: Code, arguments: Arguments, kernel: Kernel, position: Position, values: Sequence[Expr]
    ) -> list[Expr]:
        axis = _inner_axis(kernel.views["result"])
        operands = [each.read(position, _RUN, axis=axis) for each in arguments.operands("epilogue", kernel.epilogue)]
        return [code.value(evaluate(kernel.epilogue.expression, inputs)) for inputs in zip(values, *operands)]


def _moves_bits(kernel: Kernel) -> bool:
    is_copy = isinstance(kernel.operator, Copy) and not kernel.epilogue
    return is_copy and kernel.source is not None and kernel.source.dtype == kernel.dtype == "uint16"


@dataclass(frozen=True)
class MapInRuns(_InRuns):
    name = "elementwise_runs"
    computes = Copy

    runs: int  # of a thread, whose loads are then in flight together

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        return {"runs": (1, 2, 4)}

    @classmethod
    def default(cls, kernel: Kernel, target: CudaTarget) -> Self:
        fills_twice = cls._count(kernel) >= 2 * target.multiprocessors * target.resident_threads
        return cls(2 if fills_twice and len(kernel.epilogue.operands) < 5 else 1)

    def costs(self, kernel: Kernel, target: CudaTarget) -> list[Cost]:
        instructions = self.runs * (30 + _RUN * (2 + len(kernel.epilogue)))
        moved = view_bytes(*kernel.views.values())
        return [Cost.of_threads(ceil_div(self._count(kernel), self.runs), 32 + 8 * self.runs, instructions, moved)]

    def schedule(self, kernel: Kernel, target: CudaTarget) -> Any:
        code, count = Code(), self._count(kernel)
        arguments, axis = Arguments(code, kernel), _inner_axis(kernel.views["result"])
        with code.launch(ceil_div(count, self.runs * THREADS), THREADS) as (block, thread):
            runs = [code.named((block * self.runs + turn) * THREADS + thread, "run") for turn in range(self.runs)]
            # Every load comes before the first store, and none is behind a condition.
            positions = [self._position(code, kernel, at_most(run, count - 1)) for run in runs]
            results: list[Any] = []
            for position in positions:
                if _moves_bits(kernel):
                    results.append(words := code.registers("words", [VECTOR_BYTES // WORD_BYTES], "uint32"))
                    code.call("voxc_read_16", words.address(), arguments["source"].address(position))
                else:
                    zeros = [tirx.const(0, "float32")] * _RUN
                    values = arguments["source"].read(position, _RUN, axis=axis) if kernel.source else zeros
                    results.append(self._finished(code, arguments, kernel, position, values))
            for run, position, result in zip(runs, positions, results):
                with code.when(below(run, count)):
                    if _moves_bits(kernel):
                        code.call("voxc_write_16", arguments["result"].address(position), result.address())
                    else:
                        arguments["result"].write(position, result, axis)
        return arguments.function()


@dataclass(frozen=True)
class PoolInRuns(_InRuns):
    name = "pool_runs"
    computes = Pooling

    threads: int  # of a block

    @classmethod
    def objection(cls, kernel: Kernel, target: CudaTarget) -> str | None:
        return super().objection(kernel, target) if kernel.views["result"].is_channels_last else "its result is planar"

    @classmethod
    def suits(cls, kernel: Kernel, target: CudaTarget) -> bool:
        """Its sums are float32, which is too little for a long window of wide numbers."""
        return item_bytes(kernel.views["source"].dtype) == 2

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        return {"threads": (32, 64, 128, 256)}

    @classmethod
    def default(cls, kernel: Kernel, target: CudaTarget) -> Self:
        return cls(THREADS if cls._count(kernel) >= THREADS * target.multiprocessors else WARP)

    def costs(self, kernel: Kernel, target: CudaTarget) -> list[Cost]:
        instructions = 60 + 30 * math.prod(kernel.pooling.kernel)
        return [
            Cost.of_threads(self._count(kernel), 64, instructions, view_bytes(*kernel.views.values()), self.threads)
        ]

    def schedule(self, kernel: Kernel, target: CudaTarget) -> Any:
        code, count, window = Code(), self._count(kernel), kernel.pooling
        arguments, taps = Arguments(code, kernel), math.prod(window.kernel)
        with code.launch(ceil_div(count, self.threads), self.threads) as (block, thread):
            run = code.named(block * self.threads + thread, "run")
            with code.when(below(run, count)):
                position, total = self._position(code, kernel, run), code.registers("total", [_RUN])
                for number in range(_RUN):
                    total[number] = lowest("float32") if window.kind == "max" else 0
                with code.loop(taps, "tap", unrolled=taps <= _UNROLLED_TAPS) as tap:
                    axes = zip(position[2:], unravel(tap, window.kernel), window.stride, window.dilation, window.before)
                    voxel = [code.named(at * stride + step * gap - before) for at, step, stride, gap, before in axes]
                    with code.when(all_of(*map(below, voxel, window.volume))):
                        for number, value in enumerate(arguments["source"].read((*position[:2], *voxel), _RUN)):
                            total[number] = (
                                maximum(value, total[number]) if window.kind == "max" else total[number] + value
                            )
                output = [integer(at).astype("int64") for at in position]
                values = [pooling.value(Operands(kernel), total[number], output) for number in range(_RUN)]
                arguments["result"].write(position, self._finished(code, arguments, kernel, position, values))
        return arguments.function()


@dataclass(frozen=True)
class StatisticsInRuns(OfWarps):
    """As a convolution gathers them. It needs float64 only at the end, of which most cards have very little."""

    name = "statistics_runs"
    computes = Moments
    gathers_statistics = True

    patches: int  # of 16 voxels, for a warp
    warps: int  # of a block, along the voxels

    @classmethod
    def objection(cls, kernel: Kernel, target: CudaTarget) -> str | None:
        source = kernel.views["source"]
        if source.shape[2:4] != (1, 1) or not _is_in_runs(source, 1):
            return "it only reads a channels-last tensor whose voxels are one row"
        return super().objection(kernel, target)

    @classmethod
    def suits(cls, kernel: Kernel, target: CudaTarget) -> bool:
        return kernel.views["source"].shape[1] >= _FEWEST_CHANNELS

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        patches = ceil_div(kernel.views["source"].shape[4], 16)
        return {"patches": useful((1, 2, 4, 8), patches), "warps": useful((1, 2, 4, 8), patches)}

    @classmethod
    def default(cls, kernel: Kernel, target: CudaTarget) -> Self:
        space = cls.space(kernel, target)
        return cls.best(
            (cls(patches, warps) for patches in space["patches"] for warps in space["warps"]), kernel, target
        )

    def costs(self, kernel: Kernel, target: CudaTarget) -> list[Cost]:
        tiling = self._tiling(kernel)
        instructions = 200 + 4 * tiling.lane_rows * tiling.lane_columns
        moved = view_bytes(kernel.source) + 2 * tiling.blocks * tiling.block_columns * VECTOR_BYTES
        return [Cost(tiling.blocks, tiling.threads, 96, instructions, moved)]

    def schedule(self, kernel: Kernel, target: CudaTarget) -> Any:
        code, tiling = Code(), self._tiling(kernel)
        arguments = Arguments(code, kernel)
        source, statistics = arguments["source"], Statistics(code, arguments, kernel, tiling)
        with code.launch(tiling.blocks, tiling.threads) as (block, thread):
            sums = statistics.lane_sums(seat := tiling.seat(code, block, thread))
            first, last = code.named(seat.first_voxel()[2], "voxel"), tiling.volume[2] - 1
            with code.loop(tiling.lane_columns // tiling.run, "run") as run:
                channel = code.named(at_most(seat.column(run * tiling.run), tiling.columns - tiling.run))
                if sums.has_pivots:
                    pivots = source.read((seat.sample, channel, 0, 0, at_most(first, last)), tiling.run)
                    sums.take_pivots(run * tiling.run, pivots)
                with code.loop(tiling.lane_rows, "row") as row:
                    voxel = first + seat.row_step(row)[2]
                    values = source.read((seat.sample, channel, 0, 0, at_most(voxel, last)), tiling.run)
                    with code.when(seat.has_voxel((0, 0, voxel))):
                        sums.add(run * tiling.run, values)
            sums.gather(code.shared("records", [statistics_words(kernel, tiling)]))
        statistics.make_terms()
        return arguments.function()

    def _tiling(self, kernel: Kernel) -> Tiling:
        batch, channels, *volume = kernel.views["source"].shape
        return Tiling(
            batch, 1, channels, tuple(volume), 16, 2, self.patches, (1, 1, self.warps), 32, 1, result_run(kernel, 32)
        )
