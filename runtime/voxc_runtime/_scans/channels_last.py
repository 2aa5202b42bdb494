"""Shows a network that takes (N, D, H, W, C), as from Keras, as one that has its channels first."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from .._arrays import Array, Port
from .._executable import Executable
from .._module import Module

_T = TypeVar("_T")
_MOST_CHANNELS, _LEAST_SIZE = 4, 8  # where the shapes would fit either order


def is_channels_last(source: Sequence[object], results: Sequence[Sequence[object]]) -> bool:
    """By the shapes of the input and of the floating-point outputs, in which an open size is its name."""
    if len(source) not in (4, 5) or not isinstance(channels := source[-1], int):
        return False
    if not any(tuple(result[:-1]) == tuple(source[:-1]) for result in results):
        return False
    if not any(tuple(result[2:]) == tuple(source[2:]) for result in results):
        return True
    return channels <= _MOST_CHANNELS and all(not isinstance(size, int) or size >= _LEAST_SIZE for size in source[1:-1])


def channels_first(module: Module) -> Module:
    """The module itself, unless its channels are last."""
    results = [port.open_shape for port in module._outputs if port.dtype.kind not in "biu"]
    is_last = len(module._inputs) == 1 and is_channels_last(module._inputs[0].open_shape, results)
    return ChannelsFirst(module) if is_last and not isinstance(module, ChannelsFirst) else module


def with_channels_first(values: Sequence[_T]) -> tuple[_T, ...]:
    return (*values[:1], *values[1:][-1:], *values[1:-1])


def with_channels_last(values: Sequence[_T]) -> tuple[_T, ...]:
    return (values[0], *values[2:], values[1])


class ChannelsFirst(Module):
    """Its ports are views of the other module's, so no array is copied for it."""

    def __init__(self, module: Module) -> None:
        vars(self).update(vars(module))
        self.last = module
        self._inputs, self._outputs = (list(map(_moved, ports)) for ports in (module._inputs, module._outputs))
        self._several_folds = list(map(ChannelsFirst, module._several_folds))

    def _at(self, shapes: Sequence[Sequence[int]]) -> Module:
        return ChannelsFirst(self.last._at(list(map(with_channels_last, shapes))))

    def _execute(
        self, arrays: Sequence[Array], out: Mapping[str, Array], stamps: Array | None = None, threads: int | None = None
    ) -> list[Array]:
        inputs, outputs = [np.moveaxis(each, 1, -1) for each in arrays], {n: np.moveaxis(out[n], 1, -1) for n in out}
        results = self.last._execute(inputs, outputs, stamps, threads or self._threads)
        return [each.transpose(with_channels_first(range(each.ndim))) for each in results]

    def _load(self) -> Executable:
        return self.last._load()

    def __reduce__(self) -> tuple[Any, ...]:
        return ChannelsFirst, (self.last,)


def _moved(port: Port) -> Port:
    moved = copy.copy(port)
    moved.shape, moved.open_shape = with_channels_first(port.shape), with_channels_first(port.open_shape)
    moved.strides = with_channels_first(port.strides)
    return moved
