"""Operators and graphs in words, for profiles and for `--dump`."""

from .graph import External, Generic, Graph, Node, Operator, Tensor
from .operators import Convolution, Norm, Pooling, TransposedConvolution, WeightGradient
from .scalar import Elementwise


def describe_node(node: Node) -> str:
    """Such as "conv 32>64 3x3x3 + add + relu"."""
    return " + ".join([*node.prologue.expression.words, describe(node.operator), *node.epilogue.expression.words])


def describe(operator: Operator) -> str:
    if isinstance(operator, Elementwise):
        return " + ".join(operator.words) or "copy"
    if isinstance(operator, Generic | External):
        return operator.name
    if isinstance(operator, Norm):
        return "batch norm" if operator.over_batch else "group norm" if operator.groups else "instance norm"
    if isinstance(operator, WeightGradient):
        return f"weight gradient of {describe(operator.convolution)}"
    if isinstance(operator, Pooling):
        words = [f"{operator.kind} pool", _axes(operator.kernel)]
    elif isinstance(operator, Convolution):
        kind = "deconv" if isinstance(operator, TransposedConvolution) else "conv"
        words = [kind, f"{operator.channels}>{operator.filters}", _axes(operator.kernel)]
        words += [f"groups {operator.groups}"] * (operator.groups > 1)
    else:
        return "".join(f" {letter}" if letter.isupper() else letter for letter in type(operator).__name__).lower()[1:]
    steps = {"stride": operator.stride, "dilation": operator.dilation}
    return " ".join([*words, *(f"{name} {_axes(values)}" for name, values in steps.items() if max(values) > 1)])


def graph_text(graph: Graph) -> str:
    labels = {tensor: repr(name) for name, tensor in (*graph.outputs.items(), *graph.inputs.items())}

    def label(tensor: Tensor) -> str:
        name = "constant" if tensor.data is not None else labels.setdefault(tensor, f"t{len(labels)}")
        return f"{name}: {tensor.dtype}[{_axes(tensor.shape)}]"

    return "".join(
        f"{', '.join(map(label, node.outputs))} = {describe_node(node)} ({', '.join(map(label, node.reads))})"
        f"  # {node.name!r}\n"
        for node in graph.nodes
    )


def _axes(values: tuple[int, ...]) -> str:
    return "x".join(map(str, values))
