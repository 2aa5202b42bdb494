"""Eager calls: an operator is compiled on first use, and found again by its arguments."""

import functools
import importlib
import numbers
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

import numpy as np

from voxc_runtime import ArgumentError, Module

from ..frontend.definitions.arrays import Array, ArraySpec, as_array, describe, describe_tensor
from ..frontend.definitions.builder import Builder
from ..frontend.definitions.registry import ARRAYS, OPERATORS, Operator, find_operator
from ..ir.graph import Graph
from ..ir.operators import Shape
from ..ir.precision import HALVES
from ._any_size import module_at
from ._modules import Settings
from ._open_axes import built, with_sizes

__all__ = ["ArraySpec", "define", "module_for", "output_shape"]

Parameters = ParamSpec("Parameters")

_MOST_MODULES = 1024  # the layers of a large network, with their gradients, for a few shapes


@dataclass(frozen=True)
class _Prepared:
    module: Module
    input_names: list[str]
    rulers: list[Array]
    destination: str | None
    index_limit: int | None


@functools.lru_cache(maxsize=_MOST_MODULES)
def _slot(key: Hashable) -> list[_Prepared]:
    """Empty until a call has compiled. Two threads may both do so, and the cache on disk spares one the work."""
    return []


def _frozen(value: Any) -> Any:
    """Equal only for values that mean the same, which True, 1 and 1.0 do not."""
    kind = type(value)
    if kind is int or kind is ArraySpec or kind is str or value is None:
        return value
    if isinstance(value, tuple | list):
        return (tuple, *map(_frozen, value))
    if isinstance(value, np.ndarray):
        return (kind, _frozen(value.tolist()))
    return (kind, repr(value))


