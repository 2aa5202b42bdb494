"""Finds the shape of every input, from the model and from what the user gives."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count

import onnx

from voxc_runtime import ArgumentError

from ..sizes.shapes import NAME, InputShapes, NamedShape, read_shape, text
from .refusals import Limitation, Unsupported

FLOATS = ("float16", "float32", "float64")
DTYPES = (*FLOATS, "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_DTYPE_NAMES = {
    code: onnx.helper.tensor_dtype_to_np_dtype(code).name for code in onnx.helper.get_all_tensor_dtypes()
} | {onnx.TensorProto.STRING: "string"}
_UNNAMED = "?"

Declared = list[int | str]  # a size, or the name of an unfixed dimension


def dtype_name(code: int) -> str:
    return _DTYPE_NAMES.get(code, "undefined")


@dataclass(frozen=True)
class Inputs:
    """Those that a caller must supply."""

    shapes: dict[str, NamedShape]
    dtypes: dict[str, str]
    chosen: frozenset[str]  # the names that the user gave
    traced: dict[str, int]  # the size that the file fixes, for each name that opens such an axis


def resolve_inputs(graph: onnx.GraphProto, given: InputShapes, keep_open: bool, assume_any_size: bool) -> Inputs:
    """Where only the batch is open, it is 1 unless `keep_open`. Old exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in weights}
    if not isinstance(given, Mapping):
        raise ArgumentError(f"input_shapes must map names to shapes; the model's inputs are {_names(inputs)}")
    if unknown := [name for name in given if name not in inputs]:
        raise ArgumentError(f"the model has no input {_names(unknown)}; its inputs are {_names(inputs)}")
    dtypes = {name: _dtype(value) for name, value in inputs.items()}
    declared = {name: _declared(value) for name, value in inputs.items()}

    bound: dict[str, int | str] = {}  # what stands for each of the file's names
    traced: dict[str, int] = {}
    shapes = {name: _checked(name, declared[name], shape, bound, traced) for name, shape in given.items()}
    if traced and not assume_any_size:
        fixed = " and ".join(f"'{name}' at {size}" for name, size in traced.items())
        raise ArgumentError(
            f"the file fixes {fixed}, and its exporter may have built that into the network, which would then be "
            "another one at other sizes; export the model with those axes dynamic, or if you know that nothing in "
            "it was chosen by its input's size, give --assume-any-size (assume_any_size=True)"
        )
    taken = {size for shape in shapes.values() for size in shape if isinstance(size, str)}
    chosen, rest = frozenset(taken), dict[str, Declared]()
    for name in (name for name in inputs if name not in shapes):
        if (dimensions := declared[name]) is None:
            raise ArgumentError(f"input '{name}' has no shape in the model; give it with --input-shape {name}=SHAPE")
        rest[name] = dimensions
    # A name that also stands for a later axis is a length, not a batch.
    lengths = {size for own in declared.values() for size in (own or [])[1:] if isinstance(size, str)} - bound.keys()
    has_lengths = any(size in lengths for own in rest.values() for size in own[1:]) or any(
        size in lengths - {_UNNAMED} for own in rest.values() for size in own[:1]
    )
    for name, dimensions in rest.items():
        shape: list[int | str] = []
        for axis, size in enumerate(dimensions):
            if isinstance(size, int) or size in bound:
                shape.append(size if isinstance(size, int) else bound[size])
            elif taken or has_lengths or keep_open:
                shape.append(own := _new_name(size, axis, len(dimensions), taken))
                bound |= {} if size == _UNNAMED else {size: own}
                taken.add(own)
            else:
                shape.append(1)
                example = text([2, *(bound.get(own, own) if isinstance(own, str) else own for own in dimensions[1:])])
                warnings.warn(
                    f"the batch dimension of input '{name}' is not fixed, so it defaults to 1; for another size use "
                    f"--input-shape {name}={example}, with a name such as N to leave it open",
                    UserWarning,
                    stacklevel=2,
                )
        shapes[name] = tuple(shape)
    return Inputs({name: shapes[name] for name in inputs}, dtypes, chosen, traced)


def _new_name(declared: str, axis: int, rank: int, taken: set[str]) -> str:
    """The file's own, where it is free and plain. Exporters also write formulas there."""
    usual = "NC"[axis] if axis < 2 else "DHW"[axis - rank] if rank - axis <= 3 else "S"
    first = declared if NAME.fullmatch(declared) else usual
    return next(own for own in chain([first], (f"{first[:56]}{number}" for number in count(2))) if own not in taken)


def _dtype(value: onnx.ValueInfoProto) -> str:
    if not value.type.HasField("tensor_type"):
        raise Unsupported(
            f"input '{value.name}' is not a tensor; export the model with tensors as its inputs",
            Limitation.CONTAINER_PORT,
        )
    dtype = dtype_name(value.type.tensor_type.elem_type)
    if dtype not in DTYPES:
        raise Unsupported(
            f"input '{value.name}' has the unsupported type {dtype}; export the model in float32", Limitation.TYPE
        )
    return dtype


def _declared(value: onnx.ValueInfoProto) -> Declared | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    # Some exporters write an unfixed dimension as 0 or -1.
    return [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or _UNNAMED for dim in value.type.tensor_type.shape.dim
    ]


def _checked(
    name: str, declared: Declared | None, given: object, named: dict[str, int | str], traced: dict[str, int]
) -> NamedShape:
    """The given shape, if the model allows it. It settles the named dimensions of inputs whose shape is not given."""
    shape = read_shape(name, given)
    if declared is None:
        return shape
    if len(shape) != len(declared):
        raise ArgumentError(
            f"input '{name}' has {len(declared)} dimensions ({text(declared, ' x ')}), "
            f"but the shape {text(shape)} has {len(shape)}; give a size for each"
        )
    for axis, (size, wanted) in enumerate(zip(shape, declared)):
        if isinstance(wanted, int) and (traced.setdefault(size, wanted) if isinstance(size, str) else size) != wanted:
            raise ArgumentError(
                f"axis {axis} of input '{name}' is fixed at {wanted} in the model ({text(declared, ' x ')}), but the "
                f"shape {text(shape)} has {size}; keep that size, or export the model with that axis dynamic"
            )
        if isinstance(wanted, str) and wanted != _UNNAMED and named.setdefault(wanted, size) != size:
            raise ArgumentError(
                f"the dimension '{wanted}' is given as both {named[wanted]} and {size} (axis {axis} of input "
                f"'{name}'); give it one size"
            )
    return shape


def _names(names: Sequence[str] | Mapping[str, object]) -> str:
    return ", ".join(f"'{name}'" for name in names)
