"""The choices of layout and fusion. Each concerns neighbouring kernels, so a tuner tries them on a whole model."""

from dataclasses import dataclass

from .graph import Graph
from .kernel import Kernel
from .operators import Convolution, TransposedConvolution
from .sizes import typical
from .view import View

ARRANGEMENT = "arrangement"  # in a record, in place of a template's name
CHOICES = {
    "planar": (0, 16, 32),
    "prologues": ("cheap", "none", "all"),
    "statistics": (True, False),
    "expansions": ("large", "none", "all"),
}


@dataclass(frozen=True)
class Arrangement:
    planar: int = 0  # convolutions with no more filters than this keep the width in the lanes
    prologues: str = "cheap"  # the scalar operators that a convolution applies as it reads
    statistics: bool = True  # a convolution gathers those of the norm after it
    expansions: str = "large"  # the pointwise layers that the depthwise layer after them computes as it reads


def anchor_of(graph: Graph) -> Kernel | None:
    """What a model's arrangement is recorded under: its heaviest convolution. With no weights, it is no real kernel."""
    nodes = [node for node in graph.nodes if isinstance(node.operator, Convolution)]
    kernels = []
    for node in nodes if len(nodes) > 1 else ():
        if isinstance(own := typical(node.operator), Convolution) and not isinstance(own, TransposedConvolution):
            source, result = (
                View.planar(shape, node.outputs[0].dtype) for shape in (own.input_shape, own.output_shape)
            )
            kernels.append(Kernel(own, source, result))
    return max(kernels, key=lambda kernel: kernel.flops, default=None)
