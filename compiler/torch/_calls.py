"""Runs modules on PyTorch's tensors, where they lie, and on PyTorch's threads."""

import copy
import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxc_runtime import ArgumentError, Module
from voxc_runtime._toolchain import OpenMP, c_library

from ..frontend.pytorch import private
from ..ir import graph as ir
from ..ir.view import CHANNELS, View, order_along
from ..ops._any_size import RULER, has_varied, module_at
from ..ops._dispatch import ArraySpec, module_for

# Distinct shapes whose code stays loaded, for each kind of call. Others come back from the cache on disk.
KEPT = 1024
# Below this many elements, PyTorch's own copy takes too little time to be worth compiling one.
_LARGE = 1 << 16


class Weights(NamedTuple):
    """A tensor that kernels take planar, whatever the layout of the others."""

    tensor: Tensor


class Call:
    """A module that takes and gives tensors."""

    def __init__(self, module: Module) -> None:
        self._describe(module._load(), module._manifest)

    def _describe(self, native: Any, manifest: Any) -> None:
        self._native, self._is_open = native, "sizes" in manifest
        self._inputs, self._outputs = (
            [(tuple(port["shape"]), tuple(port["strides"]), getattr(torch, port["dtype"])) for port in ports]
            for ports in (manifest["inputs"], manifest["outputs"])
        )
        count = sum(not port["name"].startswith(RULER) for port in manifest["inputs"])
        self._inputs, self._rulers = self._inputs[:count], [_allocate(*port) for port in self._inputs[count:]]

    def takes(self, tensors: Sequence[Tensor]) -> bool:
        shapes = tuple(tensor.shape for tensor in tensors)
        return bool(self._native.takes(shapes) if self._is_open else shapes == tuple(port[0] for port in self._inputs))

    def at(self, tensors: Sequence[Tensor]) -> "Call":
        """A module with open sizes is called through this."""
        if not self._is_open:
            return self
        sized, native = copy.copy(self), self._native.at(tuple(tensor.shape for tensor in tensors))
        sized._describe(native, native._manifest)
        return sized

    def __call__(self, *tensors: Tensor, first_output: Tensor | None = None) -> list[Tensor]:
        """`first_output` must be exactly as the module's port describes it."""
        inputs = [_as_port(tensor, *port) for tensor, port in zip(tensors, self._inputs, strict=True)]
        outputs = [] if first_output is None else [first_output]
        outputs += [_allocate(*port) for port in self._outputs[len(outputs) :]]
        addresses = [tensor.data_ptr() for tensor in inputs + self._rulers + outputs]
        self._native.run_at(addresses, torch.get_num_threads(), _openmp())
        return outputs


def run(name: str, *arguments: object, channels_last: bool, **keywords: object) -> list[Tensor]:
    """An operator of `voxc.ops`. All its tensors but a `Weights` are brought into the layout, as its results are."""
    tensors, described = [], []
    for argument in arguments:
        if isinstance(argument, Tensor | Weights):
            is_last = channels_last and isinstance(argument, Tensor)
            tensor = in_layout(argument, is_last) if isinstance(argument, Tensor) else argument.tensor
            tensors.append(tensor)
            argument = ArraySpec(tuple(tensor.shape), dtype_name(tensor.dtype), is_last)
        described.append(tuple(argument) if isinstance(argument, list | torch.Size) else argument)
    return _operator(name, *described, **keywords)(*tensors)


def resolved(tensor: Tensor) -> Tensor:
    """With its values in its memory, which a lazy flag may have left negated, or unallocated."""
    is_lazy = tensor.is_neg() or tensor.is_conj() or private.is_zero_tensor(tensor)
    return torch.empty_like(tensor).copy_(tensor.detach()) if is_lazy else tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def view_of(shape: Sequence[int], dtype: torch.dtype, channels_last: bool) -> View:
    return (View.channels_last if channels_last else View.planar)(shape, dtype_name(dtype))


def is_channels_last(tensor: Tensor) -> bool:
    """Also of a slice, such as the gradient of one part of a concatenation. It is false where both layouts are one."""
    return tensor.shape[1] > 1 and tensor.stride(1) == 1 and not tensor.is_contiguous()


def empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    return like.new_empty_strided(shape, view_of(shape, like.dtype, channels_last).strides)


def in_layout(tensor: Tensor, channels_last: bool) -> Tensor:
    """Dense, and with exactly the strides that `empty` gives."""
    tensor, wanted = resolved(tensor), view_of(tensor.shape, tensor.dtype, channels_last)
    if tensor.stride() == wanted.strides:
        return tensor
    given = View(wanted.shape, tensor.stride(), wanted.dtype)
    if given.same_order(wanted):
        return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), wanted.shape, wanted.strides)
    transposes = is_channels_last(tensor) != channels_last and 1 < tensor.shape[1] < tensor[0].numel()
    if transposes and tensor.dim() <= 5:
        if tensor.numel() >= _LARGE:
            return _transposition(wanted.shape, wanted.dtype, channels_last)(tensor)[0]
        _expect_larger(wanted.shape, wanted.dtype, channels_last)
    return empty(tensor, wanted.shape, channels_last).copy_(tensor)


@functools.lru_cache(KEPT)
def _transposition(shape: tuple[int, ...], dtype: str, to_channels_last: bool) -> Call:
    def graph(sizes: tuple[int, ...]) -> ir.Graph:
        x = ir.Tensor((sizes[0], shape[1], *sizes[1:]), dtype)
        return ir.Graph({"x": x}, {"y": x}, [], {"y" if to_channels_last else "x": order_along(CHANNELS, len(shape))})

    return Call(module_at(*_as_transposition(shape, dtype, to_channels_last), graph))


@functools.lru_cache(KEPT)
def _expect_larger(shape: tuple[int, ...], dtype: str, to_channels_last: bool) -> None:
    """Where sizes vary, it compiles now with all else, and not in the middle of training at the first large one."""
    if 0 not in shape and has_varied(*_as_transposition(shape, dtype, to_channels_last)):
        _transposition((*shape[:-1], shape[-1] * -(-_LARGE // math.prod(shape))), dtype, to_channels_last)


def _as_transposition(shape: tuple[int, ...], dtype: str, to_channels_last: bool) -> tuple[Any, tuple[int, ...]]:
    return ("transposition", len(shape), shape[1], dtype, to_channels_last), (shape[0], *shape[2:])


@functools.lru_cache(KEPT)
def _operator(name: str, *arguments: object, **keywords: object) -> Call:
    return Call(module_for(name, *arguments, **keywords))


def _allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _as_port(tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The last check before native code."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
        raise ArgumentError(
            f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} on {tensor.device} was given "
            f"where the other arguments call for {dtype} of shape {shape} on the CPU"
        )
    tensor = resolved(tensor)
    if tensor.stride() == strides or View(shape, strides, "").same_order(View(shape, tensor.stride(), "")):
        return tensor
    return _allocate(shape, strides, dtype).copy_(tensor)


@functools.cache
def _openmp() -> OpenMP | None:
    """The runtime that PyTorch's calls reach: a preloaded one comes before the one that it was linked with."""
    if "parallel backend: OpenMP" not in torch.__config__.parallel_info():
        return None
    for library in (c_library(), ctypes.CDLL(private.extension_file)):
        if hasattr(library, "GOMP_parallel"):
            functions = (library.GOMP_parallel, library.omp_get_thread_num)
            return OpenMP(*(ctypes.cast(function, ctypes.c_void_p) for function in functions))
    return None
