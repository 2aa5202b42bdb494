"""Imports a model again as it learns which sizes that takes, until its names stand in their best forms."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from voxc_runtime import ArgumentError, VoxcError

from ...ir.graph import Tensor
from ...ir.sizes import OpenSizes, Requirement, named
from ..onnx.importer import Importer
from ..onnx.input_shapes import Inputs
from .fixed_axes import MadeForOneSize
from .forms import Choices, names_in, nearest_valid, solved, substituted
from .shapes import NamedShape, text, usual_sizes, with_sizes

_MOST_IMPORTS, _MOST_DOUBLINGS = 12, 4
_WINDOW_TOO_LARGE = "use a larger input"  # as a `Window` says, which checks its typical sizes


@dataclass(frozen=True)
class Imported:
    importer: Importer
    module: Any
    inputs: dict[str, Tensor]
    sizes: OpenSizes


def import_relax(
    model: onnx.ModelProto, declared: Inputs, given: Mapping[str, int], requirements: Sequence[Requirement]
) -> Imported:
    """`given` has the typical sizes that the user chose."""
    shapes, doublings = declared.shapes, 0
    sizes = usual_sizes(shapes) | declared.traced | dict(given)
    extra = known = substituted(requirements, _names(sizes))
    for left in reversed(range(_MOST_IMPORTS)):
        forms, kept = solved(_names(sizes), known)
        inputs = {name: Tensor(with_sizes(shape, forms), declared.dtypes[name]) for name, shape in shapes.items()}
        importer, module, failure = Importer(model, inputs, declared.traced), None, None
        try:
            module = importer.to_relax()
        except VoxcError as error:  # what it has found until then may yet remove the cause
            if not sizes or isinstance(error, MadeForOneSize):
                raise
            failure = error
        known = list(dict.fromkeys([*kept, *extra, *importer.emitter.requirements]))

        settled, better = _settled(sizes, known, declared, given), dict(sizes)
        if settled:
            shapes = {name: tuple(settled.get(size, size) for size in shape) for name, shape in shapes.items()}
            better = {name: size for name, size in sizes.items() if name not in settled}
        else:
            better = _workable(shapes, sizes, given, known)
        is_too_small = better == sizes and _WINDOW_TOO_LARGE in str(failure)
        if is_too_small and doublings < _MOST_DOUBLINGS:
            better = {name: size if name in given or size == 1 else 2 * size for name, size in sizes.items()}
            doublings += 1
        if left and (better != sizes or solved(_names(sizes), known)[0] != forms):
            sizes, names = better, _names(better)
            names |= {str(name): names[own] if isinstance(own, str) else own for name, own in settled.items()}
            extra, known = substituted(extra, names), substituted(known, names)
            continue
        if is_too_small:
            raise ArgumentError(f"the model cannot take the typical {_shapes_text(shapes, sizes)}: {failure}")
        if failure:
            raise failure
        break
    return Imported(importer, module, inputs, OpenSizes(forms, tuple(known)))


def _names(sizes: Mapping[str, int]) -> dict[str, int]:
    return {name: named(name, size) for name, size in sizes.items()}


def _settled(
    sizes: Mapping[str, int], requirements: Sequence[Requirement], declared: Inputs, given: Mapping[str, int]
) -> dict[int | str, int | str]:
    """Each of the file's names that must equal another name, or else each name that can have only one value."""
    settled: dict[int | str, int | str] = {}
    if not all(each.holds(sizes) for each in requirements if names_in(each.size) <= given.keys()):
        return settled
    names, order = _names(sizes), sorted(sizes, key=lambda name: (name not in declared.chosen, name not in given))
    for each in requirements:
        if each.kind == "zero" and len(pair := sorted(names_in(each.size), key=order.index)) == 2:
            first, second = pair
            is_equality = each.size in (names[first] - names[second], names[second] - names[first])
            if is_equality and second not in declared.chosen and second not in settled.values():
                settled.setdefault(second, settled.get(first, first))
    for name in () if settled else sizes:
        if len((choices := Choices.of(name, requirements, sizes[name])).values) == 1:
            settled[name] = int(choices.values[0])
            reason = choices.requirements[-1].reason
            warnings.warn(f"'{name}' is fixed at {settled[name]}, since at any other size {reason}", stacklevel=2)
    return settled


def _workable(
    shapes: Mapping[str, NamedShape], sizes: Mapping[str, int], given: Mapping[str, int], known: Sequence[Requirement]
) -> dict[str, int]:
    """The typical sizes, with those that were guessed moved to the nearest that the model takes."""
    if (found := nearest_valid(sizes, [name for name in sizes if name not in given], known)) is not None:
        return found
    broken = [each for each in known if not each.holds(sizes)]
    reason = min(broken, key=lambda each: not names_in(each.size) <= given.keys()).reason
    found = nearest_valid(sizes, list(sizes), known)
    remedy = f"the nearest that works is the {_shapes_text(shapes, found)}" if found else "give one that it takes"
    raise ArgumentError(f"the model cannot take the typical {_shapes_text(shapes, sizes)}, since {reason}; {remedy}")


def _shapes_text(shapes: Mapping[str, NamedShape], sizes: Mapping[str, int]) -> str:
    own = {name: shape for name, shape in shapes.items() if any(isinstance(size, str) for size in shape)}
    return "shape " + " and ".join(f"{name}={text(with_sizes(shape, sizes))}" for name, shape in own.items())
