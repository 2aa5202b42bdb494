"""A case's layer or network in PyTorch, and its inputs.

Weights repeat with a prime period, so that a network of 120 MB compresses to almost nothing in a bundle.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..float64 import InSlabs
from .jobs import NETWORK, Case

_PERIOD = 4099
_BFLOAT16_BITS = np.uint32(0xFFFF0000)


def periodic_weights(shape: Sequence[int], precision: str) -> Any:
    """For 16 bits they have bfloat16's digits, so that both sides multiply the same numbers."""
    drawn = (np.random.default_rng(0).standard_normal(_PERIOD) / math.sqrt(math.prod(shape[1:]))).astype("float32")
    if precision != "float32":
        drawn = (drawn.view("uint32") & _BFLOAT16_BITS).view("float32")
    return np.resize(drawn, shape)


def repeat_weights(network: nn.Module) -> None:
    for parameter in network.parameters():
        values = parameter.detach().numpy()
        values[...] = np.resize(values.ravel()[:_PERIOD], values.shape)


class Subject:
    def __init__(self, case: Case, folder: Path, device: str) -> None:
        self.case, self.folder, self.device = case, folder, device
        torch.manual_seed(0)
        stored = getattr(torch, "float32" if case["pass"] == NETWORK else case["precision"])
        self.inputs = {name: torch.randn(shape, device=device).to(stored) for name, shape in case["shapes"].items()}
        if "w" in self.inputs:
            self.inputs["w"] = torch.tensor(periodic_weights(case["shapes"]["w"], case["precision"]), device=device)
        torch.backends.cudnn.benchmark = False  # a search among float64's algorithms would only cost time
        with InSlabs():
            self._reference = self.in_pytorch("float64", torch.contiguous_format)()

    def error(self, result: Tensor) -> float:
        if result.shape != self._reference.shape:
            return math.inf
        error = float((result - self._reference).abs().max() / self._reference.abs().max())
        return error if math.isfinite(error) else math.inf

    def in_pytorch(self, precision: str, layout: torch.memory_format, compiled: bool = False) -> Callable[[], Tensor]:
        """The inputs and the weights already have the layout, and the weights have the precision."""
        dtype, is_network = getattr(torch, precision), self.case["pass"] == NETWORK
        stored = torch.float32 if is_network and dtype.itemsize == 2 else dtype
        inputs = {name: x.to(stored).contiguous(memory_format=layout) for name, x in self.inputs.items()}
        function = self._network(dtype, layout) if is_network else self._layer()
        if compiled:
            torch.compiler.reset()  # past 8 compiles of one function, PyTorch would run it as it is
            function = torch.compile(function, dynamic=False)
        return lambda: function(**inputs)

    def _network(self, dtype: torch.dtype, layout: torch.memory_format) -> Callable[..., Tensor]:
        network = torch.load(self.folder / self.case["network"], map_location=self.device, weights_only=False)
        if dtype == torch.float64:
            network.double()
        for layer in network.modules():
            if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
                layer.to(dtype=dtype, memory_format=layout)  # type: ignore[call-overload]
            elif isinstance(layer, nn.Linear):
                layer.to(dtype)
        device, is_half = self.device, dtype.itemsize == 2

        def forward(x: Tensor) -> Any:
            if not is_half:
                return network(x)
            with torch.autocast(device, dtype, cache_enabled=False):  # a CUDA graph cannot hold the cache
                return network(x)

        return forward

    def _layer(self) -> Callable[..., Tensor]:
        case, layer = self.case, self.case["operator"]
        settings = (layer["stride"], layer["before"], layer["dilation"], case["transposed"], [0] * 3, layer["groups"])
        wanted = [case["pass"] == "input", case["pass"] == "weight", False]

        def forward(x: Tensor, w: Tensor, dy: Tensor) -> Any:
            return torch.ops.aten.convolution(x, w, None, *settings)

        def gradient(x: Tensor, w: Tensor, dy: Tensor) -> Any:
            return torch.ops.aten.convolution_backward(dy, x, w, None, *settings, wanted)[int(wanted[1])]

        return gradient if any(wanted) else forward
