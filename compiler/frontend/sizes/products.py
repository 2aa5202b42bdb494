"""Matrix products that test no open size. PyTorch's choose a path by layouts, and by which axes are 1.

Each gives None for a form that it leaves to PyTorch.
"""

import math
import string
from typing import Any

import torch
from torch import Tensor

from ..pytorch import private


def _viewed(x: Tensor, *shape: Any) -> Tensor:
    """The copy costs nothing in the compiled model, where a tensor has no layout yet."""
    return x.clone(memory_format=torch.contiguous_format).view(shape)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if input.dim() < 3 or weight.dim() != 2 or (bias is not None and bias.dim() != 1):
        return None
    *outer, terms = input.shape
    rows = _viewed(input, math.prod(outer), terms)
    return (rows.mm(weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())).view(*outer, weight.shape[0])


def matmul(input: Tensor, other: Tensor) -> Tensor | None:
    if min(input.dim(), other.dim()) < 2:
        return None
    if other.dim() == 2:
        return linear(input, other.t())
    batch = torch.broadcast_shapes(input.shape[:-2], other.shape[:-2])  # type: ignore[no-untyped-call]
    a, b = (_viewed(x.expand(*batch, *x.shape[-2:]), math.prod(batch), *x.shape[-2:]) for x in (input, other))
    return a.bmm(b).view(*batch, a.shape[1], b.shape[2])


def einsum(equation: Any, *operands: Any) -> Tensor | None:
    """A sum of products of two tensors, in which nothing broadcasts and each letter stands in two or three terms."""
    operands = tuple(operands[0]) if len(operands) == 1 and not isinstance(operands[0], Tensor) else operands
    if not isinstance(equation, str) or len(operands) != 2 or "->" not in equation or equation.count(",") != 1:
        return None
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    leading = string.digits[: operands[0].dim() - len(terms[0].replace("...", ""))]
    first, second, result = terms = [term.replace("...", leading) for term in terms]
    if any(len(set(term)) != len(term) for term in terms) or any("".join(terms).count(c) < 2 for c in "".join(terms)):
        return None
    if (len(first), len(second)) != (operands[0].dim(), operands[1].dim()):
        return None
    sizes = dict(zip(first, operands[0].shape))
    if not all(private.statically_known_true(sizes.setdefault(c, n) == n) for c, n in zip(second, operands[1].shape)):
        return None
    batch = [letter for letter in result if letter in first and letter in second]
    rows, columns = ([letter for letter in result if letter not in other] for other in (second, first))
    summed = [letter for letter in first if letter not in result]

    def matrices(x: Tensor, term: str, *groups: list[str]) -> Tensor:
        order = [term.index(letter) for group in groups for letter in group]
        return _viewed(x.permute(order), *(math.prod(sizes[letter] for letter in group) for group in groups))

    a, b = matrices(operands[0], first, batch, rows, summed), matrices(operands[1], second, batch, summed, columns)
    letters = batch + rows + columns
    return a.bmm(b).view([sizes[letter] for letter in letters]).permute([letters.index(letter) for letter in result])
