"""Shapes in which a name stands for a size that is left open, and the typical value of each name."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from voxc_runtime import ArgumentError

from ...ir.operators import Shape
from ...ir.sizes import named

NamedShape = tuple[int | str, ...]
InputShapes = Mapping[str, Sequence[int | str]]
TypicalShapes = Mapping[str, Sequence[int]]

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_USUAL_VOLUME, _USUAL_SLICE = 96, 256  # along an axis; both suit five halvings


def read_shape(name: str, given: Any) -> NamedShape:
    """What a user gives as the shape of the input `name`."""
    try:
        if isinstance(given, str | bytes):
            raise TypeError
        shape = tuple(size if isinstance(size, str) else operator.index(size) for size in given)
    except TypeError:
        raise ArgumentError(
            f"the shape of input '{name}' must be a sequence of integers and names, not {given!r}"
        ) from None
    for size in shape:
        if isinstance(size, str) and not NAME.fullmatch(size):
            raise ArgumentError(
                f"the shape of input '{name}' has {size!r}, which is neither an integer nor a name; "
                "a name has up to 64 letters, digits and underscores, and does not start with a digit"
            )
        if isinstance(size, int) and size < 1:
            raise ArgumentError(f"the shape {text(shape)} of input '{name}' has a size below 1; give positive sizes")
    return shape


def given_sizes(shapes: Mapping[str, NamedShape], typical_shapes: TypicalShapes | None) -> dict[str, int]:
    """The typical value of each name that `typical_shapes` has one for."""
    if typical_shapes is None:
        return {}
    inputs = ", ".join(f"'{name}'" for name in shapes)
    if not isinstance(typical_shapes, Mapping):
        raise ArgumentError(f"typical_shapes must map names to shapes; the model's inputs are {inputs}")
    if typical_shapes and not usual_sizes(shapes):
        raise ArgumentError(
            "a typical shape is for a model with open sizes, and all of this one's are fixed; "
            "name the axes to leave open, as in --input-shape x=N,1,D,H,W, or give no typical shape"
        )
    sizes: dict[str, int] = {}
    for name, given in typical_shapes.items():
        if name not in shapes:
            raise ArgumentError(f"a typical shape is given for {name!r}, and the model's inputs are {inputs}")
        shape, own = shapes[name], read_shape(name, given)
        fits = all(isinstance(size, int) and (isinstance(axis, str) or axis == size) for axis, size in zip(shape, own))
        if len(own) != len(shape) or not fits:
            raise ArgumentError(
                f"the typical shape {text(own)} does not fit input '{name}', which is {text(shape, ' x ')}; "
                "give that shape with an integer for each name"
            )
        for axis, size in zip(shape, own):
            if isinstance(axis, str) and sizes.setdefault(axis, int(size)) != size:
                raise ArgumentError(
                    f"the typical shapes have both {sizes[axis]} and {size} for '{axis}', and one name is one size; "
                    "give it one value, or name the two axes differently"
                )
    return sizes


def usual_sizes(shapes: Mapping[str, NamedShape]) -> dict[str, int]:
    """A guess at the typical value of every name, in the order in which they appear."""
    sizes: dict[str, int] = {}
    for shape in shapes.values():
        for axis, name in enumerate(shape):
            if isinstance(name, str) and sizes.get(name, 1) == 1:
                sizes[name] = 1 if axis == 0 else _USUAL_VOLUME if len(shape) > 4 else _USUAL_SLICE
    return sizes


def open_names(shapes: Mapping[str, NamedShape], typical_shapes: TypicalShapes | None) -> dict[str, int]:
    """The `Size` of each name. `typical` of it is the given value, or else the usual one."""
    sizes = usual_sizes(shapes) | given_sizes(shapes, typical_shapes)
    return {name: named(name, size) for name, size in sizes.items()}


def with_sizes(shape: NamedShape, names: Mapping[str, int]) -> Shape:
    return tuple(names[size] if isinstance(size, str) else size for size in shape)


def text(shape: Iterable[int | str], separator: str = "x") -> str:
    shape = tuple(shape)
    return ("," if separator == "x" and any(isinstance(size, str) for size in shape) else separator).join(
        map(str, shape)
    )
