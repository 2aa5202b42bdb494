"""From an ONNX model, a PyTorch module or one operator to a graph. Importing this module does not import TVM."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from voxc_runtime import ArgumentError
from voxc_runtime._toolchain import user_path

from ..ir.graph import Graph, Tensor
from ..ir.limits import check_graph, check_node_count, check_shape
from ..ir.sizes import Requirement, is_open
from .bundles.bundle import Bundle, is_bundle
from .definitions.operator_file import import_operator
from .folders import trained_folder
from .nnunet.folder import is_folder
from .onnx.constant_sizes import check_constants
from .onnx.file import all_graphs, checked_model, read_model
from .onnx.input_shapes import resolve_inputs
from .pytorch.file import is_torchscript, read_torchscript
from .pytorch.traced import Traced
from .sizes.shapes import InputShapes, TypicalShapes, given_sizes, open_names, with_sizes
from .tasks.task_file import is_task_file
from .tasks.totalsegmentator import task_name

if TYPE_CHECKING:
    from torch import nn


def import_model(
    model: "str | os.PathLike[str] | onnx.ModelProto | nn.Module | Traced",
    input_shapes: InputShapes | None = None,
    dump: Path | None = None,
    typical_shapes: TypicalShapes | None = None,
    assume_any_size: bool = False,
) -> Graph:
    """The graph of an ONNX model, a PyTorch module or its file, an operator's file, a bundle or an nnU-Net's fold."""
    if isinstance(model, str | os.PathLike) and is_bundle(model):
        return Bundle(model).imported(input_shapes, typical_shapes, dump)[0]
    if isinstance(model, str | os.PathLike) and is_folder(model):
        folder = trained_folder(model, input_shapes, None, None, typical_shapes)
        return folder.graph(folder.folds[0])
    if isinstance(model, str | os.PathLike) and (task_name(model) or is_task_file(user_path(model))):
        raise ArgumentError(f"{model} is a task, and here one network is needed; give one of its models")
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".toml":
        if typical_shapes:
            raise ArgumentError("an operator's file has fixed shapes, so it takes no typical one; use --input-shape")
        return import_operator(model, input_shapes)  # type: ignore[arg-type]
    if is_torchscript(model):
        if not input_shapes:
            raise ArgumentError(
                f"{model} is TorchScript, which stores no shapes; give each input's, as in --input-shape x=1x1x96x96x96"
            )
        model = read_torchscript(model)  # type: ignore[arg-type]
    torch = sys.modules.get("torch")  # whoever has a module has imported it
    if torch and isinstance(model, torch.nn.Module):
        from .pytorch.export import export_module

        model = export_module(model, input_shapes, None, typical_shapes)
    if isinstance(model, Traced):
        return import_onnx(model.model, model.open_shapes, dump, model.typical_shapes, model.requirements)
    return import_onnx(model, input_shapes, dump, typical_shapes, (), assume_any_size)  # type: ignore[arg-type]


def with_examples(model: Any, input_shapes: Any, typical_shapes: Any, example_inputs: Sequence[Any]) -> Any:
    """A PyTorch module, traced on these arguments."""
    model = read_torchscript(model) if is_torchscript(model) else model
    torch = sys.modules.get("torch")
    if not (torch and isinstance(model, torch.nn.Module)):
        raise ArgumentError("example_inputs is for a torch.nn.Module or TorchScript; give any other model input_shapes")
    from .pytorch.export import export_module

    return export_module(model, input_shapes, example_inputs, typical_shapes)


def import_onnx(
    model: str | os.PathLike[str] | onnx.ModelProto,
    input_shapes: InputShapes | None = None,
    dump: Path | None = None,
    typical_shapes: TypicalShapes | None = None,
    requirements: Sequence[Requirement] = (),
    assume_any_size: bool = False,
) -> Graph:
    """`dump` is a folder that gets the Relax text. `requirements` are those that the nodes do not show."""
    proto = checked_model(model) if isinstance(model, onnx.ModelProto) else read_model(model)
    check_node_count(sum(len(graph.node) for graph in all_graphs(proto.graph)))
    declared = resolve_inputs(proto.graph, input_shapes or {}, bool(typical_shapes), assume_any_size)
    names = open_names(declared.shapes, typical_shapes)
    inputs = {name: Tensor(with_sizes(shape, names), declared.dtypes[name]) for name, shape in declared.shapes.items()}
    for name, tensor in inputs.items():
        check_shape(tensor.shape, f"the input {name!r}")
    check_constants(proto, {name: tensor for name, tensor in inputs.items() if not is_open(tensor.shape)})

    from .onnx.relax_graph import legalize, read_graph
    from .sizes.importing import import_relax

    imported = import_relax(proto, declared, given_sizes(declared.shapes, typical_shapes), requirements)
    if dump:
        dump.mkdir(parents=True, exist_ok=True)
        (dump / "relax-imported.py").write_text(imported.module.script(), encoding="utf-8")
    legalized = legalize(imported.module, imported.importer)
    if dump:
        (dump / "relax-legalized.py").write_text(legalized.script(), encoding="utf-8")
    graph = replace(read_graph(legalized, imported.importer), sizes=imported.sizes)
    if graph.sizes:  # only now are its typical sizes settled
        check_graph(graph)
    return graph
