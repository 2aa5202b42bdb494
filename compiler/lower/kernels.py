"""Compiles one kernel, through the cache on disk."""

import ast
import base64
import hashlib
import json
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Any

from ..cache import cached
from ..ir.graph import Generic
from ..ir.layers import Templated
from ..ir.program import GIVEN_WEIGHTS, KernelCode, Stage
from ..ir.sizes import from_json, to_json
from ..ir.view import View
from ..schedules.backend import backend_of
from ..schedules.choice import choose, choose_lean
from ..schedules.packing import PackedFormat
from ..schedules.template import Template
from ..target import Device


def default_template(kernel: Templated, target: Device, algorithm: str, is_lean: bool = False) -> Template:
    """Through the cache, since weighing the knobs takes longer than all else in a second compile."""
    kinds = {kind.name: kind for kind in backend_of(target).TEMPLATES}

    def chosen() -> bytes:
        template = (choose_lean if is_lean else choose)(kernel, target, algorithm)
        return repr((template.name, template.knobs)).encode()

    key = repr((kernel, target, algorithm, is_lean, list(kinds)))
    name, knobs = ast.literal_eval(cached("default", key, chosen).decode())
    return kinds[name](**knobs)


def build_kernel(kernel: Templated, template: Template, target: Device, dump: Path | None = None) -> KernelCode:
    return _build(template.name, (kernel, template), lambda: template.schedule(kernel, target), target, dump)


def build_packing(packed: PackedFormat, target: Device, dump: Path | None = None) -> KernelCode:
    return _build("pack", packed, packed.schedule, target, dump)


def build_generic(operator: Generic, views: tuple[View, ...], target: Device, dump: Path | None = None) -> KernelCode:
    schedule = backend_of(target).schedule_generic
    return _build("generic", (operator.digest, views), lambda: schedule(operator.function, views, target), target, dump)


def _build(kind: str, described: object, schedule: Callable[[], Any], target: Device, dump: Path | None) -> KernelCode:
    key = repr((kind, described, target))
    symbol = f"{kind}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"

    def compile_() -> bytes:
        code = backend_of(target).compile_function(function := schedule(), target, symbol, dump)
        text, stages = base64.b64encode(code.object_code).decode(), [astuple(stage) for stage in code.stages]
        reads_given = any(parameter.name == GIVEN_WEIGHTS for parameter in function.params)
        fields = [text, stages, code.workspaces, code.takes_context, code.sizes, reads_given, code.limited]
        return json.dumps(fields, default=to_json).encode()

    stored = compile_() if dump else cached("kernel", key, compile_)
    text, stages, workspaces, takes_context, sizes, reads_given, limited = json.loads(stored, object_hook=from_json)
    stages = tuple(Stage(name, tasks, tuple(scratch), role) for name, tasks, scratch, role in stages)
    code = base64.b64decode(text)
    return KernelCode(code, stages, tuple(workspaces), takes_context, tuple(sizes), reads_given, tuple(limited))
