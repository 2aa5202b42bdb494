"""What a converter sees: one ONNX node, its Relax inputs, and the means to emit its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import tvm
from tvm import relax, te, tirx

from ...ir.graph import Operator
from ...ir.limits import ConstantBudget
from ...ir.operators import Reshape, Shape
from ...ir.sizes import Requirement, Size, is_open
from ...te_ops.open_sizes import size_of
from ...te_ops.stages import index
from ..sizes.arithmetic import Inexact, Ratio, SizeArray
from ..sizes.forms import is_certain
from ..sizes.refusals import OpenSizeRefusal
from .input_shapes import FLOATS
from .refusals import Limitation, Refusal

Value = Any  # a Relax variable or constant


@dataclass
class Emitter:
    """The Relax function being built."""

    builder: Any
    claims: dict[str, Operator] = field(default_factory=dict)  # voxc's own, which TVM leaves alone, by their symbols
    requirements: list[Requirement] = field(default_factory=list)
    size_arrays: dict[Value, SizeArray] = field(default_factory=dict)  # what a tensor of open sizes holds
    of_sizes: set[Value] = field(default_factory=set)  # those, and what kernels compute from them and constants

    def require(self, size: int, kind: Literal["zero", "positive"], reason: str) -> None:
        if not is_certain(requirement := Requirement(size, kind, reason)):
            self.requirements.append(requirement)

    def as_data(self, sizes: SizeArray) -> Value:
        """A tensor that a kernel fills in at each call. Most are read only as settings, and are never computed."""

        def element(elements: Any, at: Sequence[Any]) -> Any:
            if not at:
                return _computed(elements, sizes.dtype)
            *earlier, chosen = (element(own, at[1:]) for own in elements)
            for position, own in enumerate(earlier):
                chosen = tirx.Select(at[0].equal(position), own, chosen)
            return chosen

        def filled() -> Any:
            return compute("sizes", sizes.shape, lambda *at: element(sizes.elements.tolist(), at))

        value = self.builder.emit_te(filled, primfunc_name_hint="sizes")
        self.size_arrays[value] = sizes
        self.of_sizes.add(value)
        return value


@dataclass(frozen=True)
class Site:
    emitter: Emitter
    operator: str
    name: str
    opset: int
    inputs: list[Value | None]
    attributes: dict[str, Any]
    used: tuple[bool, ...]  # whether anything reads each output
    stock: Callable[["Site"], Value]  # TVM's own converter
    convert: Callable[["Site"], Sequence[Value]]  # whichever converter the importer has for a node

    def input(self, position: int) -> Value:
        """None where an optional input is left out."""
        return self.inputs[position] if position < len(self.inputs) else None

    def setting(self, position: int, name: str, default: Any = None) -> Any:
        """A setting that is an attribute in old operator sets and a constant input in later ones."""
        value = self.input(position)
        if value is None:
            return self.attributes.get(name, default)
        if value in self.emitter.of_sizes:
            raise self.cannot_be_open(f"its {name}")
        if not is_constant(value):
            raise Refusal(
                f"takes its {name} from the data, and voxc needs fixed shapes; export it as a constant",
                Limitation.SETTING_FROM_DATA,
            )
        return array_of(value).tolist()

    def sizes(self, position: int, name: str, default: Any = None) -> Any:
        """A setting whose integers may be open."""
        own = self.emitter.size_arrays.get(self.input(position))
        return own.elements.tolist() if own and "int" in own.dtype else self.setting(position, name, default)

    def whole(self, position: int) -> int:
        """A scalar that is a whole number or a size, whatever its type."""
        own = self.emitter.size_arrays.get(self.input(position))
        value: Any = (own.elements if own else array_of(self.input(position))).item()
        if isinstance(value, Ratio | float):
            try:
                value = Ratio.of(value, dtype_of(self.input(position)))
                return value.floor() if value.below == 1 else self._refuse_fraction()
            except Inexact:
                return self._refuse_fraction()
        size: int = value
        return size

    def _refuse_fraction(self) -> int:
        raise self.cannot_be_open("fractions")

    def cannot_be_open(self, what: str) -> Refusal:
        return OpenSizeRefusal(f"cannot have an open size in {what}")

    def require(self, size: int, kind: Literal["zero", "positive"], problem: str) -> None:
        """`problem` says what the node would do otherwise."""
        self.emitter.require(size, kind, f"{self.operator} node '{self.name}' would {problem}")

    def common(self, *sizes: int) -> int:
        """The simplest of some sizes that must be equal. Whether fixed ones are is left to the caller."""
        simplest = min(sizes, key=lambda size: (isinstance(size, Size), len(repr(size))))
        for size in filter(is_open, sizes):
            self.require(size - simplest, "zero", "get shapes that do not match")
        return simplest

    def relabelled(self, value: Value, sizes: dict[int, int]) -> Value:
        """With these on its open axes, which `common` has made equal to them."""
        shape = list(shape_of(value))
        for axis, size in sizes.items():
            shape[axis] = size if is_open(shape[axis]) else shape[axis]
        return self.reshape(value, shape)

    def matched(self, values: Sequence[Value], axes: Sequence[int], broadcast: bool = False) -> list[Value]:
        """With one size on each of these axes, which count from the end. An open size never broadcasts."""
        shapes = list(map(shape_of, values))
        if not is_open(shapes):
            return list(values)
        along = {axis: [shape[axis] for shape in shapes if -axis <= len(shape)] for axis in axes}
        along = {axis: [size for size in own if size != 1 or not broadcast] for axis, own in along.items()}
        sizes = {axis: self.common(*own) for axis, own in along.items() if own}
        return [
            self.relabelled(value, {axis: size for axis, size in sizes.items() if -axis <= len(shape)})
            for value, shape in zip(values, shapes)
        ]

    def broadcastable(self, values: Sequence[Value]) -> list[Value]:
        return self.matched(values, range(-max(len(shape_of(value)) for value in values), 0), broadcast=True)

    def number(self, sizes: Sequence[int] | int, dtype: str = "int64") -> Value:
        """A constant, unless it is open."""
        return (
            self.emitter.as_data(SizeArray(np.array(sizes, object), dtype))
            if is_open(sizes)
            else constant(sizes, dtype)
        )

    def text(self, name: str, default: str) -> str:
        return str(self.attributes.get(name, default.encode()).decode())

    def emit(self, expression: Any) -> Value:
        expression = self.emitter.builder.normalize(expression)
        return self.emitter.builder.emit(expression) if isinstance(expression, tvm.ir.Call) else expression

    def compute(self, formula: Callable[..., Any], *inputs: Value) -> Value:
        """Emits a tensor expression."""
        return self.emitter.builder.emit_te(formula, *inputs, primfunc_name_hint=self.operator.lower())

    def pointwise(self, formula: Callable[..., Any], first: Value, *others: Value | float) -> Value:
        """Emits a formula of one element of each operand, in the widened type. They broadcast.

        A number is passed as a tensor, since TVM takes 0 * x to be 0 even for a NaN.
        """
        first = self.widened(first)
        operands = [first, *(self.widened(x) if is_tensor(x) else constant(x, dtype_of(first)) for x in others)]
        shapes = list(map(shape_of, operands))
        shape = broadcast_shape(*shapes)

        def at(own: Shape, place: Sequence[Any]) -> list[Any]:
            axes = zip(own, shape[len(shape) - len(own) :], place[len(shape) - len(own) :])
            return [along if size == whole else index(0) for size, whole, along in axes]

        def mapped(*tensors: Any) -> Any:
            return compute(
                "each", shape, lambda *place: formula(*(x(*at(own, place)) for x, own in zip(tensors, shapes)))
            )

        return self.compute(mapped, *operands)

    def as_operator(self, operator: str, inputs: Sequence[Value], /, **attributes: Any) -> Value:
        """Emits what TVM's own converter makes of another node."""
        return self.emit(self.stock(replace(self, operator=operator, inputs=list(inputs), attributes=attributes)))

    def node(self, operator: str, /, *inputs: Value, **attributes: Any) -> Value:
        """Emits another node, which has one output. voxc's converters take its settings from the attributes."""
        site = replace(self, operator=operator, inputs=list(inputs), attributes=attributes, used=(True,))
        return self.emit(self.convert(site)[0])

    def check_table(self, entries: int) -> None:
        """Before a converter makes a constant whose size the model chooses."""
        ConstantBudget().charge(8 * entries, "its table of positions")

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if shape_of(value) == tuple(shape):
            return value
        if is_constant(value) and not is_open(list(shape)):
            return constant(array_of(value).reshape(shape))
        if is_open((shape_of(value), list(shape))):  # Relax would compare their sizes, which a requirement makes equal
            return self.claim(Reshape(), [value], tuple(shape))
        return self.emit(relax.op.reshape(value, list(shape)))

    def cast(self, value: Value, dtype: str) -> Value:
        if dtype_of(value) == dtype:
            return value
        return constant(array_of(value), dtype) if is_constant(value) else self.emit(relax.op.astype(value, dtype))

    def widened(self, value: Value) -> Value:
        """In the type that arithmetic is done in: float16 is only for storage."""
        return self.cast(value, "float32") if dtype_of(value) == "float16" else value

    def claim(self, operator: Operator, inputs: Sequence[Value], shape: Shape, dtype: str | None = None) -> Value:
        dtypes = [dtype_of(value) for value in inputs]
        if len(set(dtypes)) > 1:
            raise Refusal(
                f"mixes the types {' and '.join(sorted(set(dtypes)))}; export the model in one of them",
                Limitation.MIXED_TYPES,
            )
        symbol = f"voxc.{len(self.emitter.claims)}.{self.operator}"
        self.emitter.claims[symbol] = operator
        result = relax.TensorType(list(map(index, shape)), dtype or dtypes[0])
        return self.emit(relax.call_dps_packed(symbol, list(inputs), result))


