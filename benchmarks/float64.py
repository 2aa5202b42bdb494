"""References in float64, from PyTorch."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from voxc_runtime._arrays import Array

_COLUMN_BYTES = 1 << 27


def reference(network: nn.Module, x: Tensor) -> Array:
    with torch.inference_mode(), InSlabs():
        y: Tensor = copy.deepcopy(network).double()(x.double())
    return y.numpy()


class InSlabs(TorchFunctionMode):
    """PyTorch's float64 convolution materialises vol2col: 12 GB for one layer of the U-Net, unless it is split."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_conv3d if func is torch.conv3d else func)(*args, **(kwargs or {}))


def _conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    x = nn.functional.pad(x, (0, 0, 0, 0, padding[0], padding[0]))
    reach = (weight.shape[2] - 1) * dilation[0] + 1
    step = stride[0] * max(1, _COLUMN_BYTES // (x[:, :, 0].nbytes * math.prod(weight.shape[2:])))
    slabs = (x[:, :, start : start + step - stride[0] + reach] for start in range(0, x.shape[2] - reach + 1, step))
    depth, result = (x.shape[2] - reach) // stride[0] + 1, None
    for number, slab in enumerate(slabs):
        part = torch.conv3d(slab, weight, bias, stride, (0, *padding[1:]), dilation, groups)
        # Parts kept for a concatenation would pin the freed columns between them, in a heap that is never trimmed.
        result = part.new_empty(*part.shape[:2], depth, *part.shape[3:]) if result is None else result
        result.narrow(2, number * step // stride[0], part.shape[2]).copy_(part)
    assert result is not None
    return result
