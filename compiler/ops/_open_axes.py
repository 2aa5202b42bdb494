"""Which numbers among an operator's arguments may vary without a new module: its batch and its volume."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..frontend.definitions.arrays import ArraySpec
from ..frontend.definitions.builder import Builder
from ..frontend.definitions.registry import Operator
from ..frontend.definitions.settings import is_sequence
from ..ir.operators import Shape

_ACTIVATIONS = ("relu", "leaky_relu", "sigmoid", "tanh")
Arguments = tuple[list[Any], dict[str, Any]]


def with_sizes(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], new: Callable[[int], Any]
) -> Arguments:
    """The arguments, which are known to be valid, with `new(size)` for each that may vary."""

    def shape(name: str, given: Sequence[Any]) -> Shape:
        return tuple(new(int(n)) if _varies(operator, name, given, axis) else n for axis, n in enumerate(given))

    def argument(name: str, value: Any) -> Any:
        if name == "arrays":
            return [argument("input", each) for each in value]
        if name in ("input", "grad_output", "indices", "columns") and isinstance(value, ArraySpec):
            return value._replace(shape=shape(name, value.shape))
        if name in ("input_size", "output_size", "volume_size"):
            return shape(name, value if is_sequence(value) else [value] * operator.rank)
        return value

    return [*map(argument, operator.positional, args)], {name: argument(name, own) for name, own in kwargs.items()}


def _varies(operator: Operator, name: str, shape: Sequence[Any], axis: int) -> bool:
    is_pooled = name == "output_size" or (name == "grad_output" and operator.name.startswith("adaptive") and axis)
    if is_pooled and (not isinstance(shape[axis], numbers.Integral) or int(shape[axis]) == 1):
        return False  # the mean of a whole axis is a much simpler kernel
    if name in ("output_size", "volume_size") or operator.name in _ACTIVATIONS:
        return True
    if name == "columns":
        return axis == 0 or axis >= 5
    if operator.name == "linear":
        return axis != len(shape) - 1
    return axis != (len(shape) - operator.rank - 1 if operator.rank else 1)


def built(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], sizes: Shape) -> Builder:
    """With these in place of the sizes that may vary. The definition says which open ones follow from others."""
    while True:
        remaining = iter(sizes)
        build = operator.apply(*with_sizes(operator, args, kwargs, lambda _: next(remaining)))  # noqa: B023
        if not build.implied:
            return build
        sizes = tuple(build.implied.get(size, size) for size in sizes)
