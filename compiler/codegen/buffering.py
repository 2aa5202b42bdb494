"""Overlaps the loads of one step of a product with the multiplications of the step before."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..te_ops.stages import index
from .formulas import find, substitute

BUFFERS = "voxc.buffers"  # on the loop over steps: how many copies of each shared tile there are
FETCHED = "fetched"  # starts the names of the registers that a step's loads land in


def with_buffering(function: Any) -> Any:
    """`for step: fetch, share, multiply` becomes `fetch 0; for step: share, barrier, fetch the next, multiply`.

    With two copies, a thread that is sharing step s has passed the barrier of s - 1, so that every thread has finished
    with s - 2, whose copy it overwrites. With one copy a second barrier ends the step.
    """
    return tvm_ffi.structural_map(function, (tirx.For, _buffered))


def _buffered(loop: Any) -> Any:
    if BUFFERS not in loop.annotations:
        return loop
    copies, step, steps = int(loop.annotations[BUFFERS]), loop.loop_var, int(loop.extent)
    buffers = [allocation.buffer for allocation in find(loop.body, tirx.AllocBuffer)]
    tiles = {buffer: _copies(buffer, copies) for buffer in buffers if buffer.scope() == "shared"}

    def in_copy(access: Any, buffer: Any) -> list[Any]:
        return [access.indices[0] + step % copies * int(buffer.shape[0])]

    def store(own: Any) -> Any:
        return tirx.BufferStore(tiles[own.buffer], own.value, in_copy(own, own.buffer)) if own.buffer in tiles else own

    def load(own: Any) -> Any:
        return tirx.BufferLoad(tiles[own.source], in_copy(own, own.source)) if own.source in tiles else own

    rules = [(tirx.AllocBuffer, lambda _: tirx.Evaluate(0)), (tirx.BufferStore, store), (tvm.ir.TensorLoad, load)]
    body = tvm_ffi.structural_map(loop.body, rules)
    fetch = _only(body, lambda buffer: buffer.name.startswith(FETCHED))
    share = _only(body, lambda buffer: buffer.scope() == "shared")
    multiply = _only(body, lambda buffer: not buffer.name.startswith(FETCHED) and buffer.scope() != "shared")
    barrier = tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))
    fetch_next = tirx.IfThenElse(step + 1 < steps, substitute(fetch, {step: step + 1}), None)
    one_step = tirx.stmt_seq(share, barrier, fetch_next, multiply, *[barrier] * (copies == 1))
    return tirx.stmt_seq(
        *(tirx.AllocBuffer(tiles.get(buffer, buffer)) for buffer in buffers),
        substitute(fetch, {step: index(0)}),
        tirx.For(step, loop.min, loop.extent, tirx.ForKind.SERIAL, one_step),
        # An outer loop may start again at copy 0, which an odd number of steps has just used.
        *[barrier] * (copies == 2 and steps % 2),
    )


def _copies(tile: Any, count: int) -> Any:
    return tirx.decl_buffer([index(int(tile.shape[0]) * count)], str(tile.dtype), tile.name, scope="shared")


def _only(body: Any, is_kept: Callable[[Any], bool]) -> Any:
    return tvm_ffi.structural_map(
        body, (tirx.BufferStore, lambda own: own if is_kept(own.buffer) else tirx.Evaluate(0))
    )
