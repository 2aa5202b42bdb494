"""The backend of `torch.compile(model, backend="voxc")`.

A graph's parameters and buffers arrive as inputs. On the CPU they are compiled in as constants, so that batch norms
fold and weights are packed once, and are compared with a copy on every call. On a GPU they stay inputs: a comparison
would wait for it, and their versions miss a write through `.data`.
"""

import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from voxc_runtime import Module, VoxcError
from voxc_runtime._toolchain import card_of

from ..failures import cause
from ..frontend.models import import_model
from ..frontend.pytorch import private
from ..frontend.sizes.refusals import NeedsFixedSize
from ..ir.graph import Graph
from ..ops import _cuda_tensors
from ..options import Options
from ..pipeline import compile_graph
from ..target import gpu_target
from ._aliases import CPU, Layout, Results, start_of
from ._calls import Call, resolved
from ._halves import (
    for_tracing,
    needs_widening,
    precision_of,
    result_dtypes,
    why_not_widened,
    widened,
    with_port_dtypes,
)
from ._kept import call_for
from ._on_gpu import gpu_of_graph, why_not_on_gpu
from ._traced import Axis, TracedGraph, tracing
from ._varying import VaryingSizes

_MOST_PATHS = 8  # traces with open sizes, for a graph: enough for two cases along each axis of a volume
_MOST_RECENT = 256


