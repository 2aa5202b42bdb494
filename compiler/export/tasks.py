"""Joins a task and the modules of its models into one module."""

import os
from collections.abc import Iterable
from typing import Any

from voxc_runtime import Module
from voxc_runtime._toolchain import Contents, Outline, Task, TaskModule, check_unpacked_size

_WHERE_IT_RUNS = ("target", "system", "architecture", "device", "features", "capability", "precision", "cuda_version")


def join_task(task: Task, modules: Iterable[tuple[str, Module]]) -> Module:
    """A file that several models have is stored once."""
    models: dict[str, Any] = {}
    files: dict[str, bytes] = {}
    stored: set[str] = set()  # checksums
    for number, (model, module) in enumerate(modules, 1):
        models[model] = module._contents.manifest
        for name, listed in models[model]["files"].items():
            if listed["sha256"] not in stored:
                stored.add(listed["sha256"])
                files[f"-{number}".join(os.path.splitext(name))] = module._contents.read(name)
        check_unpacked_size(sum(map(len, files.values())), "the task")
    first = next(iter(models.values()))
    variants = [{key: each[key] for key in _WHERE_IT_RUNS if key in each} for each in first["variants"]]
    for index, variant in enumerate(variants):
        if "shared_bytes" in first["variants"][index]:
            variant["shared_bytes"] = max(model["variants"][index]["shared_bytes"] for model in models.values())
    manifest = {"compiler_version": first["compiler_version"], "inputs": [], "outputs": [], "variants": variants}
    joined = TaskModule(Contents.in_memory(manifest | {"task": task.to_json(), "models": models}, files))
    Outline(joined)  # which checks that the models fit together
    return joined
