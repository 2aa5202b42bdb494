"""A batch of matrix products in shared-memory and register tiles: the core of the implicit GEMMs and of Winograd.

At each step a block's threads fetch a slice of both factors into shared memory together, and then each thread adds the
outer products of its own rows and columns to its registers.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ....codegen.buffering import BUFFERS, FETCHED
from ....ir.kernel import Kernel, arithmetic_dtype
from ....ir.sizes import typical
from ....te_ops.stages import Axes, Expr, Index, Stage, compute, index, reduce, unravel
from ...template import ceil_div, element_bytes, even_part
from ..cost import Cost, round_up, vector_lanes, words
from .grid import Grid, anywhere

_REGISTERS = ("row_vector", "row", "column_vector", "lane")
_SPARE_REGISTERS = 32  # for indices and the epilogue


@dataclass(frozen=True)
class Access:
    """How a factor lies in memory. Neighbouring threads take neighbouring addresses, `lanes` at a time."""

    along_terms: bool  # or else along its lines: the rows of the left factor, or the columns of the right
    lanes: int
    instructions: int = 4  # for the address of one access


@dataclass(frozen=True)
class Factor:
    """`fetch(at, line, term, lane)` is an element as stored, and `finish(element, at, line, term, lane)` its value.

    The line and the term are those of lane 0, and either may be past the end. Terms there must give 0.
    """

    access: Access
    fetch: Callable[[Index, Expr, Expr, Expr], Expr]
    finish: Callable[[Expr, Index, Expr, Expr, Expr], Expr] = lambda element, *place: element


@dataclass(frozen=True)
class Tiles:
    """The knobs of a product, which a template inherits."""

    block: tuple[int, ...]  # rows and columns of a block
    registers: tuple[int, ...]  # rows and columns of a thread
    depth: int  # terms in one step
    buffers: int  # copies of the shared tiles; a second one saves a barrier in each step


def tile_space(rows: int, columns: int) -> dict[str, Sequence[Any]]:
    def sizes(options: Sequence[int], size: int) -> list[int]:
        return [option for option in options if option < 2 * size or option <= 32]

    return {
        "block": list(itertools.product(sizes((32, 64, 128, 256), rows), sizes((8, 16, 32, 64, 128), columns))),
        "registers": ((4, 4), (8, 4), (4, 8), (8, 8)),
        "depth": (8, 16, 32),
        "buffers": (1, 2),
    }


def likely_knobs(rows: int, columns: int, last: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """The tiles that a default considers, each with every choice for the template's own knob."""
    space = tile_space(rows, columns)
    return itertools.product(space["block"], space["registers"], (8, 16), (2,), last)


