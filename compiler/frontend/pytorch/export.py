"""A PyTorch module as an ONNX model."""

import contextlib
import dataclasses
import inspect
import io
import logging
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.graph_signature import OutputKind, TensorArgument

from voxc_runtime import ArgumentError, VoxcError

from ...ir.limits import check_shape
from ...ir.operators import Shape
from ...ir.sizes import Size, is_open, typical
from ..sizes.guards import ChangedAfterReshape, keeping_sizes_open
from ..sizes.shapes import InputShapes, NamedShape, TypicalShapes, open_names, read_shape, with_sizes
from ..sizes.symbols import Symbols
from . import private, script
from .decompositions import decompositions
from .graph import translate
from .traced import Traced

_EXAMPLE = 'as in input_shapes={"x": (1, 1, 96, 96, 96)}, or else example_inputs=(x,)'


def export_module(
    module: nn.Module,
    input_shapes: InputShapes | None,
    example_inputs: Sequence[Any] | None = None,
    typical_shapes: TypicalShapes | None = None,
) -> Traced:
    """As it is in eval mode. Inputs that are given by their shapes have the dtype of its parameters."""
    module = private.uncompiled(module)
    weights = [*module.parameters(), *module.buffers()]
    if any(map(nn.parameter.is_lazy, weights)):
        raise ArgumentError("the module has lazy layers with no weights yet; call it once, or load its weights")
    if elsewhere := [tensor.device for tensor in weights if not tensor.is_cpu]:
        raise ArgumentError(f"the module has weights on the device '{elsewhere[0]}'; move it with .cpu()")
    parameters, keywords = _parameter_names(module), {}
    if example_inputs is None:
        dtype = next((tensor.dtype for tensor in weights if tensor.is_floating_point()), torch.float32)
        shapes = _sized(_shapes(input_shapes), typical_shapes)
        examples = {name: _blank(typical(shape), dtype) for name, shape in shapes.items()}
        arguments = tuple(examples.values())
        if examples.keys() <= set(parameters):
            arguments, keywords = (), examples
    else:
        given, arguments = _examples(example_inputs, parameters)
        shapes = _opened(given, input_shapes, typical_shapes)
    traced = module
    if isinstance(module, torch.jit.ScriptModule):
        traced, arguments, keywords = script.Script(module, list(keywords)), (*arguments, *keywords.values()), {}
    with _in_eval_mode(module):
        try:
            program, symbols = trace(traced, list(shapes.values()), arguments, keywords, reshapes_copy=True)
        except ChangedAfterReshape:
            program, symbols = trace(traced, list(shapes.values()), arguments, keywords)
    model = translate(program, symbols, shapes, _output_names(program, list(shapes)))
    chosen = shapes if example_inputs else typical_shapes or {}  # the import may move a typical size that is a guess
    return dataclasses.replace(model, typical_shapes={n: s for n, s in model.typical_shapes.items() if n in chosen})


def trace(
    module: nn.Module,
    shapes: Sequence[Shape],
    arguments: tuple[Any, ...],
    keywords: Mapping[str, Tensor] | None = None,
    reshapes_copy: bool = False,
) -> tuple[Any, Symbols]:
    """A program that changes nothing in place, in the operators that have a translation where that can be.

    There is a shape for each tensor of the arguments, which has its typical sizes. `reshapes_copy` takes more
    open sizes, and is for a caller to whom it does not matter which results share memory.
    """
    symbols, keywords = Symbols(), dict(keywords or {})
    if not is_open(tuple(shapes)):
        with _exporting():
            program = torch.export.export(module, arguments, keywords, strict=False)
            return program.run_decompositions(dict(decompositions())), symbols
    open_axes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor, shape in zip(_tensors((arguments, keywords)), shapes, strict=True):
        open_axes[tensor] = {axis: torch.export.Dim.AUTO for axis, size in enumerate(shape) if isinstance(size, Size)}
    where = f" with open sizes, at the typical {', '.join(str(typical(shape)) for shape in shapes)}"
    with _exporting(where), keeping_sizes_open(reshapes_copy):
        program = torch.export.export(module, arguments, keywords, dynamic_shapes=open_axes, strict=False)
        program.example_inputs = None  # or it would trace its own check of the guards too, and guard on that
        program = program.run_decompositions(dict(decompositions()))
    nodes = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    inputs = zip(_tensors([node.meta.get("val") for node in nodes]), shapes, strict=True)
    symbols.bind([axis for tensor, shape in inputs for axis in zip(tensor.shape, shape) if isinstance(axis[1], Size)])
    return program, symbols


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in private.pytree.tree_leaves(tree) if isinstance(each, Tensor)]


