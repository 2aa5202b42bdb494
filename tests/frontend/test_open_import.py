"""Which sizes an ONNX model is imported with, which it then takes, and what is refused."""

import itertools
import re
from unittest import mock

import numpy as np
import pytest
from models import Net, assert_close, reference
from onnx import TensorProto

import voxc
from voxc.frontend.models import import_model, import_onnx
from voxc.frontend.sizes import importing
from voxc.frontend.sizes.refusals import NeedsFixedSize
from voxc.graph.passes import simplified
from voxc.ir.sizes import Requirement, at_sizes, bounds, evaluate, named, typical
from voxc.options import Options
from voxc.pipeline import compile_graph
from voxc_runtime import VoxcError

OPEN = ("N", 2, "D", "H", "W")


def unet(declared=OPEN, levels=2, pad=1, stem=1):
    """With a `stem` of 2 it has no skip connection at full size."""
    net = Net()
    x, skips = net.conv(net.input((1, 2, 16, 16, 16), declared=declared), 2, strides=[stem] * 3), []
    for _ in range(levels):
        skips.append(x)
        x = net.conv(x, 2, strides=[2] * 3, pads=[pad] * 6)
    for skip in skips[::-1]:
        up = net.ConvTranspose(x, net.normal(2, 2, *[3 - pad] * 3), strides=[2] * 3)
        x = net.Conv(net.Concat(up, skip, axis=1), net.normal(2, 4, 1, 1, 1))
    return net.model(x)


def taken(graph, name, sizes=range(1, 41)):
    return [size for size in sizes if all(each.holds({name: size}) for each in graph.sizes.requirements)]


def refusal(model, *shapes, **options):
    with pytest.raises(VoxcError) as caught:
        import_onnx(model, *shapes[:1], None, *shapes[1:], **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, range(4, 41, 4)),
        ({"levels": 3, "stem": 2}, [15, 16, 31, 32]),
        ({"pad": 0}, range(7, 41, 4)),
    ],
)
def test_a_unet_has_the_graph_of_a_fixed_shape_and_takes_every_size_that_works(options, sizes):
    model = unet(**options)
    graph = import_onnx(model)
    assert taken(graph, "H") == list(sizes)
    for size in sizes[:2]:
        fixed, values = import_onnx(model, {"x": (3, 2, size, size, size)}), {"N": 3} | dict.fromkeys("DHW", size)
        for own, other in zip(*(simplified(each, Options()).nodes for each in (graph, fixed)), strict=True):
            assert at_sizes((own.operator, own.outputs[0].shape), values) == (other.operator, other.outputs[0].shape)


def test_the_typical_shape():
    assert typical(import_onnx(unet()).inputs["x"].shape) == (1, 2, 96, 96, 96)
    assert typical(import_onnx(unet(pad=0)).inputs["x"].shape) == (1, 2, 95, 95, 95)
    assert typical(import_onnx(unet(levels=7, pad=0)).inputs["x"].shape) == (1, 2, 255, 255, 255)
    message = refusal(unet(), None, {"x": (1, 2, 8, 9, 8)})
    assert "Concat node 'concat_" in message and "nearest that works is the shape x=1x2x8x8x8" in message
    assert "cannot take the typical shape x=1x2x3x7x7" in refusal(unet(pad=0), None, {"x": (1, 2, 3, 7, 7)})


@pytest.mark.parametrize(
    ("shapes", "typical_shapes", "words"),
    [
        ({"x": ("N", "C", 4, 4, 4)}, None, "the file fixes 'C' at 2"),
        (None, {"y": (1, 2, 4, 4, 4)}, "the model's inputs are 'x'"),
        (None, {"x": (1, 3, 4, 4, 4)}, "does not fit input 'x', which is N x 2 x D x H x W"),
        (None, {"x": (1, 2, 4, 4, "W")}, "an integer for each name"),
        ({"x": (1, 2, "S", "S", "S")}, {"x": (1, 2, 4, 4, 8)}, "both 4 and 8 for 'S'"),
        ({"x": (1, 2, 4, 4, 4)}, {"x": (1, 2, 4, 4, 4)}, "all of this one's are fixed"),
        ({"x": (1, 2, "*/", 4, 4)}, None, "neither an integer nor a name"),
    ],
)
def test_bad_names_and_typical_shapes(shapes, typical_shapes, words):
    with pytest.raises(VoxcError, match=words):
        import_onnx(unet(), shapes, None, typical_shapes)


def test_a_model_is_imported_twice_however_far_the_guessed_sizes_are(monkeypatch):
    monkeypatch.setattr(importing, "Importer", importer := mock.Mock(wraps=importing.Importer))
    assert typical(import_onnx(unet(levels=9, pad=0)).inputs["x"].shape)[2:] == (1023,) * 3
    assert importer.call_count == 2


