"""Compiles one kernel, through the cache on disk."""

import base64
import hashlib
import json
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import tvm

from ..cache import cached
from ..codegen.llvm import buffer_bytes
from ..ir.kernel import Kernel
from ..ir.norm_operators import Normalization, NormalizationGradients
from ..ir.program import KernelCode, Stage
from ..ir.view import View
from ..schedules.backend import backend_of
from ..schedules.cpu.templates.normalization import schedule_normalization
from ..schedules.template import Template
from ..target import Device


@dataclass(frozen=True)
class Built:
    code: KernelCode
    last_bytes: int  # of its last parameter: for a packing kernel, the packed weights


def build_kernel(kernel: Kernel, template: Template, target: Device, dump: Path | None = None) -> Built:
    return _build(template.name, repr((kernel, template)), lambda: template.schedule(kernel, target), target, dump)


def build_packing(kernel: Kernel, template: Template, target: Device, dump: Path | None = None) -> Built:
    return _build("pack", repr((kernel, template)), lambda: template.packing(kernel, target), target, dump)


def build_generic(function: Any, views: tuple[View, ...], target: Device, dump: Path | None = None) -> Built:
    key = repr((tvm.ir.save_json(function), views))
    schedule = backend_of(target).schedule_generic
    return _build("generic", key, lambda: schedule(function, views, target), target, dump)


def build_normalization(operator: Normalization | NormalizationGradients, target: Any) -> Built:
    return _build("normalization", repr(operator), lambda: schedule_normalization(operator, target), target, None)


def _build(kind: str, key: str, schedule: Callable[[], Any], target: Device, dump: Path | None) -> Built:
    key = repr((kind, key, target))
    symbol = f"{kind}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"

    def compile_() -> bytes:
        function = schedule()
        code = backend_of(target).compile_function(function, target, symbol, dump)
        stages = [astuple(stage) for stage in code.stages]
        text = base64.b64encode(code.object_code).decode()
        last_bytes = buffer_bytes(function.params[-1])
        return json.dumps([text, stages, code.workspaces, code.takes_context, last_bytes]).encode()

    stored = compile_() if dump else cached("kernel", key, compile_)
    text, stages, workspaces, takes_context, last_bytes = json.loads(stored)
    stages = tuple(Stage(name, tasks, tuple(scratch)) for name, tasks, scratch in stages)
    return Built(KernelCode(base64.b64decode(text), stages, tuple(workspaces), takes_context), last_bytes)
