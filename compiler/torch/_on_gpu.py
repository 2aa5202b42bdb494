"""Whether a graph is one of CUDA tensors. `torch.compile` has noted each value's device, so this needs no GPU."""

import torch
from torch import Tensor, fx

from ..frontend.pytorch import private
from ..ops import _cuda_tensors
from ._halves import examples_of, nodes_of, why_not_widened


def gpu_of_graph(graph: fx.GraphModule) -> torch.device | None:
    devices = (tensor.device for node in nodes_of(graph) for tensor in examples_of(node))
    return next((device for device in devices if _cuda_tensors.gpu_of(device) is not None), None)


def why_not_on_gpu(graph: fx.GraphModule, device: torch.device) -> str | None:
    for node in nodes_of(graph):
        if any(each.device != device and not _is_number(node, each) for each in examples_of(node)):
            return f"only some of its tensors are on {device}; move the others outside the compiled function"
    return why_not_widened(graph)


def _is_number(node: fx.Node, tensor: Tensor) -> bool:
    """A number may be a tensor on the CPU, unless the caller gives or gets it as a tensor."""
    if node.op == "placeholder":
        return private.is_number_as_tensor(node)
    return not tensor.dim() and all(user.op != "output" for user in node.users)
