"""What the templates of layers have in common: a default that is the cheapest of all knobs, and the epilogue."""

import itertools
from collections.abc import Sequence
from typing import Self

from ....ir.kernel import arithmetic_dtype, item_bytes
from ....ir.layers import LayerKernel
from ....target import CudaTarget
from ....te_ops.scalars import evaluate
from ....te_ops.stages import Expr
from ..cost import CostedTemplate
from ..warps.statements import Code
from ..warps.tensors import WORD_BYTES, Arguments, Position


class OfLayer(CostedTemplate[LayerKernel]):
    @classmethod
    def default(cls, kernel: LayerKernel, target: CudaTarget) -> Self:
        space = cls.space(kernel, target)
        return cls.best((cls(**dict(zip(space, each))) for each in itertools.product(*space.values())), kernel, target)


def arithmetic_of(kernel: LayerKernel) -> str:
    return arithmetic_dtype(kernel.views["source"].dtype)


def registers_of_number(kernel: LayerKernel) -> int:
    return item_bytes(arithmetic_of(kernel)) // WORD_BYTES


def up_to(choices: Sequence[int], size: int) -> list[int]:
    """The choices up to the first that covers the size."""
    return [each for each, before in zip(choices, (0, *choices)) if before < max(size, 1)]


def write_result(
    code: Code, arguments: Arguments, kernel: LayerKernel, position: Position, values: Sequence[Expr], axis: int
) -> None:
    """Neighbours along an axis, through the epilogue."""
    operands = [each.read(position, len(values), axis=axis) for each in arguments.operands("epilogue", kernel.epilogue)]
    finished = [code.value(evaluate(kernel.epilogue.expression, inputs)) for inputs in zip(values, *operands)]
    arguments["result"].write(position, finished, axis)
