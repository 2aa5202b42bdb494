"""How large a model may be. Each limit is checked before the work that it would make endless."""

import math
from collections.abc import Sequence

from voxc_runtime import VoxcError
from voxc_runtime._files import check_unpacked_size

from .graph.ir import Graph

MAX_ELEMENTS = 1 << 36  # 105 classes at 512 x 512 x 2048 are fewer
MAX_NODES = 50_000


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise VoxcError(
            f"the model has {count:,} nodes, and the limit is {MAX_NODES:,}; "
            "if its export unrolled a loop, such as a sliding window, export only the network inside it"
        )


def check_shape(shape: Sequence[int], label: str) -> None:
    if (count := math.prod(max(size, 1) for size in shape)) > MAX_ELEMENTS:
        raise VoxcError(
            f"{label} has shape {tuple(shape)}, which is {count:,} elements, and the limit is {MAX_ELEMENTS:,}; "
            "compile for a smaller input, and use `voxc segment` or sliding_window for the whole volume"
        )


def check_graph(graph: Graph) -> None:
    for name, tensor in graph.inputs.items():
        check_shape(tensor.shape, f"the input {name!r}")
    for node in graph.nodes:
        for tensor in node.outputs:
            check_shape(tensor.shape, f"the result of {node.name!r}")
    constants = {tensor: tensor.data for node in graph.nodes for tensor in node.reads}
    check_unpacked_size(sum(data.nbytes for data in constants.values() if data is not None), "the model")
