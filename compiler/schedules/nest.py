"""Scheduling steps that call loops by the names of their axes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from ..codegen.any_size import atoms_in
from ..ir.sizes import Size
from ..ir.view import View
from ..te_ops.open_sizes import variable
from ..te_ops.stages import COPIED, STREAMED, Element, Expr, Index, Stage, index, opaque

Loops = dict[str, Any]
Limits = Callable[[Index], Iterable[tuple[Expr, int]]]  # of a point: values, and the size that each must be below

CACHE_LINE = 64


class Nest:
    def __init__(self, parameters: Sequence[Stage]) -> None:
        function = te.create_prim_func([stage.tensor for stage in parameters])
        sizes = list(map(variable, atoms_in(function)))  # a schedule allows no free variable
        self._has_open_sizes = bool(sizes)
        self.schedule = s_tir.Schedule(tirx.PrimFunc([*function.params, *sizes], function.body, attrs=function.attrs))
        self._parameters = list(parameters)
        self._loops: dict[Stage, Loops] = {}
        self._deferred: list[Callable[[], Any]] = []
        self._prefetches: list[tuple[Any, Stage, Index, Expr, bool]] = []
        self._conditions: list[tuple[Any, Expr]] = []

    def block(self, stage: Stage) -> Any:
        return self.schedule.get_sblock(stage.name)

    def loops(self, stage: Stage) -> Loops:
        if stage not in self._loops:
            names = [*stage.axes, *stage.reduced]
            self._loops[stage] = dict(zip(names, self.schedule.get_loops(self.block(stage))[-len(names) :]))
        return self._loops[stage]

    def compute_at(self, stage: Stage, consumer: Stage, axis: str) -> None:
        """Compute, inside the consumer's loop over `axis`, only what one of its iterations reads."""
        self.schedule.compute_at(self.block(stage), self.loops(consumer)[axis], preserve_unit_loops=True)

    def consume_at(self, stage: Stage, producer: Stage, axis: str) -> None:
        self.schedule.reverse_compute_at(self.block(stage), self.loops(producer)[axis], preserve_unit_loops=True)

    def inline(self, stage: Stage) -> None:
        self.schedule.compute_inline(self.block(stage))

    def split(self, stage: Stage, axis: str, inner: str, size: int) -> None:
        loops = self.loops(stage)
        loops[axis], loops[inner] = self.schedule.split(loops[axis], [None, size])

    def arrange(
        self, stage: Stage, rolled: Sequence[str] = (), unrolled: Sequence[str] = (), vector: str | None = "lane"
    ) -> None:
        """Order the loops as given, inside those that are not named."""
        loops = self.loops(stage)
        named = [*rolled, *unrolled, *([vector] if vector else [])]
        order = [axis for axis in loops if axis not in named] + named
        if order != list(loops):
            self.schedule.reorder(*(loops[axis] for axis in order))
        for axis in unrolled:
            self.schedule.unroll(loops[axis])
        if vector:
            self.schedule.vectorize(loops[vector])

    def parallel(self, stage: Stage, axes: Sequence[str]) -> None:
        """Each iteration of these outermost loops is a task."""
        for axis in axes:
            self.schedule.parallel(self.loops(stage)[axis])

    def pad(self, stage: Stage, axis: str) -> None:
        """Make the stride of `axis` an odd number of cache lines, so that its steps use every set of the cache."""
        line = CACHE_LINE // int(tvm.DataType(str(stage.tensor.dtype)).itemsize)
        self.schedule.storage_align(self.block(stage), 0, list(stage.axes).index(axis), 2 * line, line)

    def zero_before(self, stage: Stage, axis: str) -> None:
        """Clear a reduction's accumulators before its loop over `axis`. This goes last, since it bars other steps."""
        self._deferred.append(lambda: self.schedule.decompose_reduction(self.block(stage), self.loops(stage)[axis]))

    def variables(self, stage: Stage, axes: Sequence[str]) -> Index:
        return Index({axis: self.schedule.get(self.loops(stage)[axis]).loop_var for axis in axes})

    def prefetch(self, stage: Stage, axis: str, lines: Sequence[tuple[Stage, Expr]], *, into_l1: bool = True) -> None:
        """At the top of each iteration over `axis`, ask for elements of parameters. They need not exist."""
        loop = self.variables(stage, [axis])[axis]
        self._prefetches += [(loop, owner, Index(), element, into_l1) for owner, element in lines]

    def prefetch_past(self, stage: Stage, axis: str, owner: Stage, at: Index, elements: Sequence[Expr]) -> None:
        """Likewise for elements counted from a point of an earlier pass's result. Axes that `at` lacks are 0."""
        loop = self.variables(stage, [axis])[axis]
        self._prefetches += [(loop, owner, at, element, False) for element in elements]

    def only_within(self, stage: Stage, axis: str, limits: Limits, outer: Mapping[str, Expr] | None = None) -> None:
        """Skip the iterations over `axis` that are past an open size. Nothing that is kept may depend on them.

        `limits` sees the stage's own loops, and in their place the `outer` ones of the stage that it is computed in.
        """
        if not self._has_open_sizes:
            return
        own = self.variables(stage, list(self.loops(stage)))
        for value, size in limits(Index({**own, **(outer or {})})):
            if isinstance(size, Size):
                self._conditions.append((own[axis], opaque(index(value) < size)))

    def only_if(self, stage: Stage, axis: str, condition: Expr) -> None:
        """Skip the other iterations over `axis`, which must add nothing."""
        self._conditions.append((self.variables(stage, [axis])[axis], condition))

    def function(self) -> Any:
        return self._with_additions(self._scheduled())

    def _scheduled(self) -> Any:
        for step in self._deferred:
            step()
        function = self.schedule.mod["main"]
        return tirx.PrimFunc(function.params[: len(self._parameters)], function.body, attrs=function.attrs)

    def _with_additions(self, function: Any) -> Any:
        def place(owner: Stage, at: Index) -> Any:
            if owner in self._parameters:
                buffer = function.params[self._parameters.index(owner)]
                return tirx.BufferLoad(buffer, [index(0)] * len(buffer.shape))
            buffer = self.schedule.get(self.block(owner)).writes[0].source
            return tirx.BufferLoad(buffer, [index(at.get(axis, 0)) for axis in owner.axes])

        def prepend(loop: Any) -> Any:
            first = [
                prefetch(place(owner, at), element, into_l1)
                for own, owner, at, element, into_l1 in self._prefetches
                if own.same_as(loop.loop_var)
            ]
            conditions = [condition for own, condition in self._conditions if own.same_as(loop.loop_var)]
            body = tirx.stmt_seq(*first, loop.body)
            body = tirx.IfThenElse(tirx.all(*conditions), body, None) if conditions else body
            return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body) if first or conditions else loop

        return (
            tvm_ffi.structural_map(function, (tirx.For, prepend)) if self._prefetches + self._conditions else function
        )

    def scattered(
        self,
        tiled: Stage,
        view: View,
        locate: Callable[[Index], tuple[Sequence[Expr], Expr]],
        twin: Stage | None = None,
        copy: tuple[Element, int] | None = None,
    ) -> Any:
        """The function, with a result in tile space replaced by the true one. What lies outside is dropped.

        A result of the true shape cannot be scheduled for every size: ragged tiles give `compute_at` symbolic extents.
        `twin` is the last parameter, and stands for the result in loads that the schedule need not see.
        With `copy` the stores may go past the caches. It has a point's place in a task's copy, and the size of that.
        """
        function, number = self._scheduled(), self._parameters.index(tiled)
        old = function.params[number]
        olds = [old, function.params[-1]] if twin else [old]
        new = tirx.decl_buffer([index(view.span)], str(old.dtype), "result")

        def find(indices: Sequence[Expr]) -> tuple[list[Expr], Expr]:
            position, inside = locate(Index(zip(tiled.axes, indices)))
            return [index(view.offset(position))], inside

        def marked(marker: str, value: Expr, indices: Sequence[Expr]) -> Expr:
            if not copy:
                return value
            place, count = copy
            return tirx.call_intrin(str(old.dtype), marker, value, index(place(Index(zip(tiled.axes, indices)))), count)

        def store(statement: Any) -> Any:
            if not statement.buffer.same_as(old):
                return statement
            where, inside = find(statement.indices)
            value = marked(STREAMED, statement.value, statement.indices)
            return tirx.IfThenElse(inside, tirx.BufferStore(new, value, where), None)

        def load(expression: Any) -> Any:
            if not any(map(expression.source.same_as, olds)):
                return expression
            where, inside = find(expression.indices)
            value = marked(COPIED, tirx.BufferLoad(new, where), expression.indices)
            return tirx.if_then_else(inside, value, tirx.const(0, str(old.dtype)))

        def region(touched: Any) -> Any:
            whole = [tvm.ir.Range(index(0), index(view.span))]
            return tirx.BufferRegion(new, whole) if any(map(touched.source.same_as, olds)) else touched

        rules = [(tirx.BufferStore, store), (tvm.ir.TensorLoad, load), (tvm.ir.TensorRegion, region)]
        parameters = [new if at == number else parameter for at, parameter in enumerate(function.params)]
        body = tvm_ffi.structural_map(function.body, rules)
        return self._with_additions(tirx.PrimFunc(parameters[: -1 if twin else None], body, attrs=function.attrs))


def prefetch(start: Any, element: Expr, into_l1: bool) -> Any:
    offset = index(element) * int(tvm.DataType(str(start.source.dtype)).itemsize)
    address = tirx.handle_add_byte_offset(tirx.address_of(start), offset)
    settings = [tirx.const(number, "int32") for number in (0, 3 if into_l1 else 2, 1)]  # a read, its locality, of data
    return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, *settings))
