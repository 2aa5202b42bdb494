"""Lowers what the graph has no operator for to TVM's loop nests, and reads the Relax function back as a graph."""

import functools
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx, topi

from voxc_runtime import VoxcError

from ...codegen.formulas import find, intrinsic
from ...failures import REMEDY, cause
from ...graph.expand import generic
from ...ir.graph import Graph, Node, Operator, Tensor
from ...ir.operators import Permute, Reshape
from ...ir.scalar import Elementwise
from ...te_ops.open_sizes import size_of
from ...te_ops.stages import index
from .conversion import array_of, dtype_of, is_constant, is_tensor, shape_of
from .graph import node_label, node_name
from .importer import Importer
from .input_shapes import FLOATS
from .lifting import scalar_expression

_ARITHMETIC, _RESHAPES = ("add", "subtract", "multiply", "divide"), ("reshape", "squeeze", "expand_dims", "flatten")


def legalize(module: Any, importer: Importer) -> Any:
    passes = relax.transform
    pipeline = [
        passes.DeadCodeElimination(),
        passes.DecomposeOpsForInference(),
        relax.backend.DispatchSortScan(),
        passes.LegalizeOps({f"relax.{name}": _unless_own for name in (*_ARITHMETIC, *_RESHAPES, "permute_dims")}),
        passes.DeadCodeElimination(),
    ]
    try:
        with tvm.target.Target({"kind": "llvm"}):
            return tvm.transform.Sequential(pipeline)(module)
    except Exception as error:  # TVM's legalisers raise every kind
        raise VoxcError(f"cannot compile {_culprit(module, importer)}: {cause(error)}; {REMEDY}") from None


def _own_operator(call: Any) -> Operator | None:
    """What the graph has for one of Relax's operators."""
    name = intrinsic(call)
    if name == "permute_dims":
        axes = range(len(shape_of(call)))
        return Permute(tuple(axes[::-1] if call.attrs.axes is None else (axes[int(axis)] for axis in call.attrs.axes)))
    if name in _ARITHMETIC and dtype_of(call) in FLOATS and shape_of(call) in map(shape_of, call.args):
        return Elementwise.of(name)
    return Reshape() if name in _RESHAPES else None


def _unless_own(builder: Any, call: Any) -> Any:
    """TVM writes a scalar into the formula, and then fails on x / 0."""
    if _own_operator(call):
        return call
    if any(is_constant(x) and not shape_of(x) and array_of(x) == 0 for x in call.args):
        return builder.call_te(getattr(topi, intrinsic(call)), *call.args)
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


def _sizes_of_call(function: Any, call: Any) -> tuple[tuple[Any, int], ...]:
    """Relax gives a function variables of its own. Each is an axis of a tensor there, or else is an argument."""
    types = call.ty.fields if isinstance(call.ty, relax.TupleType) else [call.ty]
    sizes = {}
    for parameter, given in zip(function.params, [*call.args[1].fields, *types], strict=True):
        if tvm.ir.is_prim_expr(given):
            sizes[parameter] = size_of(given)
            continue
        axes = zip(parameter.shape, (given if isinstance(given, relax.TensorType) else given.ty).shape.values)
        sizes |= {own: size_of(size) for own, size in axes if isinstance(own, tvm.ir.Var)}
    return tuple(sizes.items())


def _with_sizes(function: Any, sizes: dict[Any, int]) -> Any:
    """With only tensors as its parameters, and with open sizes as the free variables that the rest of voxc knows."""
    if not sizes:
        return function
    tensors = tirx.PrimFunc([own for own in function.params if own not in sizes], function.body, attrs=function.attrs)
    return tvm_ffi.structural_map(tensors, (tvm.ir.Var, lambda own: index(sizes[own]) if own in sizes else own))


def read_graph(module: Any, importer: Importer) -> Graph:
    main, inputs = module["main"], importer.inputs
    values: dict[Any, Any] = dict(zip(main.params, inputs.values()))  # a Tensor, or a list of them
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

    @functools.cache
    def legalized(name: str, sizes: tuple[tuple[Any, int], ...]) -> Operator:
        function = _with_sizes(module[name], dict(sizes))
        if any("packed" in intrinsic(call) for call in find(function.body, tvm.ir.Call)):
            raise VoxcError(f"the model needs {name}, which works only inside TVM's runtime; {REMEDY}")
        return scalar_expression(name, function) or generic(name.rstrip("0123456789"), function)

    def read_call(call: Any) -> Any:
        kind, several = intrinsic(call), isinstance(call.ty, relax.TupleType)
        if kind == "call_tir":
            name, arguments = call.args[0].name_hint, [read(x) for x in call.args[1].fields if is_tensor(x)]
            operator = legalized(name, _sizes_of_call(module[name], call))
        elif kind == "call_dps_packed" and call.args[0].global_symbol in importer.emitter.claims:
            operator, arguments = importer.emitter.claims[call.args[0].global_symbol], read(call.args[1])
        elif own := _own_operator(call):
            operator, arguments = own, [read(x) for x in call.args[: 2 if isinstance(own, Elementwise) else 1]]
        else:
            raise VoxcError(
                f"the model needs {kind or 'a packed call'}, which works only inside TVM's runtime; {REMEDY}"
            )
        types = call.ty.fields if several else [call.ty]
        outputs = [Tensor(tuple(map(size_of, ty.shape.values)), str(ty.dtype.dtype)) for ty in types]
        if isinstance(operator, Elementwise):
            arguments = [in_rank(tensor, len(outputs[0].shape)) for tensor in arguments]
        nodes.append(Node(operator, arguments, outputs))
        return outputs if several else outputs[0]

    def in_rank(tensor: Tensor, rank: int) -> Tensor:
        if len(tensor.shape) < rank:
            shape = (1,) * (rank - len(tensor.shape)) + tensor.shape
            nodes.append(Node(Reshape(), [tensor], [tensor := Tensor(shape, tensor.dtype)]))
        return tensor

    named: list[Node] = []
    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        values[binding.var] = read(binding.value)
        if source := importer.producers.get(binding.var):  # it is bound after the calls that lead to it
            named += [replace(node, name=node_name(source)) for node in nodes[len(named) :]]
    return Graph(inputs, dict(zip(importer.outputs, read(main.body.body), strict=True)), named + nodes[len(named) :])
