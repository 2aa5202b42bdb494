"""From ONNX to a graph: what is claimed for the templates, what folds away, and what each bad model is told."""

import subprocess
import sys
import warnings
import zipfile

import numpy as np
import onnx
import pytest
from models import Net, assert_close, reference
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import voxc
from voxc.frontend.models import import_onnx
from voxc.frontend.onnx import accepted
from voxc.frontend.onnx.file import read_model
from voxc.graph.passes import simplified
from voxc.ir.operators import Convolution, TransposedConvolution
from voxc.ir.scalar import Elementwise
from voxc.options import Options
from voxc_runtime import VoxcError


def simplified_graph(model):
    return simplified(import_onnx(model), Options())


def kinds(graph):
    return [
        node.operator.function if isinstance(node.operator, Elementwise) else type(node.operator).__name__
        for node in graph.nodes
    ]


def small_model(declared=None):
    net = Net()
    return net.model(net.Relu(net.conv(net.input((1, 2, 4, 5, 6), declared=declared), 3)))


def refusal(model, input_shapes=None):
    with pytest.raises(VoxcError) as caught:
        import_onnx(model, input_shapes)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def check(net, y):
    model = net.model(y)
    assert_close(voxc.compile(model).run(net.feeds)[y], reference(model, net.feeds)[y])


def test_reading_a_file_does_not_import_tvm():
    code = "import sys, voxc.frontend.onnx.file; sys.exit('tvm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"not a model at all", "damaged"),
        (small_model().SerializeToString()[:300], "damaged"),
        (small_model().SerializeToString()[:2], "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\x80\x02}q\x00.", "torch.onnx.export"),
        (b"<!DOCTYPE html>", "web page"),
    ],
    ids=["empty", "text", "cut short", "only a header", "lfs", "pickle", "html"],
)
def test_a_bad_file_is_named(tmp_path, content, words):
    path = tmp_path / "model.onnx"
    path.write_bytes(content)
    assert str(path) in refusal(path) and words in refusal(path)


def test_what_is_not_a_model_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", "")
    assert "PyTorch checkpoint" in refusal(tmp_path / "model.pt")
    assert "does not exist" in refusal(tmp_path / "absent.onnx")
    assert "is a folder" in refusal(tmp_path)
    assert "not int" in refusal(3)


def test_external_weights(tmp_path):
    path, weights = tmp_path / "model.onnx", tmp_path / "model.data"
    onnx.save(small_model(), path, save_as_external_data=True, location=weights.name, size_threshold=0)
    assert [t.raw_data for t in read_model(path).graph.initializer] == [
        t.raw_data for t in small_model().graph.initializer
    ]
    assert "not loaded" in refusal(onnx.load(path, load_external_data=False))
    weights.rename(tmp_path / "blob")
    assert "model.data, which is missing" in refusal(path)
    weights.symlink_to(tmp_path / "blob")
    assert kinds(import_onnx(path)) == ["Convolution", "add", "relu"]
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "model.data is too short" in refusal(path)


def test_damaged_weights():
    model = small_model()
    model.graph.initializer[0].raw_data = bytes(8)
    assert "'constant_0' are damaged" in refusal(model)


def test_all_unsupported_operators_are_in_one_message():
    net = Net()
    y = net.Relu(net.Det(net.Frobnicate(net.input((3, 3)))), domain="com.example")
    message = refusal(net.model(y))
    assert all(name in message for name in ("Det (node 'det_1')", "Frobnicate", "com.example.Relu"))


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"x": (1, 2, "4", 5, 6)}, "neither an integer nor a name"),
        ({"image": (1, 2, 4, 5, 6)}, "no input 'image'; its inputs are 'x'"),
        ({"x": (2, 4, 5, 6)}, "has 5 dimensions"),
        ({"x": (1, 3, 4, 5, 6)}, "axis 1 of input 'x' is fixed at 2"),
        ({"x": (1, 2, 0, 5, 6)}, "below 1"),
        ({"x": (1, 2, 4.5, 5, 6)}, "integers"),
    ],
)
def test_bad_input_shapes(shapes, words):
    assert words in refusal(small_model(("n", 2, "d", 5, 6)), shapes)


