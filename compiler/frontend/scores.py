"""A network that scores each voxel of one volume, as a recipe needs it."""

from voxc_runtime import ArgumentError
from voxc_runtime._toolchain import is_channels_last, with_channels_first

from ..ir.graph import Graph, Tensor
from ..ir.operators import Shape
from ..ir.sizes import is_open, typical


def has_channels_last(graph: Graph) -> bool:
    """As `segment` will find it."""

    def named(tensor: Tensor) -> list[object]:
        return ["open" if is_open((size,)) else size for size in tensor.shape]

    results = [named(tensor) for tensor in graph.outputs.values() if "float" in tensor.dtype]
    return [is_channels_last(named(tensor), results) for tensor in graph.inputs.values()] == [True]


def scores_shape(graph: Graph) -> tuple[Shape, int]:
    """The input's shape with its channels first, and the number of channels in the scores."""
    ordered = with_channels_first if has_channels_last(graph) else tuple
    shapes = [typical(ordered(tensor.shape)) for tensor in graph.inputs.values()]
    if len(shapes) != 1 or len(shapes[0]) not in (4, 5):
        raise ArgumentError(f"a recipe is for a model with one input, a volume or a slice, and this one takes {shapes}")
    results = [typical(ordered(tensor.shape)) for tensor in graph.outputs.values() if "float" in tensor.dtype]
    scores = [shape for shape in results if shape[2:] == shapes[0][2:]]
    if len(scores) != 1:
        raise ArgumentError(
            f"a recipe is for a model with one output of scores as large as its input, and this one has {len(scores)}; "
            "export the model with only its scores as the output, before any argmax"
        )
    return ordered(next(iter(graph.inputs.values())).shape), scores[0][1]
