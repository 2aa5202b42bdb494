"""Whole models as exporters, quantisers and converters write them."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from models import Net, assert_close, reference
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import voxc
import voxc.ops
from voxc_runtime import VoxcError


def network(opset=17):
    net = Net(opset)
    y = net.MaxPool(net.Relu(net.conv(net.input((1, 2, 6, 6, 6)), 8)), kernel_shape=[2] * 3, strides=[2] * 3)
    y = net.InstanceNormalization(y, net.normal(8), net.normal(8))
    y = net.conv(net.Resize(y, None, [1.0, 1, 2, 2, 2], mode="linear"), 3)
    return onnx.shape_inference.infer_shapes(net.model(y)), net.feeds


def check(model, feeds, limit=2e-5, original=None):
    actual = voxc.compile(model).run(feeds)
    for name, expected in reference(original or model, feeds).items():
        assert_close(actual[name], expected, limit)


def test_nodes_in_any_order():
    (model, feeds), (original, _) = network(), network()
    model.graph.node.reverse()
    check(model, feeds, original=original)
    assert model.graph.node[0] == original.graph.node[-1]


def test_a_cycle_is_named():
    net = Net()
    with pytest.raises(VoxcError, match="'add_0' depends on its own result"):
        voxc.compile(net.model(net.Relu(net.Add(net.input((2,)), "relu_1:0"))))


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_converted_to_float16(keep_io_types):
    (original, feeds), (model, _) = network(), network()
    module = voxc.compile(convert_float_to_float16(model, keep_io_types=keep_io_types))
    (expected,) = reference(original, feeds).values()
    assert_close(module(feeds["x"].astype(module.inputs[0].dtype)), expected, 5e-3)


@pytest.mark.parametrize(
    ("opset", "options"),
    [
        (13, {"per_channel": True}),
        (17, {"activation_type": quantization.QuantType.QUInt8}),
        (17, {"activation_type": quantization.QuantType.QInt16, "extra_options": {"UseQDQContribOps": True}}),
        (21, {}),
    ],
)
def test_quantised(opset, options, tmp_path):
    """A sum that rounds to the next level moves the result by a level or two, of 256."""
    model, feeds = network(opset)

    class Samples(quantization.CalibrationDataReader):
        left = [feeds]

        def get_next(self):
            return self.left.pop() if self.left else None

    onnx.save(model, tmp_path / "float.onnx")
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "qdq.onnx", Samples(), **options)
    check(onnx.load(tmp_path / "qdq.onnx"), feeds, 2e-2)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm3d(3, track_running_stats=False),
        nn.Upsample(scale_factor=0.5, mode="trilinear", align_corners=True),
        nn.Upsample(scale_factor=1.5, mode="trilinear", align_corners=True),
        nn.AdaptiveAvgPool3d((1, 7, 3)),
        nn.AdaptiveMaxPool3d((5, 1, 3)),
    ],
    ids=str,
)
def test_exported_layers(layer, opset):
    x, file = torch.from_numpy(Net().normal(2, 3, 5, 7, 9)), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(layer.eval(), (x,), file, dynamo=False, opset_version=opset)
    assert_close(voxc.compile(onnx.load_model_from_string(file.getvalue()))(x.numpy()), layer(x).detach().numpy())


def test_resizing_keeps_a_constant_to_the_bit():
    net = Net()
    levels = net.normal(1, 16, 1, 1, 1) * 1000
    x = net.input(np.broadcast_to(levels, (1, 16, 5, 6, 7)).copy())
    outputs = [
        net.Resize(x, None, None, [1, 16, *volume], coordinate_transformation_mode=coordinates, **settings)
        for volume, coordinates, settings in [
            ((10, 12, 14), "half_pixel", {"mode": "linear"}),
            ((9, 13, 10), "align_corners", {"mode": "linear"}),
            ((3, 4, 3), "align_corners", {"mode": "linear"}),
            ((5, 4, 3), "half_pixel", {"mode": "linear", "antialias": 1}),
            ((5, 13, 10), "asymmetric", {"mode": "cubic"}),
        ]
    ]
    for result in voxc.compile(net.model(*outputs)).run(net.feeds).values():
        np.testing.assert_array_equal(result, np.broadcast_to(levels, result.shape))


def test_an_uneven_adaptive_average_keeps_a_constant_to_the_bit():
    levels = Net().normal(1, 16, 1, 1, 1) * 1000
    result = voxc.ops.adaptive_avg_pool3d(np.broadcast_to(levels, (1, 16, 5, 7, 11)).copy(), (3, 4, 7))
    np.testing.assert_array_equal(result, np.broadcast_to(levels, result.shape))


def test_shapes_from_rarer_operators_are_constants():
    net = Net()
    x = net.input((2, 3, 4))
    sizes = net.ScatterElements(net.GatherElements(net.Shape(x), [2, -3, 1]), [1], [-1])
    sizes = net.Einsum(sizes, [1, 1, 1], equation="i,i->i")
    check(net.model(net.Reshape(x, sizes)), net.feeds)


@pytest.mark.parametrize("opset", [11, 13])
def test_a_softmax_of_constants_follows_the_operator_set(opset):
    net = Net(opset)
    check(net.model(net.Mul(net.input((2, 3, 4)), net.Softmax(net.normal(2, 3, 4), axis=1))), net.feeds)


def test_infinities_under_a_slope_of_zero_and_in_folded_quantisation():
    net, values = Net(), np.float32([-np.inf, -1, 1e12, np.inf])
    check(
        net.model(net.LeakyRelu(net.input(values), alpha=0.0), net.QuantizeLinear(values, 0.1, np.int8(3))), net.feeds
    )
