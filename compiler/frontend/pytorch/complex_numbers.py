"""Complex tensors inside a model, as in a rotary embedding: a pair of real ones."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from . import private
from .elementwise import angle, hypotenuse
from .writer import TRANSLATIONS, Untranslatable, Value, Writer, translates

# These treat both parts alike.
_LINEAR = frozenset(
    ("view", "_unsafe_view", "squeeze", "unsqueeze", "expand", "permute", "repeat", "slice", "select", "cat", "flip")
    + ("roll", "clone", "alias", "detach", "lift_fresh_copy", "resolve_conj", "index", "index_select", "neg")
    + ("sum", "mean")
)


@dataclass(frozen=True)
class Complex:
    real: Value
    imaginary: Value

    @staticmethod
    def split(pairs: Value) -> "Complex":
        return Complex(*(pairs.writer.Gather(pairs, pairs.writer.constant(side), axis=-1) for side in (0, 1)))

    def joined(self) -> Value:
        g = self.real.writer
        return g.Concat(g.Unsqueeze(self.real, [-1]), g.Unsqueeze(self.imaginary, [-1]), axis=-1)


def with_example(value: Value | Complex, example: Tensor) -> Complex:
    if isinstance(value, Value):  # a constant
        value = Complex(*(value.writer.constant(part) for part in (value.example.real, value.example.imag)))
    part = torch.empty(example.shape, dtype=example.dtype.to_real(), device="meta")
    return Complex(*(replace(each.to(part.dtype), example=part) for each in (value.real, value.imaginary)))


def takes_part(result: Any, arguments: Any) -> bool:
    leaves = private.pytree.tree_leaves((result, arguments))
    return any(
        isinstance(each, Complex | complex) or (isinstance(each, Tensor) and each.is_complex()) for each in leaves
    )


def translate(g: Writer, target: Any, arguments: dict[str, Any]) -> Any:
    name, (function, _) = target.overloadpacket.__name__, TRANSLATIONS[target]
    first, others = next(iter(arguments.values())), dict(list(arguments.items())[1:])
    dtype = private.pytree.tree_leaves(g.result)[0].dtype.to_real()

    def parts(value: Any) -> tuple[Value, Value]:
        if isinstance(value, Complex):
            return value.real.to(dtype), value.imaginary.to(dtype)
        if isinstance(value, Value):
            return value.to(dtype), replace(g.Expand(g.constant(0, dtype), value.shape), example=value.example)
        return g.constant(float(value.real), dtype), g.constant(float(value.imag), dtype)

    if name in _LINEAR:
        split = (private.pytree.tree_map(lambda value: parts(value)[side], first) for side in (0, 1))  # noqa: B023
        return Complex(*(function(g, part, **others) for part in split))
    a, b = parts(first)
    c, d = parts(others["other"]) if "other" in others else (a, b)
    match name:
        case "view_as_complex":
            return Complex.split(first)
        case "view_as_real":
            return Complex(a, b).joined()
        case "complex":
            return Complex(g.Expand(a, g.shape), g.Expand(others["imag"], g.shape))
        case "polar":
            return Complex(a * g.Cos(others["angle"]), a * g.Sin(others["angle"]))
        case "_to_copy" | "convert_element_type":
            return Complex(a, b) if g.result.is_complex() else a if dtype != torch.bool else a | b
        case "_conj":
            return Complex(a, -b)
        case "abs":
            return hypotenuse(g, a, b)
        case "angle":
            return angle(g, b, a)
        case "exp":
            return Complex(g.Exp(a) * g.Cos(b), g.Exp(a) * g.Sin(b))
        case "add" if others.get("alpha", 1) == 1:
            return Complex(a + c, b + d)
        case "sub" if others.get("alpha", 1) == 1:
            return Complex(a - c, b - d)
        case "mul":
            return Complex(a * c - b * d, a * d + b * c)
        case "div":
            length = hypotenuse(g, c, d)
            c, d = c / length, d / length
            return Complex((a * c + b * d) / length, (b * c - a * d) / length)
    raise Untranslatable("is not supported on complex tensors; compute with their real and imaginary parts")


# On real tensors. Those that have no meaning there are listed so that they are not decomposed.
translates("view_as_complex view_as_real _conj complex polar")(lambda g, x, imag=None, angle=None: x)
translates("angle", "widened")(lambda g, x: g.Where(g.IsNaN(x), x, (x < 0).to(x.dtype) * torch.pi))
