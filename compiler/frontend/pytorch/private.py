"""Every name of PyTorch's that voxc uses and that is private or experimental, so that any release may move it.

Each is looked up when it is first used. A release that lacks one loses only what needs it, with a message.
"""

import contextlib
import pkgutil
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn

from voxc_runtime import VoxcError

TRIED = ">=2.11,<2.15"  # as in pyproject.toml

_SHAPES = "torch.fx.experimental.symbolic_shapes"
NAMES = {
    "BatchNorm": "torch.nn.modules.batchnorm:_BatchNorm",
    "CompileContext": "torch._guards:CompileContext",
    "ConvNd": "torch.nn.modules.conv:_ConvNd",
    "DisableTorchFunction": "torch._C:DisableTorchFunction",
    "DisableTorchFunctionSubclass": "torch._C:DisableTorchFunctionSubclass",
    "InstanceNorm": "torch.nn.modules.instancenorm:_InstanceNorm",
    "OpOverload": "torch._ops:OpOverload",
    "TracingContext": "torch._guards:TracingContext",
    "are_functorch_transforms_active": "torch._C:_are_functorch_transforms_active",
    "decomposition_table": "torch._decomp:decomposition_table",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "disable_proxy_modes_tracing": "torch.fx.experimental.proxy_tensor:disable_proxy_modes_tracing",
    "dispatch_has_kernel": "torch._C:_dispatch_has_kernel",
    "enter_autocast": "torch.amp.autocast_mode:_enter_autocast",
    "exit_autocast": "torch.amp.autocast_mode:_exit_autocast",
    "extension_file": "torch._C:__file__",
    "fake_results": "torch._subclasses.fake_impls:run_and_return_new_tensor_of_input_device",
    "free_unbacked_symbols": f"{_SHAPES}:free_unbacked_symbols",
    "has_any_global_hook": "torch.nn.modules.module:_has_any_global_hook",
    "has_storage": "torch._C:_has_storage",
    "is_contiguous_or_false": "torch._prims_common:is_contiguous_for_memory_format_or_false",
    "is_dense_or_false": "torch._prims_common:is_non_overlapping_and_dense_or_false",
    "neg_view": "torch:_neg_view",
    "pytree": "torch.utils._pytree",
    "select_conv_backend": "torch._C:_select_conv_backend",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "shape_settings": "torch.fx.experimental._config",
    "statically_known_true": f"{_SHAPES}:statically_known_true",
    "suggest_memory_format": "torch._prims_common:suggest_memory_format",
    "sym_sqrt": "torch:_sym_sqrt",
}
# A layer that has its own version of one of these may compute anything.
LAYER_METHODS = ("forward", "__call__", "__iter__", "_call_impl", "_conv_forward", "_apply_instance_norm")


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    try:
        return globals().setdefault(name, pkgutil.resolve_name(NAMES[name]))
    except (ImportError, AttributeError):
        raise VoxcError(
            f"PyTorch {torch.__version__} lacks {NAMES[name].replace(':', '.')}, which voxc needs for this; "
            f"install a release that voxc was tried on, with pip install 'torch{TRIED}'"
        ) from None


# Operators and tensors


def schema(operator: Any) -> Any:
    return operator._schema


def version(tensor: Tensor) -> int:
    """A count that each change in place raises."""
    return tensor._version


def is_zero_tensor(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def storage_key(tensor: Tensor) -> int:
    """A number that tensors share where they share memory, also those that have no data."""
    return int(tensor.untyped_storage()._cdata)


def is_in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


# Traces


def formula(size: Any) -> Any:
    """A symbolic size as an expression of SymPy's."""
    return size.node.expr


def environment(size: Any) -> Any:
    """The `ShapeEnv` of a symbolic size, which has what its trace has assumed."""
    return size.node.shape_env


def frame_of(guard: Any) -> Any:
    return guard.sloc.framework_loc


def with_fake_results(function: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """`function` takes the place of `fake_results`."""
    return mock.patch(NAMES["fake_results"].replace(":", "."), function)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Inside a trace, operators then run on real tensors and leave no node."""
    with __getattr__("disable_current_modes")(), __getattr__("DisableTorchFunction")():
        yield


def body_of(function: Any) -> Callable[..., Any]:
    """A function of `torch.nn.functional` that runs its code, and does not hand itself over to an active mode."""
    asking = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = function.__globals__ | dict.fromkeys(asking, lambda *_: False)
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


def is_number_as_tensor(argument: fx.Node) -> bool:
    """Whether it is a float that has varied, which `torch.compile` passes as a tensor."""
    return getattr(argument.meta.get("grapharg"), "pass_arg_as_tensor", False)


def is_static_input(argument: fx.Node) -> bool:
    """Whether `torch.compile` takes it for a parameter or a buffer."""
    return bool(argument.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


# Modules


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def scripted_forward(script: Any) -> Any:
    """The compiled method of a TorchScript module, or None."""
    return script._c._get_method("forward") if script._c._has_method("forward") else None


def forward_hooks(layer: nn.Module) -> tuple[list[Any], list[Any]]:
    """Those that run before `forward`, and those that run after it."""
    return list(layer._forward_pre_hooks.values()), list(layer._forward_hooks.values())


def is_hooked_or_compiled(layer: nn.Module) -> bool:
    hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return bool(hooks) or layer._compiled_call_impl is not None


def has_parametrizations(layer: nn.Module) -> bool:
    return "parametrizations" in layer._modules


def output_padding(layer: Any, x: Tensor, output_size: list[int]) -> Any:
    """What a transposed convolution adds to its result for this `output_size`."""
    rank = len(layer.stride)
    return layer._output_padding(x, output_size, layer.stride, layer.padding, layer.kernel_size, rank, layer.dilation)


def check_norm_input(layer: Any, x: Tensor) -> None:
    layer._check_input_dim(x)


def unbatched_rank(instance_norm: Any) -> int:
    return int(instance_norm._get_no_batch_dim())
