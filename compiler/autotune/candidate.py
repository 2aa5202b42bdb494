"""A candidate: one kernel under one choice of knobs, as a module."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from voxc_runtime._toolchain import OPERATOR_LIMIT, Package, Spec, network_limit

from ..ir.graph import Graph, Node, Tensor
from ..ir.kernel import Kernel
from ..ir.layers import Templated
from ..ir.precision import HALVES
from ..options import Options
from ..pipeline import compile_graph
from ..schedules.choice import choose
from ..schedules.template import Template
from ..target import Device

_MOST_FLOAT64_FLOPS = 20e9  # about a second on two cores


def build_candidate(kernel: Templated, template: Template, target: Device) -> Package:
    """Each array is flat, and includes the gaps of its view. Constant weights are drawn where it is measured."""
    return _package(kernel, {kernel: template}, target)


def _package(kernel: Templated, parts: dict[Templated, Template], target: Device) -> Package:
    """The parts compute the kernel one after another."""
    reads, writes = ({name: Tensor((v.span,), v.dtype) for name, v in own.items()} for own in kernel.signature)
    inputs, constant, scale = dict(reads), None, 1.0
    if kernel.weights:
        scale = math.sqrt(3 / math.prod(kernel.weights.shape[2:]))  # a gain of 1
        if kernel.constant_weights:
            constant = Spec("weights", inputs.pop("weights").shape, kernel.weights.dtype)
            reads["weights"] = replace(reads["weights"], data=np.zeros(0))
    between = [[Tensor((part.views["result"].span,), part.dtype)] for part in list(parts)[:-1]]
    ends = zip([list(reads.values()), *between], [*between, list(writes.values())])
    graph = Graph(inputs, writes, [Node(part, *end, "candidate") for part, end in zip(parts, ends)])
    options = Options(target, "none", "direct", forced=parts)  # under any other algorithm the parts would be joined
    contents = compile_graph(graph, options)._contents
    (variant,) = contents.manifest["variants"]
    libraries = {name: contents.read(name) for name in contents.manifest["files"] if name != variant["weights"]}
    return Package(contents.manifest, libraries, constant, scale)


def build_reference(kernel: Templated, target: Device) -> Package:
    """The plain algorithm, with no rounded factors. For float32 alone it is in float64, where that is cheap."""
    kernel = replace(kernel, precision=None)
    if kernel.dtype == "float32" and _dtypes(kernel).isdisjoint(HALVES) and kernel.flops <= _MOST_FLOAT64_FLOPS:
        kernel = kernel.with_views(lambda view: replace(view, dtype="float64") if view.dtype == "float32" else view)
    parts: Sequence[Templated] = kernel.apart() if isinstance(kernel, Kernel) else [kernel]
    return _package(kernel, {part: choose(part, target, "direct") for part in parts}, target)


def error_limit(kernel: Templated) -> float:
    """That of the coarsest dtype which the kernel may round to: its result's, or its factors'."""
    rounded = {kernel.dtype, kernel.precision.operand if kernel.precision else kernel.dtype}
    if kernel.flops:  # with no precision, a product is as accurate as its source's dtype
        rounded.add(kernel.views["source"].dtype)
    return max(OPERATOR_LIMIT if dtype == "float32" else network_limit(dtype) for dtype in rounded)


def _dtypes(kernel: Templated) -> set[str]:
    return {view.dtype for views in kernel.signature for view in views.values()}
