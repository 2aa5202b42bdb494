"""Changes of layout that autograd can follow."""

from typing import Any

import torch
from torch import Tensor

from ..frontend.pytorch import private
from ._calls import empty, in_layout, view_of


def shown(tensor: Tensor, channels_last: bool) -> Tensor:
    if tensor.stride() == view_of(tensor.shape, tensor.dtype, channels_last).strides:
        return tensor
    result: Tensor = relayout(tensor, channels_last)
    return result


def looks_channels_last(tensor: Tensor) -> bool:
    """What PyTorch makes of the strides when it chooses the layout of a result."""
    return (
        tensor.dim() in (4, 5)
        and tensor.stride(1) <= tensor.stride(-1)
        and (private.suggest_memory_format(tensor) != torch.contiguous_format)
    )


def is_only_shown(tensor: Tensor) -> bool:
    """Whether it is results of `shown`, alone or concatenated, which nothing has kept for a gradient."""

    def shows(node: Any) -> bool:
        return node is not None and "voxc_relayout" in node.name()

    if torch.compiler.is_compiling() or (node := tensor.grad_fn) is None:
        return False
    return shows(node) or (node.name() == "CatBackward0" and all(shows(own) for own, _ in node.next_functions))


@torch.library.custom_op("voxc::relayout", mutates_args=(), device_types="cpu")
def relayout(x: Tensor, channels_last: bool) -> Tensor:
    y = in_layout(x, channels_last)
    return empty(x, x.shape, channels_last).copy_(x) if y.data_ptr() == x.data_ptr() else y


@relayout.register_fake
def _(x: Tensor, channels_last: bool) -> Tensor:
    return empty(x, x.shape, channels_last)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    """A planar source may be a tensor that the user holds, whose gradient a hook may `view`. No other can be seen."""
    return shown(gradient, channels_last=False) if ctx.was_planar else gradient, None


def _remember(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
    ctx.was_planar = inputs[1] and inputs[0].is_contiguous()


relayout.register_autograd(_backward, setup_context=_remember)
