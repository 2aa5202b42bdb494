"""How large a model may be. Each limit is checked before the work that it would make endless."""

import math
from collections.abc import Sequence

from voxc_runtime import VoxcError
from voxc_runtime._toolchain import check_unpacked_size

from .graph import Graph
from .sizes import typical

MAX_ELEMENTS = 1 << 36  # 105 classes at 512 x 512 x 2048 are fewer
MAX_COUNT = 2_000_000_000  # of an open size in 32 bits, which leaves room for the tiles that reach past it
MAX_NODES = 50_000
# Of the constants that are computed at compile time. The mask of a Swin transformer at 128^3 takes 0.44 GiB.
MAX_CONSTANT_BYTES, MAX_CONSTANTS_BYTES = 1 << 30, 4 << 30
WEIGHTS_GROWTH = 8  # both limits rise by so many times the stored weights: int8 is dequantised, and then transposed


class ConstantBudget:
    """The constants that one model has computed so far."""

    def __init__(self, stored_bytes: int = 0) -> None:
        self._allowance, self._total = WEIGHTS_GROWTH * stored_bytes, 0

    def charge(self, size: int, label: str) -> None:
        self._total += size
        remedy = "check the sizes that it is given, or make that tensor an input of the model"
        if size > (limit := MAX_CONSTANT_BYTES + self._allowance):
            raise VoxcError(f"{label} makes a constant of {size:,} bytes, and the limit is {limit:,}; {remedy}")
        if self._total > (limit := MAX_CONSTANTS_BYTES + self._allowance):
            raise VoxcError(
                f"{label} brings the computed constants to {self._total:,} bytes, and the limit is {limit:,}; {remedy}"
            )


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise VoxcError(
            f"the model has {count:,} nodes, and the limit is {MAX_NODES:,}; "
            "if its export unrolled a loop, such as a sliding window, export only the network inside it"
        )


def check_shape(shape: Sequence[int], label: str) -> None:
    shape = typical(tuple(shape))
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
