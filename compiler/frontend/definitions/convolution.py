"""Convolution, transposed convolution, and their gradients."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from ...ir.formulas import ChannelSums, ScaledSum, Zeros
from ...ir.graph import Tensor
from ...ir.operators import Convolution, Shape, TransposedConvolution, WeightGradient, in_3d
from ...ir.scalar import Elementwise
from .builder import Argument, Builder
from .settings import ArrayLike, Padding, Sizes, flag, geometry, in_rank, real, shape_of, sizes, whole, window


def conv(
    build: Builder,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    algorithm: str = "auto",
) -> None:
    """Convolution, as in `torch.nn.functional`. `algorithm="direct"` avoids Winograd."""
    layer = _layer(build, input.shape, weight.shape, stride, padding, dilation, groups)
    _convolve(build, layer, input, weight, bias)


def conv_input(
    build: Builder,
    input_size: Sequence[int],
    weight: ArrayLike,
    grad_output: ArrayLike,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    algorithm: str = "auto",
) -> None:
    """A convolution's gradient with respect to its input, as in `torch.nn.grad`."""
    shape = shape_of(build, "input_size", input_size)
    layer = _layer(build, shape, weight.shape, stride, padding, dilation, groups)
    expect_gradient(build, grad_output, layer.output_shape, shape)
    _convolve(build, adjoint(layer), grad_output, weight)


def conv_weight(
    build: Builder,
    input: ArrayLike,
    weight_size: Sequence[int],
    grad_output: ArrayLike,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    scale: float = 1.0,
    out: ArrayLike = None,
    accumulate: bool = False,
    algorithm: str = "auto",
) -> None:
    """`scale` times a convolution's gradient with respect to its weights. It is written to, or added to, `out`."""
    layer = _layer(build, input.shape, shape_of(build, "weight_size", weight_size), stride, padding, dilation, groups)
    expect_gradient(build, grad_output, layer.output_shape, input.shape)
    _weight_gradient(build, layer, input, grad_output, scale, out, accumulate)


def conv_transpose(
    build: Builder,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    algorithm: str = "auto",
) -> None:
    """Transposed convolution, as in `torch.nn.functional`."""
    layer = _transposed_layer(build, input.shape, weight.shape, stride, padding, output_padding, groups, dilation)
    _convolve(build, layer, input, weight, bias)


def conv_transpose_input(
    build: Builder,
    input_size: Sequence[int],
    weight: ArrayLike,
    grad_output: ArrayLike,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    algorithm: str = "auto",
) -> None:
    """A transposed convolution's gradient with respect to its input."""
    shape = shape_of(build, "input_size", input_size)
    layer = _transposed_layer(build, shape, weight.shape, stride, padding, output_padding, groups, dilation)
    expect_gradient(build, grad_output, layer.output_shape, shape)
    _convolve(build, adjoint(layer), grad_output, weight)


def conv_transpose_weight(
    build: Builder,
    input: ArrayLike,
    weight_size: Sequence[int],
    grad_output: ArrayLike,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    scale: float = 1.0,
    out: ArrayLike = None,
    accumulate: bool = False,
    algorithm: str = "auto",
) -> None:
    """`scale` times a transposed convolution's gradient with respect to its weights, written or added to `out`."""
    shape = shape_of(build, "weight_size", weight_size)
    layer = _transposed_layer(build, input.shape, shape, stride, padding, output_padding, groups, dilation)
    expect_gradient(build, grad_output, layer.output_shape, input.shape)
    _weight_gradient(build, adjoint(layer), grad_output, input, scale, out, accumulate)


def bias_grad(
    build: Builder, grad_output: ArrayLike, *, scale: float = 1.0, out: ArrayLike = None, accumulate: bool = False
) -> None:
    """`scale` times the sum of (N, C, ...) over all axes but C. It is written to, or added to, `out`."""
    if len(grad_output.shape) < 2:
        raise build.error("grad_output must be (N, C, ...)")

    def gradient(dtype: str) -> Tensor:
        return build.node(ChannelSums(), [build.read(grad_output)], grad_output.shape[1:2], dtype)

    _accumulate(build, gradient, grad_output.shape[1:2], [grad_output], scale, out, accumulate)


def expect_gradient(build: Builder, grad_output: Argument, output_shape: Shape, input_shape: Shape) -> None:
    shape = in_rank(build, output_shape)[-len(input_shape) :]
    build.expect(grad_output, shape, f"which is what these settings make of an input of {input_shape}")


def _check_weight(build: Builder, weight: Shape) -> None:
    if len(weight) != build.rank + 2 or 0 in weight:
        raise build.error(f"the weight has the shape {weight}; it needs {build.rank + 2} axes, none of them empty")


