"""Checks that the networks of the zoo compile, and match PyTorch in float64."""

import io
import warnings
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

import voxc
from voxc_runtime import Module, VoxcError
from voxc_runtime._measuring.accuracy import network_limit

from . import float64, networks
from .zoo import ZOO


def check_network(name: str, opset: int | None, legacy: bool) -> str:
    """A row of a Markdown table."""
    network, x = networks.seeded(*ZOO[name])
    vary_norms(network)
    module, expected = compile_exported(network, x, opset, legacy), float64.reference(network, x)
    with torch.no_grad():
        error, own = (np.abs(y - expected).max() / np.abs(expected).max() for y in (module(x), network(x).numpy()))
    if not error <= (limit := max(network_limit("float32"), own)):
        raise VoxcError(f"{name} is off by {error:.1e}, and the limit is {limit:.1e}")
    return f"| {name} | {'x'.join(map(str, x.shape))} | {len(module._manifest['kernels'])} | {error:.1e} | {own:.1e} |"


def vary_norms(network: nn.Module) -> None:
    """As training does. Their initial ones and zeros would hide a scale or a shift that is dropped."""
    for layer in network.modules():
        if "Norm" in type(layer).__name__:
            for name, tensor in layer.state_dict().items():
                if name in ("weight", "running_var"):
                    tensor.uniform_(0.5, 1.5)
                elif name in ("bias", "running_mean"):
                    tensor.normal_(0, 0.2)


def compile_exported(network: nn.Module, x: Tensor, opset: int | None, legacy: bool) -> Module:
    """By way of the model that a user would export, or with no settings straight from the network."""
    if not opset and not legacy:
        return voxc.compile(network, input_shapes={"x": x.shape})
    file: Any = io.BytesIO() if legacy else None
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(network, (x,), file, opset_version=opset, dynamo=not legacy, verbose=False)
    return voxc.compile(onnx.load_model_from_string(file.getvalue()) if legacy else program.model_proto)
