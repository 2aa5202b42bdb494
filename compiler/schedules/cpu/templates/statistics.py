"""A norm's statistics, where the kernel that wrote the tensor could not gather them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from ....ir.kernel import Kernel, Moments
from ....target import CpuTarget
from ....te_ops.functions import let
from ....te_ops.norm.statistics import first_value, norm_terms
from ....te_ops.norm.terms import moment
from ....te_ops.operands import Operands
from ....te_ops.stages import Expr, Index, reduce
from ...nest import Nest
from ...template import Template, ceil_div, element_bytes, even_part, lanes_of
from ..steps.result import channel_of, schedule_totals, vector_of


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
        assert kernel.source
        together = kernel.source.shape[1] if kernel.source.is_channels_last else 1
        return cls(max(target.l2_bytes // (4 * together * element_bytes(kernel)), 64))

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.source and kernel.norm
        operands, (batch, channels, _, _, voxels) = Operands(kernel), kernel.source.shape
        across_channels, lanes = kernel.source.is_channels_last, lanes_of(kernel, target)
        lanes, wide = (min(lanes, channels), 1) if across_channels else (lanes, lanes)
        steps = even_part(ceil_div(voxels, wide), self.voxels // wide)
        blocks = {"block": ceil_div(voxels, steps * wide)}

        pivot = first_value(operands)

        def term(at: Index) -> Expr:
            step = at.block * steps + at.step
            if across_channels:
                position = (at.sample, channel_of(at.line, at.lane, channels, lanes), 0, 0, step)
            else:
                position = (at.sample, at.line, 0, 0, step * lanes + at.lane)
            value = operands.read_padded(position, lanes_differ=not across_channels).astype("float64")
            moved, zero = value - pivot(at.but(channel=position[1])), tirx.const(0, "float64")
            return moment(at, let(moved, lambda moved: tirx.Select(position[4] < voxels, moved, zero)))

        def part(at: Index) -> Expr:
            line, lane = vector_of(at.channel, channels, lanes) if across_channels else (at.channel, at.lane)
            return sums(at, line=line, lane=lane)

        lines = {"line": ceil_div(channels, lanes) if across_channels else channels}
        sums = reduce("sums", {"sample": batch, **blocks, **lines, "moment": 2, "lane": lanes}, {"step": steps}, term)
        totals, terms = norm_terms(operands, blocks if across_channels else {**blocks, "lane": lanes}, part, pivot)

        nest = Nest(operands.parameters(**terms))
        nest.arrange(sums, ["step"], ["moment"])
        nest.parallel(sums, ["sample", "block"] if across_channels else ["sample", "block", "line"])
        nest.zero_before(sums, "step")
        schedule_totals(nest, totals)
        return nest.function()
