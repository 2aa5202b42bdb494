"""Builds `Generic_UNet`, with the softmax that its predictor applies before it averages or resamples anything."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from ...ir.operators import Shape
from ..nnunet.architecture import MAX_DEPTH, MAX_STAGES
from ..nnunet.checkpoint import Checkpoint
from ..nnunet.network import INPUT, Weights
from ..nnunet.values import Value

OUTPUT = "probabilities"
_MOST_FEATURES = {2: 480, 3: 320}


class Layout:
    """The network of one stage of the plans."""

    def __init__(self, plans: Value, stage: Value, rank: int) -> None:
        listed = stage.get("pool_op_kernel_sizes")
        if not 1 <= len(listed.elements()) < MAX_STAGES:
            raise listed.error(f"a list of 1 to {MAX_STAGES - 1}")
        self.strides = [(1,) * rank, *(_sizes(each, rank, 31) for each in listed.elements())]
        self.kernels = [_sizes(each, rank, 3) for each in stage.get("conv_kernel_sizes").elements(len(self.strides))]
        first = plans.get("base_num_features").whole()
        self.features = [first, *(min(first << level, _MOST_FEATURES[rank]) for level in range(1, len(self.strides)))]
        self.depth = plans.get("conv_per_stage", 2).whole(2, MAX_DEPTH)
        self.channels, self.classes = plans.get("num_modalities").whole(), plans.get("num_classes").whole() + 1


def build_model(layout: Layout, checkpoint: Checkpoint, tensors: Mapping[str, Any], trainer: str) -> onnx.ModelProto:
    """Its sizes are open, but for the channels."""
    last = len(layout.strides) - 1
    head = f"seg_outputs.{last - 1}"
    named = {key.removeprefix("module."): tensor for key, tensor in tensors.items()}
    # The other heads serve only deep supervision.
    used = {key: each for key, each in named.items() if not re.match(rf"(?!{head}\.)seg_outputs\.", key)}
    network = _Network(Weights(checkpoint, used, trainer, "its plans"))
    x, channels, skips = INPUT, layout.channels, []
    for level, (features, kernel, stride) in enumerate(zip(layout.features, layout.kernels, layout.strides)):
        name = f"conv_blocks_context.{level}"
        blocks = _in_two(name, layout.depth) if level == last else [f"{name}.blocks.{n}" for n in range(layout.depth)]
        x, channels = network.stack(blocks, x, channels, features, kernel, stride), features
        skips.append(x)
    for number, level in enumerate(reversed(range(last))):
        features, stride = layout.features[level], layout.strides[level + 1]
        weight = network.weight(f"tu.{number}.weight", (channels, features, *stride))
        x = network.add("Concat", [network.add("ConvTranspose", [x, weight], strides=stride), skips[level]], axis=1)
        # It takes the kernel of the level below, where nnU-Net v2 takes that of its own.
        blocks, kernel = _in_two(f"conv_blocks_localization.{number}", layout.depth), layout.kernels[level + 1]
        x, channels = network.stack(blocks, x, 2 * features, features, kernel, layout.strides[0]), features
    x = network.add("Conv", [x, network.weight(f"{head}.weight", (layout.classes, channels, *layout.strides[0]))])
    network.nodes.append(helper.make_node("Softmax", [x], [OUTPUT], axis=1))
    network.weights.check_all_taken()
    volume = "DHW"[-len(layout.strides[0]) :]
    source, result = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", count, *volume])
        for name, count in ((INPUT, layout.channels), (OUTPUT, layout.classes))
    )
    graph = helper.make_graph(network.nodes, "Generic_UNet", [source], [result], network.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def _sizes(value: Value, rank: int, most: int) -> Shape:
    return tuple(size.whole(1, most) for size in value.elements(rank))


def _in_two(name: str, depth: int) -> list[str]:
    return [*(f"{name}.0.blocks.{number}" for number in range(depth - 1)), f"{name}.1.blocks.0"]


class _Network:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def stack(self, blocks: Sequence[str], x: str, channels: int, filters: int, kernel: Shape, stride: Shape) -> str:
        for name in blocks:
            weight = self.weight(f"{name}.conv.weight", (filters, channels, *kernel))
            bias, scale, shift = (
                self.weight(f"{name}.{key}", (filters,)) for key in ("conv.bias", "instnorm.weight", "instnorm.bias")
            )
            x = self.add("Conv", [x, weight, bias], strides=stride, pads=[size // 3 for size in kernel] * 2)
            x = self.add("LeakyRelu", [self.add("InstanceNormalization", [x, scale, shift], epsilon=1e-5)], alpha=0.01)
            channels, stride = filters, (1,) * len(stride)
        return x

    def weight(self, name: str, shape: Shape) -> str:
        self.constants.append(numpy_helper.from_array(self.weights.take(name, shape), name))
        return name

    def add(self, operator: str, inputs: Sequence[str], **attributes: Any) -> str:
        result = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [result], result, **attributes))
        return result
