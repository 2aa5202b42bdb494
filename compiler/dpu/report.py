"""What the manifest says of a partition: where each operator runs, and why."""

from voxc_runtime._toolchain import Offloading

from ..codegen.formulas import is_product, points, read_formulas
from ..ir.formulas import Linear
from ..ir.graph import Generic, Node, Viewing
from ..ir.operators import Convolution, WeightGradient
from ..ir.text import describe_node
from .library import Library
from .operators import Operator


def describe(operators: list[Operator], library: Library) -> Offloading:
    placement = [
        {
            "name": operator.nodes[0].name,
            "operator": " + ".join(map(describe_node, operator.nodes)),
            "device": "dpu" if operator.draft else "host",
            "multiplications": multiplications(operator.nodes[0]),
            "reason": None if operator.draft else operator.refusal,
        }
        for operator in operators
        if not isinstance(operator.nodes[0].operator, Viewing)
    ]
    counts = [(bool(operator.draft), multiplications(operator.nodes[0])) for operator in operators]
    share = sum(count for offloaded, count in counts if offloaded) / max(sum(count for _, count in counts), 1)
    return {"dpu_library": library.description, "offloaded_share": share, "placement": placement}


def multiplications(node: Node) -> int:
    """Those in sums of products, by the plain formula."""
    operator = node.operator
    if isinstance(operator, Convolution | WeightGradient):
        return (operator if isinstance(operator, Convolution) else operator.convolution).flops // 2
    if isinstance(operator, Linear):
        return node.inputs[0].size * node.outputs[0].shape[1]
    formulas = read_formulas(operator.function) if isinstance(operator, Generic) else None
    return sum(points(own.spatial + own.reduced) for own in formulas or () if is_product(own))
