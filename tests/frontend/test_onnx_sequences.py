"""Attention's masks, and recurrent layers as PyTorch exports them."""

import numpy as np
import pytest
import torch
from models import Net, assert_close
from torch import nn
from torch.nn import functional

import voxc
from voxc.frontend.models import import_onnx


def attention(opset, mask_shape, keys="fixed"):
    net = Net(opset)
    declared = (1, 2, "keys", 4) if keys == "open" else None
    queries, *others = net.input((1, 2, 3, 4)), *(net.input((1, 2, 5, 4), declared=declared) for _ in "kv")
    return net.model(net.Attention(queries, *others, net.input(net.normal(*mask_shape)))), net.feeds


@pytest.mark.parametrize("keys", ["fixed", "open"])
@pytest.mark.parametrize(("opset", "mask_shape", "seen"), [(23, (2, 3, 1), 5), (24, (3, 1), 1), (24, (3, 2), 2)])
def test_a_short_mask_broadcasts_in_operator_set_23_and_is_padded_after(opset, mask_shape, seen, keys):
    model, feeds = attention(opset, mask_shape, keys)
    queries, key, value, mask = map(torch.from_numpy, feeds.values())
    wanted = functional.scaled_dot_product_attention(queries, key[:, :, :seen], value[:, :, :seen], mask)
    assert_close(voxc.compile(model)(*feeds.values()), wanted)


@pytest.mark.parametrize(("opset", "mask_shape"), [(23, (3, 2)), (24, (3, 6)), (23, (4, 2, 3, 5))])
def test_a_mask_that_does_not_fit_is_refused(opset, mask_shape):
    with pytest.raises(voxc.VoxcError, match="Attention node .* does not broadcast"):
        import_onnx(attention(opset, mask_shape)[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@torch.no_grad()
def test_an_exported_layer_takes_any_batch_of_a_fixed_length(kind, tmp_path):
    torch.manual_seed(0)
    layer, axes = kind(3, 4, 2, batch_first=True, bidirectional=True), {"x": {0: "N", 1: "T"}}
    torch.onnx.export(
        layer, (torch.randn(1, 3, 3),), tmp_path / "m.onnx", input_names=["x"], dynamic_axes=axes, dynamo=False
    )
    module = voxc.compile(tmp_path / "m.onnx", input_shapes={"x": ("N", 2, 3)})
    for x in (torch.randn(1, 2, 3), torch.randn(5, 2, 3)):
        y, states = layer(x)
        wanted = [y, *(states if kind is nn.LSTM else [states])]
        for pair in zip(module.run({"x": x}).values(), wanted, strict=True):
            assert_close(*pair)
    with pytest.raises(voxc.VoxcError, match=f"{kind.__name__} node .* its sequence.*--input-shape"):
        import_onnx(tmp_path / "m.onnx")


def test_a_length_past_the_sequence_fails_the_call():
    net = Net()
    y = net.RNN(net.input((2, 1, 2)), *np.ones((2, 1, 2, 2), np.float32), None, net.input(np.int32([3])), hidden_size=2)
    with pytest.raises(voxc.VoxcError, match="rnn_0"):
        voxc.compile(net.model(y)).run(net.feeds)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"hidden_size": 3}, r"has W of shape \(1, 2, 2\), and needs \(1, 3, 2\)"),
        ({"direction": "sideways"}, "unknown direction"),
        ({"activations": ["Swish"]}, "has the activations"),
        ({"activations": ["ScaledTanh"]}, "without its numbers"),
    ],
)
def test_a_recurrent_node_that_breaks_the_rules(settings, words):
    net = Net()
    y = net.RNN(net.input((2, 1, 2)), *np.ones((2, 1, 2, 2), np.float32), **settings)
    with pytest.raises(voxc.VoxcError, match=f"RNN node 'rnn_0' .*{words}"):
        import_onnx(net.model(y))
