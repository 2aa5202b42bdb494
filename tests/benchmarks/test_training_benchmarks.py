import numpy as np
import pytest
import torch

import voxc
from benchmarks import gradients, measure, report, training
from benchmarks.layer_file import Layer
from benchmarks.measure import PYTORCH, VOXC, Settings
from voxc.ir.operators import Convolution, TransposedConvolution
from voxc_runtime._native import Native

WINDOW = {"batch": 1, "channels": 4, "volume": (4, 5, 6), "filters": 6, "groups": 2, "kernel": (1, 3, 2)}
STEPS = {"stride": (2, 2, 1), "dilation": (1, 1, 2), "before": (0, 1, 1), "after": (0, 1, 1)}


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(measure, "PAUSE", 0)
    monkeypatch.setattr(measure, "TURN", 0)


@pytest.mark.parametrize("kind", [Convolution, TransposedConvolution])
def test_the_reference_by_taps_is_pytorchs(kind):
    torch.manual_seed(0)
    layer = kind(**WINDOW, **STEPS)
    tensors = [torch.randn(shape).double() for shape in (layer.input_shape, layer.weight_shape, layer.output_shape)]
    for name, found in zip(gradients.GRADIENTS, gradients.float64_gradients(layer, *tensors), strict=True):
        np.testing.assert_allclose(found, gradients._pytorch(layer, name, *tensors)[0], rtol=0, atol=1e-12)


def test_gradients_are_checked_and_timed_on_the_threads_asked_for(monkeypatch):
    layer, settings = Layer("tiny", "mine", Convolution(**WINDOW)), Settings(threads=3, rounds=1)
    threads, run = set(), Native.run_at

    def counted(self, addresses, count, *args, **kwargs):
        threads.add(count)
        run(self, addresses, count, *args, **kwargs)

    monkeypatch.setattr(Native, "run_at", counted)
    results = list(gradients.benchmark_gradients(layer, settings))
    assert [result.group for result in results] == ["mine input", "mine weight"] and threads == {3}
    assert all(result.ratio and 0 < result.best(VOXC).error < 2e-5 for result in results)

    right = voxc.ops.conv3d_input
    monkeypatch.setattr(voxc.ops, "conv3d_input", lambda *args, **kwargs: right(*args, **kwargs) * 1.0002)
    with pytest.raises(voxc.VoxcError, match="voxc .* over the limit"):
        next(gradients.benchmark_gradients(layer, settings))


def test_a_training_step_is_checked_timed_and_weighed(monkeypatch):
    monkeypatch.delitem(training._SIDES, (PYTORCH, "channels-last"))  # each side costs a process
    settings = Settings(threads=1, rounds=1)
    result = training.benchmark_training(4, settings, widths=(2,))
    assert result.ratio and 0 < result.best(VOXC).error < 1e-4
    assert min(result.facts.values()) > 50e6
    assert "PyTorch's peak, MB" in report.comparison([result], settings, False)
