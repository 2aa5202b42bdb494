"""What `voxc inspect` says of a task."""

import json
from pathlib import Path

from voxc_runtime._toolchain import Contents, Outline, TaskModule, say

from .summary import format_bytes, print_target, summarize


def inspect_task(module_file: Path, as_json: bool) -> None:
    module = TaskModule(Contents.on_disk(module_file))
    outline, models = Outline(module), {name: module._model(name)._manifest for name in module._manifest["models"]}
    if as_json:
        facts = {key: module._manifest[key] for key in ("format_version", "compiler_version", "target", "task")}
        summaries = {name: summarize(manifest) for name, manifest in models.items()}
        print(json.dumps(facts | {"labels": outline.result_names, "models": summaries}, indent=2))
        return
    print_target(next(iter(models.values())))
    for number, (stage, steps) in enumerate(outline.describe(), 1):
        say(f"Stage {number}: {stage}")
        for name, text in steps:
            say(f"  {name}: {text}")
    say("Labels: " + ", ".join(f"{label} {name}".rstrip() for label, name in outline.result_names.items()))
    for model, manifest in models.items():
        size = f"{len(manifest.get('folds', [None]))} fold(s) of {format_bytes(manifest['weights_bytes'])}"
        say(f"Model {model}: {len(manifest['kernels'])} kernel(s), {size}")
        for name, text in outline.models[model].recipe.describe():
            say(f"  {name}: {text}")
