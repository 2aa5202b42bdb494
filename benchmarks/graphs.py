"""Single layers as graphs, and the compiler's stages one at a time."""

from typing import Any

from voxc.export import Variant, build_variants
from voxc.graph.passes import as_calls, simplified
from voxc.ir.graph import Graph, Node, Tensor
from voxc.ir.layers import Templated
from voxc.ir.operators import Convolution
from voxc.ir.program import Program
from voxc.ir.scalar import Elementwise
from voxc.ir.view import CHANNELS, order_along
from voxc.lower import steps
from voxc.options import Options
from voxc.pipeline import compile_graph
from voxc.records.lookup import Lookup
from voxc.target import Device
from voxc_runtime import Module
from voxc_runtime._arrays import Array


def convolution_graph(
    operator: Convolution, weight: Array, bias: Array | None, channels_last: bool, name: str = ""
) -> Graph:
    """With constant weights, as it would be in a network."""
    dtype = str(weight.dtype)
    x, y = Tensor(operator.input_shape, dtype), Tensor(operator.output_shape, dtype)
    nodes = [Node(operator, [x, Tensor.constant(weight, dtype)], [y], name)]
    if bias is not None:
        addend = Tensor.constant(bias.reshape(1, -1, 1, 1, 1), dtype)
        nodes.append(Node(Elementwise.of("add"), [y, addend], [y := Tensor(y.shape, dtype)]))
    return Graph({"x": x}, {"y": y}, nodes, dict.fromkeys("xy" if channels_last else "", order_along(CHANNELS, 5)))


def convolution_module(
    operator: Convolution, weight: Array, bias: Array | None = None, *, channels_last: bool, algorithm: str = "auto"
) -> Module:
    return compile_graph(convolution_graph(operator, weight, bias, channels_last), Options(algorithm=algorithm))


def kernels_of(graph: Graph, target: Device, precision: str = "float32") -> list[Templated]:
    """Those that take a template, each once."""
    calls = as_calls(simplified(graph, Options()), target, Options(precision=precision))[2]
    return list(dict.fromkeys(call.kernel for call in calls if isinstance(call.kernel, Templated)))


def lower(graph: Graph, target: Device, **settings: Any) -> Program:
    options = Options(target, **settings)
    return steps.lower(simplified(graph, options), target, options, Lookup())


def build_module(program: Program, target: Device, **settings: Any) -> Module:
    return build_variants([Variant(program, target, Options(target, **settings))])
