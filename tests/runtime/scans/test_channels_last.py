"""Networks that take (N, D, H, W, C), as Keras exports them."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import voxc
import voxc_runtime
from voxc_runtime._scans.channels_last import is_channels_last

MIXING = np.random.default_rng(0).standard_normal((2, 3), np.float32)
SCAN = np.random.default_rng(1).standard_normal((2, 13, 9, 11), np.float32)


def keras_like(volume):
    source, result = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, *volume, c]) for n, c in zip("xy", (2, 3))
    )
    node, weights = helper.make_node("MatMul", ["x", "w"], ["y"]), numpy_helper.from_array(MIXING, "w")
    return helper.make_model(
        helper.make_graph([node], "g", [source], [result], [weights]), opset_imports=[helper.make_opsetid("", 18)]
    )


@pytest.mark.parametrize(("volume", "has_recipe"), [((8, 6, 4), False), ((8, 6, 4), True), ("DHW", True)])
def test_scans_are_labelled_and_the_module_keeps_its_order(volume, has_recipe, tmp_path):
    (tmp_path / "recipe.toml").write_text("[intensity]\nrange = [1, 3]\nclip = false")
    typical = {"x": (1, 8, 8, 8, 2)} if volume == "DHW" else None
    module = voxc.compile(
        keras_like(volume), typical_shapes=typical, recipe=tmp_path / "recipe.toml" if has_recipe else None
    )
    expected = np.einsum("cxyz,ck->kxyz", (SCAN - 1) / 2 if has_recipe else SCAN, MIXING)
    np.save(tmp_path / "scan.npy", SCAN)
    voxc_runtime.segment(module, tmp_path / "scan.npy", tmp_path / "labels.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "labels.npy"), expected.argmax(0))
    np.testing.assert_allclose(voxc_runtime.sliding_window(module, SCAN, affine=np.eye(4))[0], expected, atol=1e-5)
    assert module.inputs[0].shape == (1, *volume, 2)


@pytest.mark.parametrize(
    ("source", "result", "is_last"),
    [
        ((1, 96, 96, 96, 1), (1, 96, 96, 96, 1), True),
        ((1, 1, 96, 96, 96), (1, 1, 96, 96, 96), False),
        ((1, 4, 96, 96, 4), (1, 4, 96, 96, 4), False),
        ((1, 8, 96, 96, 1), (1, 3, 96, 96, 1), False),
        (("N", "H", "W", 3), ("N", "H", "W", 14), True),
    ],
)
def test_the_shapes_tell_the_order(source, result, is_last):
    assert is_channels_last(source, [result]) == is_last
