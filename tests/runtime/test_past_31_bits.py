import numpy as np
import pytest
from open_cases import opened

from benchmarks.graphs import convolution_graph
from voxc.ir.operators import Convolution
from voxc.options import Options
from voxc.pipeline import compile_graph


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_module_for_a_small_volume_takes_more_than_2_to_the_31_elements(channels_last):
    """The input's 4.5 GB are addresses, of which the stride touches few."""
    random = np.random.default_rng(0)
    weights = random.integers(-3, 4, (16, 16, 1, 1, 1)).astype(np.float16)
    layer = Convolution(batch=1, channels=16, volume=(32, 8, 8), kernel=(1, 1, 1), stride=(64, 1, 1), filters=16)
    module = compile_graph(opened(convolution_graph(layer, weights, None, channels_last)), Options())
    shape = (18, 16, 129, 240, 250)
    x = np.zeros((18, *shape[2:], 16), np.float16).transpose(0, 4, 1, 2, 3) if channels_last else np.zeros(shape, "e")
    assert x[:-1].size < 1 << 31 < x.size
    x[-1, :, ::64] = random.integers(-9, 10, x[-1, :, ::64].shape)
    y = module(x)
    np.testing.assert_array_equal(y[-1], np.tensordot(weights[:, :, 0, 0, 0].astype("f"), x[-1, :, ::64], 1))
    assert not y[:-1].any()
