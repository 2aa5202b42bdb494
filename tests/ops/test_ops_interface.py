"""What `voxc.ops`, `voxc.compile_op` and operator files take, and what they refuse."""

import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from operator_cases import Case, assert_matches, channels_last, exact
from torch.nn import functional

import voxc
import voxc_runtime
from voxc import ops, pipeline
from voxc.frontend.definitions.registry import OPERATORS
from voxc.frontend.models import import_model


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


X, W, Y = zeros(2, 4, 6, 6, 6), zeros(8, 4, 3, 3, 3), zeros(2, 8, 4, 4, 4)
POOLED, C = zeros(2, 4, 3, 3, 3), zeros(4)

BAD = [
    (lambda: ops.conv3d(X[0, 0], W), r"\(6, 6, 6\); it must be \(N, C, D, H, W\)"),
    (lambda: ops.conv2d(X[0], W), "needs 4 axes"),
    (lambda: ops.conv3d(X, W, groups=2), r"4 channels.*groups=2 takes 8.*input is float32 \(2, 4, 6, 6, 6\)"),
    (lambda: ops.conv3d(X, W[:7, :2], groups=2), "groups must divide"),
    (lambda: ops.conv3d(X, W, C), r"bias must have the shape \(8,\)"),
    (lambda: ops.conv3d(X, W, stride=0), "stride must be at least 1, not 0"),
    (lambda: ops.conv3d(X, W, stride=(1, 2)), "one for each axis"),
    (lambda: ops.conv3d(X, W, dilation=3), "the output would be"),
    (lambda: ops.conv3d(X, W, padding=-1), "padding must be at least 0"),
    (lambda: ops.conv3d(X, W, padding=2**30), "no memory can hold|must be from"),
    (lambda: ops.conv3d(X, W, padding=[(1, 2, 3)] * 3), "pair"),
    (lambda: ops.conv3d(X, W, padding="SAME"), "'valid', 'same', 'half', 'full'"),
    (lambda: ops.conv3d(X, W, stride=2, padding="same"), "needs a stride of 1"),
    (lambda: ops.conv3d(X, W, strides=2), "did you mean 'stride'"),
    (lambda: ops.conv3d(X, W, algorithm="fft"), "'auto' or 'direct'"),
    (lambda: ops.conv3d(X), "missing a required argument: 'weight'"),
    (lambda: ops.conv3d(X, None), "weight is None"),
    (lambda: ops.conv3d(X.tolist(), W), "input is of type list"),
    (lambda: ops.conv3d(X.astype("int16"), W), "input is int16; convert"),
    (lambda: ops.conv3d(X.astype("int32"), W), "do not mix"),
    (lambda: ops.conv3d(np.ma.masked_equal(X, 0), W), "masked"),
    (lambda: ops.conv3d(torch.zeros(X.shape, device="meta"), W), "on the CPU"),
    (lambda: ops.conv3d_input(X.shape, W, Y, 2), r"grad_output must have the shape \(2, 8, 2, 2, 2\)"),
    (lambda: ops.conv3d_weight(X, W, Y), "weight_size"),
    (lambda: ops.conv3d_weight(X, W.shape, Y[:1]), "grad_output must have"),
    (lambda: ops.conv3d_weight(X, W.shape, Y, accumulate=True), "give that array too"),
    (lambda: ops.conv3d_weight(X, W.shape, Y, out=C), "out must have the shape"),
    (lambda: ops.conv3d_weight(X, W.shape, Y, out=W.astype("float16")), "too narrow"),
    (lambda: ops.bias_grad(X, out=np.broadcast_to(C, (4,))), "read-only"),
    (lambda: ops.bias_grad(X, scale="2"), "scale must be a finite number"),
    (lambda: ops.conv_transpose3d(X, W), r"4 channels, but a weight of \(8, 4, 3, 3, 3\) takes 8"),
    (lambda: ops.conv_transpose3d(Y, W, None, 2, 0, 2), "output_padding=2 must be smaller"),
    (lambda: ops.max_pool3d(X, 3, padding=2), "more than half"),
    (lambda: ops.max_pool3d(X, 2, ceil_mode="no"), "true or false"),
    (lambda: ops.max_pool3d_backward(POOLED, POOLED, X.shape), "indices is float32"),
    (lambda: ops.max_pool3d_backward(POOLED, np.full(POOLED.shape, 216), X.shape), "216, out of range"),
    (lambda: ops.max_pool3d_backward(POOLED, np.full(POOLED.shape, -1), X.shape), "-1, out of range"),
    (lambda: ops.avg_pool3d_backward(POOLED, (6, 6, 6), 2), "whole shape"),
    (lambda: ops.avg_pool3d_backward(POOLED, X.shape, 3), "grad_output must have"),
    (lambda: ops.adaptive_avg_pool3d(X, 0), "output_size must be at least 1"),
    (lambda: ops.col2vol(zeros(1, 1, 2, 2, 2, 3, 3, 3), (4, 4, 5)), "columns must have"),
    (lambda: ops.linear(X, zeros(3, 5)), "in_features"),
    (lambda: ops.batch_norm(X, C, C[:3]), "running_var must have"),
    (lambda: ops.batch_norm(X, None, None, training=True), "accelerate"),
    (lambda: ops.batch_norm(X, None, C), "needs running_mean"),
    (lambda: ops.instance_norm(X, C, C), "does not update"),
    (lambda: ops.group_norm(X, 3), "must divide"),
    (lambda: ops.group_norm(X, 2, eps=-1), "eps must be at least 0"),
    (lambda: ops.concat([X, Y], 1), r"arrays\[1\] must have"),
    (lambda: ops.concat([X], 5), "dim must be from -5 to 4"),
    (lambda: ops.concat([], 0), "at least one"),
    (lambda: voxc.compile_op("conv3", X, W), "did you mean 'conv3d'"),
    (lambda: voxc.compile_op("relu", (3,), dtype="int8"), "dtype must be"),
]


