"""Max, average and adaptive average pooling as one PyTorch operator, and its gradient as another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ._autograd import differentiable_gradients
from ._calls import empty, in_layout, run


class Settings(NamedTuple):
    kind: str  # "max", "avg" or "adaptive_avg"
    size: Sequence[int]  # of the window, or of an adaptive pooling's result
    stride: Sequence[int] = ()
    padding: Sequence[int] = ()
    dilation: Sequence[int] = ()
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor: int | None = None

    @property
    def name(self) -> str:
        return f"{self.kind}_pool{len(self.size)}d"

    @property
    def arguments(self) -> tuple[object, ...]:
        """As both `voxc.ops` and `torch.nn.functional` take them."""
        window = tuple(self.size), tuple(self.stride), tuple(self.padding)
        if self.kind == "max":
            return *window, tuple(self.dilation), self.ceil_mode
        if self.kind == "avg":
            return *window, self.ceil_mode, self.count_include_pad, *([] if self.divisor is None else [self.divisor])
        return window[:1]

    def by_pytorch(self, x: Tensor) -> Tensor:
        y: Tensor = getattr(functional, self.name)(x, *self.arguments)
        return y


@torch.library.custom_op("voxc::pool", mutates_args=(), device_types="cpu")
def pool(
    x: Tensor,
    kind: str,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
    channels_last: bool,
    with_indices: bool,
) -> tuple[Tensor, Tensor]:
    """The result, and where the maxima are. The gradient of max pooling needs `with_indices`."""
    layer = Settings(kind, size, stride, padding, dilation, ceil_mode, count_include_pad, divisor)
    y, *indices = run(layer.name, x, *layer.arguments, *[True] * with_indices, channels_last=channels_last)
    places = in_layout(indices[0], channels_last) if with_indices else x.new_empty(0, dtype=torch.int64)
    return in_layout(y, channels_last), places


@torch.library.custom_op("voxc::pool_backward", mutates_args=(), device_types="cpu")
def pool_backward(
    gradient: Tensor,
    indices: Tensor,
    input_size: Sequence[int],
    kind: str,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
    channels_last: bool,
) -> Tensor:
    layer = Settings(kind, size, stride, padding, dilation, ceil_mode, count_include_pad, divisor)
    name = f"{layer.name}_backward"
    if kind == "max":
        (dx,) = run(name, gradient, indices, input_size, channels_last=channels_last, _window=layer.arguments)
    else:
        (dx,) = run(name, gradient, input_size, *layer.arguments * (kind == "avg"), channels_last=channels_last)
    return in_layout(dx, channels_last)


@pool.register_fake
def _(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *settings, channels_last, with_indices = arguments
    y = empty(x, Settings(*settings).by_pytorch(x).shape, channels_last)
    indices = x.new_empty(0, dtype=torch.int64)
    return y, empty(indices, y.shape, channels_last) if with_indices else indices


@pool_backward.register_fake
def _(gradient: Tensor, indices: Tensor, input_size: Sequence[int], *arguments: Any) -> Tensor:
    return empty(gradient, input_size, arguments[-1])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, *settings, ctx.channels_last, _ = inputs
    ctx.layer, ctx.input_size = Settings(*settings), x.shape
    ctx.set_materialize_grads(False)  # or the indices would get one, of zeros
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    (indices,) = ctx.saved_tensors

    def by_pytorch(x: Tensor) -> Tensor:
        """Given the indices every pooling is linear, so the gradient is the same at any x."""
        if ctx.layer.kind == "max":
            return x.flatten(2).gather(2, indices.flatten(2)).view(indices.shape)
        return Settings.by_pytorch(ctx.layer, x)

    if gradient is None:
        dx = None
    elif torch.is_grad_enabled():
        zeros = gradient.new_zeros(ctx.input_size, requires_grad=True)
        (dx,) = differentiable_gradients(by_pytorch, [zeros], [True], gradient)
    else:
        dx = pool_backward(gradient, indices, ctx.input_size, *ctx.layer, ctx.channels_last)
    return dx, *[None] * 10


pool.register_autograd(_backward, setup_context=_remember)