def _parameter_names(module: nn.Module) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule):
        return script.parameter_names(module)
    parameters = inspect.signature(module.forward).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device="cpu")


def _examples(given: Any, parameters: Sequence[str]) -> tuple[dict[str, Shape], tuple[Any, ...]]:
    """Each tensor's name and shape, and the arguments with a new plain tensor for each, so that no two are the same."""
    if not isinstance(given, tuple | list):
        raise ArgumentError(
            f"example_inputs must be a tuple of forward's arguments, not a {type(given).__name__}; write (x,) for one"
        )
    shapes: dict[str, Shape] = {}

    def blank(path: Any, value: Any) -> Any:
        first, *keys = (dataclasses.astuple(key)[0] for key in path)
        name = "_".join(map(str, [parameters[first] if first < len(parameters) else f"input_{first}", *keys]))
        if value is None or isinstance(value, int | float | str):
            return value
        if not isinstance(value, Tensor):
            raise ArgumentError(
                f"the example of '{name}' is a {type(value).__name__}; give tensors, or lists, tuples and dicts of them"
            )
        while name in shapes:
            name += "_"
        shapes.update(_sized(_shapes({name: value.shape}), None))
        return _blank(shapes[name], value.dtype)

    arguments = private.pytree.tree_map_with_path(blank, tuple(given))
    if not shapes:
        raise ArgumentError("example_inputs holds no tensor; give one for each of the module's inputs")
    return shapes, arguments


def _opened(examples: Mapping[str, Shape], input_shapes: Any, typical_shapes: Any) -> dict[str, Shape]:
    """The examples' shapes, with the axes open that `input_shapes` names."""
    named = {} if input_shapes is None else _shapes(input_shapes)
    if not all(any(isinstance(size, str) for size in shape) for shape in named.values()):
        raise ArgumentError("give either input_shapes or example_inputs, not both, unless the shapes name open axes")
    if typical_shapes is not None:
        raise ArgumentError("example_inputs have the typical shapes; give no typical_shapes with them")
    if unknown := [name for name in named if name not in examples]:
        raise ArgumentError(f"the module has no input {unknown[0]!r}; its inputs are {', '.join(map(repr, examples))}")
    return {**examples, **_sized(named, {name: examples[name] for name in named})}


def _output_names(program: Any, input_names: Sequence[str]) -> list[str]:
    outputs = program.graph_signature.output_specs
    are_tensors = [isinstance(spec.arg, TensorArgument) for spec in outputs if spec.kind == OutputKind.USER_OUTPUT]
    count, results = sum(are_tensors), program.call_spec.out_spec
    if not count:
        raise VoxcError("the module's forward returns no tensor; return its results")
    names = ["output"] if count == 1 else [f"output_{number}" for number in range(count)]
    if results.type in (dict, OrderedDict) and all(results.child(at).is_leaf() for at in range(results.num_children)):
        names = [str(key) for key, is_tensor in zip(results.context, are_tensors) if is_tensor]
    return [f"{name}_out" if name in input_names else name for name in names]


def _shapes(given: Any) -> dict[str, NamedShape]:
    if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
        raise ArgumentError(f"a PyTorch module needs the name and the shape of each input, {_EXAMPLE}")
    return {name: read_shape(name, shape) for name, shape in given.items()}


def _sized(named: Mapping[str, NamedShape], typical_shapes: TypicalShapes | None) -> dict[str, Shape]:
    names = open_names(named, typical_shapes)
    shapes = {name: with_sizes(shape, names) for name, shape in named.items()}
    for name, shape in shapes.items():
        check_shape(typical(shape), f"the input {name!r}")
    return shapes


@contextlib.contextmanager
def _in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Each layer gets its own mode back, since a caller may have frozen some."""
    modes = [(layer, layer.training) for layer in module.modules() if hasattr(layer, "training")]
    try:
        module.eval()
        yield
    finally:
        for layer, training in modes:
            layer.training = training


@contextlib.contextmanager
def _exporting(where: str = "") -> Iterator[None]:
    """`torch.export` warns about PyTorch's own code, and logs a failure at length before it raises."""
    silenced = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield
    except VoxcError:
        raise
    except Exception as error:  # the model's own code may raise anything
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        said = next(iter(str(root).strip().splitlines()), type(root).__name__)
        raise VoxcError(
            f"PyTorch cannot export the module{where}: {said}; check the shapes of its inputs, and that its control "
            "flow does not depend on their values"
        ) from error
    finally:
        logging.disable(silenced)
