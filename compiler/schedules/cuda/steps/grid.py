"""Scheduling steps for a GPU. Each outermost stage is a launch, and each iteration of its parallel loops a thread."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from ....codegen.cuda import THREADS, THREADS_ATTRIBUTE
from ....ir.sizes import is_open, typical
from ....te_ops.functions import let
from ....te_ops.operands import Operands, Position
from ....te_ops.stages import QUOTIENT, REMAINDER, Axes, Element, Expr, Index, Stage, compute, index, reduce
from ...nest import Nest
from ...template import ceil_div, even_part
from ..cost import channel_lanes

_FAN_IN = 64  # terms that one thread adds from memory


def coordinates(flat: Expr, sizes: Sequence[int]) -> list[Expr]:
    """As `unravel`, for sizes that may be open."""
    indices = []
    for size in reversed(sizes[1:]):
        if is_open(size):
            flat, rest = (tirx.call_intrin("int64", part, index(flat), index(size)) for part in (QUOTIENT, REMAINDER))
        else:
            flat, rest = flat // size, flat % size
        indices.append(rest)
    return [flat, *reversed(indices)]


def anywhere(at: Expr, size: int) -> Expr:
    """An index below a size. If that is open, TVM must not see the index, since it cannot prove that it stays below."""
    return tirx.call_intrin("int64", QUOTIENT, index(at), index(1)) if is_open(size) else at


class Grid(Nest):
    def launch(
        self, stage: Stage, threads: Sequence[str] = (), unrolled: Sequence[str] = (), vector: str | None = None
    ) -> None:
        """A thread for each point of `threads`, by default all the axes. Neighbours differ in the last."""
        self.arrange(stage, threads or list(stage.axes), unrolled, vector)
        self.parallel(stage, threads or list(stage.axes))

    def in_registers(
        self,
        stage: Stage,
        consumer: Stage,
        axis: str,
        rolled: Sequence[str] = (),
        unrolled: Sequence[str] = (),
        vector: str | None = None,
    ) -> None:
        """An array stays in registers only if every loop that indexes it is unrolled."""
        self.compute_at(stage, consumer, axis)
        self.schedule.set_scope(self.block(stage), 0, "local")
        self.arrange(stage, rolled, unrolled, vector)
        if stage.reduced:
            self.zero_before(stage, next(own for own in (*rolled, *unrolled) if own in stage.reduced))

    def load(self, stage: Stage, at: Index) -> Expr:
        """An element of a stage, for a statement that is added to the scheduled function."""
        buffer = self.schedule.get(self.block(stage)).writes[0].source
        return tirx.BufferLoad(buffer, [index(at[axis]) for axis in stage.axes])

    def cooperate(self, stage: Stage, axes: Sequence[str]) -> None:
        """The loops over `axes` become the threads of one block, as a loop named "thread"."""
        loops = self.loops(stage)
        loops["thread"] = self.schedule.fuse(*(loops.pop(axis) for axis in axes))
        self.schedule.bind(loops["thread"], "threadIdx.x")

    def annotate_last(self, stage: Stage, axis: str, key: str, value: int) -> None:
        """After the accumulators' clearing has been split off, which would copy the annotation."""
        self._deferred.append(lambda: self.schedule.annotate(self.loops(stage)[axis], key, value))


