"""Builds nnU-Net's graph from its architecture and the names of its weights."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from voxc_runtime import VoxcError
from voxc_runtime._toolchain import Array

from ...ir.graph import Graph, Node, Operator, Tensor
from ...ir.operators import Concat, Convolution, Norm, Pooling, Shape, TransposedConvolution, in_3d
from ...ir.scalar import Elementwise
from ...ir.sizes import OpenSizes, Requirement, typical
from ..sizes.forms import solved
from ..sizes.shapes import NamedShape, with_sizes
from .architecture import Architecture, Stage
from .checkpoint import Checkpoint
from .values import unsupported

INPUT, OUTPUT = "input", "logits"
_DTYPE = "float32"
# Deep supervision's heads, and a batch norm's count, serve only training.
_TRAINING = re.compile(r"decoder\.seg_layers\.\d+\.(weight|bias)|.*\.num_batches_tracked")


class Weights:
    """A state dict. Each weight must be taken, in the shape that the plans give it: else the network is another."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tensors: Mapping[str, Any],
        trainer: str,
        plans: str = "plans.json and dataset.json",
    ) -> None:
        self._checkpoint, self._trainer, self._plans = checkpoint, trainer, plans
        self._left: dict[str, list[Any]] = {}
        for key, tensor in tensors.items():
            # A layer is listed again under each further name that reaches it.
            name = re.sub(r"^decoder\.encoder\.", "encoder.", key).replace(".all_modules.0.", ".conv.")
            self._left.setdefault(re.sub(r"\.all_modules\.[12]\.", ".norm.", name), []).append(tensor)

    def take(self, name: str, shape: Shape) -> Array:
        path = self._checkpoint.path
        if name not in self._left:
            raise self._another_network(f"no weight {name!r}")
        first, *others = self._left.pop(name)
        if (found := self._checkpoint.shape(first, name)) != shape:
            raise VoxcError(
                f"{path} has {name} in the shape {found}, and {self._plans} call for {shape}; "
                "use the files that it was trained with, or if its network is a custom one, export that to ONNX"
            )
        if not np.isfinite(values := self._checkpoint.array(first, name)).all():
            raise VoxcError(
                f"{path} has a NaN or an infinity in {name}; use a checkpoint from before training diverged"
            )
        if not all(self._checkpoint.are_equal(first, other, name) for other in others):
            raise VoxcError(f"{path} has different values under the several names of {name}; copy it again")
        return values

    def check_all_taken(self) -> None:
        for name in self._left:
            if not _TRAINING.fullmatch(name):
                raise self._another_network(f"the further weight {name!r}")

    def _another_network(self, finding: str) -> VoxcError:
        return unsupported(
            f"{self._checkpoint.path} has {finding}, so its trainer {self._trainer!r} made another network than "
            f"{self._plans} describe"
        )


def build_graph(
    architecture: Architecture, weights: Weights, given: NamedShape, names: Mapping[str, int], heads: int
) -> Graph:
    """From (N, C, ...) to the logits at full resolution. `names` has the `Size` of each name in the given shape."""
    shape = with_sizes(given, names)
    multiples = tuple(map(math.prod, zip(*(stage.stride for stage in architecture.stages))))
    reason = f"the network's strides need a window in multiples of {multiples}"
    needed = [Requirement(size % multiple, "zero", reason) for size, multiple in zip(shape[2:], multiples)]
    if not all(each.holds() for each in needed):
        raise VoxcError(f"{reason}, and {typical(shape[2:])} is not")
    forms, requirements = solved(names, needed)
    network, source = _Network(architecture, weights), Tensor(with_sizes(given, forms), _DTYPE)
    logits = network.decoder(network.encoder(source), heads)
    weights.check_all_taken()
    return Graph(
        {INPUT: source}, {OUTPUT: logits}, network.nodes, sizes=OpenSizes(forms, tuple(dict.fromkeys(requirements)))
    )


