"""TorchScript, traced or scripted, from Python and from a file."""

import sys

import numpy as np
import pytest
import torch
from cases import LIMITS, assert_close
from command_line import failure
from command_line import voxc as command
from torch import nn
from torch.nn import functional

import voxc
import voxc_runtime

SHAPE = (1, 2, 6, 8)
OPEN = {"input_shapes": {"x": ("N", 2, "H", "W")}, "typical_shapes": {"x": SHAPE}}

pytestmark = pytest.mark.filterwarnings("ignore")


class Decoder(nn.Module):
    """A trace writes its arithmetic on sizes with tensors, and a script has branches, loops and lists."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.down = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout())
        self.up = nn.Sequential(nn.ConvTranspose2d(4, 2, 2, 2), nn.GroupNorm(1, 2))
        self.eval()

    def forward(self, x, gain: float = 0.5):
        y = self.up(self.down(x))
        pads: list[int] = []
        for axis in range(3, 1, -1):
            gap = x.size(axis) - y.size(axis)
            pads += [gap // 2, gap - gap // 2]
        y = functional.pad(y, pads) + (x > 0) * gain
        return y.transpose(1, 2).contiguous().view(x.size(0), -1) / x.size(3)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, tokens, padding):
        y, weights = self.attention(tokens, tokens, tokens, key_padding_mask=padding)
        return {"mixed": y, "weights": weights}


class Remembering(nn.Module):
    """It sets an attribute, which only PyTorch's own interpreter does."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * 2


def traced(network):
    return torch.jit.trace(network, torch.randn(SHAPE))


@torch.no_grad()
def check(module, network, *shapes):
    for x in map(torch.randn, shapes):
        assert_close(module(x), network(x), LIMITS["network"])


@pytest.mark.parametrize("make", [traced, torch.jit.script, lambda network: torch.jit.freeze(traced(network))])
def test_a_module_with_fixed_sizes(make):
    network, shape = Decoder(), (2, 2, 5, 7)
    check(voxc.compile(make(network), input_shapes={"x": shape}), network, shape)


@pytest.mark.parametrize("make", [traced, torch.jit.script])
def test_a_module_with_open_sizes(make):
    network = Decoder()
    check(voxc.compile(make(network), **OPEN), network, SHAPE, (3, 2, 5, 3))


@torch.no_grad()
def test_a_trace_of_attentions_fast_path_with_inputs_by_name(tmp_path):
    network, inputs = Attending().eval(), (torch.randn(2, 3, 4), torch.tensor([[0, 1, 0], [0, 0, 1]]).bool())
    torch.jit.trace(network, inputs, strict=False).save(tmp_path / "m.pt")
    found = voxc.compile(tmp_path / "m.pt", example_inputs=inputs).run(dict(zip(("tokens", "padding"), inputs)))
    for name, wanted in network(*inputs).items():
        assert_close(found[name], wanted, LIMITS["network"])


def test_a_script_that_is_left_to_pytorchs_interpreter():
    check(voxc.compile(torch.jit.script(Remembering()), input_shapes={"x": SHAPE}), Remembering(), SHAPE)


@pytest.mark.parametrize(("name", "make"), [("model.pt", traced), ("модель 1.ts", torch.jit.script)])
def test_a_file_from_the_command_line(name, make, tmp_path):
    make(network := Decoder()).save(tmp_path / name)
    command("compile", tmp_path / name, "-o", tmp_path / "m.voxc", "--input-shape", "2x2x5x7")
    check(voxc_runtime.load(tmp_path / "m.voxc"), network, (2, 2, 5, 7))


def test_files_that_cannot_be_compiled(tmp_path, monkeypatch):
    def said(*options):
        return failure("compile", path, "-o", tmp_path / "m.voxc", *options)

    traced(Decoder()).save(path := tmp_path / "model.pt")
    whole = path.read_bytes()
    assert "stores no shapes" in said()
    assert "has the inputs 'x'" in said("--input-shape", "a=1x2x6x8", "--input-shape", "b=1x2")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        assert "pip install torch" in said("--input-shape", "1x2x6x8")
    path.write_bytes(whole[: len(whole) // 2])
    assert "cut short" in said()
    torch.save(Decoder().state_dict(), path)
    assert "checkpoint" in said() and "torch.jit.save" in said()


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm2d(2)])
def test_a_trace_made_in_training_mode_is_refused(layer):
    script = torch.jit.trace(layer.train(), torch.randn(SHAPE), check_trace=False)
    before = {name: tensor.clone() for name, tensor in script.state_dict().items()}
    with pytest.raises(voxc.VoxcError, match="training mode"):
        voxc.compile(script, input_shapes={"x": SHAPE})
    assert all(np.array_equal(tensor, before[name]) for name, tensor in script.state_dict().items())
