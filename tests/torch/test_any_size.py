"""`torch.compile` and `accelerate` compile for two shapes, however many they see."""

import copy
import random
import warnings
from unittest import mock

import pytest
import torch
from cases import LIMITS, assert_close
from torch import nn

from voxc.frontend.models import import_model
from voxc.ops import _any_size
from voxc.torch import _backend, accelerate


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def shapes():
    """The second differs along one axis only, so PyTorch itself learns of the others one by one."""
    draw = random.Random(0).randint
    return [(1, 6, 7, 8), (1, 9, 7, 8), *((draw(1, 3), draw(5, 9), draw(5, 12), draw(5, 40)) for _ in range(18))]


def classifier():
    stem = nn.Conv3d(2, 8, (1, 1, 3), bias=False), nn.BatchNorm3d(8), nn.ReLU(), nn.MaxPool3d((1, 2, 1))
    head = nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*stem, nn.Conv3d(8, 8, (3, 1, 1), (2, 1, 1)), *head)


@torch.no_grad()
def test_a_classifier_sees_twenty_shapes(monkeypatch):
    monkeypatch.setattr(_backend, "compile_graph", compiler := mock.Mock(wraps=_backend.compile_graph))
    network = classifier().eval()
    compiled = torch.compile(network, backend="voxc", fullgraph=True)
    for number, (batch, *volume) in enumerate(shapes()):
        x = torch.randn(batch, 2, *volume)
        assert_close(compiled(x).numpy(), network(x), LIMITS["network"])
        assert compiler.call_count == min(number + 1, 2)


def test_a_training_loop_sees_twenty_shapes(monkeypatch):
    _any_size._kind.cache_clear()
    monkeypatch.setattr(_any_size, "cached_module", compiler := mock.Mock(wraps=_any_size.cached_module))
    models = [reference := classifier(), accelerate(copy.deepcopy(reference))]
    optimisers = [torch.optim.SGD(model.parameters(), 0.05) for model in models]
    for number, (batch, *volume) in enumerate(shapes()):
        x, labels = torch.randn(batch, 2, *volume), torch.randint(3, [batch])
        compiler.reset_mock()
        for model, optimiser in zip(models, optimisers):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x), labels).backward()
            optimiser.step()
        assert compiler.called == (number < 2)
        for found, wanted in zip(models[1].parameters(), reference.parameters()):
            assert_close(found.grad.numpy(), wanted.grad, LIMITS["network"])


@torch.no_grad()
def test_open_results_keep_their_strides_and_their_memory(monkeypatch):
    def function(x):
        y = x.transpose(2, 3) / x.shape[2]
        return y, y[:, 1:, ::2], x[..., 1:], x.shape[2] + 1

    monkeypatch.setattr(_backend, "compile_graph", compiler := mock.Mock(wraps=_backend.compile_graph))
    compiled = torch.compile(function, backend="voxc", dynamic=True, fullgraph=True)
    for shape in [(2, 3, 4, 5), (4, 3, 7, 9), (3, 3, 6, 6)]:
        x = torch.randn(shape)
        found, wanted = compiled(x), function(x)
        torch.testing.assert_close(found, wanted, check_stride=True)
        assert found[1].data_ptr() == found[0][:, 1:].data_ptr() and found[2].data_ptr() == wanted[2].data_ptr()
    assert compiler.call_count == 1


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:voxc compiles this graph for each new shape")
def test_any_failure_with_open_sizes_leaves_each_shape_a_module(monkeypatch):
    def fixed_only(model, *arguments):
        if model.open_shapes:
            raise ValueError("as from inside TVM")
        return import_model(model, *arguments)

    monkeypatch.setattr(_backend, "import_model", fixed_only)
    compiled = torch.compile(lambda x: x.cos() * 3, backend="voxc", dynamic=True)
    for x in (torch.randn(2, 5), torch.randn(3, 7)):
        torch.testing.assert_close(compiled(x), x.cos() * 3)


@torch.no_grad()
def test_a_graph_that_needs_fixed_sizes_says_so_once():
    def function(x):
        return x.unfold(1, 2, 1).sum(-1)

    compiled = torch.compile(function, backend="voxc", dynamic=True)
    with warnings.catch_warnings(record=True, action="always") as said:
        for x in (torch.randn(2, 5), torch.randn(3, 7)):
            torch.testing.assert_close(compiled(x), function(x))
    (text,) = (str(each.message) for each in said if "voxc" in str(each.message))
    assert "for each new shape" in text and "unfold" in text