@pytest.mark.parametrize("batch", ["batch", None, -1])
def test_an_unfixed_batch_defaults_to_one(batch):
    with pytest.warns(UserWarning, match="batch dimension of input 'x'.*defaults to 1"):
        graph = import_onnx(small_model((batch, 2, 4, 5, 6)))
    assert graph.inputs["x"].shape == (1, 2, 4, 5, 6)


def test_a_named_dimension_is_shared():
    net = Net()
    model = net.model(net.Add(*(net.input((1, 4), name, ("n", "width")) for name in "ab")))
    with warnings.catch_warnings(action="error"):
        assert import_onnx(model, {"b": (3, 7)}).inputs["a"].shape == (3, 7)
    assert "'width' is given as both 7 and 8" in refusal(model, {"a": (3, 7), "b": (3, 8)})


def test_names_are_kept_and_the_model_is_not_changed(capfd, tmp_path):
    net = Net()
    x = net.input((1, 2, 6), "0/input.1", ("n", 2, 6))
    y = net.Gelu(net.Pow(net.Gather(net.conv(x, 3), [0, 2], axis=1), 5.0), approximate="tanh")
    model = net.model(y, x)
    model.graph.input.append(helper.make_tensor_value_info("constant_0", TensorProto.FLOAT, (3, 2, 3)))
    before = model.SerializeToString()
    graph = import_onnx(model, {x: (2, 2, 6)}, dump=tmp_path)
    assert list(graph.inputs) == [x] and list(graph.outputs) == [y, x]
    assert graph.outputs[x] is graph.inputs[x]
    assert (graph.nodes[0].name, graph.nodes[-1].name) == ("conv_0", "gelu_3")
    assert model.SerializeToString() == before
    assert capfd.readouterr() == ("", "")
    assert "R.take" in (tmp_path / "relax-imported.py").read_text()
    assert "R.call_tir" in (tmp_path / "relax-legalized.py").read_text()


def test_a_block_is_claimed_whole():
    net = Net()
    x = net.input((1, 4, 8, 8))
    y = net.BatchNormalization(net.conv(x, 4, bias=False), *np.abs(net.normal(4, 4)))
    y = net.Add(x, net.Dropout(net.Identity(net.Cast(net.Mul(net.Sigmoid(y), y), to=TensorProto.FLOAT))))
    y = net.InstanceNormalization(net.Concat(y, net.Clip(x, 0.0, 6.0), axis=-3), net.normal(8), net.normal(8))
    y = net.MaxPool(net.PRelu(y, net.normal(8, 1, 1)), kernel_shape=[2, 2], strides=[2, 2])
    graph = simplified_graph(net.model(y))
    expected = "Convolution add silu add clip Concat Norm prelu Pooling"
    assert kinds(graph) == expected.split()
    assert graph.nodes[-2].inputs[1].shape == (1, 8, 1, 1)
    check(net, y)


def test_the_full_side_of_arithmetic_comes_first():
    net = Net()
    y = net.Relu(net.input((2, 3, 4)))
    graph = simplified_graph(net.model(net.Mul(net.normal(4), y), net.Sub(net.normal(4), y)))
    assert kinds(graph) == ["relu", "multiply", "subtract"]
    assert [tensor.shape for tensor in graph.nodes[1].inputs] == [(2, 3, 4), (1, 1, 4)]


def test_zero_padding_folds_into_a_convolution():
    net = Net()
    y = net.Conv(net.Pad(net.input((1, 2, 7, 8)), [0, 0, 1, 2, 0, 0, 3, 0]), net.normal(3, 2, 3, 3), pads=[1, 0, 0, 1])
    (node,) = simplified_graph(net.model(y)).nodes
    assert node.operator == Convolution(
        batch=1, channels=2, volume=(1, 7, 8), kernel=(1, 3, 3), before=(0, 2, 2), after=(0, 3, 1), filters=3
    )
    check(net, y)


def test_output_padding_is_taken_from_the_trailing_crop():
    net = Net()
    y = net.ConvTranspose(net.input((1, 4, 5)), net.normal(4, 3, 3), strides=[2], output_padding=[1], group=2)
    (node,) = import_onnx(net.model(y)).nodes
    assert isinstance(node.operator, TransposedConvolution)
    assert (node.operator.after, node.outputs[0].shape) == ((0, 0, -1), (1, 6, 12))


