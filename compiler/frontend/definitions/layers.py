"""Linear layers, normalisation, activations and concatenation."""

import math
from collections.abc import Sequence
from typing import Any

from ...ir.formulas import Linear
from ...ir.graph import Tensor
from ...ir.operators import Concat, Norm
from ...ir.scalar import Elementwise
from .builder import Argument, Builder
from .settings import ArrayLike, flag, real, whole


def linear(build: Builder, input: ArrayLike, weight: ArrayLike, bias: ArrayLike = None) -> None:
    """`input @ weight.T + bias`, as in `torch.nn.functional`."""
    dtype = build.promoted(input, weight, bias)
    if len(weight.shape) not in (1, 2) or input.shape[-1:] != weight.shape[-1:]:
        raise build.error("the input must be (..., in_features), and the weight (out_features, in_features)")
    build.expect(bias, weight.shape[:-1], "with one value for each output feature")
    rows, features, terms = math.prod(input.shape[:-1]), math.prod(weight.shape[:-1]), weight.shape[-1]
    input, weight = input._replace(channels_last=False), weight._replace(channels_last=False)
    operands = [build.read(input, shape=(rows, terms)), build.read(weight, shape=(features, terms))]
    operands += [build.read(bias, shape=(features,))] if bias else []
    result = build.node(Linear(), operands, (rows, features), dtype)
    build.write(result, input.shape[:-1] + weight.shape[:-1])


def batch_norm(
    build: Builder,
    input: ArrayLike,
    running_mean: ArrayLike,
    running_var: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
) -> None:
    """Batch normalisation by running statistics, as in `torch.nn.functional`."""
    if flag(build, "training", training):
        raise build.error("it takes only training=False; to train, use voxc.torch.accelerate")
    if not running_mean or not running_var:
        raise build.error("it needs running_mean and running_var")
    dtype = _norm_dtype(build, input, running_mean, running_var, weight, bias)
    operands = [build.read(input), *_affine(build, input, weight, bias), *map(build.read, (running_mean, running_var))]
    result = build.node(Norm(real(build, "eps", eps, 0), over_batch=True, running=True), operands, input.shape, dtype)
    build.write(result, input.shape, input.channels_last)


def instance_norm(
    build: Builder,
    input: ArrayLike,
    running_mean: ArrayLike = None,
    running_var: ArrayLike = None,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    use_input_stats: bool = True,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
) -> None:
    """Instance normalisation, as in `torch.nn.functional`. It does not update running statistics."""
    if len(input.shape) < 3:
        raise build.error("the input must be (N, C, ...), with at least one more axis")
    if not flag(build, "use_input_stats", use_input_stats):
        batch_norm(build, input, running_mean, running_var, weight, bias, eps=eps)
        return
    if running_mean or running_var:
        raise build.error("it does not update running statistics; leave them out, or give use_input_stats=False")
    group_norm(build, input, max(input.shape[1], 1), weight, bias, eps)


def group_norm(
    build: Builder,
    input: ArrayLike,
    num_groups: int,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    eps: float = 1e-5,
) -> None:
    """Group normalisation, as in `torch.nn.functional`."""
    dtype, groups = _norm_dtype(build, input, weight, bias), whole(build, "num_groups", num_groups, 1)
    if input.shape[1] % groups:
        raise build.error(f"num_groups={groups} must divide the input's {input.shape[1]} channels")
    operands = [build.read(input), *_affine(build, input, weight, bias)]
    result = build.node(Norm(real(build, "eps", eps, 0), groups), operands, input.shape, dtype)
    build.write(result, input.shape, input.channels_last)


def relu(build: Builder, input: ArrayLike, inplace: bool = False) -> None:
    """max(input, 0). A NaN stays."""
    _activate(build, Elementwise.of("relu"), input, inplace)


def leaky_relu(build: Builder, input: ArrayLike, negative_slope: float = 0.01, inplace: bool = False) -> None:
    """The input, times `negative_slope` where it is negative."""
    _activate(build, Elementwise.of("leaky_relu", (real(build, "negative_slope", negative_slope),)), input, inplace)


def sigmoid(build: Builder, input: ArrayLike) -> None:
    """1 / (1 + exp(-input))."""
    _activate(build, Elementwise.of("sigmoid"), input)


def tanh(build: Builder, input: ArrayLike) -> None:
    """The hyperbolic tangent."""
    _activate(build, Elementwise.of("tanh"), input)


def concat(build: Builder, arrays: Sequence[ArrayLike], dim: int = 0) -> None:
    """Joins arrays along an axis, as `torch.cat` does. The result is channels-last if all of them are."""
    dtype, first = build.promoted(*arrays), arrays[0].shape
    if not first:
        raise build.error("the arrays need at least one axis")
    axis = whole(build, "dim", dim, -len(first), len(first) - 1) % len(first)
    outer, inner = first[:axis], first[axis + 1 :]
    for array in arrays:
        if len(array.shape) != len(first) or not build.agrees(
            array.shape[:axis] + array.shape[axis + 1 :], outer + inner
        ):
            raise build.error(f"{array.name} must have the shape of arrays[0] on every axis but dim={dim}")
    shape = whole_shape = (*outer, sum(array.shape[axis] for array in arrays), *inner)
    if len(first) > 5:
        arrays = [array._replace(channels_last=False) for array in arrays]
        around = math.prod(outer), math.prod(inner)
        parts = [build.read(array, dtype, (around[0], array.shape[axis], around[1])) for array in arrays]
        whole_shape, axis = (around[0], shape[axis], around[1]), 1
    else:
        parts = [build.read(array, dtype) for array in arrays]
    telling = [array for array in arrays if len(first) > 2 and math.prod(array.shape) and array.shape[1] > 1]
    result = build.node(Concat(axis), [part for part in parts if math.prod(part.shape)], whole_shape, dtype)
    build.write(result, shape, all(array.channels_last for array in telling or arrays))


def _activate(build: Builder, operator: Elementwise, input: Argument, inplace: Any = False) -> None:
    build.promoted(input)
    build.destination = input.name if flag(build, "inplace", inplace) else None
    x = build.read(input, shape=(math.prod(input.shape),))
    build.write(build.node(operator, [x], x.shape), input.shape, input.channels_last)


def _norm_dtype(build: Builder, input: Argument, *parameters: Argument | None) -> str:
    """An int32 input stays int32, whatever its parameters are."""
    if len(input.shape) < 2:
        raise build.error("the input must be (N, C, ...)")
    for parameter in filter(None, parameters):
        build.promoted(parameter)
        build.expect(parameter, input.shape[1:2], "with one value for each channel")
    return "int32" if input.dtype == "int32" else build.promoted(input, *parameters)


def _affine(build: Builder, input: Argument, weight: Argument | None, bias: Argument | None) -> list[Tensor]:
    pairs = ((weight, 1), (bias, 0))
    return [
        build.read(array) if array else Tensor.constant([fill] * input.shape[1], input.dtype) for array, fill in pairs
    ]