@pytest.mark.parametrize(("call", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_argument_runs_no_native_code(call, message):
    with mock.patch.object(voxc_runtime.Module, "_execute", side_effect=AssertionError):  # noqa: SIM117
        with pytest.raises(voxc_runtime.ArgumentError, match=message):
            call()


def test_a_cached_call_compiles_nothing_and_is_not_confused_by_equal_values():
    x, stride = Case(0).values(1, 2, 8), [1]
    ops.max_pool1d(x, 2, stride), ops.max_pool1d(x, 2, 1), ops.bias_grad(x, scale=2.0)
    with mock.patch.object(pipeline, "lower_variants", side_effect=AssertionError):
        assert_matches(ops.max_pool1d(x[..., ::-1], 2, stride), functional.max_pool1d(exact(x[..., ::-1]), 2, 1))
        assert_matches(ops.bias_grad(x, scale=np.float32(3)), 3 * exact(x).sum((0, 2)))
        for wrong in (True, 1.0, [True], (1.0,)):
            with pytest.raises(ValueError, match="whole numbers"):
                ops.max_pool1d(x, 2, wrong)
    stride[0] = 2
    assert ops.max_pool1d(x, np.int64(2), stride).shape == (1, 2, 4)


def test_threads_may_call_at_once():
    arrays = [Case(seed).values(3, 50 + seed % 2) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(arrays, pool.map(ops.relu, arrays), strict=True):
            np.testing.assert_array_equal(y, np.maximum(x, 0))


def test_arrays_of_other_kinds():
    x = Case(0).values(2, 3, 5)

    class Foreign:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    for given in (Foreign(), torch.nn.Parameter(torch.from_numpy(x)), x.astype(">f4"), np.asfortranarray(x)):
        np.testing.assert_array_equal(ops.relu(given), np.maximum(x, 0), strict=True)
    tensor = torch.from_numpy(x).bfloat16()
    assert_matches(ops.relu(tensor), tensor.double().relu(), "bfloat16")
    ops.relu(tensor, inplace=True)
    assert tensor.equal(torch.from_numpy(x).bfloat16().relu())
    assert ops.relu(np.float32(-2)) == 0


@pytest.mark.parametrize("batch", [(2,), ()])
def test_channels_last_arrays_are_not_copied(batch):
    x, w = channels_last(zeros(*batch, 3, 4, 5), len(batch)), channels_last(zeros(2, 3, 2, 2))
    with mock.patch.object(voxc_runtime._arrays.Port, "_converted", side_effect=AssertionError):
        assert ops.conv2d(x, w).strides[len(batch)] == 4


def test_an_empty_batch_gives_an_empty_result_or_a_zero_gradient():
    x, y, pooled = X[:0], Y[:0], POOLED[:0]
    maxima, indices = ops.max_pool3d(x, 2, return_indices=True)
    assert maxima.shape == indices.shape == ops.adaptive_avg_pool3d(x, 3).shape == pooled.shape
    assert ops.conv3d(x, W, zeros(8)).shape == y.shape
    assert ops.linear(x, zeros(2, 6)).shape == (0, 4, 6, 6, 2)
    for result in (
        ops.conv3d_input(x.shape, W, y),
        ops.conv_transpose3d(y, W),
        ops.max_pool3d_backward(pooled, indices, x.shape),
        ops.avg_pool3d_backward(pooled, x.shape, 2),
        ops.col2vol(ops.vol2col(x, 2), 6),
        ops.batch_norm(x, C, C),
        ops.instance_norm(x),
        ops.group_norm(x, 2),
        ops.tanh(x),
        ops.concat([x, x]),
    ):
        assert (result.shape, result.dtype) == (x.shape, x.dtype)
    np.testing.assert_array_equal(ops.conv3d_weight(x, W.shape, y, out=W + 1), W)
    np.testing.assert_array_equal(ops.bias_grad(x, out=C + 1, accumulate=True), C + 1)


def test_output_shape_imports_no_compiler():
    script = """
import sys
from voxc.ops import output_shape
assert output_shape("conv3d", (2, 4, 6, 7, 8), (8, 4, 3, 3, 3), padding="full", stride=2) == (2, 8, 4, 5, 5)
assert output_shape("conv_transpose1d", (4, 5), (4, 2, 3), stride=2, output_padding=1) == (2, 12)
assert output_shape("max_pool2d", (1, 1, 5, 5), 2, 2, 1, ceil_mode=True, return_indices=True) == ((1, 1, 3, 3),) * 2
assert output_shape("adaptive_avg_pool2d", (1, 3, 5, 7), (None, 2)) == (1, 3, 5, 2)
assert output_shape("vol2col", (1, 2, 4, 4, 4), (1, 2, 3)) == (1, 2, 1, 2, 3, 4, 3, 2)
assert output_shape("concat", [(2, 3), (2, 4)], 1) == (2, 7)
assert not {"tvm", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_operator_is_public_and_documented():
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text(encoding="utf-8")
    for name in OPERATORS:
        assert f"`{name}`" in page or f"`{name.translate(str.maketrans('123', 'NNN'))}`" in page
        assert not any(each.startswith("_") for each in inspect.signature(getattr(ops, name)).parameters)


def test_compile_op_takes_the_arrays_in_order(tmp_path):
    case = Case(0, "float64")
    x, w, b = case.values(3, 9), case.values(2, 3, 2), case.values(2)
    voxc.compile_op("conv1d", bias=b, weight=w.shape, input=x, dtype=np.float64, target="x86-avx2").save(tmp_path / "m")
    module = voxc_runtime.load(tmp_path / "m")
    assert [spec.name for spec in module.inputs] == ["input", "weight", "bias"]
    assert_matches(module(x, w, b), functional.conv1d(*map(exact, (x, w, b))), "float64")


FILE = """operator = "conv2d"  # é
dtype = "float64"
input = [1, 2, 5, 6]
weight = [3, 2, 3, 3]
padding = [[0, 1], 2]
"""


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("op.toml", FILE),
        ("OP.TOML", "\ufeff" + FILE.replace("\n", " \r\n")),
        ("last.toml", "channels_last = true\n" + FILE.rstrip()),
    ],
)
def test_an_operator_file(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    x, w = Case(0, "float64").values(1, 2, 5, 6), Case(1, "float64").values(3, 2, 3, 3)
    y = voxc.compile(tmp_path / name)(x, w)
    assert_matches(y, functional.conv2d(functional.pad(exact(x), (2, 2, 0, 1)), exact(w)), "float64")
    assert y.flags.c_contiguous == (name != "last.toml")
    assert import_model(tmp_path / name, {"input": (4, 2, 5, 6)}).outputs["output"].shape == (4, 3, 4, 8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "'operator' is missing"),
        (FILE.encode("utf-16"), "not UTF-8"),
        (FILE.replace('"conv2d"', "conv2d").encode(), "not valid TOML"),
        (FILE.replace("conv2d", "Conv2D").encode(), "did you mean 'conv2d'"),
        (FILE.replace("float64", "double").encode(), "dtype must be one of"),
        (FILE.replace("padding", "paddng").encode(), "did you mean 'padding'"),
        (FILE.replace("[1, 2, 5, 6]", '"1x2x5x6"').encode(), "input must be a shape"),
        (FILE.replace("input", "[arguments]\ninput").encode(), "top level"),
        (FILE.replace("weight", "#").encode(), "missing a required argument: 'weight'"),
    ],
)
def test_a_bad_operator_file(tmp_path, content, message):
    if content is not None:
        (tmp_path / "op.toml").write_bytes(content)
    with pytest.raises(voxc.VoxcError, match=message) as caught:
        voxc.compile(tmp_path / "op.toml")
    assert "op.toml" in str(caught.value)
