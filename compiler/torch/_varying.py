"""Which sizes of a graph stay open. PyTorch makes a size symbolic once it has varied, or at once if it is told to."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..frontend.pytorch import private
from ._aliases import Layout
from ._traced import Axis

_IMAGE = 4  # from this many axes on, a tensor is (N, C, ...)


class VaryingSizes:
    def __init__(self, arguments: Sequence[fx.Node], weights: Collection[int]) -> None:
        examples = [node.meta.get("example_value") for node in arguments]
        tensors = {place: x for place, x in enumerate(examples) if isinstance(x, Tensor) and place not in weights}
        sizes = {Axis(place, axis): size for place, x in tensors.items() for axis, size in enumerate(x.shape)}
        formulas = {own: formula for own, size in sizes.items() if (formula := _formula(size)) is not None}
        images = {own.place for own in formulas if tensors[own.place].dim() >= _IMAGE}
        symbolic = {own for own in formulas if own.place not in images or own.axis != 1}
        # Where one axis of a volume has varied, the others and the batch are likely to, and PyTorch then asks again.
        empty = {own for own, size in sizes.items() if own not in formulas and size == 0}
        wider = symbolic | {own for own in sizes if own.place in images and own.axis != 1 and own not in empty}
        self.choices = [sorted(axes) for axes in ([wider] if wider == symbolic else [wider, symbolic]) if axes]
        self._widest = wider
        first_with = {formula: own for own, formula in reversed(formulas.items())}
        self._numbers = {  # the arguments that are sizes, or strides that nothing reads
            place: first_with.get(_formula(example))
            for place, example in enumerate(examples)
            if isinstance(example, torch.SymInt) and (_formula(example) in first_with or not arguments[place].users)
        }
        self._places = {own.place for own in wider}

    def __bool__(self) -> bool:
        return bool(self.choices)

    def to_trace(self, described: Sequence[Any]) -> tuple[Any, ...]:
        """An open tensor has no gaps, and an argument that is a size comes from its tensor."""
        return tuple(
            value.dense() if place in self._places and isinstance(value, Layout) else self._numbers.get(place, value)
            for place, value in enumerate(described)
        )

    def without_sizes(self, described: Sequence[Any]) -> tuple[Any, ...]:
        """Equal for calls that one trace may serve. PyTorch's guards fix every axis that it left constant."""

        def bare(place: int, layout: Layout) -> Layout:
            shape = tuple(-1 if (place, axis) in self._widest else size for axis, size in enumerate(layout.shape))
            return layout._replace(shape=shape, strides=())

        values = enumerate(self.to_trace(described))
        return tuple(bare(at, each) if at in self._places and isinstance(each, Layout) else each for at, each in values)


def _formula(size: Any) -> Any:
    """None for a constant."""
    return private.formula(size) if isinstance(size, torch.SymInt) and private.formula(size).free_symbols else None
