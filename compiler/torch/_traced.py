"""A graph of `torch.compile`, traced to an ONNX model whose inputs include the weights."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor, fx, nn

from voxc_runtime import VoxcError

from ..frontend.pytorch.export import trace
from ..frontend.pytorch.graph import translate
from ..frontend.pytorch.traced import Traced
from ..frontend.pytorch.writer import TRAINING, initializer
from ..ir.sizes import evaluate, named
from ..ir.view import View
from ._aliases import Layout, Results

tracing = threading.RLock()  # `torch.export` is not safe in threads


class Axis(NamedTuple):
    """Of one of the graph's arguments. It also stands for an argument that is that axis's size."""

    place: int
    axis: int


class TracedGraph:
    """For one layout of its arguments. Sizes along `open_axes` may differ from those described.

    Without `has_constants`, the weights are among its inputs.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        described: Sequence[Any],
        weights: Collection[int],
        open_axes: Collection[Axis] = (),
        has_constants: bool = True,
    ) -> None:
        # By their order, so that a graph is the same one whichever of its sizes PyTorch passes as arguments too.
        places = [place for place, value in enumerate(described) if isinstance(value, Layout)]
        self._names = {place: f"input_{number}" for number, place in enumerate(places)}
        self._open = {own: f"axis_{own.axis}_of_{self._names[own.place]}" for own in open_axes}
        self.results, self._strides = Results(), dict[int, Any]()

        def run(*tensors: Tensor) -> tuple[Tensor, ...]:
            given = dict(zip(places, tensors))
            self._strides = {own.place: given[own.place].stride() for own in open_axes}
            values = [given[each.place].shape[each.axis] if isinstance(each, Axis) else each for each in described]
            return tuple(self.results.learn(graph, [given.get(place, each) for place, each in enumerate(values)]))

        def size(own: Axis, typical: int) -> int:
            return named(self._open[own], typical) if own in self._open else typical

        shapes = {
            name: tuple(size(Axis(place, axis), n) for axis, n in enumerate(described[place].shape))
            for place, name in self._names.items()
        }
        with torch.inference_mode(False):
            blanks = tuple(described[place].blank() for place in places)
            program, symbols = trace(_Function(run), list(shapes.values()), blanks)
        signature = program.graph_signature
        changed = {dict(zip(signature.user_inputs, places))[name] for name in signature.user_inputs_to_mutate.values()}
        if changed.intersection(weights):
            raise VoxcError(f"the model changes its own buffers, {TRAINING}")
        self.results = self.results.with_sizes(symbols.size)
        self._strides = {place: symbols.shape(strides) for place, strides in self._strides.items()}
        self.changes_inputs, self._traced = bool(changed), Traced(onnx.ModelProto())
        if not changed:
            outputs = [f"output_{number}" for number in range(len(signature.user_outputs))]
            self._traced = translate(program, symbols, shapes, outputs, keeps_inputs=False)
        self.has_outputs = bool(self._traced.model.graph.output)
        read = [place for place in places if any(self._names[place] == x.name for x in self._traced.model.graph.input)]
        self.weights, self.inputs = (
            [at for at in read if (has_constants and at in weights) == kind] for kind in (True, False)
        )
        self.digest = _digest(self._traced), *(self._names[place] for place in self.weights)

    def with_weights(self, weights: Sequence[Tensor]) -> Traced:
        model = onnx.ModelProto()
        model.CopyFrom(self._traced.model)
        model.graph.initializer.extend(initializer(self._names[at], each) for at, each in zip(self.weights, weights))
        return replace(self._traced, model=model)

    def results_for(self, given: Sequence[Any]) -> Results | None:
        """None where the trace does not hold for these arguments."""
        sizes = {name: given[own.place].shape[own.axis] for own, name in self._open.items()}
        if not all(requirement.holds(sizes) for requirement in self._traced.requirements):
            return None
        for place, strides in self._strides.items():
            # The results' strides follow from these. Those of a tensor with gaps matter only to its own views.
            actual = Layout.of(given[place])
            actual = actual if self.results.shares_memory_with(place) else actual.dense()
            traced = View(actual.shape, tuple(evaluate(stride, sizes) for stride in strides), "")
            if not traced.same_order(View(actual.shape, actual.strides, "")):
                return None
        return self.results.with_sizes(lambda size: evaluate(size, sizes))


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *tensors: Tensor) -> Any:
        return self._function(*tensors)


def _digest(traced: Traced) -> bytes:
    """Of what it computes, without the names of its values and without its typical sizes."""
    graph, digest = traced.model.graph, hashlib.sha256()
    numbers: Mapping[str, int] = defaultdict(lambda: len(numbers))
    parts: list[Any] = [[(each.name, numbers[each.name], each.type.SerializeToString()) for each in graph.input]]
    for node in graph.node:
        values = [[numbers[name] if name else None for name in names] for names in (node.input, node.output)]
        parts.append((node.op_type, values, [each.SerializeToString() for each in node.attribute]))
    parts += [[numbers[each.name] for each in graph.output], sorted(f"{r.kind} {r.size}" for r in traced.requirements)]
    for constant in sorted(graph.initializer, key=lambda each: numbers[each.name]):
        parts.append((numbers[constant.name], constant.data_type, list(constant.dims)))
        digest.update(constant.raw_data)
    digest.update(repr(parts).encode())
    return digest.digest()
