"""What a profile holds against the machine's peaks: a call's arithmetic, and the bytes that it must read and write."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..ir.graph import External, Generic, Node, Tensor
from ..ir.kernel import Kernel, arithmetic_dtype, item_bytes
from ..ir.operators import Convolution, Pooling
from ..ir.program import Summary
from ..ir.sizes import smaller
from ..ir.view import View


def with_counts(summary: Summary, node: Node, kernel: object, reads: Sequence[Tensor]) -> Summary:
    """A template has yet to add its packed weights, and to say how much of the plain formula it does."""
    if isinstance(node.operator, External):
        return summary
    read, written = _of_kernel(kernel, reads) if isinstance(kernel, Kernel) else _of_node(node, reads)
    done = as_float32(summary.flops, node.outputs[0].dtype)
    return replace(summary, done_flops=done, read_bytes=read, written_bytes=written)


def as_float32(flops: int, dtype: str) -> int:
    """A vector holds half as many float64. Integers have no peak to compare with."""
    return flops * {"float32": 1, "float64": 2}.get(arithmetic_dtype(dtype), 0)


def _of_kernel(kernel: Kernel, reads: Sequence[Tensor]) -> tuple[int, int]:
    """`reads` are in the order of its signature."""
    views, written = (dict(own) for own in kernel.signature)
    if isinstance(window := kernel.operator, Convolution | Pooling):
        taps = (outputs * size for outputs, size in zip(window.out_volume, window.kernel))
        views["source"] = _at_most(views["source"], list(taps))  # a stride may step over voxels
        outputs = (size * count for size, count in zip(window.out_volume, kernel.phase_counts))
        written["result"] = _at_most(written["result"], list(outputs))  # other calls may write the other phases
    read = {tensor: _bytes(view) for tensor, (name, view) in zip(reads, views.items()) if name != "weights"}
    return sum(read.values()), sum(map(_bytes, written.values()))


def _of_node(node: Node, reads: Sequence[Tensor]) -> tuple[int, int]:
    """A map may pick from a large input, as a slice or a gather does, so it counts as one read for each result."""
    picks = isinstance(node.operator, Generic) and node.operator.kind == "map"
    results = sum(tensor.size for tensor in node.outputs)
    read = {own: (smaller(own.size, results) if picks else own.size) * item_bytes(own.dtype) for own in reads}
    return sum(read.values()), sum(tensor.size * item_bytes(tensor.dtype) for tensor in node.outputs)


def _at_most(view: View, volume: Sequence[int]) -> View:
    return View((*view.shape[:2], *map(smaller, view.shape[2:], volume)), view.strides, view.dtype)


def _bytes(view: View) -> int:
    return math.prod(size for size, stride in zip(view.shape, view.strides) if stride != 0) * item_bytes(view.dtype)
