"""What a converter sees: one ONNX node, its Relax inputs, and the means to emit its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import tvm
from tvm import relax, te

from ...ir.graph import Operator
from ...ir.limits import ConstantBudget
from ...ir.operators import Shape
from ...te_ops.stages import index
from .input_shapes import FLOATS
from .refusals import Limitation, Refusal

Value = Any  # a Relax variable or constant


@dataclass
class Emitter:
    """The Relax function being built."""

    builder: Any
    claims: dict[str, Operator] = field(default_factory=dict)  # voxc's own, which TVM leaves alone, by their symbols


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

    def input(self, position: int) -> Value:
        """None where an optional input is left out."""
        return self.inputs[position] if position < len(self.inputs) else None

    def setting(self, position: int, name: str, default: Any = None) -> Any:
        """A setting that is an attribute in old operator sets and a constant input in later ones."""
        value = self.input(position)
        if value is None:
            return self.attributes.get(name, default)
        if not is_constant(value):
            raise Refusal(
                f"takes its {name} from the data, and voxc needs fixed shapes; export it as a constant",
                Limitation.SETTING_FROM_DATA,
            )
        return array_of(value).tolist()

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
        shape = np.broadcast_shapes(*shapes)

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

    def check_table(self, entries: int) -> None:
        """Before a converter makes a constant whose size the model chooses."""
        ConstantBudget().charge(8 * entries, "its table of positions")

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if shape_of(value) == tuple(shape):
            return value
        if is_constant(value):
            return constant(array_of(value).reshape(shape))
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
        return self.emit(relax.call_dps_packed(symbol, list(inputs), relax.TensorType(shape, dtype or dtypes[0])))


Converter = Callable[[Site], Value | list[Value] | None]  # None leaves the node to TVM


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
    return tuple(int(size) for size in value.ty.shape.values)


def dtype_of(value: Value) -> str:
    return str(value.ty.dtype.dtype)


def fits_template(value: Value) -> bool:
    shape = shape_of(value)
    return dtype_of(value) in FLOATS and len(shape) <= 5 and 0 not in shape


def axis_of(axis: int, value: Value) -> int:
    rank = len(shape_of(value))
    if not -rank <= axis < rank:
        raise Refusal(f"names axis {axis} of a tensor of shape {shape_of(value)}; check the model")
    return axis % rank
