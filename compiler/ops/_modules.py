"""Modules of one operator."""

import base64
import json
from collections.abc import Callable, Collection
from typing import Any

import numpy.typing as npt

from voxc_runtime import Module
from voxc_runtime._files import Contents
from voxc_runtime._system.affinity import unpinned
from voxc_runtime._system.host import default_threads

from ..cache import cached
from ..export import build_module
from ..ir.graph import Fused, Graph, Node, Tensor
from ..ir.operators import Convolution, Elementwise
from ..records.file import this_processor
from ..target import device_of, load_target


def cached_module(description: object, compile_: Callable[[], Module]) -> Module:
    """A module for this machine, through the cache on disk. A hit spares the time and memory of importing TVM."""

    def stored() -> bytes:
        contents = compile_()._contents
        files = {name: base64.b64encode(contents.read(name)).decode() for name in contents.manifest["files"]}
        return json.dumps([contents.manifest, files]).encode()

    # The processor and the threads choose among the shipped records.
    key = repr((description, load_target("host"), this_processor(), default_threads()))
    manifest, files = json.loads(cached("module", key, stored))
    return Module(Contents.in_memory(manifest, {name: base64.b64decode(text) for name, text in files.items()}))


def build(graph: Graph, channels_last: Collection[Tensor], algorithm: str, target: str = "host") -> Module:
    from ..lower.steps import lower  # it imports TVM

    processor = device_of(load_target(target))
    with unpinned():
        return build_module(lower(graph, processor, algorithm, channels_last), processor)


def convolution_module(
    operator: Convolution,
    weight: npt.NDArray[Any],
    bias: npt.NDArray[Any] | None = None,
    *,
    channels_last: bool,
    algorithm: str = "auto",
) -> Module:
    """One layer with constant weights, as it would be in a network."""
    return build(convolution_graph(operator, weight, bias, channels_last), (), algorithm)


def convolution_graph(
    operator: Convolution, weight: npt.NDArray[Any], bias: npt.NDArray[Any] | None, channels_last: bool
) -> Graph:
    dtype = str(weight.dtype)
    x, y = Tensor(operator.input_shape, dtype), Tensor(operator.output_shape, dtype)
    node = Node(operator, [x, Tensor(weight.shape, dtype, weight)], [y])
    if bias is not None:
        bias = bias.reshape(1, -1, 1, 1, 1)
        node.epilogue.append(Fused(Elementwise("add"), Tensor(bias.shape, dtype, bias)))
    return Graph({"x": x}, {"y": y}, [node], channels_last={x, y} if channels_last else set())
