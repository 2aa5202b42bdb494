"""What the permission to compute in 16 bits narrows, and what stays wide."""

import copy
import functools
import json

import numpy as np
import onnx
import pytest
import torch
from cases import LIMITS, runnable
from command_line import voxc as command
from cuda_cases import GPU, emulated
from models import Net, reference
from torch import nn
from torch.nn import functional

import voxc
import voxc_runtime
from benchmarks.graphs import kernels_of
from voxc.autotune.candidate import build_reference, error_limit
from voxc.autotune.tasks import extract_tasks
from voxc.frontend.models import import_model
from voxc.graph.passes import as_calls, simplified
from voxc.ir.kernel import Kernel, item_bytes
from voxc.ir.layers import Templated
from voxc.ir.operators import Convolution
from voxc.ir.precision import Precision
from voxc.options import Options
from voxc.records.codec import decode, encode
from voxc.target import load_target
from voxc_runtime._measuring.accuracy import relative_error

halves = pytest.mark.parametrize("precision", ["float16", "bfloat16"])


def block(channels, filters):
    return nn.Sequential(
        nn.Conv3d(channels, filters, 3, padding=1), nn.InstanceNorm3d(filters, affine=True), nn.LeakyReLU(0.01)
    )


class UNet(nn.Module):
    shape = (1, 1, 4, 8, 8)

    def __init__(self):
        super().__init__()
        self.top, self.bottom, self.merge = block(1, 8), block(8, 16), block(16, 8)
        self.up, self.head = nn.ConvTranspose3d(16, 8, 2, 2), nn.Conv3d(8, 3, 1)

    def forward(self, x):
        top = self.top(x)
        return self.head(self.merge(torch.cat([self.up(self.bottom(functional.max_pool3d(top, 2))), top], 1)))


class Transformer(nn.Module):
    shape = (1, 1, 4, 8, 8)

    def __init__(self, depth=1):
        super().__init__()
        self.patches, self.positions = nn.Conv3d(1, 16, 2, 2), nn.Parameter(torch.randn(1, 32, 16))
        sizes = {"norms": lambda: nn.LayerNorm(16), "qkv": lambda: nn.Linear(16, 48), "out": lambda: nn.Linear(16, 16)}
        self.blocks = nn.ModuleList(nn.ModuleDict({key: make() for key, make in sizes.items()}) for _ in range(depth))
        self.register_buffer("mask", torch.ones(32, 32).triu(1) * -1e9)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        for layers in self.blocks:
            q, k, v = layers["qkv"](layers["norms"](x)).view(1, 32, 3, 2, 8).permute(2, 0, 3, 1, 4)
            weights = (q @ k.transpose(-1, -2) / 8**0.5 + self.mask).softmax(-1)
            x = x + layers["out"]((weights @ v).transpose(1, 2).reshape(1, 32, 16))
        return x


@functools.cache
def made(kind, *arguments):
    torch.manual_seed(0)
    return kind(*arguments).eval()


def graph_of(model):
    return traced(model) if isinstance(model, nn.Module) else import_model(model, None)


@functools.cache
def traced(model):
    return import_model(model, {"x": model.shape})


def calls_of(model, precision="float16", target=GPU):
    return as_calls(simplified(graph_of(model), Options()), target, Options(precision=precision))[2]


def stored_bytes(call):
    """Of an element of its result."""
    return item_bytes(call.kernel.dtype if isinstance(call.kernel, Templated) else call.kernel.views[-1].dtype)


def layers_of(model, precision="float16"):
    """For each convolution: the dtypes of its source, of its factors if they are rounded, and of its result."""
    kernels = (call.kernel for call in calls_of(model, precision) if isinstance(call.kernel, Kernel))
    return [
        (kernel.source.dtype, kernel.precision and kernel.precision.operand, kernel.dtype)
        for kernel in kernels
        if isinstance(kernel.operator, Convolution)
    ]


