"""Batch, instance and group normalisation as one PyTorch operator, and its gradients as another."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from voxc_runtime import ArgumentError

from ..ir import graph as ir
from ..ir.kernel import arithmetic_dtype
from ..ir.operators import Norm, NormGradients
from ..ir.view import View
from ..ops._any_size import module_at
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
    slope: float | None,
    channels_last: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the variance. Without `groups` the statistics are each channel's, over the batch.

    With a `slope`, the result goes through a leaky ReLU.
    """
    norm, view = _describe(x, running_mean is not None, groups, epsilon, slope, channels_last)
    y = empty(x, x.shape, channels_last)
    given = [_or_filled(weight, x, 1), _or_filled(bias, x, 0)]
    given += [tensor for tensor in (running_mean, running_variance) if tensor is not None]
    _, mean, variance = _call(norm, view)(_rows(x, view, channels_last), *given, first_output=_seen_as(y, view))
    return y, mean, variance


@torch.library.custom_op("voxc::normalize_backward", mutates_args=(), device_types="cpu")
def normalize_backward(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: bool,
    groups: int | None,
    epsilon: float,
    slope: float | None,
    channels_last: bool,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and the bias."""
    if gradient.shape != x.shape:
        raise ArgumentError(f"the gradient has shape {tuple(gradient.shape)}, and the input {tuple(x.shape)}")
    norm, view = _describe(x, running, groups, epsilon, slope, channels_last)
    tensors = [_rows(own, view, channels_last) for own in (x, gradient)]
    tensors += [mean, variance, _or_filled(weight, x, 1), _or_filled(bias, x, 0)]
    dx = empty(x, x.shape, channels_last) if wanted[0] else x.new_empty(0)
    call = _call(NormGradients(norm, (wanted[0], wanted[1], wanted[2])), view)
    found = call(*tensors, first_output=_seen_as(dx, view) if wanted[0] else None)
    return dx, found[wanted[0]] if wanted[1] else x.new_empty(0), found[-1] if wanted[2] else x.new_empty(0)


@functools.lru_cache(KEPT)
def _call(operator: Norm | NormGradients, view: View) -> Call:
    (batch, channels, voxels), norm = view.shape, operator if isinstance(operator, Norm) else operator.norm
    channels_last = view.strides[1] == 1
    is_one_sample = norm.over_batch and channels_last

    def graph(sizes: tuple[int, ...]) -> ir.Graph:
        shape = (1 if is_one_sample else sizes[0], channels, sizes[1])
        return norm_graph(operator, (View.channels_last if channels_last else View.planar)(shape, view.dtype))

    return Call(module_at((operator, channels, view.dtype, channels_last), (batch, voxels), graph))


def norm_graph(operator: Norm | NormGradients, view: View) -> ir.Graph:
    """`view` is that of the (N, C, voxels) tensors."""
    norm = operator if isinstance(operator, Norm) else operator.norm
    whole, parameter, statistic = (
        (view.shape, view.dtype),
        (view.shape[1:2], arithmetic_dtype(view.dtype)),
        (norm.sets(view.shape), "float64"),
    )
    if isinstance(operator, Norm):
        reads, writes = [whole, *[parameter] * (4 if norm.running else 2)], [whole, statistic, statistic]
    else:
        reads = [whole, whole, statistic, statistic, parameter, parameter]
        writes = list(itertools.compress((whole, parameter, parameter), operator.wanted))
    inputs, outputs = (
        {f"{role}{number}": ir.Tensor(*kind) for number, kind in enumerate(kinds)}
        for role, kinds in (("input", reads), ("output", writes))
    )
    orders = {name: view.order for name, tensor in (inputs | outputs).items() if tensor.shape == view.shape}
    return ir.Graph(inputs, outputs, [ir.Node(operator, list(inputs.values()), list(outputs.values()))], orders)


def parameter_dtype(x: Tensor) -> torch.dtype:
    """Autocast leaves a norm's parameters in float32."""
    return torch.promote_types(x.dtype, torch.float32)


def _or_filled(parameter: Tensor | None, x: Tensor, fill: float) -> Tensor:
    return x.new_full(x.shape[1:2], fill, dtype=parameter_dtype(x)) if parameter is None else parameter


def _describe(
    x: Tensor, running: bool, groups: int | None, epsilon: float, slope: float | None, channels_last: bool
) -> tuple[Norm, View]:
    if x.dim() < 2 or not x.numel() or (groups is not None and (running or groups < 1 or x.shape[1] % groups)):
        raise ArgumentError(f"cannot normalise a tensor of shape {tuple(x.shape)} with groups={groups}")
    batch, channels, voxels = x.shape[0], x.shape[1], math.prod(x.shape[2:])
    channels_last = channels_last or voxels == 1  # both layouts are the same, and this one fills vectors
    if groups is None and channels_last:
        batch, voxels = 1, batch * voxels
    norm = Norm(epsilon, groups, groups is None, running, slope)
    return norm, view_of((batch, channels, voxels), x.dtype, channels_last)


def _rows(tensor: Tensor, view: View, channels_last: bool) -> Tensor:
    return _seen_as(in_layout(tensor, channels_last), view)


def _seen_as(dense: Tensor, view: View) -> Tensor:
    return dense.as_strided(view.shape, view.strides)


@normalize.register_fake
def _(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, groups, _, _, channels_last = arguments
    sets = (1, x.shape[1]) if groups is None else (x.shape[0], groups)
    mean, variance = (x.new_empty(sets, dtype=torch.float64) for _ in range(2))
    return empty(x, x.shape, channels_last), mean, variance


@normalize_backward.register_fake
def _(gradient: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, channels_last, wanted = arguments
    dx = empty(x, x.shape, channels_last) if wanted[0] else x.new_empty(0)
    small = (x.new_empty(x.shape[1], dtype=parameter_dtype(x)) if each else x.new_empty(0) for each in wanted[1:])
    return dx, *small


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, weight, bias, running_mean, _, *settings = inputs
    ctx.settings = (running_mean is not None, *settings)
    ctx.mark_non_differentiable(*output[1:])
    # A copy, since PyTorch's own layers let the bias change before the backward pass.
    ctx.save_for_backward(x, *output[1:], weight, None if bias is None else bias.detach().clone())


def _backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    x, mean, variance, weight, bias = saved = ctx.saved_tensors
    running, groups, epsilon, slope, _ = ctx.settings
    wanted = ctx.needs_input_grad[:3]

    def normalised(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if groups is not None:
            return torch.group_norm(x.contiguous(), groups, weight, bias, epsilon)
        if running:
            return functional.batch_norm(x, mean[0].to(x.dtype), variance[0].to(x.dtype), weight, bias, eps=epsilon)
        return functional.batch_norm(x, None, None, weight, bias, training=True, eps=epsilon)

    def by_pytorch(x: Tensor, *parameters: Any) -> Tensor:
        y = normalised(x.to(parameter_dtype(x)), *parameters).to(x.dtype)
        return y if slope is None else functional.leaky_relu(y, slope) if slope else torch.relu(y)

    if torch.is_grad_enabled():
        bias = _or_filled(bias, x, 0).detach().requires_grad_()  # no gradient has a derivative along it
        gradients = differentiable_gradients(by_pytorch, (x, weight, bias), wanted, gradient)
    else:
        gradients = only_wanted(normalize_backward(gradient, *saved, *ctx.settings, wanted), wanted)
    return (*gradients, *[None] * 6)


normalize.register_autograd(_backward, setup_context=_remember)
