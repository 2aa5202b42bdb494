"""A layer's forward pass and its two gradients as graphs, in the layouts that they would have in a network."""

from dataclasses import replace

import numpy as np

from voxc.frontend.definitions.convolution import adjoint
from voxc.ir.graph import Graph, Node, Tensor
from voxc.ir.operators import Convolution, TransposedConvolution, WeightGradient
from voxc.ir.precision import HALVES, Precision
from voxc.ir.program import Buffer, Pointer, Port, Program, Step
from voxc.ir.view import CHANNELS, order_along
from voxc.target import CudaTarget

from .subjects import periodic_weights

PASSES = ("forward", "input", "weight")


def graph_of(operator: Convolution, which: str, target: CudaTarget, precision: str = "float32") -> Graph:
    """The forward pass has constant weights, and the input gradient takes them on every call.

    As in a network, the weights and their gradient are stored as float32 in any precision.
    """
    x, y = (Tensor(shape, precision) for shape in (operator.input_shape, operator.output_shape))
    w = Tensor(operator.weight_shape, "float32")
    if which == "forward":
        w = Tensor.constant(periodic_weights(w.shape, precision), "float32")
        inputs, node = {"x": x}, Node(operator, [x, w], [y])
    elif which == "input":
        inputs, node = {"dy": y, "w": w}, Node(adjoint(operator), [y, w], [x])
    elif isinstance(operator, TransposedConvolution):
        inputs, node = {"x": x, "dy": y}, Node(WeightGradient(adjoint(operator)), [y, x], [w])
    else:
        inputs, node = {"x": x, "dy": y}, Node(WeightGradient(operator), [x, y], [w])
    node = replace(node, precision=Precision(precision) if precision in HALVES else None)
    outputs = {"result": node.outputs[0]}
    wide = [
        name for name, own in (inputs | outputs).items() if own is not w and 4 * own.shape[1] >= target.vector_bytes
    ]
    return Graph(inputs, outputs, [node], dict.fromkeys(wide, order_along(CHANNELS, 5)))


def side_by_side(programs: list[Program]) -> Program:
    """One program that runs several of one graph on the same inputs. Each one's steps and output bear its number."""
    first: dict[object, Buffer] = {}
    steps: tuple[list[Step], list[Step]] = ([], [])
    for number, program in enumerate(programs):
        names = {port.buffer: port.name for port in program.inputs}

        def shared(pointer: Pointer, names: dict[Buffer, str] = names) -> Pointer:
            buffer = pointer.buffer
            key = names.get(buffer, buffer) if buffer.data is None else np.asarray(buffer.data).tobytes()
            return replace(pointer, buffer=first.setdefault(key, buffer))

        for merged, own in zip(steps, (program.prepare, program.run)):
            for step in own:
                summary = replace(step.summary, name=str(number))
                merged.append(replace(step, reads=tuple(map(shared, step.reads)), summary=summary))
    outputs = (replace(program.outputs[0], name=str(number)) for number, program in enumerate(programs))
    inputs = programs[0].inputs
    return Program(tuple(map(_for_numpy, inputs)), tuple(map(_for_numpy, outputs)), tuple(steps[0]), tuple(steps[1]))


def _for_numpy(port: Port) -> Port:
    """NumPy alone has no bfloat16, so such a port takes the same bits as integers."""
    return replace(port, view=replace(port.view, dtype="int16")) if port.view.dtype == "bfloat16" else port
