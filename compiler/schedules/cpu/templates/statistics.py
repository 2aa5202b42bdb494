"""A norm's statistics, where the kernel that wrote the tensor could not gather them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel, Moments
from ....target import CpuTarget
from ....te_ops.norm.statistics import first_value, norm_terms, sets_of
from ....te_ops.norm.terms import moment, wide
from ....te_ops.operands import Operands
from ...nest import Nest
from ...template import Template
from ..steps.voxel_blocks import VoxelBlocks, voxels_in


@dataclass(frozen=True)
class Statistics(Template[CpuTarget]):
    name = "statistics"
    computes = Moments
    gathers_statistics = True

    voxels: int  # in one partial sum

    @classmethod
    def objection(cls, kernel: Kernel, target: CpuTarget) -> str | None:
        assert kernel.source
        return None if kernel.source.shape[2:4] == (1, 1) else "it only reads a tensor whose voxels are one row"

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        return {"voxels": (64, 256, 1024, 4096, 16384, 65536)}

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        return cls(voxels_in(target.l2_bytes // 4, kernel))

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.source
        operands, blocks = Operands(kernel), VoxelBlocks(kernel.source, self.voxels)
        pivot = sets_of(operands).stored("pivot", first_value(operands))
        sums = blocks.over_voxels(
            lambda at: moment(at, wide(operands.read((at.sample, at.channel, 0, 0, at.voxel))) - pivot(at))
        )
        nest = Nest(operands.parameters(**norm_terms(operands, {}, sums, pivot)[1]))
        blocks.schedule_sums(nest, operands)
        return nest.function()
