"""Gives a compiled graph's results the strides and the shared memory that they have in eager mode.

A module writes a new dense tensor for each output. But the code after a graph break, or the caller, may change one
result in place and read another. So the module computes the tensors that own memory, and the results are views again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..frontend.pytorch import private
from ..ir.sizes import Undecided
from ..ir.view import View

CPU = torch.device("cpu")


class Layout(NamedTuple):
    """How a tensor reads its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_neg: bool
    is_conj: bool
    offset: int = 0  # in bytes

    @staticmethod
    def of(tensor: Tensor, offset: int = 0) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.is_neg(), tensor.is_conj(), offset)

    def with_sizes(self, new: Callable[[Any], int]) -> "Layout":
        shape, strides = (tuple(map(new, each)) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides, offset=new(self.offset))

    def retyped(self, dtype: torch.dtype) -> "Layout":
        """The same elements, in another dtype."""
        return self._replace(dtype=dtype, offset=self.offset // self.dtype.itemsize * dtype.itemsize)

    def dense(self) -> "Layout":
        """With its axes in the same order, and no gaps. An axis that is expanded has no place in the order."""
        is_expanded = any(size > 1 and not stride for size, stride in zip(self.shape, self.strides))
        order = tuple(range(len(self.shape))) if is_expanded else View(self.shape, self.strides, "").order
        return self._replace(strides=View.in_order(self.shape, order, "").strides)

    def over(self, base: Tensor) -> Tensor:
        """The offset counts from the base's first element."""
        offset = (start_of(base) + self.offset) // self.dtype.itemsize
        if base.dtype == self.dtype:
            view = base.as_strided(self.shape, self.strides, offset)
        else:
            view = self._set(base.untyped_storage(), offset)
        return self._flagged(view)

    def blank(self, size: int = 0, device: torch.device = CPU) -> Tensor:
        """In new memory, of at least this many bytes."""
        storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        return self._flagged(self._set(storage, self.offset // self.dtype.itemsize))

    def _set(self, storage: Any, offset: int) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, offset, self.shape, self.strides)

    def _flagged(self, view: Tensor) -> Tensor:
        view = view if view.is_neg() == self.is_neg else private.neg_view(view)
        return view if view.is_conj() == self.is_conj else view.conj()


def start_of(tensor: Tensor) -> int:
    offset: Any = tensor.storage_offset()  # symbolic, in a trace with open sizes
    return offset * tensor.element_size()  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Memory:
    """Memory that the graph allocates, and the module's outputs that fill it."""

    size: int
    owners: list[Layout]

    def retyped(self, dtype: torch.dtype) -> "_Memory":
        size = self.size // self.owners[0].dtype.itemsize * dtype.itemsize
        return _Memory(size, [owner.retyped(dtype) for owner in self.owners])

    def filled(self, outputs: Sequence[Tensor]) -> Tensor:
        """Gives the first owner."""
        first = self.owners[0]
        if len(outputs) == 1 and Layout.of(outputs[0]) == first and outputs[0].nbytes == self.size:
            return outputs[0]
        base = first.blank(self.size, outputs[0].device)
        for owner, output in zip(self.owners, outputs):
            once = tuple(slice(None if stride else 1) for stride in owner.strides)  # of an expanded axis
            owner._replace(offset=owner.offset - first.offset).over(base)[once] = output[once]
        return base


@dataclass(frozen=True)
class _Result:
    base: int  # among the graph's arguments, and then its own memories
    layout: Layout | None  # None for the base itself


class Results:
    """What a graph returns, learnt from one run on tensors without data."""

    def __init__(self) -> None:
        self._memories: list[_Memory] = []
        self._results: list[Any] = []

    def learn(self, graph: fx.GraphModule, arguments: Sequence[Any]) -> list[Tensor]:
        """Runs the graph, and gives the tensors that a module must compute."""
        run = _Run(graph)
        values = run.run(*arguments)
        with private.disable_proxy_modes_tracing():  # or arithmetic on open sizes would be traced too
            return self._note(run, arguments, values)

    def _note(self, run: "_Run", arguments: Sequence[Any], values: Sequence[Any]) -> list[Tensor]:
        bases = {
            private.storage_key(each): (place, each) for place, each in enumerate(arguments) if isinstance(each, Tensor)
        }
        self._memories, self._results, computed = [], [], []
        for value in values:
            if not isinstance(value, Tensor):
                self._results.append(value)
                continue
            if private.storage_key(value) not in bases:
                size = value.untyped_storage().nbytes()
                owners = [value] if _fills(value, size) else run.owners[private.storage_key(value)]
                bases[private.storage_key(value)] = len(arguments) + len(self._memories), owners[0]
                self._memories.append(_Memory(size, [Layout.of(each, start_of(each)) for each in owners]))
                computed += [each for each in owners if each.numel()]
            place, base = bases[private.storage_key(value)]
            layout = None if value is base else Layout.of(value, start_of(value) - start_of(base))
            self._results.append(_Result(place, layout))
        return computed

    def with_sizes(self, new: Callable[[Any], int]) -> "Results":
        """With `new(size)` for every size, stride and offset."""

        def result(old: Any) -> Any:
            if isinstance(old, _Result):
                return _Result(old.base, old.layout and old.layout.with_sizes(new))
            if isinstance(old, torch.SymFloat | torch.SymBool):
                raise Undecided("it returns a number that is computed from a size")
            return new(old)

        other = Results()
        other._memories = [_Memory(new(own.size), [x.with_sizes(new) for x in own.owners]) for own in self._memories]
        other._results = list(map(result, self._results))
        return other

    def with_dtypes(self, dtypes: Sequence[torch.dtype | None], argument_count: int) -> "Results":
        """For a graph that was traced in float32, with the dtype that each of its results really has."""
        other = Results()
        other._memories, other._results = list(self._memories), list(self._results)
        for number, (result, dtype) in enumerate(zip(self._results, dtypes, strict=True)):
            if isinstance(result, _Result) and dtype in (torch.float16, torch.bfloat16):
                other._results[number] = _Result(result.base, result.layout and result.layout.retyped(dtype))
                if (place := result.base - argument_count) >= 0:
                    other._memories[place] = self._memories[place].retyped(dtype)
        return other

    @property
    def output_dtypes(self) -> list[torch.dtype]:
        """Of the tensors that a module computes."""
        return [owner.dtype for memory in self._memories for owner in memory.owners if 0 not in owner.shape]

    def shares_memory_with(self, place: int) -> bool:
        return any(isinstance(result, _Result) and result.base == place for result in self._results)

    def assembled(
        self, arguments: Sequence[Any], outputs: Sequence[Tensor], need_gradients: Sequence[bool], device: torch.device
    ) -> Any:
        bases, remaining, results = list(arguments), iter(outputs), []
        for memory in self._memories:
            bases.append(memory.filled([_output(each, remaining, device) for each in memory.owners]))
        for result, needs_gradient in zip(self._results, need_gradients, strict=True):
            if isinstance(result, _Result):
                base = bases[result.base]
                base = base.detach() if base.requires_grad and not needs_gradient else base
                result = result.layout.over(base) if result.layout else base
            results.append(result)
        return tuple(results)


def _output(layout: Layout, remaining: Any, device: torch.device) -> Tensor:
    if 0 in layout.shape:
        return layout.blank(device=device)
    output: Tensor = next(remaining)
    return torch.view_as_complex(output.contiguous()) if layout.dtype.is_complex else output


class _Run(fx.Interpreter):
    """Notes the first tensors to appear in each piece of memory. Every later one there is a view of them."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self.owners: dict[int, list[Tensor]] = {}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        tensors = [each for each in private.pytree.tree_leaves(result) if isinstance(each, Tensor)]
        tensors = [each for each in tensors if each.layout == torch.strided and private.has_storage(each)]
        for tensor in tensors:
            self.owners.setdefault(
                private.storage_key(tensor),
                [each for each in tensors if private.storage_key(each) == private.storage_key(tensor)],
            )
        return result


def _fills(tensor: Tensor, size: int) -> bool:
    has_size = private.statically_known_true(tensor.numel() * tensor.element_size() == size)
    return bool(has_size and private.is_dense_or_false(tensor))
