"""What the operators' gradients have in common."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def differentiable_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], wanted: Sequence[bool], gradient: Tensor
) -> list[Tensor | None]:
    """For `create_graph=True`. The kernels have no second derivatives, so PyTorch's `function` stands in."""
    # Aliases keep these derivatives partial where one input was computed from another, as with shared weights.
    aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    chosen = [alias for alias, is_wanted in zip(aliases, wanted) if is_wanted and alias is not None]
    with torch.autocast("cpu", enabled=False):
        found = iter(torch.autograd.grad(function(*aliases), chosen, gradient, create_graph=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def only_wanted(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """An operator cannot return None, so it gives an empty tensor for a gradient that it did not compute."""
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted)]
