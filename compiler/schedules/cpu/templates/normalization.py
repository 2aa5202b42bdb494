"""Normalisation for training: one pass that sums and one that maps, in vectors along whichever axis is contiguous."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....ir.operators import Norm, NormGradients
from ....target import CpuTarget
from ....te_ops.functions import narrow
from ....te_ops.norm import training
from ....te_ops.operands import Operands, Position
from ....te_ops.stages import Expr, Index, compute
from ...nest import Nest
from ...template import Template
from ..steps.voxel_blocks import VoxelBlocks, voxels_in


@dataclass(frozen=True)
class Normalization(Template[CpuTarget]):
    name = "normalization"
    computes = Norm | NormGradients

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        return {}

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        return cls()

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.source and isinstance(kernel.operator, Norm | NormGradients)
        # Each line of channels walks the block again, so both tensors' blocks must stay in the second cache.
        operands, tiles = Operands(kernel), VoxelBlocks(kernel.source, voxels_in(target.l2_bytes // 8, kernel))
        if isinstance(kernel.operator, Norm):
            element, small = training.forward(kernel.operator, operands, tiles.over_voxels)
        else:
            element, small = training.backward(kernel.operator, operands, tiles.over_voxels)
        result = compute("result", tiles.axes, lambda at: narrow(element(tiles.position(at)), kernel.dtype))
        nest = Nest(operands.parameters(result=result, **small))
        tiles.schedule_sums(nest, operands)
        if not kernel.result:
            return nest.function()

        def locate(at: Index) -> tuple[Position, Expr]:
            own = tiles.position(at)
            return (own.sample, own.channel, 0, 0, own.voxel), tiles.exists(at)

        nest.arrange(result, ["step", "line"] if kernel.source.is_channels_last else ["step"])
        nest.parallel(result, tiles.task)
        return nest.scattered(result, kernel.result, locate)
