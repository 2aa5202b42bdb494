"""Writes ONNX nodes, and lists which of PyTorch's operators have a translation into them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from voxc_runtime import VoxcError

from ...ir.sizes import Atom, Named, Size, Undecided, bounds, is_open, of_atom
from ..onnx.input_shapes import DTYPES
from ..sizes.symbols import Symbols
from . import private

OPSET = 21
TRAINING = "as in training mode; call model.eval() first"
RANDOM = f"is random, like dropout, {TRAINING}"
_PREDICATES = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
# The only arguments that a translation need not take. None of them changes a value.
WITHOUT_EFFECT = frozenset(
    ("layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit", "sparse_grad", "cudnn_enabled")
)


class Untranslatable(Exception):
    """Its text follows the name of the operator."""


def _binary(operator: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda a, b: a.writer.node(operator, *((b, a) if reflected else (a, b)))


@dataclass(frozen=True, eq=False)
class Value:
    writer: "Writer"
    name: str
    dtype: torch.dtype
    example: Any = None  # PyTorch's tensor without data. An operator's arguments have one.

    @property
    def shape(self) -> list[int]:
        return self.writer.symbols.shape(self.example.shape)

    @property
    def rank(self) -> int:
        return len(self.example.shape)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def to(self, dtype: torch.dtype) -> "Value":
        if dtype == self.dtype:
            return self
        return Value(self.writer, self.writer.node("Cast", self, to=element_type(dtype)).name, dtype, self.example)

    def reshape(self, shape: Sequence[int]) -> "Value":
        is_same = self.example is not None and self.shape == list(shape)
        return self if is_same else self.writer.node("Reshape", self, list(shape))

    def permute(self, order: Sequence[int]) -> "Value":
        return self if list(order) == sorted(order) else self.writer.node("Transpose", self, perm=list(order))

    def __neg__(self) -> "Value":
        return self.writer.node("Neg", self) if self.dtype.is_signed else self.writer.node("Sub", 0, self)

    def __invert__(self) -> "Value":
        return self.writer.node("Not", self)

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("Add", "Sub", "Mul", "Div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_binary(name, True) for name in ("Add", "Sub", "Mul", "Div"))
    __lt__, __gt__, __and__, __or__ = map(_binary, ("Less", "Greater", "And", "Or"))


class Writer:
    """`writer.Add(x, 1)` is a node. A number takes the dtype of the values beside it, and a list is of int64.

    An open size is a `Size` in every shape and argument, and becomes arithmetic on the shapes of the inputs.
    """

    def __init__(self, symbols: Symbols) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Tensor] = {}
        self.label = ""  # of the call that is being translated
        self.result: Any = None  # its example
        self.symbols = symbols
        self._sizes: dict[int, Value] = {}

    @property
    def shape(self) -> list[int]:
        """Of the call's first result."""
        return self.symbols.shape((self.result if isinstance(self.result, Tensor) else self.result[0]).shape)

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.node(operator, *inputs, **attributes)

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        if is_open(list(attributes.values())):
            raise Undecided("it computes a setting from one")
        typed = inputs[operator == "Where" :]
        dtype = next(value.dtype for value in typed if isinstance(value, Value))
        names = ["" if value is None else self._as_input(value, dtype).name for value in inputs]
        name = f"{self.label}:{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [name], self.label, **attributes))
        dtype = torch.bool if operator in _PREDICATES else torch.int64 if operator.startswith("Arg") else dtype
        return Value(self, name, dtype)

    def next_output(self, dtype: torch.dtype) -> Value:
        """Of the last node."""
        outputs = self.nodes[-1].output
        outputs.append(f"{outputs[0]}:{len(outputs)}")
        return Value(self, outputs[-1], dtype)

    def constant(self, value: Any, dtype: torch.dtype | None = None) -> Value:
        if isinstance(value, Size):
            return self._size(value).to(dtype or torch.int64)
        if isinstance(value, list) and is_open(tuple(value)):
            return self.Concat(*(self.Unsqueeze(self.constant(size), [0]) for size in value), axis=0)
        if not isinstance(value, Tensor):
            is_whole = not isinstance(value, float)
            value = torch.tensor(value, dtype=torch.int64 if is_whole else torch.float64, device="cpu")
        name = f"constant:{len(self.constants)}"
        tensor = self.constants[name] = value.detach().to(dtype or value.dtype)
        return Value(self, name, tensor.dtype, tensor)

    def of_type(self, value: Any, dtype: torch.dtype) -> Value:
        """A value or a number."""
        return value.to(dtype) if isinstance(value, Value) else self.constant(value, dtype)

    def measure(self, port: Value, shape: Sequence[int]) -> None:
        """An input gives the sizes that its open axes have."""
        for axis, size in enumerate(shape):
            if isinstance(size, Size) and size not in self._sizes:
                found = self.Gather(self.Shape(port), self.constant(axis))
                self._sizes[size] = Value(self, found.name, torch.int64)

    def _size(self, size: int) -> Value:
        if not isinstance(size, Size):
            return self.constant(size)
        if size not in self._sizes:
            terms = [
                [*map(self._atom, own), *[self.constant(c)] * (c != 1 or not own)] for own, c in size.terms.items()
            ]
            self._sizes[size] = functools.reduce(self.Add, (functools.reduce(self.Mul, own) for own in terms))
        return self._sizes[size]

    def _atom(self, atom: Atom) -> Value:
        if (size := of_atom(atom)) not in self._sizes and not isinstance(atom, Named):
            a, b = self._size(atom.a), self._size(atom.b)
            if atom.function == "//":  # ONNX's quotient rounds towards zero, and its remainder is Python's
                self._sizes[size] = (a if bounds(atom.a)[0] >= 0 else a - self.Mod(a, b)) / b
            else:
                self._sizes[size] = self.node(atom.function.title(), a, b)
        return self._sizes[size]

    def _as_input(self, value: Any, dtype: torch.dtype) -> Value:
        if isinstance(value, Value):
            return value
        return self.constant(value, dtype if isinstance(value, int | float | Size) else None)