def _layer(
    build: Builder, input: Shape, weight: Shape, stride: Any, padding: Any, dilation: Any, groups: Any
) -> Convolution:
    input, groups = build.batched("the input", input), whole(build, "groups", groups, 1)
    _check_weight(build, weight)
    if input[1] != weight[1] * groups:
        raise build.error(
            f"the input has {input[1]} channels, but a weight of {weight} with groups={groups} "
            f"takes {weight[1] * groups}; the weight is (out_channels, in_channels / groups, ...)"
        )
    sliding = geometry(build, weight[2:], stride, padding, dilation)
    return window(build, Convolution, input, filters=weight[0], groups=groups, **sliding)


def _transposed_layer(
    build: Builder, input: Shape, weight: Shape, stride: Any, padding: Any, extra: Any, groups: Any, dilation: Any
) -> Convolution:
    input, groups = build.batched("the input", input), whole(build, "groups", groups, 1)
    _check_weight(build, weight)
    if input[1] != weight[0]:
        raise build.error(
            f"the input has {input[1]} channels, but a weight of {weight} takes {weight[0]}; "
            "the weight is (in_channels, out_channels / groups, ...)"
        )
    sliding = geometry(build, weight[2:], stride, padding, dilation)
    added = in_3d(sizes(build, "output_padding", extra, 0), 0)
    if any(size >= max(steps) for size, *steps in zip(added, sliding["stride"], sliding["dilation"])):
        raise build.error(f"output_padding={extra} must be smaller than stride={stride} or dilation={dilation}")
    sliding["after"] = tuple(after - size for after, size in zip(sliding["after"], added))
    return window(build, TransposedConvolution, input, filters=weight[1] * groups, groups=groups, **sliding)


def adjoint(layer: Convolution) -> Convolution:
    """The adjoint: it takes the same weights, and maps the layer's output back to its input."""
    shared = {field.name: getattr(layer, field.name) for field in fields(Convolution)}
    swapped = {**shared, "channels": layer.filters, "filters": layer.channels, "volume": layer.out_volume}
    if isinstance(layer, TransposedConvolution):
        return Convolution(**swapped)
    axes = zip(layer.out_volume, layer.stride, layer.reach, layer.before, layer.volume)
    after = tuple((outputs - 1) * stride + reach - before - size for outputs, stride, reach, before, size in axes)
    return TransposedConvolution(**{**swapped, "after": after})


def _convolve(
    build: Builder, layer: Convolution, input: Argument, weight: Argument, bias: Argument | None = None
) -> None:
    dtype, shape = build.promoted(input, weight, bias), in_rank(build, layer.output_shape)
    build.expect(bias, (layer.filters,), "with one value for each output channel")
    operands = [build.read_volume(input, dtype), build.read(weight, dtype)]
    addend = build.read(bias, dtype, (1, layer.filters, *(1,) * build.rank)) if bias else None
    result = build.node(layer, operands, shape)
    build.write_volume(build.node(Elementwise.of("add"), [result, addend], shape) if addend else result, input)


def _weight_gradient(
    build: Builder, layer: Convolution, input: Argument, grad_output: Argument, scale: Any, out: Any, accumulate: Any
) -> None:
    shape = in_rank(build, layer.weight_shape)

    def gradient(dtype: str) -> Tensor:
        if not layer.batch:
            build.read_volume(input), build.read_volume(grad_output)
            return build.node(Zeros(), [], shape, dtype)
        operands = [build.read_volume(input, dtype), build.read_volume(grad_output, dtype)]
        return build.node(WeightGradient(layer), operands, shape)

    _accumulate(build, gradient, shape, [input, grad_output], scale, out, accumulate)


def _accumulate(
    build: Builder,
    gradient: Callable[[str], Tensor],
    shape: Shape,
    sources: list[Argument],
    scale: Any,
    out: Argument | None,
    accumulate: Any,
) -> None:
    """`out + scale * gradient`."""
    dtype, accumulate = build.promoted(*sources, out), flag(build, "accumulate", accumulate)
    build.expect(out, shape, "as the gradient has")
    if out and out.dtype != dtype:
        raise build.error(f"out is {out.dtype}, too narrow for the gradient; give an array of {dtype}")
    if accumulate and not out:
        raise build.error("accumulate=True adds to `out`; give that array too")
    build.destination = out.name if out else None
    is_input = isinstance(scale, Argument)
    if not is_input and real(build, "scale", scale) == 1 and not accumulate:
        build.write(gradient(dtype), shape)
        return
    # Rounded to 16 bits, a gradient could overflow before the scale brings it back.
    operands = [gradient("float32" if dtype.endswith("16") else dtype)]
    operands.append(build.read(scale, shape=(1,)) if is_input else Tensor.constant([scale], "float64"))
    operands += [build.read(out)] if out and accumulate else []
    build.write(build.node(ScaledSum(), operands, shape, dtype), shape)
