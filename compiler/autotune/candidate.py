"""A candidate: one kernel under one choice of knobs, as a module."""

import math
from dataclasses import replace

import numpy as np

from voxc_runtime._toolchain import OPERATOR_LIMIT, Package, Spec, network_limit

from ..ir.graph import Graph, Node, Tensor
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
    reads, writes = ({name: Tensor((v.span,), v.dtype) for name, v in own.items()} for own in kernel.signature)
    inputs, constant, scale = dict(reads), None, 1.0
    if kernel.weights:
        scale = math.sqrt(3 / math.prod(kernel.weights.shape[2:]))  # a gain of 1
        if kernel.constant_weights:
            constant = Spec("weights", inputs.pop("weights").shape, kernel.weights.dtype)
            reads["weights"] = replace(reads["weights"], data=np.zeros(0))
    graph = Graph(inputs, writes, [Node(kernel, list(reads.values()), list(writes.values()), "candidate")])
    contents = compile_graph(graph, Options(target, "none", forced={kernel: template}))._contents
    (variant,) = contents.manifest["variants"]
    libraries = {name: contents.read(name) for name in contents.manifest["files"] if name != variant["weights"]}
    return Package(contents.manifest, libraries, constant, scale)


def build_reference(kernel: Templated, target: Device) -> Package:
    """The plain algorithm, with no rounded factors. For float32 alone it is in float64, where that is cheap."""
    kernel = replace(kernel, precision=None)
    if kernel.dtype == "float32" and _dtypes(kernel).isdisjoint(HALVES) and kernel.flops <= _MOST_FLOAT64_FLOPS:
        kernel = kernel.with_views(lambda view: replace(view, dtype="float64") if view.dtype == "float32" else view)
    return build_candidate(kernel, choose(kernel, target, "direct"), target)


def error_limit(kernel: Templated) -> float:
    """That of the coarsest dtype which the kernel may round to: its result's, or its factors'."""
    rounded = {kernel.dtype, kernel.precision.operand if kernel.precision else kernel.dtype}
    if kernel.flops:  # with no precision, a product is as accurate as its source's dtype
        rounded.add(kernel.views["source"].dtype)
    return max(OPERATOR_LIMIT if dtype == "float32" else network_limit(dtype) for dtype in rounded)


def _dtypes(kernel: Templated) -> set[str]:
    return {view.dtype for views in kernel.signature for view in views.values()}
