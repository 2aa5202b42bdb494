"""Converters for sequences and optionals, which exist only at compile time. A sequence is a tuple of values."""

from dataclasses import replace

import numpy as np

from ..conversion import Converter, Site, Value, axis_of, constant, shape_of
from ..refusals import Refusal
from .elementwise import concat
from .indexing import pieces

EMPTY_OPTIONAL = object()  # a full one is its element


def _position(site: Site, number: int, last: int) -> int:
    """From the start. It is `last` where the node gives none."""
    count, position = len(site.input(0)), int(np.asarray(site.setting(number, "position", last)).item())
    if not -count <= position <= last or last < 0:
        raise Refusal(f"names position {position} of a sequence of {count}; check the model and --input-shape")
    return position + count if position < 0 else position


def insert(site: Site) -> Value:
    items, position = site.input(0), _position(site, 2, len(site.input(0)))
    return (*items[:position], site.input(1), *items[position:])


def erase(site: Site) -> Value:
    items, position = site.input(0), _position(site, 1, len(site.input(0)) - 1)
    return items[:position] + items[position + 1 :]


def split(site: Site) -> Value:
    x, sizes = site.input(0), site.setting(1, "split", 1)
    shape, axis = shape_of(x), axis_of(site.attributes.get("axis", 0), x)
    if isinstance(sizes, int):
        sizes = [min(sizes, shape[axis] - start) for start in range(0, shape[axis], sizes)]
    parts = pieces(site, x, axis, sizes)
    if site.input(1) is None and not site.attributes.get("keepdims", 1):
        parts = [site.reshape(part, shape[:axis] + shape[axis + 1 :]) for part in parts]
    return tuple(parts)


def join(site: Site) -> Value:
    parts = list(site.input(0))
    if site.attributes.get("new_axis", 0):
        shape = shape_of(parts[0])
        axis = range(len(shape) + 1)[site.attributes["axis"]]
        parts = [site.reshape(part, (*shape_of(part)[:axis], 1, *shape_of(part)[axis:])) for part in parts]
    return concat(replace(site, inputs=parts))


def element(site: Site) -> Value:
    if site.input(0) is EMPTY_OPTIONAL:
        raise Refusal("reads an optional that is empty; check the model")
    return site.input(0)


CONVERTERS: dict[str, Converter] = {
    "SequenceEmpty": lambda site: (),
    "SequenceConstruct": lambda site: tuple(site.inputs),
    "SequenceInsert": insert,
    "SequenceErase": erase,
    "SequenceAt": lambda site: site.input(0)[_position(site, 1, len(site.input(0)) - 1)],
    "SequenceLength": lambda site: constant(len(site.input(0)), "int64"),
    "SplitToSequence": split,
    "ConcatFromSequence": join,
    "Optional": lambda site: EMPTY_OPTIONAL if site.input(0) is None else site.input(0),
    "OptionalHasElement": lambda site: constant(site.input(0) is not None and site.input(0) is not EMPTY_OPTIONAL),
    "OptionalGetElement": element,
}
