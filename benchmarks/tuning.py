"""Tunes the reference networks and layers, as the benchmarks compile them."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from voxc.autotune.session import tune
from voxc.ir.graph import Graph, Node, Tensor
from voxc.ir.operators import Convolution, WeightGradient
from voxc.ir.view import CHANNELS, order_along

from . import networks
from .graphs import convolution_graph
from .layer_file import REFERENCE_LAYERS, read_layers


def layer_graph(operator: Convolution, channels_last: bool, name: str = "layer") -> Graph:
    weight, bias = np.ones(operator.weight_shape, np.float32), np.ones(operator.filters, np.float32)
    label = f"{name}, {'channels-last' if channels_last else 'planar'}"
    return convolution_graph(operator, weight, bias, channels_last, label)


def weight_gradient_graph(operator: Convolution, name: str) -> Graph:
    x, dy, dw = (
        Tensor(shape, "float32") for shape in (operator.input_shape, operator.output_shape, operator.weight_shape)
    )
    node, orders = (
        Node(WeightGradient(operator), [x, dy], [dw], name),
        dict.fromkeys(("x", "dy"), order_along(CHANNELS, 5)),
    )
    return Graph({"x": x, "dy": dy}, {"dw": dw}, [node], orders)


def tune_workloads(names: Sequence[str], output: Path, **budget: Any) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """The budget is for each network, and for all the layers together. A layer is tuned in both layouts."""
    layer_names = [name for name in names if name not in networks.NETWORKS]
    layers = read_layers(REFERENCE_LAYERS, layer_names) if layer_names or not names else []
    for name in networks.NETWORKS:
        if name in names or not names:
            with tempfile.TemporaryDirectory() as folder:
                networks.export(*networks.build(name), Path(folder, "network.onnx"))
                yield name, tune(Path(folder, "network.onnx"), output, **budget)
    if layers:
        graphs = [layer_graph(layer.operator, last, layer.name) for layer in layers for last in (False, True)]
        yield "layers", tune(graphs, output, **budget)
