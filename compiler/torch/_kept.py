"""The backend's modules, found again by the content of their weights.

An ensemble loads each of its models into the same parameters, and comes back to each for the next scan.
"""

import ctypes
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor

from voxc_runtime import Module
from voxc_runtime._toolchain import c_library

from ._calls import Call, resolved

_MOST_FOR_A_GRAPH = 16  # sets of weights, for each fixed shape of the inputs and for the open ones
_MOST_BYTES = psutil.virtual_memory().total // 4

_memcmp = c_library()["memcmp"]
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


@dataclass(frozen=True, eq=False)
class _Kept:
    graph: Hashable
    weights: Sequence[Tensor]  # a copy
    call: Call
    size: int


_kept: list[_Kept] = []  # the last one used comes first
_listing, _compiling = threading.Lock(), threading.Lock()


def call_for(graph: Hashable, weights: Sequence[Tensor], compile_: Callable[[Sequence[Tensor]], Module]) -> Call:
    """`graph` stands for all else that the module depends on, including the shapes and dtypes of the weights."""
    if call := _found(graph, weights):
        return call
    with _compiling:
        if call := _found(graph, weights):  # another thread's
            return call
        _make_room(graph, next((each.size for each in _kept if each.graph == graph), 0))
        copies = [resolved(tensor).detach().clone() for tensor in weights]
        module = compile_(copies)
        manifest = module._manifest
        size = sum(each.nbytes for each in copies) + manifest["packed_bytes"]
        size += manifest["files"][manifest["weights"]]["bytes"]
        _make_room(graph, size)
        kept = _Kept(graph, copies, Call(module), size)
        with _listing:
            _kept.insert(0, kept)
        return kept.call


def _found(graph: Hashable, weights: Sequence[Tensor]) -> Call | None:
    """By content: a change through `.data`, or through NumPy, leaves no other trace."""
    with _listing:
        candidates = [each for each in _kept if each.graph == graph]
    for kept in candidates:
        if all(map(_same_bits, weights, kept.weights)):
            with _listing:
                _kept.sort(key=lambda each: each is not kept)  # noqa: B023
            return kept.call
    return None


def _make_room(graph: Hashable, size: int) -> None:
    with _listing:
        for surplus in [each for each in _kept if each.graph == graph][_MOST_FOR_A_GRAPH - 1 :]:
            _kept.remove(surplus)
        while _kept and size + sum(each.size for each in _kept) > _MOST_BYTES:
            _kept.pop()


def _same_bits(tensor: Tensor, copy: Tensor) -> bool:
    tensor = resolved(tensor)
    if tensor.stride() != copy.stride():
        tensor = torch.empty_like(copy).copy_(tensor.detach())
    return not _memcmp(tensor.data_ptr(), copy.data_ptr(), copy.nbytes)