Converter = Callable[[Site], Value | list[Value] | None]  # None leaves the node to TVM


def _computed(number: Any, dtype: str) -> Any:
    """Each step is taken in float64 and then rounded, so that no two are fused or reordered."""
    if isinstance(number, Ratio):
        return _computed(number.source, number.rounded.dtype.name).astype(dtype)
    if isinstance(number, tuple):
        function, *operands = number
        return function(*(_computed(own, "float64") for own in operands)).astype(dtype)
    return index(number).astype(dtype) if isinstance(number, Size) else tirx.const(number, dtype)


def compute(name: str, shape: Sequence[int], element: Callable[..., Any]) -> Any:
    """TVM's own `compute`, as Relax takes it, with indices of 64 bits."""
    return te.compute([index(size) for size in shape], lambda *at: element(*at), name)


def constant(values: npt.ArrayLike, dtype: str | None = None) -> Value:
    return relax.const(tvm.runtime.tensor(np.asarray(values, dtype, order="C")))


def is_constant(value: Value) -> bool:
    return isinstance(value, tvm.ir.GenericConst)


def is_tensor(value: Value) -> bool:
    return isinstance(getattr(value, "ty", None), relax.TensorType)


def array_of(value: Value) -> npt.NDArray[Any]:
    return np.asarray(value.value.numpy())


def shape_of(value: Value) -> Shape:
    return tuple(map(size_of, value.ty.shape.values))


def broadcast_shape(*shapes: Shape) -> Shape:
    """As NumPy's, with open sizes."""
    rank = max(map(len, shapes))
    axes = [set(sizes) - {1} or {1} for sizes in zip(*((1,) * (rank - len(own)) + own for own in shapes))]
    if any(len(sizes) > 1 for sizes in axes):
        raise ValueError(f"the shapes {' and '.join(map(shape_text, shapes))} do not broadcast")
    return tuple(sizes.pop() for sizes in axes)


def shape_text(shape: Sequence[int]) -> str:
    return f"({', '.join(map(str, shape))})" if is_open(list(shape)) else str(tuple(shape))


def dtype_of(value: Value) -> str:
    return str(value.ty.dtype.dtype)


def fits_template(value: Value) -> bool:
    shape = shape_of(value)
    return dtype_of(value) in FLOATS and len(shape) <= 5 and 0 not in shape


def axis_of(axis: int, value: Value) -> int:
    rank = len(shape_of(value))
    if not -rank <= axis < rank:
        raise Refusal(f"names axis {axis} of a tensor of shape {shape_text(shape_of(value))}; check the model")
    return axis % rank
