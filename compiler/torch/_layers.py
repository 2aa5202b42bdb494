"""What each kind of PyTorch layer computes, on voxc's operators.

Each function takes the layer, its input in any layout, and whether PyTorch would have that input channels-last. It
gives the result in the layout that suits voxc, and whether PyTorch would have it channels-last. It gives None, having
changed nothing, for what must stay with PyTorch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..frontend.pytorch import private
from ._calls import is_channels_last
from ._convolution import Settings, convolution
from ._layout import is_only_shown, looks_channels_last, shown
from ._normalization import normalize, parameter_dtype
from ._pooling import Settings as Pooling
from ._pooling import pool

Result = tuple[Tensor, bool] | None

_WIDE = 8  # channels that fill a vector of AVX2; from there on, kernels are fastest channels-last


def casts_to_bfloat16() -> bool:
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16


def is_dense(tensor: Any) -> bool:
    return (
        tensor.is_cpu
        and (tensor.dtype in (torch.float32, torch.float64) or (tensor.dtype == torch.bfloat16 and casts_to_bfloat16()))
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.numel() > 0
    )


def _as_factor(tensor: Any) -> Any:
    """As autocast gives it to a convolution."""
    is_cast = type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == torch.float32 and casts_to_bfloat16()
    return tensor.bfloat16() if is_cast else tensor


def _widened(tensor: Tensor, rank: int) -> Tensor:
    """Autocast pools in float32 in 3D, and in no other rank."""
    return tensor.float() if rank == 3 and tensor.dtype == torch.bfloat16 else tensor


def _fit(dtype: torch.dtype, shape: Sequence[int], *tensors: Tensor | None) -> bool:
    """A subclass, as of quantised weights, may give PyTorch's own functions another meaning."""
    return all(
        type(each) in (Tensor, nn.Parameter) and is_dense(each) and each.dtype == dtype and each.shape == shape
        for each in tensors
        if each is not None
    )


def _convolution(layer: Any, x: Tensor, looks_last: bool, output_size: list[int] | None = None) -> Result:
    weight, bias, rank = _as_factor(layer.weight), _as_factor(layer.bias), len(layer.stride)
    if layer.padding_mode != "zeros" or not x.dim() == weight.dim() == rank + 2:
        return None
    filters = weight.shape[1] * layer.groups if layer.transposed else weight.shape[0]
    was_shown, x = is_only_shown(x), _as_factor(x)
    if not (_fit(x.dtype, weight.shape, weight) and _fit(x.dtype, (filters,), bias)):
        return None
    before = after = layer.padding
    if isinstance(layer.padding, str):
        totals = [gap * (taps - 1) * (layer.padding == "same") for gap, taps in zip(layer.dilation, weight.shape[2:])]
        before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    extra = layer.output_padding
    if output_size is not None:
        extra = private.output_padding(layer, x, output_size)
    settings = Settings(layer.stride, before, after, layer.dilation, extra, layer.groups, layer.transposed)
    # A pointwise head reads its input once, so a copy would cost more than it saves.
    is_wide = filters >= _WIDE or (x.shape[1] >= _WIDE and (is_channels_last(x) or math.prod(weight.shape[2:]) > 1))
    looks_last = (looks_last or looks_channels_last(weight)) and _keeps_channels_last(x, weight, bias, settings)
    if is_wide and was_shown:  # keeping the copy in its place spares the backward pass another
        x = shown(x, channels_last=True)
    return convolution(x, weight, bias, *settings, is_wide), looks_last


def _keeps_channels_last(x: Tensor, weight: Tensor, bias: Tensor | None, layer: Settings) -> bool:
    """In 3D, only oneDNN among PyTorch's convolutions gives a channels-last result."""
    if x.dim() < 5 or torch.compiler.is_compiling():
        return True
    geometry = (layer.stride, layer.before, layer.dilation, layer.transposed, layer.output_padding, layer.groups)
    if layer.before != layer.after:  # PyTorch pads the input by the difference, and chooses by that shape
        volume = (size + after - before for size, before, after in zip(x.shape[2:], layer.before, layer.after))
        x = x.new_empty(()).expand(*x.shape[:2], *volume)
    return bool(private.select_conv_backend(x, weight, bias, *geometry).name.startswith("Mkldnn"))


