"""Gives each layer a subclass of its own class, whose `forward` runs on voxc. Nothing else about it changes."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from voxc_runtime import ArgumentError

from ..frontend.pytorch import private
from ._layers import LAYERS, NORMS, Result, casts_to_bfloat16, is_dense
from ._layout import looks_channels_last, shown
from ._notices import as_one_model, left_to_pytorch

Model = TypeVar("Model", bound=nn.Module)

# These work in any layout, and give the one that they are given.
_ELEMENTWISE = frozenset(
    (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus)
    + (nn.Sigmoid, nn.Tanh, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, nn.Identity)
)

_classes: dict[type[nn.Module], type[nn.Module]] = {}


def accelerate(model: Model) -> Model:
    """Run a model's convolutions, pooling and normalisation on voxc's kernels, forward and backward.

    The model is changed in place, and returned. It keeps its parameters, buffers and hooks. Each new shape is compiled
    at its first use, and whatever voxc does not take stays with PyTorch: a convolution, with one warning.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"accelerate takes a torch.nn.Module, not a {type(model).__name__}; give it the model")
    as_one_model(model.modules())
    for layer in model.modules():
        if not is_parametrized(layer) and vars(layer).keys().isdisjoint(private.LAYER_METHODS):
            layer.__class__ = _accelerated(type(layer))
        if isinstance(layer, private.ConvNd) and not isinstance(layer, _Layer):
            left_to_pytorch(layer, "its layer has a forward of its own, or a parametrization")
    return model


class _Accelerated(nn.Module):
    _voxc_original: ClassVar[type[nn.Module]]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle cannot find the class by its name."""
        return _blank, (self._voxc_original,), self.__getstate__()  # type: ignore[no-untyped-call]

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets PyTorch's own layer."""
        plain = object.__new__(self._voxc_original)
        vars(plain).update(vars(self))
        return plain


