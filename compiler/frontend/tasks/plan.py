"""A task before its models are compiled."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from voxc_runtime._toolchain import Task

from ..nnunet.folder import Folds
from ..sizes.shapes import InputShapes


@dataclass(frozen=True)
class Source:
    """A model, as `voxc.compile` takes it. `changes` replaces fields of its recipe."""

    path: Path
    folds: Folds | None = None
    checkpoint: str | None = None
    recipe: Path | None = None
    input_shapes: InputShapes | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    task: Task
    sources: Mapping[str, Source]  # by the names that the task's parts have for them
