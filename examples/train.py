"""Trains a small network to find spheres in noisy volumes, with and without voxc, and compares the losses.

Run it as `python examples/train.py`.
"""

import copy
import statistics
import time

import torch
from torch import Tensor, nn

import voxc

AGREEMENT = 1e-3  # float32 rounds differently in each library, and training compounds that


def network(width: int = 16) -> nn.Module:
    return nn.Sequential(
        nn.Conv3d(1, width, 3, padding=1, bias=False),
        nn.InstanceNorm3d(width, affine=True),
        nn.LeakyReLU(),
        nn.Conv3d(width, width, 3, padding=1, bias=False),
        nn.InstanceNorm3d(width, affine=True),
        nn.LeakyReLU(),
        nn.Conv3d(width, 2, 1),
    )


def spheres(size: int, count: int = 2) -> tuple[Tensor, Tensor]:
    """A batch of volumes, and their labels."""
    voxels = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, size)] * 3, indexing="ij"), -1)
    inside = (voxels - torch.rand(count, 1, 1, 1, 3)).norm(dim=-1) < 0.4
    return (inside + torch.randn(inside.shape)).unsqueeze(1), inside.long()


def train(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> tuple[list[float], float]:
    """The losses, and the median seconds of a step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses, seconds = [], []
    for volumes, labels in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(volumes), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def main(steps: int = 20, size: int = 32) -> tuple[list[float], list[float]]:
    torch.manual_seed(0)
    model, batches = network(), [spheres(size) for _ in range(steps)]
    plain, plain_seconds = train(copy.deepcopy(model), batches)
    accelerated, seconds = train(voxc.torch.accelerate(model), batches)  # its first step compiles

    print("step  PyTorch   voxc")
    for step, losses in enumerate(zip(plain, accelerated), 1):
        print(f"{step:4}  {losses[0]:.6f}  {losses[1]:.6f}")
    print(f"A step takes {1000 * plain_seconds:.0f} ms in PyTorch, and {1000 * seconds:.0f} ms with voxc.")
    if not torch.allclose(torch.tensor(accelerated), torch.tensor(plain), rtol=AGREEMENT, atol=0):
        raise SystemExit(f"The losses differ by more than {AGREEMENT:.1%}.")
    print(f"The losses agree to {AGREEMENT:.1%}.")
    return plain, accelerated


if __name__ == "__main__":
    main()