class _Network:
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self.nodes: list[Node] = []
        self._architecture, self._weights = architecture, weights
        self._ones = architecture.stages[0].stride

    def encoder(self, x: Tensor) -> list[Tensor]:
        """The result of each stage."""
        architecture, skips = self._architecture, []
        if architecture.residual:
            first = architecture.stages[0]
            stem = Stage(architecture.stem_features or first.features, first.kernel, self._ones, 1)
            x = self._stack("encoder.stem", x, stem)
        for number, stage in enumerate(architecture.stages):
            if architecture.residual:
                for block in range(stage.depth):
                    stride = self._ones if block else stage.stride
                    x = self._residual_block(f"encoder.stages.{number}.blocks.{block}", x, stage, stride)
            else:
                x = self._stack(f"encoder.stages.{number}.0", x, stage)
            skips.append(x)
        return skips

    def decoder(self, skips: Sequence[Tensor], heads: int) -> Tensor:
        stages, depths, x = self._architecture.stages, self._architecture.decoder_depths, skips[-1]
        for number, depth in enumerate(depths):
            below, stage, skip = stages[-1 - number], stages[-2 - number], skips[-2 - number]
            layer = TransposedConvolution(**_window(x, below.stride, below.stride), filters=stage.features)
            x = self._layer(f"decoder.transpconvs.{number}", layer, x, self._architecture.bias)
            name = f"decoder.stages.{number}"
            x = self._add(name, Concat(1), [x, skip], (x.shape[0], 2 * stage.features, *x.shape[2:]))
            x = self._stack(name, x, Stage(stage.features, stage.kernel, self._ones, depth))
        head = Convolution(**_window(x, self._ones, self._ones), filters=heads)
        return self._layer(f"decoder.seg_layers.{len(depths) - 1}", head, x, bias=True)

    def _stack(self, name: str, x: Tensor, stage: Stage) -> Tensor:
        for number in range(stage.depth):
            own, stride = f"{name}.convs.{number}", self._ones if number else stage.stride
            x = self._activated(own, self._unit(own, x, stage.features, stage.kernel, stride))
        return x

    def _residual_block(self, name: str, x: Tensor, stage: Stage, stride: Shape) -> Tensor:
        skip = x
        if is_strided := stride != self._ones:
            pooling = Pooling(**_window(x, stride, stride), kind="average")
            skip = self._add(f"{name}.skip.0", pooling, [x], _result_shape(pooling, x))
        if x.shape[1] != stage.features:
            skip = self._unit(f"{name}.skip.{int(is_strided)}", skip, stage.features, self._ones, self._ones, False)
        x = self._activated(f"{name}.conv1", self._unit(f"{name}.conv1", x, stage.features, stage.kernel, stride))
        x = self._unit(f"{name}.conv2", x, stage.features, stage.kernel, self._ones)
        return self._activated(name, self._add(name, Elementwise.of("add"), [x, skip]))

    def _unit(self, name: str, x: Tensor, filters: int, kernel: Shape, stride: Shape, bias: bool = True) -> Tensor:
        """A padded convolution and its norm."""
        padding = in_3d([size // 2 for size in kernel], 0)
        layer = Convolution(**_window(x, kernel, stride), before=padding, after=padding, filters=filters)
        return self._normalized(f"{name}.norm", self._layer(f"{name}.conv", layer, x, bias and self._architecture.bias))

    def _layer(self, name: str, layer: Convolution, x: Tensor, bias: bool) -> Tensor:
        weights = self._weights.take(f"{name}.weight", (*layer.weight_shape[:2], *layer.kernel[2 - len(x.shape) :]))
        x = self._add(name, layer, [x, Tensor.constant(weights, _DTYPE)], _result_shape(layer, x))
        return self._by_channel(name, "add", x, self._weights.take(f"{name}.bias", x.shape[1:2])) if bias else x

    def _normalized(self, name: str, x: Tensor) -> Tensor:
        norm, shape = self._architecture.norm, x.shape[1:2]
        scale, shift = (
            self._weights.take(f"{name}.{key}", shape) if norm.affine else np.full(shape, neutral)
            for key, neutral in (("weight", 1.0), ("bias", 0.0))
        )
        if not norm.running:
            parameters = [Tensor.constant(values, _DTYPE) for values in (scale, shift)]
            return self._add(name, Norm(norm.epsilon), [x, *parameters])
        mean, variance = (self._weights.take(f"{name}.running_{key}", shape) for key in ("mean", "var"))
        factor = scale / np.sqrt(variance.astype(np.float64) + norm.epsilon)
        return self._by_channel(name, "add", self._by_channel(name, "multiply", x, factor), shift - mean * factor)

    def _activated(self, name: str, x: Tensor) -> Tensor:
        slope = float(np.float32(self._architecture.slope))  # as in an ONNX file, so that the two share their records
        return self._add(name, Elementwise.of("leaky_relu", [slope]) if slope else Elementwise.of("relu"), [x])

    def _by_channel(self, name: str, function: str, x: Tensor, values: Array) -> Tensor:
        operand = Tensor.constant(values.reshape(1, -1, *self._ones), _DTYPE)
        return self._add(name, Elementwise.of(function), [x, operand])

    def _add(self, name: str, operator: Operator, inputs: Sequence[Tensor], shape: Shape | None = None) -> Tensor:
        result = Tensor(shape or inputs[0].shape, _DTYPE)
        self.nodes.append(Node(operator, inputs, [result], name))
        return result


def _window(x: Tensor, kernel: Shape, stride: Shape) -> dict[str, Any]:
    sizes = {"volume": in_3d(x.shape[2:]), "kernel": in_3d(kernel), "stride": in_3d(stride)}
    return {"batch": x.shape[0], "channels": x.shape[1], **sizes}


def _result_shape(layer: Convolution | Pooling, x: Tensor) -> Shape:
    return (*layer.output_shape[:2], *layer.out_volume[2 - len(x.shape) :])
