"""A PyTorch module with open sizes is right at every size that it takes, and refuses the others."""

import pytest
import torch
from cases import LIMITS, assert_close
from torch import nn
from torch.nn import functional

import voxc
from voxc.frontend.pytorch.export import export_module
from voxc_runtime import ArgumentError

pytestmark = pytest.mark.filterwarnings("ignore")


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def compiled(network, shape=("N", 2, "H", "W"), typical=(1, 2, 8, 8)):
    return voxc.compile(network.eval(), input_shapes={"x": shape}, typical_shapes={"x": typical})


@torch.no_grad()
def check(module, network, *shapes):
    torch.manual_seed(0)
    for x in map(torch.randn, shapes):
        for found, wanted in zip(module.run({"x": x}).values(), network(x), strict=True):
            assert found.shape == wanted.shape
            assert_close(found, wanted, LIMITS["network"])


def test_skips_are_matched_at_any_size():
    def function(x, down, up, head):
        low = down(x)
        high = up(low)
        extra, missing = high.shape[2] - x.shape[2], x.shape[4] - low.shape[4]
        cropped = high[:, :, extra // 2 : extra // 2 + x.shape[2], : x.shape[3], : x.shape[4]]
        resized = functional.interpolate(low, x.shape[2:], mode="trilinear")
        padded = functional.pad(low, (missing // 2, missing - missing // 2))
        return torch.cat([cropped, x], 1) + resized, padded, head(functional.adaptive_avg_pool3d(low, 1).flatten(1))

    network = Function(function, nn.Conv3d(1, 2, 3, 2, 1), nn.ConvTranspose3d(2, 1, 2, 2), nn.Linear(2, 3))
    module = compiled(network, ("N", 1, "D", "H", "W"), (1, 1, 8, 8, 8))
    assert module.inputs[0].shape == ("N", 1, "D", "H", "W")
    check(module, network, (1, 1, 8, 8, 8), (1, 1, 1, 1, 1), (3, 1, 5, 2, 19))


def test_a_decoder_is_cut_to_its_skip():
    def function(x, down, up):
        low = down(x)
        high = up(low, output_size=[2 * size for size in low.shape[2:]])
        surplus = [whole - size for whole, size in zip(x.shape[:1:-1], high.shape[:1:-1])]
        cropped = functional.pad(high, [side for each in surplus for side in (each // 2, each - each // 2)])
        return x + cropped, x + up(low, output_size=x.size())

    network = Function(function, nn.Conv2d(2, 2, 3, 2, 1), nn.ConvTranspose2d(2, 2, 3, 2, 1))
    check(compiled(network), network, (1, 2, 8, 8), (2, 2, 5, 6), (1, 2, 1, 3))


def test_a_small_table_is_resized_to_the_input():
    table = torch.randn(1, 2, 5, 6)
    settings = [{"mode": "bilinear"}, {"mode": "bicubic", "antialias": True}, {"mode": "bilinear", "antialias": True}]
    network = Function(lambda x: [x + functional.interpolate(table, x.shape[2:], **each) for each in settings])
    check(compiled(network), network, (1, 2, 5, 6), (2, 2, 2, 13), (1, 2, 9, 2))


def test_attention_takes_any_batch_whichever_is_typical():
    def function(x, encoder, attention):
        tokens = x.flatten(2).transpose(1, 2)
        first, second = x.flatten(2).chunk(2, 1)
        by_columns = x.permute(0, 3, 2, 1).reshape(-1, x.shape[2], 2)
        return (
            *attention(by_columns, by_columns, by_columns),
            encoder(tokens),
            (first.mT @ second).softmax(-1) @ tokens,
            torch.einsum("...ij,...jc->...ci", torch.einsum("b c i, b c j -> b i j", first, second), tokens),
        )

    network = Function(
        function, nn.TransformerEncoderLayer(2, 1, 4, batch_first=True, norm_first=True), nn.MultiheadAttention(2, 2)
    )
    check(compiled(network, typical=(1, 2, 4, 3)), network, (1, 2, 3, 5), (3, 2, 2, 2), (2, 2, 1, 1))
    assert not export_module(network, {"x": ("N", 2, "H", "W")}, None, {"x": (2, 2, 4, 3)}).requirements


def test_a_change_in_place_reaches_through_a_reshape():
    def function(x):
        y = x + 1
        y.permute(0, 2, 3, 1).reshape(x.shape[0], -1, 2).relu_()
        return [y]

    network = Function(function)
    check(compiled(network, shape=(2, 2, "H", "W"), typical=(2, 2, 4, 3)), network, (2, 2, 3, 5))


def test_a_pooling_takes_its_kernel_from_the_input():
    def function(x):
        return (
            functional.avg_pool2d(x, x.shape[2:]),
            functional.avg_pool2d(x, (1, x.shape[3]), stride=1, divisor_override=3),
            nn.MaxPool2d((x.shape[2], 2))(x),
            functional.lp_pool1d(x.flatten(2), 2, x.shape[2] * x.shape[3]),
            functional.adaptive_max_pool2d(x, (None, 3)),
            *functional.adaptive_max_pool2d(x, 1, return_indices=True),
        )

    network = Function(function)
    check(compiled(network), network, (1, 2, 8, 8), (3, 2, 1, 7), (2, 2, 5, 2))


def test_nearest_places_are_rounded_as_pytorch_rounds_them():
    """From 26 to 22, a float32 scale lands on another voxel than the exact one."""
    network = Function(
        lambda x: [functional.interpolate(x, (x.shape[3], 22), mode=m) for m in ("nearest", "nearest-exact")]
    )
    check(compiled(network), network, *((1, 2, 1 + width * 7 % 41, width) for width in range(1, 90)))


def test_a_size_may_be_data():
    def function(x):
        y = x * torch.arange(x.shape[3]) / x.shape[2] ** 0.5
        y[:, :, 1:] = x[:, :, :-1]
        y = y.transpose(0, 1).contiguous()
        return y.roll(2, 3), x.var((2, 3)), functional.adaptive_avg_pool2d(x, (3, None))

    network = Function(function)
    check(compiled(network), network, (1, 2, 2, 1), (3, 2, 5, 7))


@pytest.mark.parametrize(
    ("function", "taken", "refused", "reason"),
    [
        (lambda x: x + 1 if x.shape[2] > 4 else x - 1, (2, 2, 5, 1), (1, 2, 4, 8), r"H > 4 \(line \d+ of test_pytorch"),
        (lambda x: x + 1 if x.shape[3] % 4 else x - 1, (1, 2, 3, 12), (1, 2, 8, 9), "traced where"),
        (lambda x: x + (1 if x.shape[2] / x.shape[3] < 1.5 else 2), (1, 2, 8, 6), (1, 2, 9, 6), "traced where"),
        (lambda x: x.squeeze(2) + 1, (1, 2, 2, 1), (1, 2, 1, 8), "squeeze"),
        (lambda x: x[..., x.shape[2] - 4 :] + 1, (1, 2, 4, 9), (1, 2, 3, 9), "traced where"),
    ],
)
def test_what_the_trace_assumed_is_checked_at_the_call(function, taken, refused, reason):
    network = Function(lambda x: [function(x)])
    check(module := compiled(network), network, taken)
    with pytest.raises(ArgumentError, match=reason):
        module(torch.zeros(refused))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: sum(x[:, :, at] for at in range(x.shape[2])), r"fixes the size H at 8 \(line \d+ of test_pytorch"),
        (lambda x: x + 1 if len(x) == 1 else x, "fixes the size N at 1"),
        (lambda x: (y := x + 1) + y.transpose(0, 1).contiguous().relu_().sum(), "changed in place after a .contiguous"),
        (lambda x: x + int(x.shape[2] / 3), r"into a plain number \(line"),
        (lambda x: functional.max_pool2d(x, (x.shape[2], 1), padding=(1, 0)), "fixes the size H at 8"),
        (lambda x: x.squeeze(0), "squeeze.* cannot take an open size"),
        (lambda x: x.unfold(2, 2, 1), "unfold.* cannot take an open size; give a number"),
        (lambda x: functional.interpolate(x, scale_factor=0.7), "upsample_nearest2d.*product with 0.7"),
    ],
)
def test_what_needs_a_fixed_size_is_refused(function, message):
    with pytest.raises(voxc.VoxcError, match=message):
        compiled(Function(function))


def test_examples_are_the_typical_shapes():
    network, x = Function(lambda x: [x[0] + x[1]]), [torch.zeros(4, 3), torch.zeros(4, 1, dtype=torch.int64)]
    module = voxc.compile(network, example_inputs=(x,), input_shapes={"x_0": ("N", "L"), "x_1": ("N", 1)})
    assert module([[1.0, 2.0]], [[3]]).tolist() == [[4, 5]]
    with pytest.raises(ArgumentError, match="no input 'x'; its inputs are 'x_0', 'x_1'"):
        voxc.compile(network, example_inputs=(x,), input_shapes={"x": ("N", 3)})