def pointwise(net, x, channels, filters, scale=1.0):
    return net.Conv(x, net.normal(filters, channels, 1, 1, 1) * np.float32(scale))


def features(net, channels=8):
    """The result of a layer that is no stem."""
    return pointwise(net, net.input((1, 8, 2, 4, 4)), 8, channels)


@pytest.mark.parametrize(
    ("kind", "precision", "target"),
    [
        (UNet, "float16", GPU.name),
        (Transformer, "bfloat16", GPU.name),
        pytest.param(UNet, "bfloat16", runnable("x86-avx512-bf16"), id="UNet-processor"),
        pytest.param(Transformer, "bfloat16", runnable("x86-avx512-bf16"), id="Transformer-processor"),
    ],
)
def test_the_error_is_no_more_than_autocast_allows(kind, precision, target):
    model = made(kind)
    torch.manual_seed(1)
    x = torch.randn(model.shape) * 300 + 100 if kind is UNet else torch.randn(model.shape)
    with torch.no_grad(), emulated():
        ours = voxc.compile(model, target, {"x": model.shape}, precision=precision)(x.numpy())
        with torch.autocast("cpu", getattr(torch, precision)):
            theirs = model(x).float().numpy()
        exact = copy.deepcopy(model).double()(x.double()).numpy()
    assert ours.dtype == np.float32
    assert 1e-5 < relative_error(ours, exact) <= 1.5 * relative_error(theirs, exact)


def test_a_unet_is_narrow_between_its_ports_with_no_more_kernels():
    model, precision = made(UNet), "bfloat16"
    inner = (precision,) * 3
    assert layers_of(model, precision) == [
        ("float32", None, precision),
        *[inner] * 3,
        (precision, precision, "float32"),
    ]
    narrow, wide = ([call.summary for call in calls_of(model, each)] for each in (precision, "float32"))
    assert len(narrow) <= len(wide)
    assert 2 * narrow[-1].read_bytes < 1.1 * wide[-1].read_bytes and narrow[-1].written_bytes == wide[-1].written_bytes


def test_a_norm_keeps_its_parameters_and_terms_wide():
    kernels = [kernel for kernel in kernels_of(graph_of(made(UNet)), GPU, "float16") if kernel.norm]
    assert kernels
    for kernel in kernels:
        reads, writes = kernel.signature
        assert kernel.dtype == "float16" and decode(encode(kernel)) == kernel
        assert {view.dtype for view in (reads["scale"], reads["bias"], writes["mean"], writes["factor"])} == {"float32"}


def test_a_residual_stream_stays_wide_and_what_only_products_read_does_not():
    _, *blocks = layers_of(made(Transformer, 2))
    assert [(factors, result) for _, factors, result in blocks] == [("float16", "float16"), ("float16", "float32")] * 2
    assert blocks[0][0] == blocks[2][0] == "float16"


def test_a_resnet_adds_its_shortcuts_in_16_bits():
    net = Net()
    x = net.Relu(features(net))
    x = net.Relu(net.Add(x, net.Conv(x, net.normal(8, 8, 3, 3, 3), pads=[1] * 6)))
    x = net.Add(pointwise(net, x, 8, 8), net.Conv(x, net.normal(8, 8, 3, 3, 3), pads=[1] * 6))
    assert layers_of(net.model(pointwise(net, net.Relu(x), 8, 2), net.ReduceMax(x)))[1:4] == [("float16",) * 3] * 3


def test_a_stream_that_starts_in_16_bits_becomes_wide():
    net = Net()
    x = features(net)
    x = net.Add(x, pointwise(net, net.Relu(pointwise(net, x, 8, 16)), 16, 8))
    assert layers_of(net.model(net.ReduceMax(x)))[2] == ("float16", "float16", "float32")


STEMS = {
    "scaled": lambda net, x: net.Tanh(net.Mul(x, np.float32(0.001))),
    "pooled": lambda net, x: net.AveragePool(x, kernel_shape=[2, 2, 2]),
    "channels last": lambda net, x: net.Transpose(net.input((1, 9, 4, 4, 2)), perm=[0, 4, 1, 2, 3]),
    "concatenated": lambda net, x: net.Concat(pointwise(net, x, 2, 16), x, axis=1),
}


