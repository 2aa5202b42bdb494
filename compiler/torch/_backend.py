"""The backend of `torch.compile(model, backend="voxc")`.

A graph's parameters and buffers arrive as inputs. They are compiled in as constants, so that batch norms fold and
weights are packed once, and are compared with a copy on every call.
"""

import ctypes
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import OutputKind

from voxc_runtime import VoxcError

from ..frontend.pytorch import to_onnx, trace
from ..pipeline import compile_model
from ._calls import Call

_KEPT = 16  # modules for one graph: one for each shape of its inputs, and each model of an ensemble

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
_compiling = threading.RLock()  # PyTorch's exporter is not safe in threads


def backend(graph: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """`options` may hold the `records` and the `algorithm` of `voxc.compile`. A `mode` means nothing here."""
    options = settings.get("options") or {}
    if unknown := sorted(options.keys() - {"records", "algorithm"}):
        raise VoxcError(f"the backend 'voxc' has no option {unknown[0]!r}; it takes 'records' and 'algorithm'")
    if reason := _why_not(graph, example_inputs):
        warnings.warn(f"this call runs in PyTorch, not on voxc, since {reason}", stacklevel=2)
        return graph.forward
    return _Compiled(graph, example_inputs, options)


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _why_not(graph: fx.GraphModule, inputs: Sequence[Any]) -> str | None:
    """PyTorch compiles again whenever one of these facts changes."""
    results = [_example(node) for node in graph.graph.output_node().args[0]]  # type: ignore[union-attr]
    if any(isinstance(result, Tensor) and result.requires_grad for result in results):
        return "it needs gradients; call it under torch.no_grad(), or train with voxc.torch.accelerate"
    if not all(value.is_cpu for value in inputs if isinstance(value, Tensor)):
        return "its tensors are not on the CPU; move the model and its inputs with .cpu()"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on; turn it off"
    return None


class _Weights:
    """A module, and the values that it was compiled with."""

    def __init__(self, call: Call, tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        self.call = call
        self._owners = [weakref.ref(tensor) for tensor in tensors]
        self._copies = copies

    @property
    def is_orphan(self) -> bool:
        return any(owner() is None for owner in self._owners)

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """By content: a change through `.data`, or through NumPy, leaves no other trace."""
        return all(map(_same_bits, tensors, self._copies))


def _same_bits(tensor: Tensor, copy: Tensor) -> bool:
    if tensor.stride() != copy.stride():
        tensor = torch.empty_like(copy).copy_(tensor.detach())
    return not _memcmp(tensor.data_ptr(), copy.data_ptr(), copy.nbytes)


class _Exported:
    """A graph for one set of shapes, as an ONNX model whose inputs include the weights."""

    def __init__(self, graph: fx.GraphModule, arguments: Sequence[Any], weights: Sequence[int]) -> None:
        self.places = [place for place, value in enumerate(arguments) if isinstance(value, Tensor)]
        wrapper = _OnTensors(graph, arguments, self.places)
        with torch.inference_mode(False):
            examples = tuple(arguments[place].detach().clone() for place in self.places)
        program = trace(wrapper, examples)
        self.results, self.model = wrapper.results, onnx.ModelProto()
        self.changes_inputs = False
        if not any(result is Tensor for result in self.results):
            return
        exported = to_onnx(program, [f"input_{place}" for place in self.places])
        signature = exported.exported_program.graph_signature
        changed = {spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT}
        if any(place in weights and name in changed for place, name in zip(self.places, signature.user_inputs)):
            raise VoxcError("the model changes its own buffers, as it does in training mode; call model.eval() first")
        self.model, self.changes_inputs = exported.model_proto, bool(changed)

    def with_weights(self, weights: dict[int, Tensor]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for place, tensor in weights.items():
            if tensor.dtype == torch.bfloat16:
                raise VoxcError("the model has bfloat16 weights, which are not supported; convert it with .float()")
            model.graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), f"input_{place}"))
        return model


class _OnTensors(nn.Module):
    """The graph with its sizes and numbers fixed. `results` gets those that it returns, and `Tensor` for the rest."""

    def __init__(self, graph: fx.GraphModule, arguments: Sequence[Any], places: Sequence[int]) -> None:
        super().__init__()
        results: list[Any] = []
        fixed = [None if isinstance(value, Tensor) else value for value in arguments]

        def run(*tensors: Tensor) -> tuple[Tensor, ...]:
            given = dict(zip(places, tensors))
            values = graph(*(given.get(place, value) for place, value in enumerate(fixed)))
            results[:] = [Tensor if isinstance(value, Tensor) else value for value in values]
            return tuple(value for value in values if isinstance(value, Tensor))

        # In closures, since the exporter undoes any change to an attribute.
        self._run = run
        self._results: Callable[[], list[Any]] = lambda: results

    @property
    def results(self) -> list[Any]:
        return self._results()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self._run(*tensors)


class _Compiled:
    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any]) -> None:
        self._graph, self._options = graph, options
        nodes = graph.graph.find_nodes(op="placeholder")
        # PyTorch passes a float that has varied as a tensor.
        self._numbers = {
            place for place, node in enumerate(nodes) if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
        }
        self._weights = [
            place
            for place, (node, example) in enumerate(zip(nodes, examples))
            if isinstance(example, nn.Parameter) or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        ]
        self._grad_modes = [node.args[0] for node in graph.graph.nodes if node.target is torch._C._set_grad_enabled]
        self._exported: dict[Any, _Exported] = {}
        self._modules: dict[Any, _Weights] = {}

    def __call__(self, *given: Any) -> Any:
        arguments = list(given)
        for place in self._numbers:
            arguments[place] = np.float64(given[place].item())
        shapes = tuple((value.shape, value.dtype) if isinstance(value, Tensor) else value for value in arguments)
        with _compiling:
            if shapes not in self._exported:
                self._exported[shapes] = self._export(arguments)
            exported = self._exported[shapes]
        if exported.changes_inputs or not exported.model.graph.output:
            return self._graph.forward(*given)
        inputs = [arguments[place] for place in exported.places if place not in self._weights]
        outputs = iter(self._module(shapes, exported, [arguments[place] for place in self._weights])(*inputs))
        if self._grad_modes:
            torch.set_grad_enabled(self._grad_modes[-1])
        return tuple(next(outputs) if result is Tensor else result for result in exported.results)

    def _export(self, arguments: Sequence[Any]) -> _Exported:
        exported = _Exported(self._graph, arguments, self._weights)
        if exported.changes_inputs:
            warnings.warn("a part of the model changes its input in place, so it runs in PyTorch", stacklevel=3)
        return exported

    def _module(self, shapes: Any, exported: _Exported, weights: Sequence[Tensor]) -> Call:
        """With new values the graph's passes run again, and find every kernel and the library in the cache."""
        key = (shapes, *map(id, weights))
        if (known := self._modules.get(key)) and known.holds(weights):
            return known.call
        with _compiling:
            kept = [(other, each) for other, each in self._modules.items() if other != key and not each.is_orphan]
            self._modules = dict(kept[1 - _KEPT :])
            del known, kept  # before their successor takes its memory
            copies = [tensor.detach().clone() for tensor in weights]
            call = Call(compile_model(exported.with_weights(dict(zip(self._weights, copies))), **self._options))
            self._modules[key] = _Weights(call, weights, copies)
        return call