class Output:
    """The epilogue and the store. `locate` gives the true position of a point in tile space, and whether it exists.

    `channels` says that the axis "lane" runs along the channels, and never crosses a multiple of that number.
    """

    def __init__(
        self,
        operands: Operands,
        axes: Axes,
        value: Element,
        locate: Callable[[Index], tuple[Position, Expr]],
        channels: int | None = None,
    ) -> None:
        assert operands.kernel.result
        self._operands, self._view = operands, operands.kernel.result
        in_vectors = bool(channels and channel_lanes(self._view, channels) == axes["lane"] > 1)
        self.vector = "lane" if in_vectors else None

        def of_vector(at: Index) -> tuple[Position, Expr]:
            (sample, channel, *voxel), inside = locate(at.but(lane=index(0)))
            return (sample, channel + at.lane, *voxel), inside

        def finished(at: Index) -> Expr:
            position, inside = of_vector(at)
            zero = operands.constant(0)
            return let(value(at), lambda total: tirx.if_then_else(inside, operands.finish(total, position), zero))

        self._locate = of_vector if in_vectors else locate
        self._finished = compute("finished", axes, finished) if in_vectors else None
        self.stage = compute(
            "result", axes, self._finished or (lambda at: operands.finish(value(at), self._locate(at)[0]))
        )

    def grid(self, weights: Stage | None = None) -> Grid:
        return Grid(self._operands.parameters(weights=weights, result=self.stage))

    def arrange(self, grid: Grid, outer: Sequence[str], unrolled: Sequence[str]) -> None:
        """`unrolled` leaves out the lane."""
        if not self._finished:
            grid.arrange(self.stage, outer, [*unrolled, *({"lane"} & {*self.stage.axes} - {*outer})], None)
            return
        grid.arrange(self.stage, outer, unrolled)
        grid.in_registers(self._finished, self.stage, [*outer, *unrolled][-1], unrolled=["lane"])

    def launch(self, grid: Grid, threads: Sequence[str] = (), unrolled: Sequence[str] = ()) -> None:
        self.arrange(grid, threads or list(self.stage.axes), unrolled)
        grid.parallel(self.stage, threads or list(self.stage.axes))

    def function(self, grid: Grid, threads: int = THREADS) -> Any:
        return grid.scattered(self.stage, self._view, self._locate).with_attr(THREADS_ATTRIBUTE, threads)


class Tree:
    """For each point of `axes`, the sum of `term` over `count` parts, in an order that only the shapes decide.

    Launches of its own add the parts up until one thread can typically finish. `rest` gives what is then left.
    """

    def __init__(self, axes: Axes, count: int, term: Callable[[Index, Expr], Expr]) -> None:
        self._levels: list[tuple[Stage, Stage]] = []
        self.count = count
        self.rest: Callable[[Index, Expr], Expr] = lambda at, part: term(at, anywhere(part, count))
        while typical(self.count) > _FAN_IN:
            self._add_level(axes)

    def _add_level(self, axes: Axes) -> None:
        count, term, name = self.count, self.rest, f"level{len(self._levels)}"
        terms = even_part(typical(count), _FAN_IN)

        def guarded_term(at: Index) -> Expr:
            value = term(at, part := at.part_of_level * terms + at.term)
            return tirx.if_then_else(part < count, value, tirx.const(0, str(value.ty.dtype)))

        sums = reduce(f"{name}_sums", {"part_of_level": ceil_div(count, terms), **axes}, {"term": terms}, guarded_term)
        level = compute(name, sums.axes, sums)
        self._levels.append((sums, level))
        self.count, self.rest = ceil_div(count, terms), lambda at, part: level(at, part_of_level=anywhere(part, count))

    def schedule(self, grid: Grid) -> None:
        for sums, level in self._levels:
            grid.launch(level)
            grid.in_registers(sums, level, list(level.axes)[-1], rolled=["term"])


class Total:
    """A result whose every element is a sum of parts that an earlier launch wrote."""

    def __init__(
        self,
        operands: Operands,
        axes: Axes,
        count: int,
        term: Callable[[Index, Expr], Expr],
        locate: Callable[[Index], tuple[Position, Expr]],
    ) -> None:
        self._tree = tree = Tree(axes, count, term)
        dtype = "float64" if is_open(tree.count) and operands.dtype == "float32" else operands.dtype  # it may be long
        self._total = reduce("added", axes, {"term": tree.count}, lambda at: tree.rest(at, at.term).astype(dtype))
        self.output = Output(operands, axes, lambda at: self._total(at).astype(operands.dtype), locate)

    def schedule(self, grid: Grid) -> None:
        self._tree.schedule(grid)
        self.output.launch(grid)
        grid.in_registers(self._total, self.output.stage, list(self._total.axes)[-1], rolled=["term"])