def test_a_node_takes_a_size_that_the_nodes_before_it_have_fixed():
    net = Net()
    x = net.input((2, 3), declared=("A", 3))
    model = net.model(net.Add(x, net.normal(2, 3)), net.Squeeze(x))
    with pytest.warns(UserWarning, match="'A' is fixed at 2"):
        assert import_onnx(model, {"x": ("A", 3)}).inputs["x"].shape == (2, 3)


def test_guessed_sizes_leave_room_for_the_scores_of_attention():
    net = Net()
    tokens = net.Reshape(net.input((1, 2, 4, 4, 4), declared=OPEN), [0, 2, -1])
    model = net.model(net.MatMul(net.Transpose(tokens, perm=[0, 2, 1]), tokens))
    assert typical(import_onnx(model).inputs["x"].shape) == (1, 2, 48, 48, 48)
    assert "the limit is" in refusal(model, None, {"x": (1, 2, 96, 96, 96)})


def test_the_names_of_a_file():
    net = Net()
    a, b = net.input((1, 2, 4, 4), "a", (None, 2, "2*s0", None)), net.input((1, 2, 4, 4), "b", ("n", 2, None, "wide"))
    model = net.model(net.Add(a, b))
    graph = import_onnx(model)
    assert list(graph.sizes.names) == ["N", "H", "W"] and graph.inputs["a"].shape == graph.inputs["b"].shape
    assert len(graph.nodes) == 1 and not graph.sizes.requirements
    assert list(import_onnx(model, {"b": ("B", 2, "Y", "X")}).sizes.names) == ["B", "Y", "X"]
    apart = import_onnx(model, {"a": (1, 2, 4, "P"), "b": (1, 2, 4, "Q")})
    assert taken(apart, "P", [255, 256, 257]) == [256]


def test_a_lone_batch_stays_open_where_a_typical_shape_is_given():
    assert list(import_onnx(unet(("N", 2, 4, 4, 4)), None, None, {"x": (8, 2, 4, 4, 4)}).sizes.names) == ["N"]


def test_a_linear_layer_after_a_flatten_limits_the_sizes():
    def classifier(*declared):
        net = Net()
        y = net.MaxPool(net.input((1, 2, 6, 6), declared=declared), kernel_shape=[2, 1], strides=[2, 1])
        return net.model(net.Gemm(net.Flatten(y), net.normal(2 * 3 * 6, 5)))

    assert taken(import_onnx(classifier("N", 2, "H", 6)), "H") == [6, 7]
    assert typical(import_onnx(classifier("N", 2, "H", "W")).inputs["x"].shape)[2:] == (6, 6)
    with pytest.warns(UserWarning, match="'W' is fixed at 6, since at any other size Gemm node"):
        assert import_onnx(classifier("N", 2, 6, "W")).inputs["x"].shape[1:] == (2, 6, 6)


def test_requirements_from_outside_join_the_models():
    extra = [Requirement(named("D", 5) % 3, "zero", "thirds")]
    assert taken(import_onnx(unet(), requirements=extra), "D") == [12, 24, 36]


@pytest.mark.parametrize("shape", [OPEN, ("N", 2, 16, 16, 16), (1, 2, 16, 16, "W")])
def test_a_fixed_axis_stays_fixed_unless_the_user_vouches_for_it(shape):
    assert re.search("the file fixes '[NW]' at 1.*--assume-any-size", refusal(unet(declared=None), {"x": shape}))


def test_a_fixed_axis_opens_where_no_node_may_have_been_made_for_it():
    graph = import_model(unet(declared=None), {"x": OPEN}, assume_any_size=True)
    assert typical(graph.inputs["x"].shape) == (1, 2, 16, 16, 16) and taken(graph, "W") == list(range(4, 41, 4))


@pytest.mark.parametrize(
    "node",
    [
        lambda net, x: net.Reshape(x, [1, -1]),
        lambda net, x: net.Reshape(x, [-1, 2, 3]),
        lambda net, x: net.Resize(x, None, None, [1, 2, 6]),
        lambda net, x: net.Slice(x, [1], [3], [2]),
        lambda net, x: net.Pad(x, [0, 0, 0, 0, 0, 1]),
        lambda net, x: net.MaxPool(x, kernel_shape=[3]),
        lambda net, x: net.Conv(x, net.normal(2, 2, 2), strides=[2], pads=[0, 1]),
        lambda net, x: net.Add(x, net.normal(3)),
        lambda net, x: net.ReduceSum(x, [2]),
    ],
)
def test_a_fixed_axis_stays_where_a_node_may_have_been_made_for_it(node):
    net = Net()
    model = net.model(node(net, net.input((1, 2, 3))))
    message = refusal(model, {"x": ("N", 2, "L")}, assume_any_size=True)
    assert f"node '{model.graph.node[0].name}'" in message and "export the model with that axis dynamic" in message


