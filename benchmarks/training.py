"""One training step of the reference U-Net: forward, cross-entropy, backward and an update by SGD."""

import sys
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

import voxc
from voxc_runtime._arrays import Array
from voxc_runtime._measuring.accuracy import network_limit

from . import float64, networks
from .measure import PYTORCH, VOXC, Result, Settings, Side, check, time_in_turns
from .models import peak_bytes_of

# Each side's layout inside the network. The input is planar.
_SIDES = {
    (PYTORCH, "planar"): torch.contiguous_format,
    (PYTORCH, "channels-last"): torch.channels_last_3d,
    (VOXC, "planar"): torch.contiguous_format,
}


class Trainer:
    def __init__(self, library: str, variant: str, size: int, widths: Sequence[int]) -> None:
        torch.manual_seed(0)
        self.model: nn.Module = networks.UNet(tuple(widths))
        self.x, self.labels = torch.randn(1, 1, size, size, size), torch.randint(3, (1, size, size, size))
        self._layout = _SIDES[library, variant]
        self.model.to(memory_format=self._layout)  # type: ignore[call-overload]
        if library == VOXC:
            voxc.torch.accelerate(self.model)
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)

    def step(self) -> list[Array]:
        scores = self._backward()
        self._optimizer.step()
        return [scores.numpy()]

    def gradients(self) -> list[Array]:
        """The scores and every gradient, with the activations made linear.

        At a kink, a rounding error flips a whole term of a gradient, and would hide the errors that matter.
        """
        slopes = {layer: layer.negative_slope for layer in self.model.modules() if isinstance(layer, nn.LeakyReLU)}
        for layer in slopes:
            layer.negative_slope = 1.0
        scores = self._backward()
        for layer, slope in slopes.items():
            layer.negative_slope = slope
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        # A bias before a norm has no gradient but rounding, so those of one axis are measured together.
        small = torch.cat([gradient for gradient in gradients if gradient.dim() == 1])
        return [tensor.numpy() for tensor in (scores, small, *(each for each in gradients if each.dim() > 1))]

    def _backward(self) -> Tensor:
        self._optimizer.zero_grad()
        scores: Tensor = self.model(self.x.to(memory_format=self._layout))
        torch.autograd.backward(nn.functional.cross_entropy(scores, self.labels))
        return scores.detach()


def benchmark_training(size: int, settings: Settings, widths: Sequence[int] = networks.UNET_WIDTHS) -> Result:
    exact = Trainer(PYTORCH, "planar", size, widths)
    exact.model, exact.x = exact.model.double(), exact.x.double()
    with float64.InSlabs():
        reference = exact.gradients()
    trainers = {side: Trainer(*side, size, widths) for side in _SIDES}
    checked = [Side(*side, trainer.gradients) for side, trainer in trainers.items()]
    errors = check("training", checked, reference, network_limit("float32"))
    timings = time_in_turns([Side(*side, trainer.step) for side, trainer in trainers.items()], errors, settings.rounds)

    measure = partial(_peak_bytes, size, widths, settings.threads)
    peaks = {
        fact: min(measure(*side) for side in _SIDES if side[0] == library)
        for fact, library in (("pytorch_peak_bytes", PYTORCH), ("peak_bytes", VOXC))
    }
    return Result(f"unet at {size}^3", "training", "float64", timings, peaks)


def _peak_bytes(size: int, widths: Sequence[int], threads: int, library: str, variant: str) -> float:
    """Of a process that takes three steps, with voxc's kernels in the cache on disk."""
    script = f"""import sys
sys.path[:] = {sys.path!r}
import torch
from benchmarks.training import Trainer
torch.set_num_threads({threads})
trainer = Trainer({library!r}, {variant!r}, {size}, {tuple(widths)})
for _ in range(3):
    trainer.step()"""
    return peak_bytes_of([sys.executable, "-c", script])