class _Layer(_Accelerated):
    _voxc_compute: ClassVar[Callable[..., Result]]

    def forward(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ordinary(input) and (result := _attempt(self, input, None, *args, **kwargs)):
            return shown(*result)
        output = self._voxc_original.forward(self, input, *args, **kwargs)
        if isinstance(self, private.ConvNd) and isinstance(input, Tensor) and not (input.is_meta or _is_recording()):
            left_to_pytorch(None if torch.compiler.is_compiling() else self, _why_not(self, input))
        return output


class _Sequence(_Accelerated):
    """Between layers whose results no other code can see, tensors stay in the layout that suits voxc.

    There a norm also takes on the ReLU after it.
    """

    def forward(self, input: Any) -> Any:
        if torch.compiler.is_compiling() or not _is_ordinary(input) or private.has_any_global_hook():
            return self._voxc_original.forward(self, input)
        layers = list(_flattened(self))
        looks_last: bool | None = None  # in PyTorch, of a result that is not yet in that layout
        while layers:
            layer = layers.pop(0)
            is_ours = _is_unseen_layer(layer) and _is_ordinary(input)
            fused = _as_slope(layers[0]) if layers and isinstance(layer, tuple(NORMS)) else {}
            if result := is_ours and _attempt(layer, input, looks_last, **fused):
                input, looks_last = result
                del layers[: bool(fused)]
                continue
            # A last activation gets the final layout, or it would keep a second copy for its gradient.
            is_inner = _is_elementwise(layer) and _reaches_unseen_layer(layers)
            if looks_last is not None and not is_inner:
                input, looks_last = shown(input, looks_last), None
            input = layer(input)
        return input if looks_last is None else shown(input, looks_last)


def _accelerated(original: type[nn.Module]) -> type[nn.Module]:
    if original not in _classes:
        _classes[original] = _new_class(original)
    return _classes[original]


def _new_class(original: type[nn.Module]) -> type[nn.Module]:
    base = next((base for base in (*LAYERS, nn.Sequential) if issubclass(original, base)), None)
    if base is None or any(
        getattr(original, name, None) is not getattr(base, name, None) for name in private.LAYER_METHODS
    ):
        return original
    # With the same name and module, it prints as before and is still a leaf to torch.fx.
    members: dict[str, Any] = {"__module__": original.__module__, "_voxc_original": original}
    if base is nn.Sequential:
        return type(original.__name__, (_Sequence, original), members)
    if final := getattr(original, "cls_to_become", None):  # a lazy layer changes its class at its first call
        members["cls_to_become"] = _accelerated(final)
    return type(original.__name__, (_Layer, original), members | {"_voxc_compute": staticmethod(LAYERS[base])})


def _blank(original: type[nn.Module]) -> nn.Module:
    """Pickled models name this function."""
    return object.__new__(_accelerated(original))


def _is_ordinary(x: object) -> bool:
    """Whether a layer is asked for no more than its result and its gradients, of a tensor that voxc takes."""
    return _keeps_meanings(x) and is_dense(x) and not (_casts_to_float16() or _is_recording() or _is_transformed())


def _casts_to_float16() -> bool:
    return torch.is_autocast_enabled("cpu") and not casts_to_bfloat16()


def _keeps_meanings(x: Any) -> bool:
    """Whether it is a tensor, and PyTorch's functions compute on it what they do on any other."""
    kind: Any = type(x)
    if kind in (Tensor, nn.Parameter):
        return True
    if not isinstance(x, Tensor) or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    owner = next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
    return owner in (Tensor, nn.Parameter, getattr(sys.modules.get("monai.data"), "MetaTensor", None))


def _is_recording() -> bool:
    return torch.jit.is_tracing() or torch.compiler.is_exporting()  # type: ignore[attr-defined, no-untyped-call]


def _is_transformed() -> bool:
    return private.are_functorch_transforms_active() or private.is_in_forward_mode()


def _why_not(layer: Any, x: Tensor) -> str:
    if not _keeps_meanings(x):
        return f"{type(x).__name__} has its own version of PyTorch's functions; give it a plain tensor"
    if _casts_to_float16():
        return "autocast is to float16; give it dtype=torch.bfloat16"
    if _is_transformed():
        return "torch.func or forward-mode differentiation is on"
    if layer.padding_mode != "zeros":
        return "its padding_mode is not 'zeros'; pad in a layer before it"
    return "its input is not a batch in float32 or float64 on the CPU, or its weights are not plain tensors"


def _attempt(layer: Any, x: Tensor, looks_last: bool | None, *args: Any, **kwargs: Any) -> Result:
    if private.has_parametrizations(layer):  # reading such a weight twice may change it, as with a spectral norm
        return None
    if type(x) not in (Tensor, nn.Parameter):  # the subclass wraps the result, as it does that of any function

        def on_plain(x: Tensor) -> Result:
            return _attempt(layer, x.as_subclass(Tensor), looks_last, *args, **kwargs)

        wraps = torch.overrides.has_torch_function_unary(x)
        result: Result = torch.overrides.handle_torch_function(on_plain, (x,), x) if wraps else on_plain(x)
        return result
    looks_last = looks_channels_last(x) if looks_last is None else looks_last
    try:
        result = layer._voxc_compute(layer, x, looks_last, *args, **kwargs)
    except ArgumentError:
        result = None  # PyTorch either takes these arguments, or raises the error that its users expect
    return result


def _is_unseen(layer: nn.Module) -> bool:
    """Whether calling the layer runs its class's `forward` and nothing else."""
    return not private.is_hooked_or_compiled(layer) and "forward" not in vars(layer)


def _is_unseen_layer(layer: nn.Module) -> bool:
    return type(layer).forward is _Layer.forward and _is_unseen(layer)


def _is_elementwise(layer: nn.Module) -> bool:
    return type(layer) in _ELEMENTWISE and _is_unseen(layer)


def _as_slope(layer: nn.Module) -> dict[str, float]:
    """The argument by which a norm does this layer's work, if it can."""
    if type(layer) is nn.ReLU and _is_unseen(layer):
        return {"slope": 0.0}
    slope = layer.negative_slope if type(layer) is nn.LeakyReLU and _is_unseen(layer) else None
    return {"slope": float(slope)} if isinstance(slope, int | float) and 0 < slope <= 1 else {}


def _reaches_unseen_layer(layers: list[nn.Module]) -> bool:
    return next((_is_unseen_layer(layer) for layer in layers if not _is_elementwise(layer)), False)


def _flattened(sequence: Any) -> Iterator[nn.Module]:
    for layer in sequence:
        if type(layer).forward is _Sequence.forward and _is_unseen(layer):
            yield from _flattened(layer)
        else:
            yield layer
