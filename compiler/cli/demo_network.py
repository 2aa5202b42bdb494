"""The demo's network and volume. Each layer is made twice: as an ONNX node, and as a float64 reference in NumPy."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from voxc_runtime._toolchain import Array

_VOLUME_AXES = (2, 3, 4)


def synthetic_volume(size: int) -> Array:
    """Nested ellipsoids with noise, of shape (1, 1, size, size, size)."""
    z, y, x = np.meshgrid(*[np.linspace(-1, 1, size)] * 3, indexing="ij")
    radius = np.sqrt((z / 0.9) ** 2 + (y / 0.8) ** 2 + (x / 0.7) ** 2)
    tissue = np.select([radius < 0.3, radius < 0.7, radius < 1], [0.2, 1.0, 0.6])
    noisy: Array = tissue + np.random.default_rng(0).normal(0, 0.05, tissue.shape)
    return noisy.astype(np.float32)[None, None]


def small_unet(volume: Array) -> tuple[onnx.ModelProto, Array]:
    """The model, and the scores that it should give for this volume."""
    net = _Builder()
    x = _Value("volume", volume.astype(np.float64))
    skip = net.block("encode", net.block("stem", x, 16), 16)
    bottom = net.block("bottom", net.block("down", skip, 32, stride=2), 32)
    merged = net.concat("concat", net.upsample("up", bottom, 16), skip)
    y = net.convolution("scores", net.block("decode", merged, 16), 3, kernel=1)
    ports = [[helper.make_tensor_value_info(end.name, onnx.TensorProto.FLOAT, end.reference.shape)] for end in (x, y)]
    graph = helper.make_graph(net.nodes, "unet", ports[0], ports[1], net.weights)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), y.reference


@dataclass(frozen=True)
class _Value:
    name: str
    reference: Array


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self._generator = np.random.default_rng(0)

    def block(self, name: str, x: _Value, filters: int, stride: int = 1) -> _Value:
        x = self.instance_norm(f"{name}.norm", self.convolution(name, x, filters, stride=stride))
        slope = 1 / 64
        return self._node(
            "LeakyRelu", f"{name}.activation", [x], np.maximum(x.reference, slope * x.reference), alpha=slope
        )

    def convolution(self, name: str, x: _Value, filters: int, kernel: int = 3, stride: int = 1) -> _Value:
        shape = (filters, x.reference.shape[1], kernel, kernel, kernel)
        weight = self._weight(f"{name}.weight", shape, math.sqrt(2 / math.prod(shape[1:])))
        bias = self._weight(f"{name}.bias", (filters,), 0.1)
        padded = np.pad(x.reference, [(0, 0)] * 2 + [(kernel // 2, kernel // 2)] * 3)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (kernel,) * 3, _VOLUME_AXES)
        windows = windows[:, :, ::stride, ::stride, ::stride]
        y = _by_channel(bias) + sum(
            np.einsum("ncdhw,fc->nfdhw", windows[..., *tap], weight.reference[..., *tap], optimize=True)
            for tap in np.ndindex(shape[2:])
        )
        return self._node("Conv", name, [x, weight, bias], y, pads=[kernel // 2] * 6, strides=[stride] * 3)

    def upsample(self, name: str, x: _Value, filters: int) -> _Value:
        batch, channels, *volume = x.reference.shape
        weight = self._weight(f"{name}.weight", (channels, filters, 2, 2, 2), math.sqrt(2 / channels))
        y = np.einsum("ncdhw,cfijk->nfdihjwk", x.reference, weight.reference, optimize=True)
        y = y.reshape(batch, filters, *(2 * size for size in volume))
        return self._node("ConvTranspose", name, [x, weight], y, strides=[2] * 3)

    def instance_norm(self, name: str, x: _Value) -> _Value:
        scale = self._weight(f"{name}.scale", x.reference.shape[1:2], 0.1, mean=1)
        bias = self._weight(f"{name}.bias", x.reference.shape[1:2], 0.1)
        centred = x.reference - x.reference.mean(_VOLUME_AXES, keepdims=True)
        y = centred / np.sqrt(centred.var(_VOLUME_AXES, keepdims=True) + 1e-5) * _by_channel(scale) + _by_channel(bias)
        return self._node("InstanceNormalization", name, [x, scale, bias], y, epsilon=1e-5)

    def concat(self, name: str, *parts: _Value) -> _Value:
        return self._node("Concat", name, list(parts), np.concatenate([part.reference for part in parts], 1), axis=1)

    def _weight(self, name: str, shape: tuple[int, ...], deviation: float, mean: float = 0) -> _Value:
        values = self._generator.normal(mean, deviation, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(values, name))
        return _Value(name, values.astype(np.float64))

    def _node(self, operator: str, name: str, inputs: list[_Value], reference: Array, **attributes: Any) -> _Value:
        self.nodes.append(helper.make_node(operator, [value.name for value in inputs], [name], name, **attributes))
        return _Value(name, reference)


def _by_channel(value: _Value) -> Array:
    return value.reference.reshape(-1, 1, 1, 1)
