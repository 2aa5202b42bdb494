"""How each library is called. Inputs and outputs are never copied on the clock."""

import copy
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from voxc.cli.onnx_runtime import Session
from voxc_runtime import Module, VoxcError
from voxc_runtime._arrays import Array

from .measure import BFLOAT16, FLOAT32, ONNX_RUNTIME, OPENVINO, PYTORCH, VOXC, Side

LAYOUTS = {"planar": torch.contiguous_format, "channels-last": torch.channels_last_3d}


def voxc_side(module: Module, inputs: Mapping[str, Array], variant: str = "planar", library: str = VOXC) -> Side:
    def call() -> list[Array]:
        outputs = module.run(inputs)
        return [outputs[spec.name] for spec in module.outputs]

    return Side(library, variant, call, module)


def pytorch_network_sides(network: nn.Module, x: Tensor, precision: str = FLOAT32) -> list[Side]:
    """From planar float32 to planar float32, whatever is between them. bfloat16 is autocast."""
    is_autocast = precision == BFLOAT16
    if is_autocast:  # or autocast would cast the weights on the clock
        network = copy.deepcopy(network)
        for layer in network.modules():
            if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d | nn.Linear):
                layer.bfloat16()

    def forward(model: nn.Module, layout: torch.memory_format) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=is_autocast):
            y: Tensor = model(x.to(memory_format=layout))
        return y.to(torch.float32, memory_format=torch.contiguous_format).contiguous()

    return [
        _pytorch_side(variant, partial(forward, _in_layout(network, layout), layout))
        for variant, layout in LAYOUTS.items()
    ]


def pytorch_layer_sides(layer: nn.Conv3d | nn.ConvTranspose3d, x: Tensor) -> list[Side]:
    sides = []
    for variant, layout in LAYOUTS.items():
        model, operand = _in_layout(layer, layout), x.to(memory_format=layout)
        sides.append(_pytorch_side(variant, partial(model, operand)))
        arrays: tuple[Any, ...] = (operand, model.weight, model.bias)
        settings = (layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding, layer.groups)
        backend = torch._C._select_conv_backend(*arrays, *settings)
        if not layer.transposed and backend.name != "Mkldnn":  # PyTorch leaves oneDNN on small inputs
            arguments: Any = (*arrays, layer.padding, layer.stride, layer.dilation, layer.groups)
            sides.append(_pytorch_side(f"{variant}, mkldnn_convolution", partial(torch.mkldnn_convolution, *arguments)))
    return sides


def _in_layout(network: nn.Module, layout: torch.memory_format) -> nn.Module:
    converted: nn.Module = copy.deepcopy(network).to(memory_format=layout)  # type: ignore[call-overload]
    return converted


def _pytorch_side(variant: str, forward: Callable[[], Tensor]) -> Side:
    def call() -> list[Array]:
        with torch.inference_mode():
            return [forward().numpy()]

    return Side(PYTORCH, variant, call)


def onnx_runtime_side(model: Path, inputs: Mapping[str, Array], threads: int) -> Side:
    return Side(ONNX_RUNTIME, "planar", partial(Session(model, threads).run, inputs))


def openvino_side(
    model: Path, inputs: Mapping[str, Array], threads: int, channels_last: bool = False, precision: str = FLOAT32
) -> Side:
    """With `channels_last` the model's own arrays are (N, D, H, W, C), which its convolutions use with no reorder.

    bfloat16 is OpenVINO's default, which it takes where the processor has instructions for it.
    """
    if importlib.util.find_spec("openvino_telemetry"):
        raise VoxcError("OpenVINO would send usage data; run 'pip uninstall openvino-telemetry'")
    try:
        import openvino
    except ImportError as error:
        raise VoxcError(f"OpenVINO is needed here ({error}); run 'pip install openvino'") from error

    if channels_last:
        inputs = {name: np.moveaxis(array, 1, -1) for name, array in inputs.items()}
    settings = {
        **({"INFERENCE_PRECISION_HINT": "f32"} if precision == FLOAT32 else {}),
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may take fewer threads than the other sides
    }
    core = openvino.Core()
    try:
        graph = core.read_model(model)
        graph.reshape({name: openvino.PartialShape(list(array.shape)) for name, array in inputs.items()})
        request = core.compile_model(graph, "CPU", settings).create_infer_request()
    except RuntimeError as error:
        raise VoxcError(f"OpenVINO cannot compile {model}; choose the other peers with --peer: {error}") from error
    for name, array in inputs.items():
        request.set_tensor(name, openvino.Tensor(np.array(array, order="C")))

    def call() -> Sequence[Array]:
        outputs = request.infer(share_outputs=True).to_tuple()
        return [np.moveaxis(array, -1, 1) if channels_last else array for array in outputs]

    return Side(OPENVINO, "channels-last" if channels_last else "planar", call)