def _key(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    return (operator.name, len(args), *kwargs, *map(_frozen, args), *map(_frozen, kwargs.values()))


def _prepare(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Prepared:
    slot = _slot(_key(operator, args, kwargs))
    if not slot:
        slot.append(_prepared(operator, args, kwargs))
    return slot[0]


def _prepared(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Prepared:
    build = operator.apply(args, kwargs)  # it checks the arguments, at every new size
    sizes: list[int] = []

    def taken(size: int) -> str:
        sizes.append(size)
        return "any"

    kind = _key(operator, *with_sizes(operator, args, kwargs, taken))

    def graph(own: Shape) -> Graph:
        return built(operator, args, kwargs, own).graph()

    settings = Settings(kwargs.get("algorithm", "auto"), kwargs.get("_gpu"), kwargs.get("_precision", "float32"))
    module = module_at(kind, tuple(sizes), graph, settings)
    rulers = [np.zeros(each.shape, each.dtype) for each in module.inputs[len(build.input_names) :]]
    return _Prepared(module, build.input_names, rulers, build.destination, build.index_limit)


def module_for(name: str, /, *args: Any, **kwargs: Any) -> Module:
    """The cached module of an operator, from an `ArraySpec` for each array. It takes the arrays in order,
    and then any rulers.

    `_channels_last=True` asks a convolution or a pooling for a channels-last result, whatever its input's layout.
    """
    return _prepare(find_operator(name), args, kwargs).module


def output_shape(name: str, /, *shapes: Any, **settings: Any) -> Any:
    """The shape of an operator's result, with nothing compiled. A shape stands for each array.

    Max pooling with `return_indices` gives two shapes.
    """
    build = find_operator(name).apply(shapes, settings)
    results = tuple(build.port_views[output].shape for output in build.outputs)
    return results[0] if len(results) == 1 else results


def _described(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], spec: Callable[[str, Any], ArraySpec]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with `spec(name, array)` for each array, and for a scale."""

    def described(name: str, value: Any) -> Any:
        if name == "arrays":
            is_list = isinstance(value, list | tuple)
            return [spec(f"arrays[{number}]", each) for number, each in enumerate(value)] if is_list else None
        if name in ARRAYS:
            return None if value is None else spec(name, value)
        if name == "scale" and isinstance(value, numbers.Real) and not isinstance(value, bool):
            return spec(name, np.array(float(value)))  # an input of the module, so that a new value compiles nothing
        return value

    specs = [*map(described, operator.positional, args), *args[len(operator.positional) :]]
    return specs, {name: described(name, value) for name, value in kwargs.items()}


def _gpu_among(values: Iterable[Any]) -> Any:
    """The device of the first that is a CUDA tensor, or a list with one, if there is any."""
    if torch := sys.modules.get("torch"):
        for value in values:
            for each in value if isinstance(value, list | tuple) else (value,):
                if isinstance(each, torch.Tensor) and _cuda_tensors().gpu_of(each.device) is not None:
                    return each.device
    return None


@functools.cache
def _cuda_tensors() -> Any:
    return importlib.import_module("._cuda_tensors", __package__)  # it imports PyTorch


def _call_on_gpu(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], device: Any) -> Any:
    torch, cuda = sys.modules["torch"], _cuda_tensors()
    tensors: dict[str, Any] = {}

    def spec(name: str, value: Any) -> ArraySpec:
        if name == "scale":  # a fill, since a copy from the host would wait
            value = torch.full((), float(value), dtype=torch.float64, device=device)
        if not isinstance(value, torch.Tensor) or value.device != device or value.layout != torch.strided:
            raise ArgumentError(
                f"{operator.name}: {name} is not a dense tensor on {device}; give every array on that GPU, or none"
            )
        if value.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"{operator.name}: {name} requires a gradient, and autograd does not follow voxc.ops; call it under "
                "torch.no_grad(), or inside a torch.autograd.Function"
            )
        tensors[name] = value
        return describe_tensor(value, operator.rank)

    specs, keywords = _described(operator, args, kwargs, spec)
    keywords["_gpu"] = cuda.gpu_of(device)
    if precision := cuda.autocast_dtype(device):
        dtypes = {name: describe_tensor(each, 0).dtype for name, each in tensors.items() if name != "scale"}
        keywords |= _under_autocast(operator, dtypes, precision)
    prepared = _prepare(operator, specs, keywords)
    results = cuda.CudaCall(prepared.module, device)(*[tensors[name] for name in prepared.input_names])
    if not prepared.destination:
        return results[0] if len(results) == 1 else tuple(results)
    tensors[prepared.destination].detach().copy_(results[0])  # afterwards, since it may overlap an input
    return tensors[prepared.destination]


def _under_autocast(operator: Operator, dtypes: Mapping[str, str], precision: str) -> dict[str, str]:
    """The precision, and the dtype that PyTorch gives the result. It leaves float64 and integers alone."""
    if not {*dtypes.values()} <= {"float32", *HALVES}:
        return {}
    if re.fullmatch(r"conv(_transpose)?[123]d|linear", operator.name):
        return {"_precision": precision, "_result_dtype": precision}
    if operator.name.endswith("_norm") and "input" in dtypes:
        return {"_result_dtype": "float32" if operator.name == "group_norm" else dtypes["input"]}
    return {"_precision": precision} if operator.name.startswith("conv") else {}


def _call(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if (device := _gpu_among((*args, *kwargs.values()))) is not None:
        return _call_on_gpu(operator, args, kwargs, device)
    arrays: dict[str, Array] = {}

    def spec(name: str, value: Any) -> ArraySpec:
        array = arrays[name] = value if type(value) is np.ndarray else as_array(value, f"{operator.name}: {name}")
        return describe(array.shape, array.strides, array.dtype, operator.rank)

    prepared = _prepare(operator, *_described(operator, args, kwargs, spec))
    if prepared.index_limit is not None:
        _check_indices(operator, arrays["indices"], prepared.index_limit)
    destination = arrays[prepared.destination] if prepared.destination else None
    if destination is not None and not destination.flags.writeable:
        raise ArgumentError(f"{operator.name}: {prepared.destination} is read-only; give a writable array")
    result = prepared.module(*[arrays[name] for name in prepared.input_names], *prepared.rulers)
    if destination is None:
        return result
    np.copyto(destination, result)  # afterwards, since it may overlap an input
    return destination


def _check_indices(operator: Operator, indices: Array, limit: int) -> None:
    unsigned = indices.view(indices.dtype.str.replace("i", "u"))  # one pass then finds the negative ones too
    if indices.size and int(unsigned.max()) >= min(limit, 2 ** (8 * indices.itemsize - 1)):
        place = tuple(map(int, np.argwhere((indices < 0) | (indices >= limit))[0]))
        raise ArgumentError(
            f"{operator.name}: indices{list(place)} is {indices[place]}, out of range for an input_size with {limit} "
            f"voxels in a channel; give the indices {indices.shape} and the input's size from one forward call"
        )


def define(
    name: str, definition: Callable[Concatenate[Builder, Parameters], None], rank: int = 0
) -> Callable[Parameters, Any]:
    """Registers an operator, and gives its public function."""
    operator = OPERATORS[name] = Operator(name, rank, definition)

    def function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        return _call(operator, args, kwargs)

    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = __package__ or __name__, definition.__doc__
    public = [each for each in operator.signature.parameters.values() if not each.name.startswith("_")]
    bare = [each.replace(annotation=each.empty) for each in public]
    function.__signature__ = operator.signature.replace(parameters=bare)  # type: ignore[attr-defined]
    return function
