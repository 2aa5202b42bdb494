"""What the default templates make of a network. No kernel is compiled."""

from typing import NamedTuple

from voxc.graph.passes import as_calls, simplified
from voxc.ir.graph import Graph
from voxc.ir.kernel import Moments
from voxc.ir.layers import Templated
from voxc.lower.kernels import default_template
from voxc.options import Options
from voxc.schedules.cuda.warps.families import OnTensorCores
from voxc.schedules.template import Template
from voxc.target import CudaTarget


class Counts(NamedTuple):
    on_tensor_cores: float  # the share of the plain formulas' multiply-adds
    statistics_passes: int  # kernels that read a tensor only for a norm's sums


def count(graph: Graph, target: CudaTarget, precision: str) -> Counts:
    options = Options(target, precision=precision)
    calls = as_calls(simplified(graph, options), target, options)[2]
    on_tensor_cores = sum(
        call.summary.flops
        for call in calls
        if isinstance(call.kernel, Templated)
        and _takes_tensor_cores(default_template(call.kernel, target, options.algorithm))
    )
    total = sum(call.summary.flops for call in calls)
    return Counts(on_tensor_cores / max(total, 1), sum(isinstance(call.kernel.operator, Moments) for call in calls))


def _takes_tensor_cores(template: Template) -> bool:
    """For attention and products, that is a knob."""
    return isinstance(template, OnTensorCores) or bool(template.knobs.get("tensor_cores"))
