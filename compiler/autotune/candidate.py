"""A candidate: one kernel under one choice of knobs, as a module."""

import dataclasses
import math
from dataclasses import replace
from typing import Any

import numpy as np
import tvm

from voxc_runtime._arrays import Spec
from voxc_runtime._measuring.stopwatch import Package

from ..cli.accuracy import OPERATOR_LIMIT, network_limit
from ..export import build_module
from ..ir.kernel import Kernel
from ..ir.program import Buffer, KernelCode, Pointer, Port, Program, Step, Summary
from ..ir.view import View
from ..lower.kernels import Built, build_kernel, build_packing
from ..schedules.choice import choose
from ..schedules.template import Template
from ..target import Device
from ..te_ops.functions import arithmetic_dtype

_MOST_FLOAT64_FLOPS = 20e9  # about a second on two cores


def build_candidate(kernel: Kernel, template: Template, target: Device) -> Package:
    packing = build_packing(kernel, template, target) if kernel.weights else None
    return package(kernel, build_kernel(kernel, template, target).code, packing, target)


def build_reference(kernel: Kernel, target: Device) -> Package:
    """The plain algorithm, in float64 where that is cheap."""
    if kernel.dtype == "float32" and kernel.flops <= _MOST_FLOAT64_FLOPS:
        kernel = _in_float64(kernel)
    return build_candidate(kernel, choose(kernel, target, "direct"), target)


def error_limit(kernel: Kernel) -> float:
    return OPERATOR_LIMIT if kernel.dtype == "float32" else network_limit(kernel.dtype)


def view_bytes(view: View) -> int:
    return view.span * int(tvm.DataType(view.dtype).itemsize)


def arguments(kernel: Kernel) -> tuple[dict[str, View], dict[str, View]]:
    """What the kernel reads and what it writes, in order."""
    reads = kernel.views
    writes = {"result": reads.pop("result")} if kernel.result else {}
    reads |= {f"operand{n}": step.operand for n, step in enumerate(kernel.prologue + kernel.epilogue) if step.operand}
    if kernel.norm:
        samples, channels = (writes.get("result") or reads["source"]).shape[:2]
        reads |= dict.fromkeys(("scale", "bias"), View.planar((channels,), kernel.dtype))
        term = View.planar((samples, channels), arithmetic_dtype(kernel.dtype))
        writes |= dict.fromkeys(("mean", "factor", "shift"), term)
    return reads, writes


def package(kernel: Kernel, code: KernelCode, packing: Built | None, target: Device) -> Package:
    """Each array is flat, and includes the gaps of its view."""
    reads, writes = arguments(kernel)
    ports = {
        name: Port(name, View.planar((view.span,), view.dtype), Buffer(view_bytes(view)))
        for name, view in (reads | writes).items()
    }
    pointers = {name: Pointer(port.buffer) for name, port in ports.items()}
    summary = Summary("candidate", "", (), "", {}, 0)
    prepare: list[Step] = []
    run: list[Step] = []
    constant, scale = None, 1.0
    if packing and kernel.weights:
        given, pointers["weights"] = pointers["weights"], Pointer(Buffer(packing.last_bytes))
        (prepare if kernel.constant_weights else run).append(
            Step(packing.code, (given,), (pointers["weights"],), summary)
        )
        scale = math.sqrt(3 / math.prod(kernel.weights.shape[2:]))  # a gain of 1
        if kernel.constant_weights:
            given.buffer.data = np.zeros(0)
            constant = Spec("weights", ports.pop("weights").view.shape, kernel.weights.dtype)
    run.append(Step(code, tuple(pointers[name] for name in reads), tuple(pointers[name] for name in writes), summary))
    inputs, outputs = (tuple(ports[name] for name in names if name in ports) for names in (reads, writes))
    contents = build_module(Program(inputs, outputs, tuple(prepare), tuple(run)), target)._contents
    (variant,) = contents.manifest["variants"]
    libraries = {name: contents.read(name) for name in contents.manifest["files"] if name != variant["weights"]}
    return Package(contents.manifest, libraries, constant, scale)


def _in_float64(value: Any) -> Any:
    if isinstance(value, View):
        return replace(value, dtype="float64") if value.dtype == "float32" else value
    if isinstance(value, tuple):
        return tuple(map(_in_float64, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: _in_float64(getattr(value, f.name)) for f in dataclasses.fields(value)})
    return value
