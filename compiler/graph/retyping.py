"""A node on tensors that are stored in another dtype. Its arithmetic stays as it was."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..ir.graph import Fused, Generic, Node, Tensor
from ..te_ops.functions import narrow, storage_dtype, widen
from .expand import generic


def retyped(node: Node, new: Mapping[Tensor, Tensor]) -> Node:
    def moved(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(new.get(tensor, tensor) for tensor in tensors)

    operator, tensors = node.operator, [*node.inputs, *node.outputs]
    if isinstance(operator, Generic) and any(tensor in new for tensor in tensors):
        dtypes = {
            buffer: new[tensor].dtype for buffer, tensor in zip(operator.function.params, tensors) if tensor in new
        }
        operator = replace(generic(operator.name, _with_storage(operator.function, dtypes)), kind=operator.kind)
    prologue, epilogue = (Fused(fused.expression, moved(fused.operands)) for fused in (node.prologue, node.epilogue))
    return replace(
        node,
        operator=operator,
        inputs=moved(node.inputs),
        outputs=moved(node.outputs),
        prologue=prologue,
        epilogue=epilogue,
    )


def _with_storage(function: Any, dtypes: Mapping[Any, str]) -> Any:
    """The function is made of formulas, and none of those that it stores in a new dtype is a reduction."""
    buffers = {old: tirx.decl_buffer(old.shape, storage_dtype(dtype), old.name) for old, dtype in dtypes.items()}

    def loaded(load: Any) -> Any:
        old = load.source
        return widen(tirx.BufferLoad(buffers[old], load.indices), dtypes[old]) if old in buffers else load

    def stored(store: Any) -> Any:
        old = store.buffer
        return (
            tirx.BufferStore(buffers[old], narrow(store.value, dtypes[old]), store.indices) if old in buffers else store
        )

    function = tvm_ffi.structural_map(function, [(tvm.ir.TensorLoad, loaded), (tirx.BufferStore, stored)])
    return tvm_ffi.structural_map(function, (tvm.ir.Var, lambda variable: buffers.get(variable, variable)))
