"""An operator compiles for its first sizes, and once more for all others."""

from unittest import mock

import numpy as np
import pytest
import torch
from cases import assert_close
from torch.nn import functional, grad

from voxc import VoxcError, ops
from voxc.ops import _any_size

SIZES = [(1, 6, 7, 8), (1, 9, 8, 7), (3, 3, 3, 3), (2, 4, 11, 21), (1, 5, 4, 6), (1, 6, 7, 8)]


@pytest.fixture
def compiled(monkeypatch):
    """Other tests have met some of these operators already."""
    _any_size._kind.cache_clear()
    monkeypatch.setattr(_any_size, "cached_module", spy := mock.Mock(wraps=_any_size.cached_module))
    torch.manual_seed(0)
    return spy


def gradient_of(function, x):
    x = x.clone().requires_grad_()
    dy = torch.randn_like(y := function(x))
    return dy, torch.autograd.grad(y, x, dy)[0]


def strided_input_gradient(x):
    w = torch.randn(4, 3, 3, 1, 2).double()
    dy, dx = gradient_of(lambda x: functional.conv3d(x, w, stride=(2, 2, 1), padding=(1, 0, 0)), x)
    return ops.conv3d_input(x.shape, w, dy, stride=(2, 2, 1), padding=(1, 0, 0)), dx


def weight_gradient(x):
    dy = torch.randn_like(functional.conv3d(x, torch.ones(2, 3, 1, 1, 3).double(), stride=2))
    return ops.conv3d_weight(x, (2, 3, 1, 1, 3), dy, 2), grad.conv3d_weight(x, (2, 3, 1, 1, 3), dy, 2)


def max_gradient(x):
    dy, dx = gradient_of(lambda x: functional.max_pool3d(x, 2), x)
    return ops.max_pool3d_backward(dy, functional.max_pool3d(x, 2, return_indices=True)[1], x.shape), dx


def adaptive_gradient(x):
    dy, dx = gradient_of(lambda x: functional.adaptive_avg_pool3d(x, (None, 2, 1)), x)
    return ops.adaptive_avg_pool3d_backward(dy, x.shape), dx


def unbatched_average(x):
    return (each.avg_pool2d(x[0, :, 0], 3, 2, 1, True) for each in (ops, functional))


def joined(x):
    return ops.concat([x, x[:, :, 1:].clone()], 2), torch.cat([x, x[:, :, 1:]], 2)


def flat(x):
    return ops.leaky_relu(x), functional.leaky_relu(x)


@pytest.mark.parametrize(
    "call", [strided_input_gradient, weight_gradient, max_gradient, adaptive_gradient, unbatched_average, joined, flat]
)
def test_two_modules_serve_every_size(call, compiled):
    for batch, *volume in SIZES:
        assert_close(*call(torch.randn(batch, 3, *volume).double()), 1e-12)
    assert [bool(each.args[1].sizes) for each in compiled.call_args_list] == [False, True]


def test_wrong_and_empty_sizes_are_as_with_fixed_ones(compiled):
    w = np.ones((2, 2, 3), np.float32)
    for length in (5, 6):
        ops.conv1d(np.ones((1, 2, length), np.float32), w)
    with pytest.raises(VoxcError, match="conv1d: the output would be"):
        ops.conv1d(np.ones((1, 2, 2), np.float32), w)
    assert ops.conv1d(np.ones((0, 2, 7), np.float32), w).shape == (0, 2, 5)