def element_type(dtype: torch.dtype) -> int:
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise VoxcError(f"the model has {name} tensors, which are not supported; convert them with .float()")
    return int(onnx.TensorProto.DataType.Value({"float32": "FLOAT", "float64": "DOUBLE"}.get(name, name.upper())))


def initializer(name: str, tensor: Tensor) -> onnx.TensorProto:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    element_type(tensor.dtype)
    return numpy_helper.from_array(tensor.numpy(force=True), name)


# What happens to an operator's tensors before its translation gets them:
#   "kept": nothing;
#   "promoted": they take the result's dtype;
#   "widened": the same, but float32 stands for float16, so that a formula is rounded once.
Dtypes = Literal["kept", "promoted", "widened"]
Function = TypeVar("Function", bound=Callable[..., Any])

TRANSLATIONS: dict[Any, tuple[Callable[..., Any], Dtypes]] = {}
FOLDED: set[Any] = set()  # those whose translation is only for open sizes; otherwise PyTorch computes them


def overloads(name: str) -> list[Any]:
    """Those that change no argument. The name is of `torch.ops.aten`, or begins with another namespace."""
    space, _, name = name.rpartition(".")
    packet = getattr(getattr(torch.ops, space or "aten"), name, None)  # not every release has every one
    found = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [each for each in found if private.dispatch_has_kernel(each.name()) and not private.schema(each).is_mutable]


def translates(names: str, dtypes: Dtypes = "kept") -> Callable[[Function], Function]:
    """A translation takes the writer, the first argument, and the others by PyTorch's names.

    It serves only the overloads whose every argument it takes, so none is dropped.
    """

    def register(function: Function) -> Function:
        for operator in (each for name in names.split() for each in overloads(name)):
            others = [each.name for each in private.schema(operator).arguments[1:] if each.name not in WITHOUT_EFFECT]
            try:
                inspect.signature(function).bind(None, None, **dict.fromkeys(map(keyword, others)))
            except TypeError:
                continue
            TRANSLATIONS[operator] = (function, dtypes)
        return function

    return register


def keyword(argument: str) -> str:
    return "x" if argument == "self" else argument
