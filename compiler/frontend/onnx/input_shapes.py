"""Fixes the shape of every input, from the model and from what the user gives."""

import operator
import warnings
from collections.abc import Mapping, Sequence

import onnx

from voxc_runtime import ArgumentError

from ...ir.graph import Tensor
from ...ir.operators import Shape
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


def resolve_inputs(graph: onnx.GraphProto, given: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    """The inputs that a caller must supply. Old exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in weights}
    if not isinstance(given, Mapping):
        raise ArgumentError(f"input_shapes must map names to shapes; the model's inputs are {_names(inputs)}")
    if unknown := [name for name in given if name not in inputs]:
        raise ArgumentError(f"the model has no input {_names(unknown)}; its inputs are {_names(inputs)}")
    dtypes = {name: _dtype(value) for name, value in inputs.items()}
    declared = {name: _declared(value) for name, value in inputs.items()}

    named: dict[str, int] = {}
    shapes = {name: _checked(name, declared[name], shape, named) for name, shape in given.items()}
    rest = {name: dimensions for name, dimensions in declared.items() if name not in shapes}
    # A name that also stands for a later axis is a length, not a batch.
    lengths = {size for dimensions in declared.values() for size in (dimensions or [])[1:]} - {_UNNAMED}
    defaulted = []
    for name, dimensions in rest.items():
        if dimensions is None:
            raise ArgumentError(f"input '{name}' has no shape in the model; give it with --input-shape {name}=SHAPE")
        sizes = [named.get(size, size) if isinstance(size, str) else size for size in dimensions]
        if sizes and isinstance(sizes[0], str) and sizes[0] not in lengths:
            sizes[0] = 1
            defaulted.append(name)
        if unfixed := [str(axis) for axis, size in enumerate(sizes) if isinstance(size, str)]:
            example = _text([64 if isinstance(size, str) else size for size in sizes])
            raise ArgumentError(
                f"input '{name}' has the shape {_text(dimensions, ' x ')}, with an unfixed dimension at axis "
                f"{', '.join(unfixed)}; give its shape, as in --input-shape {name}={example}"
            )
        shapes[name] = tuple(int(size) for size in sizes)
    for name in defaulted:
        warnings.warn(
            f"the batch dimension of input '{name}' is not fixed, so it defaults to 1; "
            f"for another size use --input-shape {name}={_text(['N', *shapes[name][1:]])}",
            UserWarning,
            stacklevel=2,
        )
    return {name: Tensor(shapes[name], dtypes[name]) for name in inputs}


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


def _checked(name: str, declared: Declared | None, given: Sequence[int], named: dict[str, int]) -> Shape:
    """The given shape, if the model allows it. It fixes the named dimensions of inputs whose shape is not given."""
    try:
        shape = tuple(operator.index(size) for size in given)
    except TypeError:
        raise ArgumentError(f"the shape of input '{name}' must be a sequence of integers, not {given!r}") from None
    if min(shape, default=1) < 1:
        raise ArgumentError(f"the shape {_text(shape)} of input '{name}' has a size below 1; give positive sizes")
    if declared is None:
        return shape
    if len(shape) != len(declared):
        raise ArgumentError(
            f"input '{name}' has {len(declared)} dimensions ({_text(declared, ' x ')}), "
            f"but the shape {_text(shape)} has {len(shape)}; give a size for each"
        )
    for axis, (size, wanted) in enumerate(zip(shape, declared)):
        if isinstance(wanted, int) and size != wanted:
            raise ArgumentError(
                f"axis {axis} of input '{name}' is fixed at {wanted} in the model ({_text(declared, ' x ')}), but the "
                f"shape {_text(shape)} has {size}; keep that size, or export the model with that axis dynamic"
            )
        if isinstance(wanted, str) and wanted != _UNNAMED and named.setdefault(wanted, size) != size:
            raise ArgumentError(
                f"the dimension '{wanted}' is given as both {named[wanted]} and {size} (axis {axis} of input "
                f"'{name}'); give it one size"
            )
    return shape


def _text(shape: Sequence[int | str], separator: str = "x") -> str:
    return separator.join(map(str, shape))


def _names(names: Sequence[str] | Mapping[str, object]) -> str:
    return ", ".join(f"'{name}'" for name in names)
