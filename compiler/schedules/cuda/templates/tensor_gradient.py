"""The weight gradient on tensor cores. Blocks take splits of the voxels, and a second launch adds them in order."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ....ir.kernel import Applied, Kernel, item_bytes
from ....ir.operators import WeightGradient
from ....ir.sizes import larger
from ....target import CudaTarget
from ...layouts import along_channels
from ...template import ceil_div
from ..cost import WARP, Cost, view_bytes
from ..warps.atom import LONGEST_CHAIN, MMA, tensor_precision
from ..warps.estimate import MEMORY_LATENCY, SCHEDULERS, filling_instructions, warp_cycles, with_phases
from ..warps.families import OnTensorCores, patch_widths, useful
from ..warps.filling import is_copied
from ..warps.gradient import Gradient
from ..warps.slab import UNIT_BYTES
from ..warps.statements import Code
from ..warps.tensors import Arguments

_MOST_WARPS = 12  # three taps along the height, on each of four schedulers
_MOST_ROUNDS = 1024  # of a block, whose float32 totals would else lose digits
_LONGEST_COARSE_CHAIN = 4096  # MMAs; their drift is then a tenth of float16's rounding
_SPARE_REGISTERS, _FILLING_REGISTERS = 40, 64


@dataclass(frozen=True)
class TensorGradient(OnTensorCores):
    name = "gradient_tensor"
    computes = WeightGradient
    layouts = staticmethod(along_channels)
    turns = (
        ("width", "patches"),
        ("taps", "filters", "channels"),
        ("spreads", "filter_warps", "channel_warps", "stages", "waves"),
    )

    width: int  # of a patch of 16 voxels
    patches: tuple[int, ...]  # of a box, along D, H and W
    taps: tuple[int, ...]  # of a warp
    spreads: bool  # a block has warps for each tap along the height
    filters: int  # of a warp
    channels: int
    filter_warps: int
    channel_warps: int
    stages: int  # sets of slabs
    waves: int  # blocks for each multiprocessor, which decides the splits

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        layer = kernel.convolution
        counts = [useful((1, 2, 4, 8), ceil_div(size, least)) for size, least in zip(layer.out_volume, (1, 1, 4))]
        held = itertools.product(*(sorted({1, taps}) for taps in layer.kernel))
        return {
            "width": patch_widths(layer.out_volume),
            "patches": [each for each in itertools.product(*counts) if math.prod(each) <= 32],
            "taps": [each for each in held if math.prod(each) <= 27],
            "spreads": (False, True) if layer.kernel[1] > 1 else (False,),
            "filters": useful((16, 32, 64), layer.group_filters),
            "channels": useful((16, 32, 64), layer.group_channels),
            "filter_warps": useful((1, 2, 4), ceil_div(layer.group_filters, 16)),
            "channel_warps": useful((1, 2, 4), ceil_div(layer.group_channels, 16)),
            "stages": (1, 2),
            "waves": (1, 2, 3, 4, 8),
        }

    @classmethod
    def default(cls, kernel: Kernel, target: CudaTarget) -> Self:
        """From the smallest knobs, and from a warp that holds the taps along the depth and the width."""
        space, (deep, _, wide) = cls.space(kernel, target), kernel.convolution.kernel
        smallest = cls(space["width"][0], (1, 1, 1), (1, 1, 1), False, 16, 16, 1, 1, 1, 1)
        warps: dict[str, Any] = {name: min(space[name][-1], 2) for name in ("filter_warps", "channel_warps")}
        usual = replace(smallest, taps=(deep, 1, wide), spreads=space["spreads"][-1], **warps)
        return cls.descended([smallest, *[usual] * usual.is_legal(kernel, target)], kernel, target)

    def is_legal(self, kernel: Kernel, target: CudaTarget) -> bool:
        if self.spreads and self.taps[1] > 1:
            return False
        gradient = self._gradient(kernel, target)
        is_accurate = gradient.precision.parts == 1 or gradient.chain <= LONGEST_CHAIN
        return is_accurate and gradient.threads <= _MOST_WARPS * WARP and super().is_legal(kernel, target)

    def costs(self, kernel: Kernel, target: CudaTarget) -> list[Cost]:
        gradient, layer = self._gradient(kernel, target), kernel.convolution
        precision, (down, across), lines = gradient.precision, gradient.mmas, math.prod(self.patches[1:])
        sides = list(
            zip(
                gradient.slabs,
                (kernel.views["gradient"], kernel.views["source"]),
                (layer.group_filters, layer.group_channels),
            )
        )
        sums = 4 * math.prod(self.taps) * down * across
        rights = lines * len(gradient.loads) * math.prod(self.taps[1:]) * across // 2 * precision.parts
        loads = rights + math.prod(self.patches) * down * precision.parts
        is_ragged = any(size % box for size, box in zip(layer.out_volume[1:], gradient.box[1:]))
        others = 4 * rights * is_ragged + 16 * lines + sums * gradient.flushes
        fetched = sum(math.prod(slab.shape) * slab.chunk * item_bytes(view.dtype) for slab, view, _ in sides)
        a_round = warp_cycles(target, gradient.chain * sums // 4, loads, others, fetched * WARP / gradient.threads)
        filling = sum(filling_instructions(*side, precision, Applied(), gradient.threads) for side in sides)
        overlaps = gradient.sets == 2 and all(is_copied(view, channels, precision) for _, view, channels in sides)
        waits = max(MEMORY_LATENCY - SCHEDULERS * a_round * overlaps, 0)

        live = 4 * precision.parts * (down * min(self.taps[0] + 1, self.patches[0]) + across)
        registers = sums + max(sums * gradient.flushes + live + _SPARE_REGISTERS, _FILLING_REGISTERS)
        shares, shared = 4 * math.prod(gradient.share_shape), gradient.sets * gradient.set_units * UNIT_BYTES
        moved = view_bytes(kernel.source, kernel.gradient) + shares
        launch = Cost(gradient.splits * math.prod(gradient.tiles), gradient.threads, registers, 0, moved, shared)
        rounds, (blocks, warps) = gradient.rounds, gradient.adding_launch
        return [
            with_phases(launch, target, rounds * a_round, rounds * filling + sums, rounds * waits),
            Cost(blocks, warps * WARP, 32, 60 + 3 * gradient.splits / warps, shares + view_bytes(kernel.result)),
        ]

    def done_flops(self, kernel: Kernel, target: CudaTarget) -> int:
        gradient = self._gradient(kernel, target)
        voxels = math.prod(gradient.boxes) * gradient.chain * MMA.terms
        return 2 * voxels * math.prod(gradient.share_shape[1:])

    def schedule(self, kernel: Kernel, target: CudaTarget) -> Any:
        code, gradient = Code(), self._gradient(kernel, target)
        arguments, shares = Arguments(code, kernel), code.workspace("shares", gradient.share_shape)
        gradient.write_shares(code, arguments, shares)
        gradient.add_shares(code, arguments, shares)
        return arguments.function()

    @functools.lru_cache(maxsize=4)  # noqa: B019
    def _gradient(self, kernel: Kernel, target: CudaTarget) -> Gradient:
        assert (precision := tensor_precision(kernel))
        taps = (self.taps, kernel.convolution.kernel[1] if self.spreads else 1)
        sides = ((self.filters, self.channels), (self.filter_warps, self.channel_warps))
        whole = Gradient(kernel, precision, self.width, self.patches, *taps, *sides, self.stages, 1)
        longest = _MOST_ROUNDS if precision.parts > 1 else _LONGEST_COARSE_CHAIN // whole.chain
        filling = self.waves * target.multiprocessors // math.prod(whole.tiles)
        return replace(whole, most_splits=larger(filling, ceil_div(whole.rounds, longest)))