@dataclass(frozen=True)
class Shape:
    """The sum over `terms` is cut into splits, which different blocks take, and those into runs."""

    kernel: Kernel
    tiles: Tiles
    batch: Axes
    rows: int
    columns: int
    terms: int
    most_splits: int = 1
    longest_run: int | None = None  # terms in one accumulator

    @property
    def _split_steps(self) -> int:
        """With an open number of terms, a split keeps its typical length and the splits grow."""
        return ceil_div(ceil_div(typical(self.terms), self.tiles.depth), self.most_splits)

    @property
    def steps(self) -> int:
        """Of a run."""
        steps = self._split_steps
        return even_part(steps, self.longest_run // self.tiles.depth) if self.longest_run else steps

    @property
    def runs(self) -> int:
        return ceil_div(self._split_steps, self.steps)

    @property
    def splits(self) -> int:
        return ceil_div(self.terms, self.runs * self.steps * self.tiles.depth)

    @property
    def padded_terms(self) -> int:
        return self.splits * self.runs * self.steps * self.tiles.depth

    @property
    def padded_columns(self) -> int:
        return round_up(self.columns, self.tiles.block[1])

    @property
    def right_axes(self) -> Axes:
        """Of the right factor, stored whole."""
        return {**self.batch, "term": self.padded_terms, "column": self.padded_columns}

    @property
    def threads(self) -> int:
        return math.prod(self.tiles.block) // math.prod(self.tiles.registers)

    @property
    def blocks(self) -> dict[str, int]:
        counts = map(ceil_div, (self.rows, self.columns), self.tiles.block)
        return {**self.batch, "split": self.splits, **dict(zip(("row_block", "column_block"), counts))}

    @property
    def stored_bytes(self) -> int:
        """Of every split's product."""
        return math.prod(self.blocks.values()) * math.prod(self.tiles.block) * element_bytes(self.kernel)

    def cost(self, left: Access, right: Access, moved_bytes: float) -> Cost:
        (rows, columns), depth, size = self.tiles.registers, self.tiles.depth, words(self.kernel)
        numbers, addresses = rows * columns * min(self.runs, 2) + 2 * (rows + columns), 0
        # A warp's read of a vector from shared memory takes as long as eight multiply-adds.
        step = depth * size * (rows * columns + 2 * (rows + columns)) + 40 / self.tiles.buffers
        shared = 0
        for access, lines in zip((left, right), self.tiles.block):
            accesses = ceil_div(lines * depth // access.lanes, self.threads)
            numbers, addresses = numbers + accesses * access.lanes, addresses + accesses * access.instructions // 4
            step += accesses * (access.instructions + 12 + 4 * access.lanes * access.along_terms)
            shared += depth * (lines + vector_lanes(self.kernel) * access.along_terms)
        return Cost(
            blocks=math.prod(self.blocks.values()),
            threads=self.threads,
            registers=numbers * size + addresses + _SPARE_REGISTERS,
            instructions=self.runs * (self.steps * step + rows * columns) + 6 * rows * columns + 150,
            moved_bytes=moved_bytes,
            shared_bytes=shared * self.tiles.buffers * element_bytes(self.kernel),
        )


class _SharedTile:
    """One step's slice of a factor. It is stored term by term, so that a thread reads its lines as vectors."""

    def __init__(self, name: str, shape: Shape, factor: Factor, side: int) -> None:
        access, lines, depth = factor.access, shape.tiles.block[side], shape.tiles.depth
        self._access = access
        slow, fast = (lines, depth) if access.along_terms else (depth, lines)
        fast_threads = min(fast // access.lanes, shape.threads)
        slow_threads = min(slow, shape.threads // fast_threads)
        slow_axes = {"slow": slow // slow_threads, "slow_thread": slow_threads}
        fast_axes = {"fast": fast // access.lanes // fast_threads, "fast_thread": fast_threads, "lane": access.lanes}
        self._terms, self._lines = (fast_axes, slow_axes) if access.along_terms else (slow_axes, fast_axes)

        def place(at: Index) -> tuple[Index, Expr, Expr, Expr]:
            slow, fast = (
                at.slow * slow_threads + at.slow_thread,
                (at.fast * fast_threads + at.fast_thread) * access.lanes,
            )
            line, term = (slow, fast) if access.along_terms else (fast, slow)
            step = (at.split * shape.runs + at.run) * shape.steps + at.step
            return at, at[("row_block", "column_block")[side]] * lines + line, step * depth + term, at.lane

        axes = {**shape.blocks, "run": shape.runs, "step": shape.steps, **self._terms, **self._lines}
        self._fetched = fetched = compute(f"{FETCHED}_{name}", axes, lambda at: factor.fetch(*place(at)))
        self._is_copy = factor.finish is Factor.finish
        self.stage = compute(f"{name}_tile", axes, lambda at: factor.finish(fetched(at), *place(at)))

    def __call__(self, at: Index, line: Expr) -> Expr:
        place = {
            axis: own
            for flat, axes in ((at.term, self._terms), (line, self._lines))
            for axis, own in zip(axes, unravel(flat, list(axes.values())))
        }
        return self.stage(at, **place)

    def schedule(self, grid: Grid, consumer: Stage, padding: int) -> None:
        stage, threads = self.stage, ["slow_thread", "fast_thread"]
        grid.schedule.set_scope(grid.block(stage), 0, "shared")
        grid.compute_at(stage, consumer, "step")
        if self._access.along_terms:  # or the lanes of a vector, and all the terms, would fall on one bank
            lines = math.prod(self._lines.values())
            grid.schedule.storage_align(grid.block(stage), 0, list(stage.axes).index("lane"), lines, padding)
        in_vectors = self._access.lanes > 1
        stores_vectors = in_vectors and self._is_copy and not self._access.along_terms
        grid.arrange(stage, threads, *_innermost(["slow", "fast", "lane"], stores_vectors))
        grid.cooperate(stage, threads)
        grid.in_registers(self._fetched, stage, "thread", (), *_innermost(["slow", "fast", "lane"], in_vectors))


def _innermost(axes: Sequence[str], in_vectors: bool) -> tuple[Sequence[str], str | None]:
    return (axes[:-1], axes[-1]) if in_vectors else (axes, None)


class Product:
    """A thread's rows, and its columns, are vectors a warp's width apart, so that shared reads meet no bank twice."""

    def __init__(self, shape: Shape, left: Factor, right: Factor) -> None:
        self.shape, tiles, lanes = shape, shape.tiles, vector_lanes(shape.kernel)
        self.dtype = arithmetic_dtype(shape.kernel.dtype)
        (high, wide), blocks = tiles.registers, shape.blocks
        self._rows = {"row_vector": high // lanes, "y": tiles.block[0] // high, "row": lanes}
        self._columns = {"column_vector": wide // lanes, "x": tiles.block[1] // wide, "lane": lanes}
        outer = {**shape.batch, "split": shape.splits, "row_block": blocks["row_block"]}
        # In this order, a stored product is a plain padded matrix.
        self.axes = {**outer, **self._rows, "column_block": blocks["column_block"], **self._columns}

        self._tiles = (_SharedTile("left", shape, left, 0), _SharedTile("right", shape, right, 1))
        terms = {"step": shape.steps, "term": tiles.depth}
        common = {**blocks, "run": shape.runs, **terms}
        rows = compute("rows", {**common, **self._rows}, lambda at: self._tiles[0](at, _flat(at, self._rows)))
        columns = compute(
            "columns", {**common, **self._columns}, lambda at: self._tiles[1](at, _flat(at, self._columns))
        )
        self._fragments = (rows, columns)
        self._run = reduce("sums", {**self.axes, "run": shape.runs}, terms, lambda at: rows(at) * columns(at))
        self._total = reduce("total", self.axes, {"run": shape.runs}, self._run) if shape.runs > 1 else None

    def __call__(self, at: Index) -> Expr:
        return self._total(at) if self._total else self._run(at, run=0)

    def row(self, at: Index) -> Expr:
        return at.row_block * self.shape.tiles.block[0] + _flat(at, self._rows)

    def column(self, at: Index) -> Expr:
        return at.column_block * self.shape.tiles.block[1] + _flat(at, self._columns)

    def find(self, row: Expr, column: Expr) -> dict[str, Expr]:
        """The inverse of `row` and `column`."""
        place: dict[str, Expr] = {}
        for flat, block, axes in ((row, "row_block", self._rows), (column, "column_block", self._columns)):
            place |= zip((block, *axes), unravel(index(flat), [self.axes[block], *axes.values()]))
        return place | {"row_block": anywhere(place["row_block"], self.shape.rows)}

    @property
    def loop_order(self) -> tuple[list[str], Sequence[str]]:
        """For the stage that consumes it: the outer loops, and those that are unrolled around the lane."""
        return [*self.shape.blocks, "y", "x"], _REGISTERS[:-1]

    def schedule_stored(self, grid: Grid, stored: Stage) -> None:
        """`stored` is a plain copy of the product, in memory."""
        grid.arrange(stored, *self.loop_order)
        self.schedule(grid, stored)

    def schedule(self, grid: Grid, consumer: Stage) -> None:
        """The consumer has the product's axes, and its loops are in `loop_order`."""
        grid.cooperate(consumer, ["y", "x"])
        sums, (rows, columns) = self._run, self._fragments
        if self._total:
            grid.in_registers(self._total, consumer, "thread", ["run"], _REGISTERS)
        place = (self._total, "run") if self._total else (consumer, "thread")
        grid.in_registers(sums, *place, ["step"], ["term", *_REGISTERS])
        grid.in_registers(rows, sums, "term", unrolled=["row_vector"], vector="row")
        grid.in_registers(columns, sums, "term", unrolled=["column_vector"], vector="lane")
        for tile in self._tiles:
            tile.schedule(grid, sums, vector_lanes(self.shape.kernel))
        grid.annotate_last(sums, "step", BUFFERS, self.shape.tiles.buffers)
        grid.parallel(consumer, list(self.shape.blocks))


def _flat(at: Index, axes: Axes) -> Expr:
    outer, middle, inner = axes
    return (at[outer] * axes[middle] + at[middle]) * axes[inner] + at[inner]
