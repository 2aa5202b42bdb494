"""One layer with constant weights and a bias, in the layout that each side likes best."""

import tempfile
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from voxc.ir.operators import Convolution, TransposedConvolution
from voxc_runtime._arrays import Array
from voxc_runtime._measuring.accuracy import OPERATOR_LIMIT

from . import float64
from .graphs import convolution_module
from .layer_file import Layer
from .limit import layer_facts
from .measure import ONNX_RUNTIME, OPENVINO, PYTORCH, Result, Settings, Side, check, time_in_turns
from .sides import LAYOUTS, onnx_runtime_side, openvino_side, pytorch_layer_sides, voxc_side


def benchmark_layer(layer: Layer, settings: Settings) -> Result:
    sides, errors = checked_layer(layer, settings)
    timings = time_in_turns(sides, errors, settings.rounds)
    return Result(layer.name, layer.group, "float64", timings, layer_facts(layer, sides, timings), layer.shape)


def checked_layer(layer: Layer, settings: Settings) -> tuple[list[Side], list[float]]:
    operator = layer.operator
    model, x = _pytorch_layer(operator)
    weight, bias = (parameter.detach().numpy() for parameter in model.parameters())
    sides = pytorch_layer_sides(model, x) if PYTORCH in settings.peers else []
    with tempfile.TemporaryDirectory() as folder:
        onnx_file = Path(folder, "layer.onnx")
        for variant, layout in LAYOUTS.items():
            last = layout == torch.channels_last_3d
            module = convolution_module(operator, weight, bias, channels_last=last, algorithm=settings.algorithm)
            module.threads = settings.threads
            sides.append(voxc_side(module, {module.inputs[0].name: x.to(memory_format=layout).numpy()}, variant))

            onnx.save(_onnx_layer(operator, weight, bias, last), onnx_file)
            inputs = {"x": x.numpy()}
            if ONNX_RUNTIME in settings.peers and not last:
                sides.append(onnx_runtime_side(onnx_file, inputs, settings.threads))
            if OPENVINO in settings.peers:
                sides.append(openvino_side(onnx_file, inputs, settings.threads, channels_last=last))
    return sides, check(layer.name, sides, [float64.reference(model, x)], OPERATOR_LIMIT)


def _pytorch_layer(operator: Convolution) -> tuple[nn.Conv3d | nn.ConvTranspose3d, Tensor]:
    torch.manual_seed(0)
    kind: Any = nn.ConvTranspose3d if isinstance(operator, TransposedConvolution) else nn.Conv3d
    model = kind(
        operator.channels,
        operator.filters,
        operator.kernel,
        operator.stride,
        operator.before,
        dilation=operator.dilation,
        groups=operator.groups,
    )
    return model, torch.randn(operator.input_shape)


def _onnx_layer(operator: Convolution, weight: Array, bias: Array, channels_last: bool) -> onnx.ModelProto:
    order, inverse = ([0, 2, 3, 4, 1], [0, 4, 1, 2, 3]) if channels_last else ([0, 1, 2, 3, 4], None)
    nodes = [
        helper.make_node(
            "ConvTranspose" if isinstance(operator, TransposedConvolution) else "Conv",
            ["planar_x" if channels_last else "x", "weight", "bias"],
            ["planar_y" if channels_last else "y"],
            kernel_shape=operator.kernel,
            strides=operator.stride,
            dilations=operator.dilation,
            pads=operator.before + operator.after,
            group=operator.groups,
        )
    ]
    if channels_last:
        nodes.insert(0, helper.make_node("Transpose", ["x"], ["planar_x"], perm=inverse))
        nodes.append(helper.make_node("Transpose", ["planar_y"], ["y"], perm=order))
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [shape[axis] for axis in order])
        for name, shape in (("x", operator.input_shape), ("y", operator.output_shape))
    )
    constants = [numpy_helper.from_array(weight, "weight"), numpy_helper.from_array(bias, "bias")]
    graph = helper.make_graph(nodes, "layer", [x], [y], constants)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
