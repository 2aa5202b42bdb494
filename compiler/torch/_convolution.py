"""Convolution and transposed convolution as one PyTorch operator, and its gradients as another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ._autograd import differentiable_gradients, only_wanted
from ._calls import Weights, empty, in_layout, is_channels_last, run
from ._notices import left_to_pytorch


class Settings(NamedTuple):
    stride: Sequence[int]
    before: Sequence[int]  # padding
    after: Sequence[int]
    dilation: Sequence[int]
    output_padding: Sequence[int]
    groups: int
    transposed: bool

    @property
    def name(self) -> str:
        return f"conv{'_transpose' * self.transposed}{len(self.stride)}d"

    @property
    def arguments(self) -> tuple[object, ...]:
        """As `voxc.ops` takes them."""
        padding = tuple(zip(self.before, self.after))
        if self.transposed:
            return self.stride, padding, self.output_padding, self.groups, self.dilation
        return self.stride, padding, self.dilation, self.groups

    def by_pytorch(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.before != self.after:
            x = functional.pad(x, [size for a, b in zip(self.before[::-1], self.after[::-1]) for size in (0, b - a)])
        return torch.convolution(
            x, weight, bias, self.stride, self.before, self.dilation, self.transposed, self.output_padding, self.groups
        )


@torch.library.custom_op("voxc::convolution", mutates_args=(), device_types="cpu")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    before: Sequence[int],
    after: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
    groups: int,
    transposed: bool,
    channels_last: bool,
) -> Tensor:
    """`channels_last` is the layout of the work and of the result. Any other input is copied into it."""
    layer = Settings(stride, before, after, dilation, output_padding, groups, transposed)
    parameters = Weights(weight), None if bias is None else Weights(bias)
    (y,) = run(layer.name, x, *parameters, *layer.arguments, channels_last=channels_last)
    return in_layout(y, channels_last)


@torch.library.custom_op("voxc::convolution_backward", mutates_args=(), device_types="cpu")
def convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    before: Sequence[int],
    after: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
    groups: int,
    transposed: bool,
    channels_last: bool,
    input_channels_last: bool,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and the bias."""
    layer = Settings(stride, before, after, dilation, output_padding, groups, transposed)
    gradient = in_layout(gradient, channels_last)  # once for all three
    dx, dw, db = (x.new_empty(0) for _ in range(3))
    # The weight's comes first, so that any copy of x is gone before its gradient is allocated.
    if wanted[1]:
        (dw,) = run(f"{layer.name}_weight", x, weight.shape, gradient, *layer.arguments, channels_last=channels_last)
    if wanted[2]:
        (db,) = run("bias_grad", gradient, channels_last=channels_last)
    if wanted[0]:
        arguments = (x.shape, Weights(weight), gradient, *layer.arguments)
        (dx,) = run(f"{layer.name}_input", *arguments, channels_last=channels_last)
        del gradient, arguments
        dx = in_layout(dx, input_channels_last)
    return dx, dw, db


@convolution.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    return empty(x, Settings(*arguments[:-1]).by_pytorch(x, weight, bias).shape, arguments[-1])


@convolution_backward.register_fake
def _(gradient: Tensor, x: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, input_channels_last, wanted = arguments
    results = (empty(x, x.shape, input_channels_last), x.new_empty(weight.shape), x.new_empty(gradient.shape[1]))
    return tuple(result if is_wanted else x.new_empty(0) for result, is_wanted in zip(results, wanted))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, *settings, channels_last = inputs
    ctx.layer, ctx.layouts = Settings(*settings), (channels_last, is_channels_last(x))
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    wanted = ctx.needs_input_grad[:3]
    if torch.is_grad_enabled():
        left_to_pytorch(None, "its backward pass has create_graph=True")
        bias = x.new_zeros(gradient.shape[1], requires_grad=True)  # no gradient depends on its value
        gradients = differentiable_gradients(ctx.layer.by_pytorch, (x, weight, bias), wanted, gradient)
    else:
        gradients = only_wanted(convolution_backward(gradient, x, weight, *ctx.layer, *ctx.layouts, wanted), wanted)
    return (*gradients, *[None] * 8)


convolution.register_autograd(_backward, setup_context=_remember)
