"""ONNX's own node tests: each one passes, or is refused for a reason that is listed here."""

import importlib
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node

import voxc

# Importing one makes its cases. `collect_testcases` would make those of every operator, which takes long.
MODULES = """conv convtranspose maxpool averagepool globalaveragepool globalmaxpool lppool maxunpool col2im
    batch_normalization instance_normalization groupnormalization layernormalization lrn
    relu leakyrelu prelu elu selu celu gelu sigmoid hardsigmoid hardswish mish swish softplus tanh clip
    concat gemm softmax logsoftmax resize upsample pad rnn gru lstm rotaryembedding"""
# The inputs after the first are settings, which voxc needs as constants.
WITH_SETTINGS = ("Resize", "Upsample", "Pad", "Col2Im")
# It divides a window by the whole kernel where it overhangs the padding. PyTorch and ONNX Runtime do not.
KNOWN_DIFFERENCE = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# They align the corners of a fractional size. The specification's text, PyTorch and ONNX Runtime take the whole one.
FRACTIONAL = [f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")]
REFUSED = {
    r"maxunpool_export_with_output_shape": "output_shape",
    r"resize_tf_crop_and_resize.*": "tf_crop_and_resize",
    r"lppool_.*ceil.*": "ceil_mode",
    r"gemm_linear_empty_.*|logsoftmax_empty_input": "empty input|size below 1",
    r"constant_pad_(negative_pads|to_empty)": "crops all",
    r".*bfloat16.*": "bfloat16",
}


def all_cases():
    with warnings.catch_warnings(action="ignore"):
        for name in MODULES.split():
            importlib.import_module(f"{node.__name__}.{name}")
    return {case.name: case for case in node._NodeTestCases if "_expanded" not in case.name}


CASES = all_cases()


def run(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, expected = (
        [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in arrays]
        for arrays in case.data_sets[0]
    )
    feeds = {value.name: array for value, array in zip(model.graph.input, inputs, strict=True)}
    operator = model.graph.node[0].op_type
    for name in list(feeds)[1 if operator in WITH_SETTINGS else 2 if operator == "MaxUnpool" else len(feeds) :]:
        if operator != "MaxUnpool" or name == "output_shape":
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
    module = voxc.compile(model, input_shapes={name: array.shape for name, array in feeds.items()})
    return zip(module.run(feeds).values(), expected, strict=True)


def assert_matches(case):
    for actual, expected in run(case):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected)
            continue
        # ONNX's own tolerance, or voxc's for sums that cancel.
        limit = (2e-3 if expected.dtype == np.float16 else 2e-5) * np.abs(expected[np.isfinite(expected)]).max(
            initial=0
        )
        assert np.allclose(actual, expected, case.rtol, case.atol, True) or np.allclose(
            actual, expected, 0, limit, True
        )


@pytest.mark.parametrize("name", [name for name in CASES if name not in (KNOWN_DIFFERENCE, *FRACTIONAL)])
def test_node(name):
    reasons = [words for pattern, words in REFUSED.items() if re.fullmatch(f"test_({pattern})", name)]
    if reasons:
        with pytest.raises(voxc.VoxcError, match=reasons[0]):
            run(CASES[name])
    else:
        assert_matches(CASES[name])


def test_the_known_difference_is_only_in_the_windows_that_overhang():
    ((actual, expected),) = run(CASES[KNOWN_DIFFERENCE])
    np.testing.assert_allclose(actual[..., :-1, :-1, :-1], expected[..., :-1, :-1, :-1], atol=1e-6)
    assert (np.abs(actual[..., -1, :, :]) > np.abs(expected[..., -1, :, :])).all()
