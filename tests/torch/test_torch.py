"""`voxc.torch.accelerate`: an accelerated model is the same model."""

import copy
import io
import os
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from monai.data import MetaTensor
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import voxc
from voxc.torch import _calls, accelerate

LIMITS = {torch.float32: 2e-5, torch.float64: 1e-12}

pytestmark = pytest.mark.filterwarnings("ignore:a convolution runs in PyTorch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """The last kernel of each module that has run."""
    made, call = [], _calls.Call.__call__

    def counted(self, *args, **kwargs):
        made.append(self._native._manifest["kernels"][-1]["operator"])
        return call(self, *args, **kwargs)

    monkeypatch.setattr(_calls.Call, "__call__", counted)
    return made


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def order(x):
    return [stride for size, stride in zip(x.shape, x.stride()) if size > 1]


def assert_near(found, wanted, limit=1e-12, scale=0.0):
    assert found.shape == wanted.shape
    assert (found.double() - wanted).abs().max() <= limit * max(wanted.abs().max(), scale)


def randomised(model):
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5) if "var" in name else tensor.normal_()
    return model


def assert_same_training(model, x, steps=1):
    """Results, their layouts, gradients and running statistics, against PyTorch in float64."""
    ours, exact = accelerate(copy.deepcopy(model)), copy.deepcopy(model).double()
    limit = LIMITS[x.dtype]
    for _ in range(steps):
        inputs = x.clone().requires_grad_(), x.double().contiguous().clone().requires_grad_()
        y, wanted = ours(inputs[0]), exact(inputs[1])
        assert order(y) == order(model(inputs[0]))
        assert_near(y, wanted, limit)
        dy = torch.randn(y.shape, dtype=x.dtype)
        found = torch.autograd.grad(y, [inputs[0], *ours.parameters()], dy)
        gradients = torch.autograd.grad(wanted, [inputs[1], *exact.parameters()], dy.double())
        for pair in zip(found, gradients, strict=True):
            assert_near(*pair, limit, scale=1.0)  # a bias before a norm has no gradient but rounding
    for pair in zip(ours.buffers(), exact.buffers(), strict=True):
        assert_near(*pair, limit)


def small():
    """Most tests share its kernels."""
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Sequential(nn.MaxPool2d(2)), nn.ReLU())
    return randomised(model).double(), torch.randn(2, 2, 6, 6, dtype=torch.float64)


LAYERS = [
    (lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=3, groups=2), (2, 4, 13), channels_last),
    (lambda: nn.Conv3d(8, 9, 3, (1, 2, 1), 1, bias=False), (2, 8, 3, 5, 4), channels_last),
    (lambda: nn.Conv3d(8, 3, (2, 1, 4), padding="same"), (2, 8, 1, 2, 3), channels_last),  # a kernel past the volume
    (lambda: nn.ConvTranspose2d(3, 8, 2, 2, output_padding=(1, 0)), (1, 3, 4, 5), torch.clone),
    (lambda: nn.MaxPool3d(3, 2, 1, ceil_mode=True), (1, 8, 4, 5, 6), channels_last),
    (lambda: nn.MaxPool1d(2, dilation=2), (2, 3, 11), torch.clone),
    (lambda: nn.AvgPool3d(3, 2, 1, ceil_mode=True, count_include_pad=False), (1, 3, 4, 5, 6), channels_last),
    (lambda: nn.AvgPool2d(2, divisor_override=3), (1, 3, 5, 6), channels_last),
    (lambda: nn.AdaptiveAvgPool3d((2, None, 3)), (2, 3, 5, 2, 7), channels_last),
    (lambda: nn.BatchNorm1d(5, momentum=None), (7, 5), torch.clone),
    (lambda: nn.BatchNorm3d(3, affine=False), (2, 3, 3, 5, 3), torch.clone),
    (lambda: nn.BatchNorm2d(19).eval(), (2, 19, 3, 5), channels_last),
    (lambda: nn.InstanceNorm3d(4, affine=True, track_running_stats=True), (2, 4, 3, 4, 5), channels_last),
    (lambda: nn.InstanceNorm1d(3, track_running_stats=True).eval(), (2, 3, 20), torch.clone),
    (lambda: nn.GroupNorm(3, 18), (2, 18, 3, 5), channels_last),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("make", "shape", "layout"), LAYERS, ids=[type(make()).__name__ for make, *_ in LAYERS])
def test_a_layer_trains_as_in_pytorch(make, shape, layout, calls):
    assert_same_training(randomised(make()), layout(torch.randn(shape)), steps=2)
    assert len(calls) >= 4


def test_a_sequence_is_channels_last_only_where_nobody_looks(calls):
    model, x = small()
    assert_same_training(model, x)
    assert_same_training(model, channels_last(x))
    seen = []
    model[2].register_forward_hook(lambda _, inputs, y: seen.append(y.view(2, -1)))
    model[3].register_full_backward_hook(lambda _, dx, dy: seen.append(dx[0]))
    for each in (copy.deepcopy(model), accelerate(model)):
        each(x).view(-1).sum().backward()
    assert len(seen) == 4
    for pair in zip(seen[2:], seen[:2]):
        assert_near(*pair)
    assert calls


def test_dropout_draws_the_same_mask():
    model, x = small()
    model.insert(1, nn.Dropout())
    results = []
    for each in (accelerate(copy.deepcopy(model)), model):
        torch.manual_seed(1)
        results.append(each(x))
    assert_near(*results)


def test_a_large_tensor_changes_layout_in_a_kernel(calls):
    x = torch.randn(2, 18, 35, 61)[:, 1:]
    y = _calls.in_layout(x, True)
    assert y.is_contiguous(memory_format=torch.channels_last) and torch.equal(x, y) and calls == ["copy"]


def test_the_model_keeps_what_it_had(calls):
    model, x = small()
    text, state, kinds = repr(model), model.state_dict(keep_vars=True), [type(each) for each in model.modules()]
    wanted = copy.deepcopy(model)(x)
    assert voxc.torch.accelerate(accelerate(model)) is model
    assert repr(model) == text and all(map(isinstance, model.modules(), kinds))
    assert [(name, id(each)) for name, each in model.state_dict(keep_vars=True).items()] == [
        (name, id(each)) for name, each in state.items()
    ]
    torch.save(model, file := io.BytesIO())
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    nn.init.zeros_(model[0].weight)
    for twin in twins:
        calls.clear()
        assert_near(twin(x), wanted)
        assert len(calls) == 3


def test_only_the_needed_gradients_are_computed(calls):
    model, x = small()
    layer = accelerate(model[0])
    for needed, word in ((layer.weight, "weight gradient"), (layer.bias, "sums"), (x, "deconv")):
        for tensor in (layer.weight, layer.bias, x):
            tensor.requires_grad_(tensor is needed)
        y = layer(x)
        calls.clear()
        y.sum().backward()
        assert len(calls) == 1 and word in calls[0]


def test_subclasses_and_lazy_layers(calls):
    class Preset(nn.Conv2d):
        def __init__(self):
            super().__init__(2, 8, 3)

    class Doubled(Preset):
        def forward(self, x):
            return 2 * super().forward(x)

    class Negated(Preset):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, -weight, bias)

    def normed():
        return nn.utils.parametrizations.spectral_norm(Preset())

    x = small()[1]
    for make, count in ((Preset, 2), (lambda: nn.LazyConv2d(8, 3), 2), (Doubled, 0), (Negated, 0), (normed, 0)):
        results = []
        for change in (accelerate, nn.Module.train):
            torch.manual_seed(0)
            model = change(nn.Sequential(make()).double())
            results.append(model(x) + model(x))
        assert_near(*results)
        assert len(calls) == count
        calls.clear()


def with_tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def in_float16_autocast(model, x):
    with torch.autocast("cpu", torch.float16):
        return model.float()(x.float())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "use",
    [
        with_tangent,
        in_float16_autocast,
        lambda model, x: model.bfloat16()(x.bfloat16()),
        lambda model, x: model(x[:0]),
        lambda model, x: model[0](x[0]),
        lambda model, x: torch.tensor(model.to("meta")(x.to("meta")).shape),
        lambda model, x: setattr(model[0], "padding_mode", "reflect") or model[0](x),
        lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
        lambda model, x: torch.jit.trace(model, x, check_trace=False)(x),
        lambda model, x: torch.jit.script(model)(x),
        lambda model, x: torch.export.export(model, (x,)).module()(x),
    ],
)
def test_what_voxc_does_not_take_stays_with_pytorch(use, calls):
    model, x = small()
    model.eval()
    assert torch.equal(use(accelerate(copy.deepcopy(model)), x), use(model, x))
    assert not calls


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function is torch.conv2d else result


@pytest.mark.parametrize(
    "wrap",
    [lambda x: MetaTensor(x, meta={"scan": "a"}), lambda x: x.as_subclass(Tagged), lambda x: torch._neg_view(-x)],
)
def test_subclasses_of_tensors_and_lazy_flags(wrap, calls):
    model, x = small()
    ours = accelerate(copy.deepcopy(model))
    y, wanted = ours(wrap(x)), model(wrap(x))
    assert len(calls) == 3 and type(y) is type(wanted) and order(y) == order(wanted)
    assert not isinstance(y, MetaTensor) or y.meta["scan"] == "a"
    assert_near(y, wanted)
    assert_near(gradient_of(ours, y), gradient_of(model, wanted), 1e-10)
    assert any("weight gradient" in call for call in calls)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda model, x: model(x.as_subclass(Doubling)), "Doubling has its own"),
        (in_float16_autocast, "autocast is to float16"),
        (lambda model, x: model(x[0]), "not a batch"),
        (lambda model, x: [setattr(each, "padding_mode", "reflect") for each in model] and model(x), "padding_mode"),
    ],
)
def test_a_convolution_that_pytorch_does_is_said_once(use, words):
    model, x = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)).double(), small()[1]
    ours = accelerate(copy.deepcopy(model))
    with warnings.catch_warnings(record=True, action="always") as said:
        for _ in range(2):
            assert torch.equal(use(ours, x), use(model, x))
    assert [words in str(each.message) for each in said] == [True]


def test_a_convolution_that_voxc_never_gets_is_said_too():
    with pytest.warns(UserWarning, match="parametrization"):
        accelerate(nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 2, 1)))
    layer = accelerate(nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular"))
    with pytest.warns(UserWarning, match="padding_mode"):
        torch.compile(layer, backend="eager", fullgraph=True)(torch.ones(1, 2, 3, 3))


def penalty(model, x):
    """The convolution is used twice, so that its input depends on its weight."""
    x = x.clone().requires_grad_()
    y = model(model[0](nn.functional.pad(x, (1,) * 4)[..., :6, :6])[:, :2].repeat(1, 1, 2, 2)[..., :6, :6])
    first = torch.autograd.grad(y.square().sum(), [x, model[0].weight, model[1].weight], create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), model[0].weight)[0]


def gradient_of(model, y):
    return torch.autograd.grad(y.square().sum(), model[0].weight)[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:There is a performance drop")
@pytest.mark.parametrize(
    "use",
    [
        penalty,
        lambda model, x: gradient_of(model, checkpoint(model, x, use_reentrant=False)),
        lambda model, x: gradient_of(model, torch.fx.symbolic_trace(model)(x)),
        lambda model, x: gradient_of(model, torch.compile(model, backend="aot_eager", fullgraph=True)(x)),
        lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
        torch.inference_mode()(lambda model, x: model(x)),
    ],
)
def test_other_uses_of_autograd(use, calls):
    model, x = small()
    assert_near(use(accelerate(copy.deepcopy(model)), x), use(model, x), 1e-10)
    assert calls


def test_bad_input_gets_pytorchs_own_error():
    model, x = small()
    accelerate(model)
    with pytest.raises(RuntimeError, match="to have 2 channels"):
        model(x[:, :1])
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        model[1](x.new_ones(1, 8, 1, 1))
    with pytest.raises(voxc.VoxcError, match="torch.nn.Module, not a OrderedDict"):
        accelerate(model.state_dict())


@pytest.mark.parametrize("activation", [nn.ReLU(inplace=True), nn.LeakyReLU(0.1)], ids=["ReLU", "LeakyReLU"])
def test_a_norm_takes_on_the_relu_after_it_unless_that_has_a_hook(activation):
    model = randomised(nn.Sequential(nn.GroupNorm(2, 8), nn.Sequential(copy.deepcopy(activation)))).double()
    x = torch.randn(2, 8, 4, 4, dtype=torch.float64, requires_grad=True)
    assert_same_training(model, x.detach())
    ours = accelerate(copy.deepcopy(model))
    assert "voxc_normalize" in ours(x).grad_fn.name()

    def second_derivative(own):
        (first,) = torch.autograd.grad(own(x).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    assert_near(second_derivative(ours), second_derivative(model))

    def at_the_kink(own):
        own[0].bias.data.zero_()
        return torch.autograd.grad(own(torch.ones_like(x)).sum(), own[0].bias)[0]

    assert_near(at_the_kink(ours), at_the_kink(model))
    seen = []
    ours[1][0].register_forward_hook(lambda _, inputs, y: seen.append(y))
    assert ours(x) is seen[0]


def test_a_concatenation_is_transposed_once_and_its_gradient_is_planar():
    first, second = (nn.Conv2d(channels, 8, 3).double() for channels in (2, 16))
    x, found = torch.randn(2, 2, 6, 6, dtype=torch.float64), []
    for convert in (copy.deepcopy, accelerate):
        joined = torch.cat([convert(first)(x)] * 2, 1)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda own, kept=kept: kept.append(own) or own, lambda own: own):
            y = convert(second)(joined)
        found.append(torch.autograd.grad(y.square().sum(), joined)[0].view(2, -1))
    assert joined.is_contiguous() and kept[0].is_contiguous(memory_format=torch.channels_last)
    assert_near(found[1], found[0])


def operator_calls():
    model, x = small()
    y = channels_last(torch.randn(2, 8, 4, 4, dtype=torch.float64)).requires_grad_()
    ones, zeros, ops = [1, 1], [0, 0], torch.ops.voxc
    return [
        (ops.convolution, (x.requires_grad_(), *model[0].parameters()), (ones, zeros, zeros, ones, zeros, 1, 0, True)),
        (ops.normalize, (y, *model[1].parameters()), (None, None, None, 1e-5, 0.1, True)),
        (ops.pool, (y,), ("max", [2, 2], [2, 2], zeros, ones, False, True, None, True, True)),
        (ops.relayout, (y,), (False,)),
    ]


@pytest.mark.parametrize("number", range(4))
def test_gradcheck_and_opcheck(number):
    operator, tensors, settings = operator_calls()[number]

    def result(*tensors):
        y = operator(*tensors, *settings)
        return y[0] if isinstance(y, tuple) else y

    assert torch.autograd.gradcheck(result, tensors)
    assert torch.autograd.gradgradcheck(result, tensors, fast_mode=True)
    torch.library.opcheck(operator.default, (*tensors, *settings))


def test_kernels_run_on_pytorchs_threads_or_else_on_their_own(tmp_path):
    script = """
import os, sys, voxc
assert "torch" not in sys.modules
accelerate = voxc.torch.accelerate
import torch
from voxc.torch import _calls

def own_threads():
    return sum(open(f"/proc/self/task/{task}/comm").read() == "voxc\\n" for task in os.listdir("/proc/self/task"))

norm, x, results = accelerate(torch.nn.InstanceNorm1d(6)), torch.randn(2, 6, 50_001), []
for threads in (1, 2, 5):
    torch.set_num_threads(threads)
    results.append(norm(x))
assert own_threads() == 0
_calls._openmp = lambda: None
assert all(torch.equal(norm(x), result) for result in results)
assert own_threads() == 4
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0, done.stderr


def test_the_example_trains_to_the_same_losses(calls, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train.py"))
    plain, accelerated = example["main"](steps=8, size=8)
    assert accelerated == pytest.approx(plain, rel=1e-3)
    assert accelerated[-1] < accelerated[0] and calls
    assert "agree" in capsys.readouterr().out
