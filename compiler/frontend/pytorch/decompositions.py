"""How an operator of PyTorch with no translation is taken apart: as PyTorch does it, except for those here."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..sizes import products
from . import private
from .indexing import OUT_OF_RANGE
from .writer import TRANSLATIONS, Function, overloads

_OWN: dict[Any, Callable[..., Any]] = {}
aten = torch.ops.aten


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {**private.decomposition_table, **torch.export.default_decompositions().materialize()}
    # A random operator stays whole, so that its refusal has a name that the user knows.
    return {
        operator: function
        for operator, function in table.items()
        if isinstance(operator, private.OpOverload) and operator not in TRANSLATIONS and not _is_factory(operator)
    } | _OWN


def _is_factory(operator: Any) -> bool:
    """Whether it makes a tensor from numbers alone, like `arange`. That is a constant."""
    schema = private.schema(operator)
    takes_numbers = not any("Tensor" in str(argument.type) for argument in schema.arguments)
    return takes_numbers and [str(result.type) for result in schema.returns] == ["Tensor"]


def _decomposes(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _OWN.update({operator: function for name in names.split() for operator in overloads(name)})
        return function

    return register


@_decomposes("zeros")
def _zeros(size: list[int], dtype: Any = None, **options: Any) -> Tensor:
    """As one number, where a factory's result would be a constant of its whole size."""
    return torch.full(size, 0.0, dtype=dtype, **options)


@_decomposes("ones")
def _ones(size: list[int], dtype: Any = None, **options: Any) -> Tensor:
    return torch.full(size, 1.0, dtype=dtype, **options)


@_decomposes("instance_norm")
def _instance_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> Any:
    """PyTorch's own goes through a batch norm of a reshaped tensor, which would not fuse."""
    if not use_input_stats:
        return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)[0]
    samples, channels, *volume = x.shape
    if mean is not None:
        for running, found in zip((variance, mean), torch.var_mean(x.flatten(2), 2)):
            running.lerp_(found.mean(0).to(running.dtype), momentum)
    return aten.native_group_norm(x.contiguous(), weight, bias, samples, channels, math.prod(volume), channels, eps)[0]


@_decomposes("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's own looks for rows that are wholly masked even where there is no mask."""
    dtype = query.dtype
    query, key, value = (each.to(torch.promote_types(dtype, torch.float32)) for each in (query, key, value))
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = _product(query * (query.shape[-1] ** -0.5 if scale is None else scale), key.mT)
    if is_causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    if attn_mask is not None:
        scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    weights = scores.softmax(-1)
    if attn_mask is not None:
        weights = weights.masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0)
    return _product(torch.dropout(weights, dropout_p, True) if dropout_p else weights, value).to(dtype)


def _product(a: Tensor, b: Tensor) -> Tensor:
    is_open = any(isinstance(size, torch.SymInt) for size in (*a.shape, *b.shape))
    return product if is_open and (product := products.matmul(a, b)) is not None else a @ b


