"""A layer's input and weight gradients through `voxc.ops`, with the weights passed on every call."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import voxc
from voxc.frontend.definitions.arrays import describe
from voxc.ir.operators import Convolution, TransposedConvolution
from voxc.ops._dispatch import module_for
from voxc_runtime._arrays import Array
from voxc_runtime._measuring.accuracy import OPERATOR_LIMIT

from .layer_file import Layer
from .limit import layer_facts
from .measure import PYTORCH, VOXC, Result, Settings, Side, check, time_in_turns
from .sides import LAYOUTS

GRADIENTS = ("input", "weight")


def benchmark_gradients(layer: Layer, settings: Settings) -> Iterator[Result]:
    operator = layer.operator
    torch.manual_seed(0)
    x, weight, dy = map(torch.randn, (operator.input_shape, operator.weight_shape, operator.output_shape))
    for gradient, reference in zip(GRADIENTS, float64_gradients(operator, x, weight, dy)):
        sides = []
        for variant, layout in LAYOUTS.items():
            tensors = [tensor.to(memory_format=layout) for tensor in (x, weight, dy)]
            sides.append(Side(PYTORCH, variant, partial(_pytorch, operator, gradient, *tensors)))
            arrays = (tensors[0].numpy(), weight.numpy(), tensors[2].numpy())
            sides.append(_voxc_side(operator, gradient, variant, settings, *arrays))
        name = f"{layer.name} {gradient}"
        timings = time_in_turns(sides, check(name, sides, [reference], OPERATOR_LIMIT), settings.rounds)
        yield Result(
            name, f"{layer.group} {gradient}", "float64", timings, layer_facts(layer, sides, timings), layer.shape
        )


def float64_gradients(operator: Convolution, x: Tensor, weight: Tensor, dy: Tensor) -> list[Array]:
    """One tap at a time, since PyTorch's own in float64 would materialise vol2col: 3.6 GB for the largest layer."""
    transposed = isinstance(operator, TransposedConvolution)
    # A transposed convolution is the adjoint of one that reads `dy` and writes `x`.
    source, result = (
        torch.unflatten(tensor.double(), 1, (operator.groups, -1)) for tensor in ((dy, x) if transposed else (x, dy))
    )
    weights = torch.unflatten(weight.double(), 0, (operator.groups, -1))
    source = torch.nn.functional.pad(source, [size for size in operator.before[::-1] for _ in range(2)])
    dx, dw = torch.zeros_like(result if transposed else source), torch.zeros_like(weights)
    for tap in itertools.product(*map(range, operator.kernel)):
        axes = zip(tap, operator.dilation, operator.stride, result.shape[3:])
        read: Any = (..., *(slice(at * gap, at * gap + (size - 1) * step + 1, step) for at, gap, step, size in axes))
        at_tap: Any = (..., *tap)
        dw[at_tap] = torch.einsum("ngfdhw,ngcdhw->gfc", result, source[read])
        if transposed:
            dx += torch.einsum("gfc,ngcdhw->ngfdhw", weights[at_tap], source[read])
        else:
            dx[read] += torch.einsum("gfc,ngfdhw->ngcdhw", weights[at_tap], result)
    if not transposed:
        for axis, (before, size) in enumerate(zip(operator.before, operator.volume), 3):
            dx = dx.narrow(axis, before, size)
    return [dx.flatten(1, 2).numpy(), dw.flatten(0, 1).numpy()]


def _pytorch(operator: Convolution, gradient: str, x: Tensor, weight: Tensor, dy: Tensor) -> list[Array]:
    """The call that autograd makes."""
    geometry = (operator.stride, operator.before, operator.dilation, isinstance(operator, TransposedConvolution))
    wanted = [gradient == "input", gradient == "weight", False]
    results = torch.ops.aten.convolution_backward(dy, x, weight, None, *geometry, (0, 0, 0), operator.groups, wanted)
    return [results[GRADIENTS.index(gradient)].numpy()]


def _voxc_side(
    operator: Convolution, gradient: str, variant: str, settings: Settings, x: Array, weight: Array, dy: Array
) -> Side:
    name = f"conv{'_transpose' * isinstance(operator, TransposedConvolution)}3d_{gradient}"
    arguments: tuple[Any, ...] = (x.shape, weight, dy) if gradient == "input" else (x, weight.shape, dy)
    keywords = {"stride": operator.stride, "padding": operator.before, "dilation": operator.dilation}
    call = partial(
        getattr(voxc.ops, name), *arguments, **keywords, groups=operator.groups, algorithm=settings.algorithm
    )
    # An eager call takes no thread count, so it is set on the module that the call will find.
    specs = (each if type(each) is tuple else describe(each.shape, each.strides, each.dtype, 3) for each in arguments)
    module = module_for(name, *specs, **call.keywords)
    module.threads = settings.threads
    return Side(VOXC, variant, lambda: [call()], module)
