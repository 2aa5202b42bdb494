"""An operator is compiled for the first sizes that it meets, and once more, for all sizes, when it meets others."""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from voxc_runtime import Module, VoxcError

from ..ir.graph import Graph, Tensor
from ..ir.operators import Shape
from ..ir.sizes import Named, OpenSizes, Size, at_sizes, atoms, named
from ._modules import USUAL, Settings, cached_module

RULER = "ruler"  # starts the name of an input that comes after the operator's own, and of which only the length counts
_MOST_KINDS = 1024


@dataclass
class _Kind:
    """Calls that differ only in their sizes."""

    first: Shape | None = None
    module: Module | None = None
    input_shapes: tuple[Shape, ...] = ()
    stays_fixed: bool = False


_compiling = threading.Lock()


@functools.lru_cache(_MOST_KINDS)
def _kind(description: Hashable) -> _Kind:
    return _Kind()


def has_varied(description: Hashable, sizes: Shape) -> bool:
    """Whether these are not the first sizes that it was asked about."""
    kind = _kind(description)
    if kind.first is None:
        kind.first = sizes
    return sizes != kind.first


def module_at(
    description: Hashable, sizes: Shape, graph_of: Callable[[Shape], Graph], settings: Settings = USUAL
) -> Module:
    """A module of fixed shapes, which may share its code. `graph_of` takes those sizes, or open ones in their place."""
    if 0 not in sizes and has_varied(description, sizes):
        kind, names = _kind(description), {f"size_{number}": size for number, size in enumerate(sizes)}
        with _compiling:
            if kind.module is None and not kind.stays_fixed:
                graph_of(sizes)  # it refuses wrong sizes, which must not become the typical ones
                _open(kind, (description, "typical", sizes), names, graph_of, settings)
        shapes = at_sizes(kind.input_shapes, names)
        if kind.module is not None and kind.module._load().takes(shapes):
            return kind.module._at(shapes)
    return cached_module((description, sizes), graph_of(sizes), settings)


def _open(
    kind: _Kind, description: object, typical: dict[str, int], graph_of: Callable[[Shape], Graph], settings: Settings
) -> None:
    graph = _measured(graph_of(tuple(map(named, typical, typical.values()))))
    kind.input_shapes = tuple(_port_shape(graph, name) for name in graph.inputs)
    try:
        kind.module = cached_module(description, graph, settings)
    except VoxcError as error:
        kind.stays_fixed = True
        warnings.warn(f"an operator compiles for each new size, since {error}", stacklevel=2)


def _port_shape(graph: Graph, name: str) -> Shape:
    return (graph.port_views.get(name) or graph.inputs.get(name) or graph.outputs[name]).shape


def _measured(graph: Graph) -> Graph:
    """A module reads its sizes from its inputs' axes, so each open axis gets a name, and each name an axis."""

    def open_axes(*ports: str) -> list[int]:
        return list(dict.fromkeys(n for port in ports for n in _port_shape(graph, port) if isinstance(n, Size)))

    given = open_axes(*graph.inputs)
    used = (atom for size in open_axes(*graph.inputs, *graph.outputs) for atom in atoms(size))
    names = {atom.name: named(atom.name, atom.typical) for atom in used if isinstance(atom, Named)}
    rulers = {f"{RULER}_{name}": Tensor((size,), "uint8") for name, size in names.items() if size not in given}
    names |= {f"axis_{number}": size for number, size in enumerate(given) if size not in names.values()}
    return replace(graph, inputs={**graph.inputs, **rulers}, sizes=OpenSizes(names))
