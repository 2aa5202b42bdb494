"""What holds of a graph after every pass. A failure is a fault of the compiler, which would else be a wrong number."""

from collections.abc import Iterator, Sequence

from .graph import Graph, Host, Node, Tensor, Windowed
from .kernel import arithmetic_dtype
from .operators import Concat, Convolution, Permute, Pooling, Reshape, Shape, in_3d
from .scalar import COPY, Elementwise
from .sizes import typical


def verify(graph: Graph, stage: str) -> None:
    known = set(graph.inputs.values())
    for node in graph.nodes:
        faults = list(_faults(node))
        if any(tensor.data is None and tensor.size and tensor not in known for tensor in node.reads):
            faults.append("reads a tensor that nothing has written")
        if any(tensor.data is not None or tensor in known for tensor in node.outputs):
            faults.append("writes a tensor that has a value already")
        if faults:
            raise AssertionError(f"after {stage}, the node {node.name!r} {faults[0]}")
        known.update(node.outputs)
    for name, tensor in graph.outputs.items():
        if tensor.data is None and tensor.size and tensor not in known:
            raise AssertionError(f"after {stage}, nothing writes the output {name!r}")


def _faults(node: Node) -> Iterator[str]:
    operator, shapes, shape = node.operator, [tensor.shape for tensor in node.inputs], node.outputs[0].shape
    fits = True
    if isinstance(operator, Elementwise):
        fits = _takes(operator, node.inputs, shape) and shape in shapes
    elif isinstance(operator, Reshape):
        fits = typical(node.inputs[0].size) == typical(node.outputs[0].size)  # the rest is a requirement
    elif isinstance(operator, Permute):
        fits = sorted(operator.axes) == list(range(len(shapes[0]))) and operator.of(shapes[0]) == shape
    elif isinstance(operator, Concat):
        fits = sum(part[operator.axis] for part in shapes) == shape[operator.axis]
    elif isinstance(operator, Convolution | Pooling):
        fits = [(*own[:2], *in_3d(own[2:])) for own in (shapes[0], shape)] == [
            operator.input_shape,
            operator.output_shape,
        ]
    if not fits:
        yield f"cannot make {shape} of {shapes}"
    dtypes = {tensor.dtype for tensor in (*node.inputs, *node.outputs)}
    if isinstance(operator, Windowed | Concat):  # their tensors may differ in storage alone
        dtypes = set(map(arithmetic_dtype, dtypes))
    if isinstance(operator, Windowed | Reshape | Permute | Concat) and len(dtypes) > 1:
        yield "mixes dtypes"
    for fused, own, host in ((node.prologue, node.inputs, Convolution), (node.epilogue, node.outputs, Host)):
        if fused.expression != COPY and not (
            isinstance(operator, host) and _takes(fused.expression, [own[0], *fused.operands], own[0].shape)
        ):
            yield "has a prologue or an epilogue that does not fit it"


def _takes(expression: Elementwise, inputs: Sequence[Tensor], shape: Shape) -> bool:
    def broadcasts(own: Shape) -> bool:
        return len(own) == len(shape) and all(size in (1, whole) for size, whole in zip(own, shape))

    in_order = all(own < at for at, step in enumerate(expression.steps, expression.inputs) for own in step.arguments)
    return in_order and len(inputs) == expression.inputs and all(broadcasts(tensor.shape) for tensor in inputs)
