"""`accelerate`, `torch.compile` and `voxc.ops` with bfloat16s on a processor."""

import copy
from unittest import mock

import pytest
import torch
from test_torch import calls, channels_last, order, randomised, seeded  # noqa: F401
from torch import nn
from torch.nn import functional

import voxc
from voxc.ops import _modules
from voxc.torch import _backend, accelerate

pytestmark = pytest.mark.filterwarnings("error:.*in PyTorch")


def error(found, exact):
    return ((found.double() - exact).norm() / exact.norm()).item()


def step(model, x):
    """The result, and the gradients of the input and the parameters."""
    x = x.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    dy = torch.linspace(0, 999, y.numel()).sin().view(y.shape).bfloat16().to(y.dtype)
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], dy)]


# No gradient jumps where a rounding moves a maximum or a sign.
MODELS = {
    "3d": lambda: [nn.Conv3d(8, 16, 3, 2, 1, bias=False), nn.InstanceNorm3d(16, affine=True), nn.MaxPool3d(1, 2)],
    "2d": lambda: [nn.ConvTranspose2d(8, 4, 2, 2), nn.AvgPool2d(2), nn.GroupNorm(2, 4), nn.LeakyReLU(0.99)],
}


@pytest.mark.parametrize("name", MODELS)
def test_training_has_the_dtypes_and_the_accuracy_of_autocast(name, calls):  # noqa: F811
    model = randomised(nn.Sequential(*MODELS[name]()))
    x = torch.randn(2, 8, *[8] * int(name[0])).bfloat16().float()
    ours, theirs = step(accelerate(copy.deepcopy(model)), x), step(model, x)
    assert any("weight gradient" in call for call in calls) and sum("norm" in call for call in calls) == 2
    assert order(ours[0]) == order(theirs[0])
    for found, wanted, exact in zip(ours, theirs, step(copy.deepcopy(model).double(), x.double()), strict=True):
        assert found.dtype == wanted.dtype
        assert error(found, exact) <= max(1.5 * error(wanted, exact), 2**-8)


def test_a_batch_norm_keeps_float32_statistics_and_has_second_derivatives(calls):  # noqa: F811
    theirs, x = randomised(nn.BatchNorm1d(20)), channels_last(torch.randn(3, 20, 9) + 2).bfloat16().requires_grad_()
    ours = accelerate(copy.deepcopy(theirs))
    with torch.autocast("cpu", torch.bfloat16):
        results = ours(x), theirs(x)
    gradients = [torch.autograd.grad(y, x, x.detach().sin(), create_graph=True)[0] for y in results]
    assert len(calls) == 1 and gradients[0].requires_grad and error(gradients[0], gradients[1].double()) < 1e-2
    torch.testing.assert_close(ours.running_var, theirs.running_var)


@torch.no_grad()
def test_the_backend_takes_autocast_as_its_precision(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(_backend, "compile_graph", spy := mock.Mock(wraps=_backend.compile_graph))
    model = nn.Sequential(nn.Conv3d(8, 16, 1), nn.GELU(), nn.Conv3d(16, 8, 1).bfloat16()).eval()

    def function(x, skip):
        y = model(x) + skip
        return y, y[:, 1:], functional.max_pool3d(y, 2)

    x, skip = torch.randn(1, 8, 2, 4, 6), torch.randn(1, 8, 2, 4, 6).bfloat16()
    compiled = torch.compile(function, backend="voxc", fullgraph=True)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            ours, theirs = compiled(x, skip), function(x, skip)
        for found, wanted in zip(ours, theirs, strict=True):
            assert (found.dtype, found.stride()) == (wanted.dtype, wanted.stride())
            assert error(found, wanted.double()) < 1e-2
        assert spy.call_args.args[1].precision == "bfloat16"
        model[2].weight.data.neg_()


@torch.no_grad()
def test_one_graph_has_a_module_for_each_dtype_of_autocast_and_for_none():
    torch.compiler.reset()
    layer, x = nn.Linear(16, 16), torch.randn(5, 16)

    def inside(x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x)

    compiled = torch.compile(layer, backend="voxc")
    for dtype, limit in [(torch.bfloat16, 1e-2), (torch.float16, 1e-3), (torch.float32, 1e-6)]:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            y = compiled(x)
        assert y.dtype == dtype and error(y, layer(x).double()) < limit
    y = torch.compile(inside, backend="voxc", fullgraph=True)(x)
    assert y.dtype == torch.bfloat16 and error(y, exact := layer(x).double()) < 1e-2
    y = torch.compile(layer.bfloat16(), backend="voxc")(x.bfloat16())
    assert y.dtype == torch.bfloat16 and error(y, exact) < 1e-2


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "bfloat16"), (torch.float32, "float32")])
def test_an_operator_may_take_dot_products_only_if_both_factors_are_bfloat16(dtype, precision, monkeypatch):
    monkeypatch.setattr(_modules, "stored_module", lambda key, build: build())
    monkeypatch.setattr(_modules, "compile_graph", spy := mock.Mock(wraps=_modules.compile_graph))
    x, w = channels_last(torch.randn(1, 22, 2, 3, 7)).bfloat16(), torch.randn(18, 22, 1, 1, 1).to(dtype)
    y = torch.from_numpy(voxc.ops.conv3d(x, w).astype("float32"))
    assert spy.call_args.args[1].precision == precision
    assert error(y, functional.conv3d(x.double(), w.double())) < torch.finfo(dtype).eps * 2