def _max_pool(rank: int, layer: Any, x: Tensor, looks_last: bool) -> Result:
    window = _each_axis(rank, layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    if x.dim() != rank + 2 or not window or layer.return_indices:
        return None
    size, stride, padding, dilation = window
    settings = Pooling("max", size, stride, padding, dilation, bool(layer.ceil_mode))
    y = pool(x, *settings, is_channels_last(x), x.requires_grad and torch.is_grad_enabled())[0]
    return _widened(y, rank), looks_last


def _average_pool(rank: int, layer: Any, x: Tensor, looks_last: bool) -> Result:
    window = _each_axis(rank, layer.kernel_size, layer.stride, layer.padding)
    if x.dim() != rank + 2 or not window:
        return None
    size, stride, padding = window
    rules = bool(layer.ceil_mode), bool(layer.count_include_pad), getattr(layer, "divisor_override", None)
    y = pool(_widened(x, rank), *Pooling("avg", size, stride, padding, (), *rules), is_channels_last(x), False)[0]
    return y, looks_last and rank < 3  # PyTorch's 3D average is always planar


def _adaptive_pool(rank: int, layer: Any, x: Tensor, looks_last: bool) -> Result:
    sizes = layer.output_size if isinstance(layer.output_size, Sequence) else [layer.output_size] * rank
    if x.dim() != rank + 2 or len(sizes) != rank:
        return None
    window = _each_axis(rank, [own if size is None else size for size, own in zip(sizes, x.shape[2:])])
    if not window:
        return None
    y = pool(_widened(x, rank), *Pooling("adaptive_avg", window[0]), is_channels_last(x), False)[0]
    return y, looks_last and (rank < 3 or math.prod(window[0]) == 1)


def _each_axis(rank: int, *settings: Any) -> list[tuple[int, ...]] | None:
    spread = [tuple(setting) if isinstance(setting, Sequence) else (setting,) * rank for setting in settings]
    return spread if all(len(each) == rank and all(isinstance(size, int) for size in each) for each in spread) else None


def _batch_norm(layer: Any, x: Tensor, looks_last: bool, *, slope: float | None = None) -> Result:
    private.check_norm_input(layer, x)
    running = (layer.running_mean, layer.running_var)
    if not _can_normalize(layer, x, x.numel() // x.shape[1], *running):
        return None
    if not layer.training and running[0] is not None:
        return _normalize(layer, x, None, slope, running)[0], looks_last
    y, mean, variance = _normalize(layer, x, None, slope)
    if layer.training and layer.track_running_stats:
        momentum = layer.momentum or 0.0
        if layer.num_batches_tracked is not None:
            layer.num_batches_tracked.add_(1)
            momentum = 1 / float(layer.num_batches_tracked) if layer.momentum is None else momentum
        _track(layer, mean, variance, x.numel() // x.shape[1], momentum)
    return y, looks_last


def _instance_norm(layer: Any, x: Tensor, looks_last: bool, *, slope: float | None = None) -> Result:
    """PyTorch's result is always planar."""
    if x.dim() != private.unbatched_rank(layer) + 1 or x.shape[1] != layer.num_features:
        return None
    running, voxels = (layer.running_mean, layer.running_var), math.prod(x.shape[2:])
    if not _can_normalize(layer, x, voxels, *running):
        return None
    if not layer.training and layer.track_running_stats:
        return None if running[0] is None else (_normalize(layer, x, None, slope, running)[0], False)
    y, mean, variance = _normalize(layer, x, x.shape[1], slope)
    _track(layer, mean, variance, voxels, layer.momentum or 0.0)
    return y, False


def _group_norm(layer: Any, x: Tensor, looks_last: bool, *, slope: float | None = None) -> Result:
    if x.dim() < 2 or x.shape[1] % layer.num_groups:
        return None
    if not _can_normalize(layer, x, math.prod(x.shape[1:]) // layer.num_groups):
        return None
    return _normalize(layer, x, layer.num_groups, slope)[0], looks_last


def _can_normalize(layer: Any, x: Tensor, count: int, mean: Tensor | None = None, var: Tensor | None = None) -> bool:
    """PyTorch has rules of its own for the statistics of one element."""
    is_whole = (mean is None) == (var is None)
    fit = _fit(parameter_dtype(x), x.shape[1:2], layer.weight, layer.bias, mean, var)
    return count > 1 and layer.eps > 0 and is_whole and fit


def _normalize(
    layer: Any, x: Tensor, groups: int | None, slope: float | None, running: Sequence[Tensor | None] = (None, None)
) -> tuple[Tensor, ...]:
    return tuple(normalize(x, layer.weight, layer.bias, *running, groups, layer.eps, slope, is_channels_last(x)))


def _track(layer: Any, mean: Tensor, variance: Tensor, count: int, momentum: float) -> None:
    """Moves the running statistics towards the mean over the samples. The running variance is unbiased."""
    if layer.running_mean is not None:
        for running, value in ((layer.running_mean, mean), (layer.running_var, variance * (count / (count - 1)))):
            # Like PyTorch, leave the version as it is: an earlier call may have saved the buffer for its gradient.
            running.data.mul_(1 - momentum).add_(value.mean(0), alpha=momentum)


# These also take the `slope` of a leaky ReLU that follows.
NORMS: dict[type[nn.Module], Callable[..., Result]] = {
    private.BatchNorm: _batch_norm,
    private.InstanceNorm: _instance_norm,
    nn.GroupNorm: _group_norm,
}
LAYERS: dict[type[nn.Module], Callable[..., Result]] = {
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), _convolution),
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), _convolution),
    **{getattr(nn, f"MaxPool{rank}d"): partial(_max_pool, rank) for rank in (1, 2, 3)},
    **{getattr(nn, f"AvgPool{rank}d"): partial(_average_pool, rank) for rank in (1, 2, 3)},
    **{getattr(nn, f"AdaptiveAvgPool{rank}d"): partial(_adaptive_pool, rank) for rank in (1, 2, 3)},
    **NORMS,
}