@pytest.mark.parametrize("before", STEMS)
def test_raw_intensities_are_never_rounded(before):
    net = Net()
    x = STEMS[before](net, net.input((1, 2, 4, 4, 4)))
    y = pointwise(net, pointwise(net, x, 18 if before == "concatenated" else 2, 8), 8, 8)
    assert layers_of(net.model(y))[-2:] == [("float32", None, "float16"), ("float16", "float16", "float32")]


def test_coordinates_and_the_layer_that_gives_them_are_wide():
    net = Net()
    x = net.Relu(features(net))
    flow = net.Transpose(net.Tanh(pointwise(net, x, 8, 3)), perm=[0, 2, 3, 4, 1])
    model = net.model(net.GridSample(net.input((1, 1, 2, 4, 4)), flow))
    assert layers_of(model)[1] == ("float32", None, "float32")
    assert set(map(stored_bytes, calls_of(model))) == {4}


WIDE = {
    "a mask": lambda net, x: net.Where(net.input(net.normal(1, 1, 2, 4, 4) > 0), x, np.float32(-1e9)),
    "an added mask": lambda net, x: net.Add(x, np.float32([0, 0, -1e4, 0])),
    "a square": lambda net, x: net.Mul(x, x),
    "an exponential": lambda net, x: net.Exp(x),
    "a sum": lambda net, x: net.ReduceSum(x, [1]),
}


@pytest.mark.parametrize("kind", [*WIDE, "nothing"])
def test_what_would_outgrow_16_bits_is_stored_wide(kind):
    net = Net()
    x = WIDE.get(kind, lambda net, x: x)(net, features(net))
    calls = calls_of(net.model(net.MaxPool(x, kernel_shape=[1, 1, 2])))
    (pool,) = (call.kernel for call in calls if "pool" in call.summary.operator)
    assert pool.source.dtype == ("float32" if kind in WIDE else "float16")


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_weights_outside_the_range_of_float16_are_not_rounded_to_it(scale):
    net = Net()
    model = net.model(pointwise(net, features(net), 8, 8, scale))
    assert layers_of(model)[1] == ("float32", None, "float32")
    assert layers_of(model, "bfloat16")[1] == ("bfloat16", "bfloat16", "float32")


def test_other_dtypes_and_processors_keep_their_kernels():
    net = Net()
    x = net.input(net.normal(1, 8, 2, 4, 4, dtype="float64"))
    in_float64 = net.model(net.Conv(net.Conv(x, weights := net.normal(8, 8, 1, 1, 1, dtype="float64")), weights))
    for model, target in ((in_float64, GPU), (made(UNet), load_target("x86-avx2"))):
        assert kernels_of(graph_of(model), target, "float16") == kernels_of(graph_of(model), target)


@halves
def test_generic_kernels_and_unaligned_slices_in_16_bits(precision):
    net = Net()
    x = net.input((1, 8, 1, 3, 3))
    parts = [net.Relu(pointwise(net, x, 8, filters)) for filters in (4, 8)]
    enlarged = net.Resize(net.Concat(*parts, axis=1), None, [1.0, 1.0, 1.0, 2.0, 2.0], mode="linear")
    model = net.model(y := pointwise(net, net.Concat(enlarged, net.input((1, 8, 1, 6, 6)), axis=1), 20, 2))
    calls = calls_of(model, precision)
    assert set(map(stored_bytes, calls[:-1])) == {2}
    for call in (call for call in calls if isinstance(call.kernel, Templated)):
        assert not any(pointer.offset % 16 for pointer in (*call.reads, *call.writes))
    with emulated():
        result = voxc.compile(model, GPU.name, precision=precision)(*net.feeds.values())
    assert relative_error(result, reference(model, net.feeds)[y]) < LIMITS[precision]