def test_bounds_see_through_quotients():
    size = named("D", 8)
    assert bounds(size % 4) == (0, 3) and bounds(2 * ((size + 1) // 2) - size) == (0, 1)
    for a, b, c, d in itertools.product((-3, 1, 2), (2, 3), (-1, 0, 4), (-2, 1)):
        own = a * ((size + c) // b) + d * ((3 * (size // 2) + c) // 5) - size // 7 + size % b
        least, most = bounds(own)
        assert all(least <= evaluate(own, {"D": value}) <= most for value in range(1, 80))


def test_arithmetic_on_sizes_is_that_of_onnx_runtime():
    net = Net()
    x = net.input((3, 5), declared=("A", "B"))
    sizes = net.Shape(x)
    signed, real = net.Sub(sizes, [4, 9]), net.Cast(sizes, to=TensorProto.FLOAT)
    a, b = net.Split(real, num_outputs=2, outputs=2)
    whole = [
        *(net.node(name, signed, [3, -2]) for name in ("Add", "Mul", "Div", "Mod", "Min", "Max")),
        *(net.node(name, signed) for name in ("Neg", "Abs", "Sign")),
        *(net.Mod(signed, sizes), net.Mod(signed, [3], fmod=1), net.Div(signed, sizes), net.Clip(signed, -1, 2)),
        *(net.Where(net.node(name, signed, [1]), sizes, signed) for name in ("Equal", "Less", "GreaterOrEqual")),
        *(net.ReduceProd(sizes), net.Slice(sizes, [-1], [-9], [0], [-1]), net.Unsqueeze(net.Size(x), [0])),
        net.Cast(net.Floor(net.Mul(real, [0.7, 1.5])), to=TensorProto.INT64),
        net.Cast(net.Ceil(net.Div(real, [3.0])), to=TensorProto.INT64),
        net.Cast(net.Div(net.Sub(real, [6.0]), [4.0]), to=TensorProto.INT64),
    ]
    uneven = net.Floor(net.Mul([11.0], net.Div(a, [22.0])))  # at 26 floats give 12, and fractions 13
    # As a shape, a number must be known before any kernel runs.
    shaped = net.ConstantOfShape(net.Add(net.Abs(net.ReduceSum(net.Concat(*whole, axis=0))), [1]))
    steps = net.Range(net.Gather(sizes, 0), -2, -3)
    model = net.model(net.Concat(*whole, axis=0), uneven, net.Mul(x, net.Sqrt(net.Div(a, b))), shaped, steps)
    module = voxc.compile(model)
    for shape in [(1, 1), (26, 10), (5, 9), (3, 20), (10, 4)]:
        feeds = {"x": net.normal(*shape)}
        for actual, expected in zip(module.run(feeds).values(), reference(model, feeds).values(), strict=True):
            assert_close(actual, expected)


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (lambda net, x: net.Resize(x, None, [1.0, 1, 1.3]), "scales by 1.3"),
        (lambda net, x: net.Softmax(net.Squeeze(x)), "names no axes"),
        (lambda net, x: net.ReduceSum(x, net.Shape(x, start=2)), "its axes"),
        (lambda net, x: net.Reshape(x, net.Cast(net.Sqrt(net.Cast(net.Shape(x), to=1)), to=7)), "its sizes"),
        (lambda net, x: net.SequenceAt(net.SplitToSequence(x, axis=2), 0), r"inputs of shape \(N, 2, L\)"),
    ],
)
def test_what_cannot_be_open_is_named(node, words):
    net = Net()
    model = net.model(node(net, net.input((1, 2, 3), declared=("N", 2, "L"))))
    with pytest.raises(NeedsFixedSize, match=rf"node '\w+' cannot .*{words}.*--input-shape"):
        import_onnx(model)


@pytest.mark.parametrize("width", [3, 4, 5, 9])
def test_a_result_that_is_shorter_than_a_vector_along_its_one_open_axis(width, pooling):
    model, module = pooling
    feeds = {"x": np.random.default_rng(width).standard_normal((1, 1, 5, width), np.float32)}
    assert_close(module(feeds["x"]), *reference(model, feeds).values())


@pytest.fixture(scope="module")
def pooling():
    """Its result has 5 * W - 10 elements, from which TVM must not conclude that W is at least 10."""
    net = Net()
    model = net.model(net.MaxPool(net.input((1, 1, 5, 9), declared=(1, 1, 5, "W")), kernel_shape=[1, 3]))
    return model, voxc.compile(model)


def test_the_partial_sums_of_a_norm_where_the_sizes_are_multiples():
    """TVM would shrink their workspace to bounds that depend on a loop."""
    net = Net()
    x = net.input((2, 16, 16, 16, 32), declared=("N", 16, "D", "H", "W"))
    model = net.model(net.InstanceNormalization(net.conv(x, 16), net.normal(16), net.normal(16)))
    graph = import_onnx(model, requirements=[Requirement(named(name, 1) % 16, "zero") for name in "DHW"])
    assert_close(compile_graph(graph, Options())(net.feeds["x"]), *reference(model, net.feeds).values(), 1e-4)
