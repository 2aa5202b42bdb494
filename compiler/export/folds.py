"""Joins the modules of several trainings of one network into one."""

import os
from collections.abc import Iterable
from typing import Any

from voxc_runtime import Module
from voxc_runtime._toolchain import Contents, check_unpacked_size


def join_folds(modules: Iterable[tuple[str, Module]]) -> Module:
    """A file that several have is stored once. A fold needs its own library only if its values change a kernel."""
    manifest: dict[str, Any] = {}
    files: dict[str, bytes] = {}
    stored: dict[str, str] = {}  # the name of the file with each checksum
    for fold, module in modules:
        own, names = module._contents.manifest, {}
        manifest = manifest or {**own, "folds": []}
        if (own["inputs"], own["outputs"]) != (manifest["inputs"], manifest["outputs"]):
            raise AssertionError("the folds of a module have different inputs or outputs")
        for name, listed in own["files"].items():
            if listed["sha256"] not in stored:
                stored[listed["sha256"]] = new = f"-fold-{fold}".join(os.path.splitext(name)) if name in files else name
                files[new] = module._contents.read(name)
            names[name] = stored[listed["sha256"]]
        check_unpacked_size(sum(map(len, files.values())), "the module")
        differences = []
        for variant, first in zip(own["variants"], manifest["variants"], strict=True):
            renamed: dict[str, Any] = {**variant, "bundled": [names[name] for name in variant["bundled"]]}
            renamed |= {key: names[renamed[key]] for key in ("library", "pool", "weights")}
            differences.append({key: value for key, value in renamed.items() if value != first.get(key)})
        manifest["folds"].append({"name": fold, "variants": differences})
    return Module(Contents.in_memory(manifest, files))
