"""Lowers what no template claimed to TVM's loop nests, and reads the Relax function back as a graph."""

import re
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, topi

from voxc_runtime import VoxcError

from ...failures import REMEDY, cause
from ...ir.graph import Generic, Graph, Node, Tensor
from ...ir.operators import Reshape
from .conversion import array_of, dtype_of, is_constant, shape_of
from .graph import node_label, node_name
from .importer import Importer

_RESHAPE_BLOCK = re.compile(r"(root|T_reshape|T_squeeze|expand_dims)[_\d]*")
_ARITHMETIC = ("add", "subtract", "multiply", "divide")


def legalize(module: Any, importer: Importer) -> Any:
    passes = relax.transform
    pipeline = [
        passes.DeadCodeElimination(),
        passes.DecomposeOpsForInference(),
        relax.backend.DispatchSortScan(),
        passes.LegalizeOps({f"relax.{name}": _with_zero_as_tensor for name in _ARITHMETIC}),
        passes.DeadCodeElimination(),
        passes.AnnotateTIROpPattern(),
        passes.FuseOps(),
        passes.FuseTIR(),
        passes.DeadCodeElimination(),
    ]
    try:
        with tvm.target.Target({"kind": "llvm"}):
            return tvm.transform.Sequential(pipeline)(module)
    except Exception as error:  # TVM's legalisers raise every kind
        raise VoxcError(f"cannot compile {_culprit(module, importer)}: {cause(error)}; {REMEDY}") from None


def _with_zero_as_tensor(builder: Any, call: Any) -> Any:
    """TVM writes a scalar into the formula, and then takes 0 * x to be 0 even for a NaN, and fails on x / 0."""
    if any(is_constant(x) and not shape_of(x) and array_of(x) == 0 for x in call.args):
        return builder.call_te(getattr(topi, call.op.name.removeprefix("relax.")), *call.args)
    return call.op.get_attr("FLegalize")(builder, call)


def _culprit(module: Any, importer: Importer) -> str:
    """The first node with a call that fails on its own. A node's result is bound after the calls that lead to it."""
    failed = False
    for binding in module["main"].body.blocks[0].bindings:
        try:
            alone = relax.Function(relax.analysis.free_vars(binding.value), binding.value)
            relax.transform.LegalizeOps()(relax.transform.Normalize()(tvm.IRModule({"main": alone})))
        except Exception:
            failed = True
        if failed and (node := importer.producers.get(binding.var)):
            return node_label(node)
    return "the model"


def read_graph(module: Any, importer: Importer, inputs: dict[str, Tensor]) -> Graph:
    main = module["main"]
    values: dict[Any, Any] = dict(zip(main.params, inputs.values()))  # a Tensor, or a list of them
    names: dict[Tensor, str] = {}  # of the ONNX node that gave a tensor, where fusion has left a trace of it
    nodes: list[Node] = []

    def read(expression: Any) -> Any:
        if isinstance(expression, relax.Tuple):
            return [read(field) for field in expression.fields]
        if isinstance(expression, relax.TupleGetItem):
            return read(expression.tuple_value)[expression.index]
        if isinstance(expression, tvm.ir.Call):
            return read_call(expression)
        if is_constant(expression) and expression not in values:
            values[expression] = Tensor(shape_of(expression), dtype_of(expression), array_of(expression))
        if expression not in values:
            raise VoxcError(f"the model computes a shape from its data, and voxc needs fixed shapes; {REMEDY}")
        return values[expression]

    def note_names(tensors: list[Tensor], imported: Any) -> None:
        for tensor, value in zip(tensors, imported):
            if value in importer.producers:
                names[tensor] = node_name(importer.producers[value])

    def read_call(call: Any) -> Any:
        kind, several = getattr(call.op, "name", "a packed call"), isinstance(call.ty, relax.TupleType)
        claim = importer.emitter.claims.get(call.args[0].global_symbol) if kind == "relax.call_dps_packed" else None
        if not claim and kind != "relax.call_tir":
            raise VoxcError(f"the model needs {kind}, which works only inside TVM's runtime; {REMEDY}")
        types = call.ty.fields if several else [call.ty]
        outputs = [Tensor(tuple(int(size) for size in ty.shape.values), str(ty.dtype.dtype)) for ty in types]
        arguments = read(call.args[1])
        if claim:
            nodes.append(Node(claim.operator, arguments, outputs, claim.name))
            note_names(arguments, claim.inputs)
        else:
            nodes.append(Node(_operator(call.args[0].name_hint, module[call.args[0]]), arguments, outputs))
        return outputs if several else outputs[0]

    for block in main.body.blocks:
        for binding in block.bindings:
            values[binding.var] = read(binding.value)
    results = read(main.body.body)
    note_names(results, importer.outputs.values())
    for node in nodes:
        node.name = node.name or names.get(node.outputs[0]) or getattr(node.operator, "name", "reshape")
    return Graph(inputs, dict(zip(importer.outputs, results, strict=True)), nodes)


def _operator(name: str, function: Any) -> Generic | Reshape:
    blocks: list[str] = []
    calls: list[str] = []
    tvm_ffi.structural_walk(
        function.body,
        [
            (s_tir.SBlock, lambda block: blocks.append(block.name_hint)),
            (tvm.ir.Call, lambda call: calls.append(getattr(call.op, "name", ""))),
        ],
    )
    if any("packed" in call for call in calls):
        raise VoxcError(f"the model needs {name}, which works only inside TVM's runtime; {REMEDY}")
    if len(function.params) == 2 and len(blocks) > 1 and all(map(_RESHAPE_BLOCK.fullmatch, blocks)):
        return Reshape()
    return Generic(name, function)
