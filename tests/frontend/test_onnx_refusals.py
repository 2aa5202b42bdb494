"""What the manual says is refused, what is, and the limits on constants."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from command_line import failure
from models import Net
from onnx import TensorProto, helper

import voxc
from voxc.frontend.models import import_onnx
from voxc.frontend.onnx.accepted import OPERATORS
from voxc.frontend.onnx.refusals import Limitation, Unsupported
from voxc.ir.limits import MAX_CONSTANT_BYTES, MAX_CONSTANTS_BYTES, WEIGHTS_GROWTH
from voxc_runtime import VoxcError

MANUAL = Path(__file__).parents[2].joinpath("docs/models.md").read_text(encoding="utf-8")


def section(title):
    return MANUAL.partition(f"## {title}\n")[2].partition("\n## ")[0]


def test_the_manual_agrees_with_the_code():
    assert re.findall(r"^- (.*)", section("What is refused"), re.MULTILINE) == [each.value for each in Limitation]
    assert re.findall(r"`(\w+)`", section("Operators").strip().split("\n\n")[0]) == sorted(OPERATORS)
    for words in (f"{MAX_CONSTANT_BYTES >> 30} GiB", f"{MAX_CONSTANTS_BYTES >> 30} GiB", f"{WEIGHTS_GROWTH} times"):
        assert words in section("Constants")


def too_old(net, x):
    net.opset = 6
    return net.Relu(x)


def saved_mean(net, x):
    net.opset = 9
    return net.BatchNormalization(x, *np.ones((4, 2), np.float32), outputs=5)[3]


def branch(net, x):
    body = helper.make_graph([], "side", [], [helper.make_empty_tensor_value_info(x)])
    return net.If(net.input(np.array(True)), then_branch=body, else_branch=body)


def outside_weights(net, x):
    y = net.Add(x, 1.0)
    onnx.external_data_helper.set_external_data(net.initializers[0], "../weights")
    net.initializers[0].ClearField("raw_data")
    return y


EXAMPLES = {
    "OPERATOR_SET": too_old,
    "OPERATOR": lambda net, x: net.Det(x),
    "TYPE": lambda net, x: net.Cast(x, to=TensorProto.BFLOAT16),
    "CONTAINER_PORT": lambda net, x: net.SequenceConstruct(x),
    "EMPTY": lambda net, x: net.Add(net.Slice(x, [0], [0], [0]), x),
    "SETTING_FROM_DATA": lambda net, x: net.Reshape(x, net.input(np.array([-1]))),
    "SHAPE_FROM_DATA": lambda net, x: net.NonZero(x),
    "SORT": lambda net, x: net.TopK(x, [2], outputs=2)[0],
    "BRANCH": branch,
    "RANDOM": lambda net, x: net.Dropout(x, 0.5, True),
    "SAVED_STATISTICS": saved_mean,
    "MIXED_TYPES": lambda net, x: net.Conv(x, net.normal(4, 2, 3, 3, dtype="float16")),
    "WINDOW_RANK": lambda net, x: net.MaxPool(net.Unsqueeze(x, [2, 3]), kernel_shape=[1] * 4),
    "WINDOW_IN_PADDING": lambda net, x: net.MaxPool(x, kernel_shape=[2, 2], pads=[2] * 4),
    "LP_POOL_CEILING": lambda net, x: net.LpPool(x, kernel_shape=[2, 2], ceil_mode=1),
    "UNPOOL_SHAPE": lambda net, x: net.MaxUnpool(x, np.zeros((1, 2, 4, 4), int), [1, 2, 9, 9], kernel_shape=[2, 2]),
    "BOOLEAN_COLUMNS": lambda net, x: net.Col2Im(net.input(np.ones((1, 4, 1), bool)), [2, 2], [2, 2]),
    "CROP_TO_NOTHING": lambda net, x: net.Pad(x, [0, 0, 0, -4, 0, 0, 0, 1]),
    "CROP_AND_RESIZE": lambda net, x: net.Resize(
        x, [0.0] * 4 + [1.0] * 4, [1.0, 1, 2, 2], coordinate_transformation_mode="tf_crop_and_resize"
    ),
    "INTEGER_INTERPOLATION": lambda net, x: net.Resize(net.input(np.arange(4)), None, [2.0], mode="linear"),
    "CUBIC_VOLUME": lambda net, x: net.GridSample(net.Unsqueeze(x, [2]), net.normal(1, 1, 1, 1, 3), mode="cubic"),
    "UNIT_GRID": lambda net, x: net.AffineGrid(net.input((1, 2, 3)), [1, 1, 1, 4], align_corners=1),
    "REGION_MAXIMUM": lambda net, x: net.RoiAlign(x, [[0.0, 0, 3, 3]], [0], mode="max"),
    "LONG_SEQUENCE": lambda net, x: net.RNN(net.input((1025, 1, 1)), [[[1.0]]], [[[1.0]]], hidden_size=1),
    "SCATTER_MEAN": lambda net, x: net.ScatterND(x, [[0]], x, reduction="mean"),
    "OPEN_SIZE": lambda net, x: net.Squeeze(net.input((1, 4), declared=(1, "length"))),
    "OUTSIDE_WEIGHTS": outside_weights,
}


@pytest.mark.parametrize("limitation", Limitation, ids=lambda each: each.name)
def test_each_listed_limitation_is_one(limitation, tmp_path):
    net, path = Net(), tmp_path / "model.onnx"
    path.write_bytes(net.model(EXAMPLES[limitation.name](net, net.input((1, 2, 4, 4)))).SerializeToString())
    with pytest.raises(Unsupported) as caught:
        import_onnx(path)
    assert caught.value.limitation is limitation


def test_a_kernel_that_tvm_cannot_build_is_named(monkeypatch, tmp_path):
    def broken(*_):
        raise RuntimeError("Check failed: something\nStack trace:")

    monkeypatch.setattr("voxc.lower.steps.build_kernel", broken)
    net = Net()
    onnx.save(net.model(net.Softmax(net.input((3,)))), tmp_path / "m.onnx")
    assert "'softmax_0': Check failed: something;" in failure("compile", tmp_path / "m.onnx", "-o", tmp_path / "m.voxc")


def doubled(net, x):
    y = net.ConstantOfShape([1 << 20])
    for _ in range(12):
        y = net.Concat(y, y, axis=0)
    return y


def many(net, x):
    y = net.ConstantOfShape([1 << 28])
    for _ in range(9):
        y = net.Neg(y)
    return y


LONG = np.ones(1 << 15, np.float32)
TOO_LARGE = {
    "constantofshape_0": lambda net, x: net.ConstantOfShape([1 << 30]),
    "range_0": lambda net, x: net.Range(0.0, 2.0**30, 1.0),
    "expand_2": lambda net, x: net.Expand(1.0, net.Mul(net.Shape(x), 1 << 30)),
    "tile_0": lambda net, x: net.Tile(LONG, [1 << 15]),
    "add_0": lambda net, x: net.Add(LONG, LONG[:, None]),
    "matmul_0": lambda net, x: net.MatMul(LONG[:, None], LONG[None]),
    "pad_0": lambda net, x: net.Pad(LONG, [0, 1 << 30]),
    "gather_0": lambda net, x: net.Gather(LONG[None], np.zeros(1 << 15, int)),
    "onehot_0": lambda net, x: net.OneHot([0], 1 << 30, [0.0, 1.0]),
    "resize_0": lambda net, x: net.Resize(LONG, None, [2.0**15]),
    "concat_9": doubled,
    "neg_4": many,
}


def with_constant(name, declared=None):
    net = Net()
    x = net.input((1,), declared=declared)
    return net.model(net.Add(x, TOO_LARGE[name](net, x)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_a_constant_past_the_limit_is_refused_in_little_memory_and_without_tvm(tmp_path):
    for name in TOO_LARGE:
        onnx.save(with_constant(name), tmp_path / f"{name}.onnx")
    script = """if True:
        import resource, sys
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
        import voxc, voxc_runtime
        for name in sys.argv[1:]:
            try:
                voxc.compile(f"{name}.onnx")
            except voxc_runtime.VoxcError as error:
                print(error)
        sys.exit("tvm" in sys.modules)"""
    output = subprocess.check_output([sys.executable, "-c", script, *TOO_LARGE], cwd=tmp_path, text=True)
    for name, line in zip(TOO_LARGE, output.splitlines(), strict=True):
        assert f"node '{name}'" in line and "the limit is" in line


def test_a_constant_whose_size_comes_from_a_given_shape():
    with pytest.raises(VoxcError, match="Expand node 'expand_2' makes a constant of 8,589,934,592 bytes"):
        voxc.compile(with_constant("expand_2", ["n"]), input_shapes={"x": (2,)})