@_decomposes("_native_multi_head_attention")
def _attention_layer(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The fast path of `nn.MultiheadAttention`. It hides a key wherever the mask is not 0, whatever its type."""
    (samples, length, _), terms = query.shape, embed_dim // num_head
    q, k, v = (
        _linear(x, weight, bias).view(samples, x.shape[1], num_head, terms).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    )
    scores = _product(q * terms**-0.5, k.mT)
    if mask is not None:
        is_of_keys = mask_type == 1 and mask.dim() == 2  # it has a row for each sample, not for each query
        scores = scores.masked_fill((mask[:, None, None] if is_of_keys else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    heads = _product(weights, v).transpose(1, 2).clone(memory_format=torch.contiguous_format)
    result = _linear(heads.view(samples, length, embed_dim), proj_weight, proj_bias)
    return result, query.new_empty(0) if not need_weights else weights.mean(1) if average_attn_weights else weights


@_decomposes("_transformer_encoder_layer_fwd")
def _encoder_layer(
    x: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""

    def attended(y: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return _attention_layer(y, y, y, embed_dim, num_heads, *weights, mask, False, False, mask_type)[0]

    def fed_forward(y: Tensor) -> Tensor:
        hidden = _linear(y, ffn_weight_1, ffn_bias_1)
        return _linear(functional.gelu(hidden) if use_gelu else hidden.relu(), ffn_weight_2, ffn_bias_2)

    for layer, weight, bias in ((attended, norm_weight_1, norm_bias_1), (fed_forward, norm_weight_2, norm_bias_2)):
        norm = functools.partial(functional.layer_norm, normalized_shape=[embed_dim], weight=weight, bias=bias, eps=eps)
        x = x + layer(norm(x)) if norm_first else norm(x + layer(x))
    return x


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return y if (y := products.linear(x, weight, bias)) is not None else functional.linear(x, weight, bias)


@_decomposes("_convolution")
def _traced_convolution(*arguments: Any) -> Any:
    """What TorchScript's tracer records. Its last arguments only choose cuDNN's kernel."""
    return aten.convolution(*arguments[:9])


@_decomposes("affine_grid_generator")
def affine_grid(theta: Tensor, size: list[int], align_corners: bool) -> Tensor:
    """PyTorch's own cannot be exported where an axis has one point."""
    rank = len(size) - 2
    *columns, grid = theta.reshape(size[0], *[1] * rank, rank, rank + 1).unbind(-1)
    for axis, (column, count) in enumerate(zip(columns, size[::-1])):
        span = torch.sym_max(count - 1, 1) if align_corners else count  # type: ignore[no-untyped-call]
        line = (2 * torch.arange(count, dtype=torch.float64) - (count - 1)) / span
        grid = grid + column * line.to(theta.dtype).reshape(-1, *[1] * (axis + 1))
    return grid


@_decomposes("bilinear")
def _bilinear(x: Tensor, other: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.nn.functional.linear((x[..., None] * other[..., None, :]).flatten(-2), weight.flatten(1), bias)


@_decomposes("addbmm")
def _summed_products(x: Tensor, first: Tensor, second: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(x, first.transpose(0, 1).flatten(1), second.flatten(0, 1), beta=beta, alpha=alpha)


@_decomposes("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)  # type: ignore[no-untyped-call]
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[places].reshape(x.shape), x)


def _refusing_negatives(index: Tensor) -> Tensor:
    """As these operators do. PyTorch takes them apart into indexing, which counts from the end."""
    return torch.where(index < 0, OUT_OF_RANGE, index.long())


def _along_axis(operator: Any, x: Tensor, dim: int, index: Tensor, *rest: Any, **named: Any) -> Any:
    return private.decomposition_table[operator](x, dim, _refusing_negatives(index), *rest, **named)


def _unpooled(operator: Any, x: Tensor, indices: Tensor, size: list[int], *window: Any) -> Any:
    """PyTorch's own lets an index reach into the next channel."""
    indices = torch.where(indices < math.prod(size), _refusing_negatives(indices), OUT_OF_RANGE)
    return private.decomposition_table[operator](x, indices, size, *window)


_OWN |= {each: functools.partial(_along_axis, each) for each in (aten.index_add.default, aten.index_copy.default)}
_OWN |= {each: functools.partial(_unpooled, each) for each in (aten.max_unpool2d.default, aten.max_unpool3d.default)}


@_decomposes("index_fill")
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """It counts a negative index from the end, and PyTorch's own goes through `index_copy`, which does not."""
    index = torch.where(index < 0, index + (x.shape[dim] if x.dim() else 1), index)
    filled: Tensor = private.decomposition_table[aten.index_fill.int_Scalar](x, dim, index, value)
    return filled


@_decomposes("one_hot")
def _one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    """Each class is looked up, which checks it."""
    classes = torch.arange(int(x.max()) + 1 if num_classes == -1 else num_classes)
    return (torch.embedding(classes[:, None], x) == classes).long()


@_decomposes("histc")
def _histogram(x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    x = x.flatten()
    if min == max:
        margin = (x.min() == x.max()).to(x.dtype)
        min, max = x.min() - margin, x.max() + margin
    places = ((x - min) * bins / (max - min)).long().clamp(0, bins - 1)
    return torch.zeros(bins, dtype=x.dtype).scatter_add(0, places, ((x >= min) & (x <= max)).to(x.dtype))


def _scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """Each step doubles how far back an element has gathered."""
    size, reach = x.shape[dim] if x.dim() else 1, 1
    while reach < size:
        later = combine(x.narrow(dim, 0, size - reach), x.narrow(dim, reach, size - reach))
        x, reach = torch.cat([x.narrow(dim, 0, reach), later], dim), 2 * reach
    return x.clone()


@_decomposes("logcumsumexp")
def _log_running_sum(x: Tensor, dim: int) -> Tensor:
    return _scan(torch.logaddexp, x.to(torch.promote_types(x.dtype, torch.float32)), dim).to(x.dtype)


@_decomposes("cumprod")
def _running_product(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    return _scan(torch.mul, x.to(dtype).to(torch.float32 if dtype == torch.float16 else dtype), dim).to(dtype)


@_decomposes("fmax")
def _larger_number(x: Tensor, other: Tensor) -> Tensor:
    return torch.where(other.isnan() | (x > other), x, other)


@_decomposes("fmin")
def _smaller_number(x: Tensor, other: Tensor) -> Tensor:
    return torch.where(other.isnan() | (x < other), x, other)


@_decomposes("fake_quantize_per_tensor_affine")
def _fake_quantize(x: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Tensor:
    scale = scale if isinstance(scale, Tensor) else torch.full((), scale, dtype=torch.float32)
    zero_point = zero_point.long() if isinstance(zero_point, Tensor) else zero_point
    levels = ((x.float() * (1 / scale)).round() + zero_point).clamp(quant_min, quant_max)
    return ((levels - zero_point) * scale).to(x.dtype).reshape(x.shape)  # type: ignore[no-any-return]


@_decomposes("fake_quantize_per_channel_affine")
def _fake_quantize_channels(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, *limits: int) -> Tensor:
    shape = [-1 if each == axis % x.dim() else 1 for each in range(x.dim())]
    scale, zero_point = scale.reshape(shape), zero_point.reshape(shape)
    if not zero_point.is_floating_point():
        return _fake_quantize(x, scale, zero_point, *limits)
    return (((x.float() * (1 / scale) + zero_point).round().clamp(*limits) - zero_point) * scale).to(x.dtype)
