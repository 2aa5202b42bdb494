"""Batch, instance and group normalisation as one PyTorch operator, and its gradients as another."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from voxc_runtime import ArgumentError

from ..export import build_module
from ..ir.norm_operators import Normalization, NormalizationGradients
from ..ir.program import Buffer, Pointer, Port, Program, Step, Summary
from ..ir.view import View
from ..ops._modules import cached_module
from ..target import Target, load_target
from ._autograd import differentiable_gradients, only_wanted
from ._calls import KEPT, Call, empty, in_layout, view_of


@torch.library.custom_op("voxc::normalize", mutates_args=(), device_types="cpu")
def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    groups: int | None,
    epsilon: float,
    channels_last: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the variance. Without `groups` the statistics are each channel's, over the batch."""
    norm = _describe(x, groups, epsilon, channels_last, weight is not None, bias is not None, running_mean is not None)
    y = empty(x, x.shape, channels_last)
    given = [tensor for tensor in (weight, bias, running_mean, running_variance) if tensor is not None]
    _, mean, variance = _call(norm)(_rows(x, norm, channels_last), *given, first_output=_seen_as(y, norm))
    return y, mean, variance


@torch.library.custom_op("voxc::normalize_backward", mutates_args=(), device_types="cpu")
def normalize_backward(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    running: bool,
    groups: int | None,
    epsilon: float,
    channels_last: bool,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and the bias."""
    if gradient.shape != x.shape:
        raise ArgumentError(f"the gradient has shape {tuple(gradient.shape)}, and the input {tuple(x.shape)}")
    norm = _describe(x, groups, epsilon, channels_last, weight is not None, False, running)
    tensors = [_rows(x, norm, channels_last), _rows(gradient, norm, channels_last), mean, variance]
    dx = empty(x, x.shape, channels_last) if wanted[0] else x.new_empty(0)
    found = _call(NormalizationGradients(norm, (wanted[0], wanted[1], wanted[2])))(
        *tensors, *([] if weight is None else [weight]), first_output=_seen_as(dx, norm) if wanted[0] else None
    )
    return dx, found[wanted[0]] if wanted[1] else x.new_empty(0), found[-1] if wanted[2] else x.new_empty(0)


def program_of(operator: Normalization | NormalizationGradients, target: Target) -> Program:
    from ..lower.kernels import build_normalization  # it imports TVM

    def ports(role: str, views: list[View]) -> tuple[Port, ...]:
        sizes = (view.span * np.dtype(view.dtype).itemsize for view in views)
        return tuple(Port(f"{role}{at}", view, Buffer(size)) for at, (view, size) in enumerate(zip(views, sizes)))

    inputs, outputs = ports("input", operator.reads), ports("output", operator.writes)
    reads, writes = (tuple(Pointer(port.buffer) for port in group) for group in (inputs, outputs))
    summary = Summary("", type(operator).__name__, outputs[0].view.shape, "normalization", {}, 0)
    return Program(inputs, outputs, (), (Step(build_normalization(operator, target).code, reads, writes, summary),))


@functools.lru_cache(KEPT)
def _call(operator: Normalization | NormalizationGradients) -> Call:
    target = load_target("host")
    return Call(cached_module(operator, lambda: build_module(program_of(operator, target), target)))


def _describe(
    x: Tensor, groups: int | None, epsilon: float, channels_last: bool, weighted: bool, biased: bool, running: bool
) -> Normalization:
    if x.dim() < 2 or not x.numel() or (groups is not None and (running or groups < 1 or x.shape[1] % groups)):
        raise ArgumentError(f"cannot normalise a tensor of shape {tuple(x.shape)} with groups={groups}")
    batch, channels, voxels = x.shape[0], x.shape[1], math.prod(x.shape[2:])
    channels_last = channels_last or voxels == 1  # both layouts are the same, and this one fills vectors
    if groups is None and channels_last:
        batch, voxels = 1, batch * voxels
    view = view_of((batch, channels, voxels), x.dtype, channels_last)
    return Normalization(view, groups or channels, groups is not None, epsilon, weighted, biased, running)


def _rows(tensor: Tensor, norm: Normalization, channels_last: bool) -> Tensor:
    return _seen_as(in_layout(tensor, channels_last), norm)


def _seen_as(dense: Tensor, norm: Normalization) -> Tensor:
    return dense.as_strided(norm.view.shape, norm.view.strides)


@normalize.register_fake
def _(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, groups, _, channels_last = arguments
    sets = (1, x.shape[1]) if groups is None else (x.shape[0], groups)
    mean, variance = (x.new_empty(sets, dtype=torch.float64) for _ in range(2))
    return empty(x, x.shape, channels_last), mean, variance


@normalize_backward.register_fake
def _(gradient: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, channels_last, wanted = arguments
    dx = empty(x, x.shape, channels_last) if wanted[0] else x.new_empty(0)
    return dx, *(x.new_empty(x.shape[1] if is_wanted else 0) for is_wanted in wanted[1:])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, weight, bias, running_mean, _, *settings = inputs
    ctx.settings = (running_mean is not None, *settings)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, weight, *output[1:])


def _backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, mean, variance = ctx.saved_tensors
    running, groups, epsilon, _ = ctx.settings
    wanted = ctx.needs_input_grad[:3]

    def by_pytorch(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if groups is not None:
            return torch.group_norm(x.contiguous(), groups, weight, bias, epsilon)
        if running:
            return functional.batch_norm(x, mean[0].to(x.dtype), variance[0].to(x.dtype), weight, bias, eps=epsilon)
        return functional.batch_norm(x, None, None, weight, bias, training=True, eps=epsilon)

    if torch.is_grad_enabled():
        bias = x.new_zeros(x.shape[1], requires_grad=True)  # no gradient depends on its value
        gradients = differentiable_gradients(by_pytorch, (x, weight, bias), wanted, gradient)
    else:
        gradients = only_wanted(normalize_backward(gradient, x, mean, variance, weight, *ctx.settings, wanted), wanted)
    return (*gradients, *[None] * 5)


normalize.register_autograd(_backward, setup_context=_remember)