@pytest.mark.parametrize(
    ("operator", "settings"),
    [
        ("Conv", {"auto_pad": "SAME_UPPER", "strides": [2, 3]}),
        ("Conv", {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
        ("Conv", {"auto_pad": "VALID", "dilations": [2, 1]}),
        ("ConvTranspose", {"output_shape": [18, 20], "strides": [2, 2]}),
        ("ConvTranspose", {"output_shape": [20, 21], "strides": [2, 2]}),
        ("ConvTranspose", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("ConvTranspose", {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
        ("ConvTranspose", {"pads": [1, 0, 2, 1], "strides": [3, 2], "output_padding": [2, 1], "dilations": [1, 2]}),
        ("MaxPool", {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
        ("MaxPool", {"ceil_mode": 1, "strides": [2, 3], "dilations": [2, 1]}),
        ("AveragePool", {"ceil_mode": 1, "strides": [3, 3], "pads": [1, 1, 1, 0], "count_include_pad": 1}),
        ("AveragePool", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("LpPool", {"p": 3, "pads": [1, 0, 1, 2]}),
    ],
    ids=str,
)
def test_window_attributes(operator, settings):
    net = Net()
    weights = [net.normal(2, 2, 3, 4), net.normal(2)] if "Conv" in operator else []
    check(net, net.node(operator, net.input((1, 2, 9, 10)), *weights, kernel_shape=[3, 4], **settings))


def test_automatic_padding_allows_for_dilation():
    """ONNX Runtime's does not, so the reference has the padding written out."""
    net = Net()
    x, settings = net.input((1, 2, 9)), {"kernel_shape": [3], "dilations": [2], "strides": [2]}
    automatic = net.AveragePool(x, auto_pad="SAME_UPPER", **settings)
    explicit = net.AveragePool(x, pads=[2, 2], **settings)
    assert_close(voxc.compile(net.model(automatic))(net.feeds[x]), reference(net.model(explicit), net.feeds)[explicit])


def test_float16_instance_norm():
    net = Net()
    values = (net.normal(1, 2, 40, 50) * 30 + 100).astype(np.float16)
    y = net.InstanceNormalization(net.input(values), np.ones(2, np.float16), np.zeros(2, np.float16))
    centred = values - values.mean((2, 3), np.float64, keepdims=True)
    assert_close(voxc.compile(net.model(y))(values), centred / centred.std((2, 3), keepdims=True), 2e-3)


def test_shape_arithmetic_folds_away():
    net = Net()
    x = net.Relu(net.input((2, 6, 4, 5)))
    half = net.Unsqueeze(net.Div(net.Gather(net.Shape(x), 1), 2), [0])
    y = net.Reshape(x, net.Concat(net.Shape(x, end=1), half, [-1], axis=0))
    y = net.Squeeze(net.Unsqueeze(y, [1]), [1])
    graph = simplified_graph(net.model(y, half))
    assert kinds(graph) == ["relu", "Reshape"]
    assert graph.outputs[y].shape == (2, 3, 40)
    assert graph.outputs[half].data.tolist() == [3]


def branching(condition):
    net = Net()
    x = net.input((3, 4))
    branches = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node(operator, [x], [side])], side, [], [helper.make_empty_tensor_value_info(side)]
        )
        for side, operator in (("then", "Relu"), ("else", "Tanh"))
    }
    return net.model(net.If(condition(net, x), **branches))


def test_control_flow_folds_or_is_refused():
    assert kinds(import_onnx(branching(lambda net, x: net.Equal(net.Size(x), 12)))) == ["relu"]
    assert kinds(import_onnx(branching(lambda net, x: net.Equal(net.Size(x), 13)))) == ["tanh"]
    assert "If node 'if_2' is control flow" in refusal(branching(lambda net, x: net.Less(net.ReduceMax(x), 0.0)))


REFUSED = {
    "NonZero node 'nonzero_0' has an output whose shape depends": lambda net, x: net.NonZero(x),
    "Reshape node 'reshape_0' takes its sizes from the data": lambda net, x: net.Reshape(
        x, net.input(np.array([6, 16]))
    ),
    "TopK node 'topk_0' needs": lambda net, x: net.TopK(x, [2], outputs=2)[0],
    "do not fit the 2 channels": lambda net, x: net.Conv(x, net.normal(4, 3, 3, 3)),
    "Conv node 'conv_0': the output would be": lambda net, x: net.Conv(x, net.normal(4, 2, 7, 7)),
    "mixes the types float16 and float32": lambda net, x: net.Conv(x, net.normal(4, 2, 3, 3, dtype="float16")),
    "joins the shapes (1, 2, 6, 8), (1, 2, 5, 8)": lambda net, x: net.Concat(x, net.input((1, 2, 5, 8)), axis=1),
    "shapes (1, 2, 6, 8) and (7,), which do not match": lambda net, x: net.Add(x, net.normal(7)),
    "cannot import MatMul node 'matmul_0' with inputs of shape": lambda net, x: net.MatMul(x, net.normal(7, 3)),
    "Gemm node 'gemm_2' has an empty input": lambda net, x: net.Gemm(
        net.Slice(net.Flatten(x), [0], [0], [1]), net.normal(0, 3), net.input((3,))
    ),
    "mode=max": lambda net, x: net.RoiAlign(x, [[0.0, 0, 3, 3]], [0], mode="max"),
    "index outside": lambda net, x: net.Gather(x, [2], axis=1),
    "unsupported type bfloat16": lambda net, x: net.Cast(x, to=TensorProto.BFLOAT16),
    "reads 'absent', which no node gives": lambda net, x: net.Add(x, "absent"),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_refusal_names_its_cause_and_prints_nothing(words, capfd):
    net = Net()
    assert words in refusal(net.model(REFUSED[words](net, net.input((1, 2, 6, 8)))))
    assert capfd.readouterr() == ("", "")


def test_a_failure_in_lowering_names_its_node(monkeypatch):
    monkeypatch.delitem(accepted.CONVERTERS, "ReduceMax")  # TVM alone cannot reduce booleans
    net = Net()
    y = net.Not(net.ReduceMax(net.Less(net.input((3, 4)), 0.0)))
    assert "cannot compile ReduceMax node 'reducemax_1'" in refusal(net.model(y))


MENDED = {
    "antialias": lambda net, x: net.Resize(x, None, None, [1, 2, 3, 3], mode="cubic", antialias=1),
    "aspect ratio": lambda net, x: net.Resize(
        x, None, None, [4, 4], mode="linear", axes=[3, 2], keep_aspect_ratio_policy="not_larger"
    ),
    "one infinity": lambda net, x: net.IsInf(net.Div(x, net.Floor(net.Abs(x))), detect_negative=0),
    "mean and variance": lambda net, x: net.MeanVarianceNormalization(x),
    "one hot": lambda net, x: net.OneHot(net.ArgMax(x, axis=1, keepdims=0), 3, [0.5, 2.0], axis=1),
    "integer exponent": lambda net, x: net.Pow(x, 5),
    "any": lambda net, x: net.ReduceMax(net.Less(x, -1.0), [2]),
    "convolution of constants": lambda net, x: net.Add(x, net.Conv(net.normal(1, 3, 6, 8), net.normal(2, 3, 1, 1))),
    "rank 6": lambda net, x: net.Elu(net.Relu(net.Unsqueeze(x, [0, 2]))),
    "rank 0": lambda net, x: net.Sub(net.Tanh(net.ReduceMean(x, keepdims=0)), 1.0),
    "empty part": lambda net, x: net.Concat(x, net.Slice(x, [2], [2], [1]), net.normal(1, 1, 6, 8), axis=1),
    "clip from the data": lambda net, x: net.Clip(x, net.ReduceMean(x, keepdims=0)),
    "cosh": lambda net, x: net.Cosh(x),
    "chain of functions": lambda net, x: net.Asin(net.Erf(net.Softplus(net.Neg(net.Exp(net.Max(x, -1.0)))))),
    "function of padding": lambda net, x: net.Erf(net.Pad(net.Exp(x), [0, 0, 1, 1, 0, 0, 1, 1])),
}


@pytest.mark.parametrize("name", MENDED)
def test_against_the_specification(name, capfd):
    net = Net()
    model = net.model(MENDED[name](net, net.input((1, 2, 6, 8))))
    with np.errstate(divide="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, net.feeds)
    assert_close(voxc.compile(model)(net.feeds["x"]), expected)
    assert capfd.readouterr() == ("", "")