@pytest.mark.parametrize("head", ["Identity", "Sigmoid"])
def test_an_overflow_gives_no_labels(head):
    """The scores would be an infinity of either sign, which a sigmoid makes 0 or 1."""
    net = Net()
    x = net.Conv(net.input((1, 1, 2, 4, 4)), np.float32([1000, *[1] * 7]).reshape(8, 1, 1, 1, 1))
    model = net.model(net.node(head, net.Conv(x, np.float32([[0.001, *[-1] * 7]] * 2).reshape(2, 8, 1, 1, 1))))
    scan = np.full((2, 4, 4), -1, np.float32)
    with emulated():
        module = voxc.compile(model, GPU.name, precision="float16")
        assert voxc_runtime.sliding_window(module, scan, regions=[1, 2]).all()
        scan[1, 2, 3] = 100
        with pytest.raises(voxc.VoxcError, match="outgrew float16.*bfloat16"):
            voxc_runtime.sliding_window(module, scan, regions=[1, 2])


def test_the_infinity_of_a_mask_is_no_overflow():
    net = Net()
    model = net.model(net.Sigmoid(net.Add(features(net), np.float32([0, 0, -np.inf, 0]))))
    assert [kernel.epilogue for kernel in kernels_of(graph_of(model), GPU, "float16")] == [
        kernel.epilogue for kernel in kernels_of(graph_of(model), GPU)
    ]


def test_the_commands_follow_the_precision(tmp_path):
    net = Net()
    onnx.save(net.model(pointwise(net, features(net), 8, 2)), model := tmp_path / "m.onnx")
    with emulated():
        command("compile", model, "-o", module := tmp_path / "m.voxc", "--target", GPU.name, "--precision", "bfloat16")
        assert "Precision: bfloat16" in command("inspect", module).out
        assert "limit 0.08" in command("verify", module, model).out
    command("compile", model, "-o", module, "--precision", "float16")
    assert json.loads(command("inspect", module, "--json").out)["precision"] == "float32"
    assert "limit 0.0001" in command("verify", module, model).out


def test_a_module_for_x86_runs_with_dot_products_or_without():
    net = Net()
    model = net.model(y := pointwise(net, net.Relu(features(net, 16)), 16, 16))
    module = voxc.compile(model, "x86", precision="bfloat16")
    variants = [(each["target"], each.get("precision")) for each in module._contents.manifest["variants"]]
    assert variants == [("x86-avx512-bf16", "bfloat16"), ("x86-avx512", None), ("x86-avx2", None)]
    error = relative_error(module(*net.feeds.values()), reference(model, net.feeds)[y])
    assert 1e-4 < error < 1e-2 if module._manifest.get("precision") else error < LIMITS["float32"]


def test_an_operator_takes_a_precision():
    net = Net()
    x, w = net.normal(1, 16, 2, 3, 4), net.normal(16, 16, 1, 1, 1)
    with emulated():
        module = voxc.compile_op("conv3d", x, w, target=GPU.name, precision="float16")
        assert module._manifest["precision"] == "float16"
        assert relative_error(module(x, w), np.einsum("ncdhw,fc->nfdhw", x, w[..., 0, 0, 0])) < LIMITS["float16"]
    with pytest.raises(voxc_runtime.ArgumentError, match="precision must be .*'bfloat16', not 'half'"):
        voxc.compile_op("relu", x, precision="half")


def test_the_tuner_checks_a_kernel_against_unrounded_factors_on_the_same_inputs():
    net = Net()
    model = net.model(pointwise(net, features(net), 8, 2))
    first, last = (task.kernel for task in extract_tasks(graph_of(model), GPU, precision="bfloat16"))
    assert last.precision == Precision("bfloat16") and last.dtype == "float32"
    assert error_limit(first) == error_limit(last) == LIMITS["bfloat16"]
    with emulated():
        assert [port["dtype"] for port in build_reference(last, GPU).manifest["inputs"]] == ["bfloat16"]
