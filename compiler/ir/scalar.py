"""Scalar expressions: what an elementwise operator, a prologue or an epilogue does to one element."""

from collections.abc import Sequence
from dataclasses import dataclass, field

BINARY = ("add", "subtract", "multiply", "divide", "prelu")
COMMUTATIVE = ("add", "multiply")


@dataclass(frozen=True)
class Step:
    """One of the functions of `te_ops.scalars`. Its arguments count the expression's inputs, and then its steps."""

    function: str
    arguments: tuple[int, ...]
    constants: tuple[float | str, ...] = ()


@dataclass(frozen=True)
class Elementwise:
    """Its value is that of its last step, or with no steps of its input. Half floats are float32 from end to end.

    Inputs: tensors of the output's rank, which broadcast to it. At least one has its shape.
    """

    inputs: int = 1
    steps: tuple[Step, ...] = ()
    words: tuple[str, ...] = field(default=(), compare=False, repr=False)  # what a profile calls it

    @classmethod
    def of(cls, function: str, constants: Sequence[float | str] = ()) -> "Elementwise":
        """`constants` is (slope,) for leaky_relu, (alpha,) for elu, (lowest, highest) for clip, (dtype,) for cast."""
        count = 2 if function in BINARY else 1
        return cls(count, (Step(function, tuple(range(count)), tuple(constants)),), (function,))

    @classmethod
    def chain(cls, links: Sequence["Elementwise"]) -> "Elementwise":
        """Each takes the value of the one before, and brings its other inputs."""
        composer = Composer(1 + sum(link.inputs - 1 for link in links))
        value, operands = 0, iter(range(1, composer.inputs))
        for link in links:
            value = composer.add(link, [value, *(next(operands) for _ in range(link.inputs - 1))])
        return composer.finished()

    @property
    def function(self) -> str:
        """The name of its only step, if that takes the inputs in order."""
        is_plain = len(self.steps) == 1 and self.steps[0].arguments == tuple(range(self.inputs))
        return self.steps[0].function if is_plain else ""


COPY = Elementwise()


class Composer:
    """Joins expressions into one, in which each distinct step is taken once."""

    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self._steps: dict[Step, int] = {}
        self._words: list[str] = []

    def add(self, expression: Elementwise, arguments: Sequence[int]) -> int:
        """The number of its value."""
        values = list(arguments)
        for step in expression.steps:
            own = [values[number] for number in step.arguments]
            if step.function in COMMUTATIVE:  # the running value comes first, whichever way round the model has it
                own.sort(key=lambda number: -number if number >= self.inputs else number)
            moved = Step(step.function, tuple(own), step.constants)
            values.append(self._steps.setdefault(moved, self.inputs + len(self._steps)))
        self._words += expression.words
        return values[-1]

    def finished(self) -> Elementwise:
        return Elementwise(self.inputs, tuple(self._steps), tuple(self._words))