def backend(graph: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """`options` may hold the `records` and the `algorithm` of `voxc.compile`. A `mode` means nothing here."""
    options = settings.get("options") or {}
    if unknown := sorted(options.keys() - {"records", "algorithm"}):
        raise VoxcError(f"the backend 'voxc' has no option {unknown[0]!r}; it takes 'records' and 'algorithm'")
    if reason := _why_not(graph, example_inputs):
        _say(reason)
        return graph.forward
    if _is_first_piece():
        warnings.warn(
            "torch.compile cannot trace this subclass of Tensor, so most layers run in PyTorch, not on voxc; "
            "give the model a plain tensor, such as a MetaTensor's .as_tensor()",
            stacklevel=2,
        )
    if (device := gpu_of_graph(graph)) is not None:
        return _CompiledForGpu(graph, example_inputs, options, device)
    return (_Widened if needs_widening(graph) else _Compiled)(graph, example_inputs, options)


def _is_first_piece() -> bool:
    """Where it cannot trace a `__torch_function__`, PyTorch hands over a few single calls from inside, and gives up."""
    traced, attempt = private.TracingContext.get_traced_code(), private.CompileContext.current_compile_id()
    return bool(traced and traced[0].co_name == "__torch_function__" and attempt and not attempt.frame_compile_id)


def _say(reason: str) -> None:
    warnings.warn(f"this call runs in PyTorch, not on voxc, since {reason}", stacklevel=3)


def _need_gradients(graph: fx.GraphModule) -> list[bool]:
    returned: Any = graph.graph.output_node().args[0]
    results = [node.meta.get("example_value") if isinstance(node, fx.Node) else node for node in returned]
    return [isinstance(result, Tensor) and result.requires_grad for result in results]


def _grad_modes(graph: fx.GraphModule) -> list[Any]:
    return [node.args[0] for node in graph.graph.nodes if node.target is private.set_grad_enabled]


def _why_not(graph: fx.GraphModule, inputs: Sequence[Any]) -> str | None:
    """PyTorch compiles again whenever one of these facts changes."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    # A view of a parameter asks for a gradient even where none is recorded.
    if any(_need_gradients(graph)) and (torch.is_grad_enabled() or any(_grad_modes(graph))):
        return "it needs gradients; call it under torch.no_grad(), or train with voxc.torch.accelerate"
    if (gpu := gpu_of_graph(graph)) is not None:
        if reason := why_not_on_gpu(graph, gpu):
            return reason
    elif not all(tensor.is_cpu for tensor in tensors):
        return "its tensors are not on the CPU or an NVIDIA GPU; move the model and its inputs with .cpu()"
    elif needs_widening(graph) and (reason := why_not_widened(graph)):
        return reason
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        return "it has a tensor that is not dense; give it .to_dense()"
    if own := [type(each) for each in tensors if type(each).__torch_dispatch__ is not Tensor.__torch_dispatch__]:
        return f"{own[0].__name__} has its own version of PyTorch's operators; give it plain tensors"
    return None


def _last_change(records: Any) -> int | None:
    """More tuning may have changed the file since another graph was compiled with it."""
    return os.stat(records).st_mtime_ns if isinstance(records, str | os.PathLike) and os.path.exists(records) else None


class _Compiled:
    _device = CPU

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._chosen = repr(sorted(options.items())), _last_change(options.get("records"))
        nodes = graph.graph.find_nodes(op="placeholder")
        self._numbers = {place for place, node in enumerate(nodes) if private.is_number_as_tensor(node)}
        self._weights = {
            place
            for place, (node, example) in enumerate(zip(nodes, examples))
            if isinstance(example, nn.Parameter) or private.is_static_input(node)
        }
        self._grad_modes, self._need_gradients = _grad_modes(graph), _need_gradients(graph)
        self._sees_offsets = "as_strided" in graph.code or "storage_offset" in graph.code
        self._varying = VaryingSizes(nodes, self._weights)
        self._fixed: dict[Any, tuple[TracedGraph, Results]] = {}
        self._open: dict[Any, list[TracedGraph]] = {}  # by all but the sizes
        self._recent: dict[Any, tuple[TracedGraph, Results]] = {}  # of the open ones, at the sizes of recent calls
        self._why_fixed = "it depends on where its tensors lie in memory" if self._sees_offsets else ""
        self._has_said_why = False

    def __call__(self, *given: Any) -> Any:
        with private.DisableTorchFunctionSubclass():  # the graph already holds what a subclass does
            traced, layouts = self._traced_for(given)
            if traced.changes_inputs:
                return self._graph.forward(*given)
            results = self._as_called(layouts, given).assembled(
                given, self._outputs(traced, given), self._need_gradients, self._device
            )
        if self._grad_modes:
            torch.set_grad_enabled(self._grad_modes[-1])
        return results

    def _traced_for(self, given: Sequence[Any]) -> tuple[TracedGraph, Results]:
        described = tuple(self._described(place, value) for place, value in enumerate(given))
        with tracing:
            if found := self._fixed.get(described) or self._recent.get(described):
                return found
            if self._varying and (found := self._open_for(given, described)):
                if len(self._recent) >= _MOST_RECENT:
                    self._recent.clear()
                return self._recent.setdefault(described, found)
            traced = self._trace(described)
            if traced.changes_inputs:
                _say("it changes its input in place; change a clone")
            elif self._varying and not self._has_said_why:
                self._has_said_why = True
                reason = self._why_fixed or "at these sizes or strides it takes another path than at earlier ones"
                warnings.warn(f"voxc compiles this graph for each new shape, since {reason}", stacklevel=3)
            return self._fixed.setdefault(described, (traced, traced.results))

    def _open_for(self, given: Sequence[Any], described: Sequence[Any]) -> tuple[TracedGraph, Results] | None:
        """Where the graph itself decides by a size, one more trace may serve the sizes that the others do not."""
        known = self._open.setdefault(self._varying.without_sizes(described), [])
        for traced in known:
            if results := self._results(traced, given):
                return traced, results
        if self._why_fixed or len(known) >= _MOST_PATHS:
            return None
        for axes in self._varying.choices:
            try:
                traced = self._trace(self._varying.to_trace(described), axes)
                results = self._results(traced, given)
            except Exception as error:  # whatever is not due to the open sizes is raised again with fixed ones
                self._why_fixed = error.reason if isinstance(error, NeedsFixedSize) else cause(error)
                continue
            self._why_fixed = ""
            known.append(traced)
            return (traced, results) if results else None
        return None

    def _results(self, traced: TracedGraph, given: Sequence[Any]) -> Results | None:
        """If an open trace and its module both take these arguments."""
        if traced.changes_inputs or not (results := traced.results_for(given)):
            return None
        return results if not traced.has_outputs or self._call(traced, given).takes(_inputs(traced, given)) else None

    def _described(self, place: int, value: Any) -> Any:
        if place in self._numbers:
            return np.float64(value.item())
        return Layout.of(value, self._sees_offsets * start_of(value)) if isinstance(value, Tensor) else value

    def _outputs(self, traced: TracedGraph, given: Sequence[Any]) -> list[Tensor]:
        if not traced.has_outputs:
            return []
        inputs = _inputs(traced, given)
        return self._call(traced, given).at(inputs)(*inputs)

    def _as_called(self, results: Results, given: Sequence[Any]) -> Results:
        return results

    def _trace(self, described: Sequence[Any], open_axes: Sequence[Axis] = ()) -> TracedGraph:
        return TracedGraph(self._graph, described, self._weights, open_axes)

    def _call(self, traced: TracedGraph, given: Sequence[Any]) -> Call | _cuda_tensors.CudaCall:
        def compile_(weights: Sequence[Tensor]) -> Module:
            """With new values the graph's passes run again, and find every kernel and the library in the cache."""
            return compile_graph(lambda: self._imported(traced, given, weights), Options(**self._options))

        # By its content, since PyTorch may hand over the same graph several times.
        key = traced.digest, self._chosen, self._dtypes(traced, given)
        return call_for(key, [given[place] for place in traced.weights], compile_)

    def _imported(self, traced: TracedGraph, given: Sequence[Any], weights: Sequence[Tensor]) -> Graph:
        return import_model(traced.with_weights(weights), None)

    def _dtypes(self, traced: TracedGraph, given: Sequence[Any]) -> Hashable:
        """Those that the module depends on, and that the trace does not show."""
        return None


class _Widened(_Compiled):
    """It is traced in float32. The kernels convert the arguments and the results that have 16 bits."""

    _has_constants = True

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any]) -> None:
        super().__init__(graph, examples, {**options, "precision": precision_of(graph)})
        self._to_trace, self._result_dtypes = for_tracing(graph), result_dtypes(graph)

    def _as_called(self, results: Results, given: Sequence[Any]) -> Results:
        return results.with_dtypes(self._result_dtypes, len(given))

    def _trace(self, described: Sequence[Any], open_axes: Sequence[Axis] = ()) -> TracedGraph:
        wide = [each.retyped(widened(each.dtype)) if isinstance(each, Layout) else each for each in described]
        with torch.autocast(self._device.type, enabled=False):
            return TracedGraph(self._to_trace, wide, self._weights, open_axes, self._has_constants)

    def _imported(self, traced: TracedGraph, given: Sequence[Any], weights: Sequence[Tensor]) -> Graph:
        graph = super()._imported(traced, given, [each.to(widened(each.dtype)) for each in weights])
        inputs = [each.dtype for each in _inputs(traced, given)]
        return with_port_dtypes(graph, inputs, self._as_called(traced.results, given).output_dtypes)

    def _dtypes(self, traced: TracedGraph, given: Sequence[Any]) -> Hashable:
        return *(given[place].dtype for place in (*traced.weights, *traced.inputs)), *self._result_dtypes


class _CompiledForGpu(_Widened):
    _has_constants = False

    def __init__(
        self, graph: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any], device: torch.device
    ) -> None:
        super().__init__(graph, examples, options)
        self._device, self._calls = device, dict[Any, _cuda_tensors.CudaCall]()

    def _call(self, traced: TracedGraph, given: Sequence[Any]) -> _cuda_tensors.CudaCall:
        with tracing:
            if traced.digest not in self._calls:
                self._calls[traced.digest] = _cuda_tensors.CudaCall(self._compile(traced, given), self._device)
            return self._calls[traced.digest]

    def _compile(self, traced: TracedGraph, given: Sequence[Any]) -> Module:
        number = _cuda_tensors.gpu_of(self._device)
        assert number is not None
        options = Options(gpu_target(card_of(number)), **self._options)
        return compile_graph(self._imported(traced, given, []), options)._on_gpu(number)


def _inputs(traced: TracedGraph, given: Sequence[Any]) -> list[Tensor]:
    inputs = (given[place] for place in traced.inputs)
    return [torch.view_as_real(resolved(each)) if each.is_complex() else each for each in inputs]
