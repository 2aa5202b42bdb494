"""A PyTorch module as an ONNX model."""

import contextlib
import inspect
import io
import logging
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from voxc_runtime import ArgumentError, VoxcError

from ..limits import check_shape

_EXAMPLE = 'as in input_shapes={"x": (1, 1, 96, 96, 96)}'


def export_module(module: nn.Module, input_shapes: Mapping[str, Sequence[int]] | None) -> onnx.ModelProto:
    """As it is in eval mode. The inputs have the dtype of its parameters."""
    module = getattr(module, "_orig_mod", module)  # from under torch.compile
    weights = [*module.parameters(), *module.buffers()]
    if any(map(nn.parameter.is_lazy, weights)):
        raise ArgumentError("the module has lazy layers with no weights yet; call it once, or load its weights")
    if elsewhere := [tensor.device for tensor in weights if not tensor.is_cpu]:
        raise ArgumentError(f"the module has weights on the device '{elsewhere[0]}'; move it with .cpu()")
    dtype = next((tensor.dtype for tensor in weights if tensor.is_floating_point()), torch.float32)
    examples = {name: torch.zeros(shape, dtype=dtype) for name, shape in _shapes(input_shapes).items()}
    with _in_eval_mode(module):
        if isinstance(module, torch.jit.ScriptModule):
            return _export_script(module, examples)
        by_name = examples.keys() <= inspect.signature(module.forward).parameters.keys()
        program = trace(module, (), examples) if by_name else trace(module, tuple(examples.values()))
        return to_onnx(program, list(examples)).model_proto  # type: ignore[no-any-return]


def trace(module: nn.Module, arguments: tuple[Tensor, ...], keywords: Mapping[str, Tensor] | None = None) -> Any:
    with _exporting():
        return torch.export.export(module, arguments, dict(keywords or {}), strict=False)


def to_onnx(program: Any, input_names: Sequence[str]) -> Any:
    """Its optimiser is left out, since that drops the addition of a small constant."""
    results = program.call_spec.out_spec
    names = ["output"] if results.num_leaves == 1 else [f"output_{number}" for number in range(results.num_leaves)]
    if results.type is dict and results.num_children == results.num_leaves:
        names = list(map(str, results.context))
    names = [f"{name}_out" if name in input_names else name for name in names]
    with _exporting():
        return torch.onnx.export(program, input_names=input_names, output_names=names, optimize=False, verbose=False)


def _export_script(module: nn.Module, examples: Mapping[str, Tensor]) -> onnx.ModelProto:
    """Only PyTorch's older exporter takes TorchScript."""
    file: Any = io.BytesIO()
    with _exporting():
        torch.onnx.export(module, tuple(examples.values()), file, input_names=list(examples), dynamo=False)
    return onnx.load_model_from_string(file.getvalue())


def _shapes(given: Any) -> dict[str, tuple[int, ...]]:
    if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
        raise ArgumentError(f"a PyTorch module needs the name and the shape of each input, {_EXAMPLE}")
    try:
        shapes = {name: tuple(map(operator.index, shape)) for name, shape in given.items()}
    except TypeError:
        raise ArgumentError(f"each shape must be a sequence of integers, {_EXAMPLE}") from None
    for name, shape in shapes.items():
        if min(shape, default=1) < 1:
            raise ArgumentError(f"the shape {shape} of input '{name}' has a size below 1; give positive sizes")
        check_shape(shape, f"the input {name!r}")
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
def _exporting() -> Iterator[None]:
    """The exporters warn about PyTorch's own code, and log their failures at length before they raise."""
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
    except Exception as error:  # the model's own code may raise anything
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        if isinstance(root, ModuleNotFoundError) and root.name == "onnxscript":
            raise VoxcError("a PyTorch module needs onnxscript; install it with `pip install 'voxc[torch]'`") from None
        said = next(iter(str(root).strip().splitlines()), type(root).__name__)
        raise VoxcError(
            f"PyTorch cannot export the module: {said}; check the shapes of its inputs, and that its control flow "
            "does not depend on their values"
        ) from error
    finally:
        logging.disable(silenced)
