"""Reads a task from a TOML file. docs/tasks.md has its keys."""

import os
from pathlib import Path
from typing import Any

from voxc_runtime import ArgumentError
from voxc_runtime._toolchain import (
    Part,
    Stage,
    Task,
    check_keys,
    items,
    read_keep_largest,
    read_labels,
    read_modalities,
    read_toml,
    text,
    user_path,
)

from .plan import Plan, Source

_STAGE_KEYS = ("name", "crop", "orient", "spacing", "whole_numbers", "combine", "keep_largest", "drop_islands")
_MODEL_KEYS = ("path", "folds", "checkpoint", "recipe", "input_shapes", "overlap", "mirror", "relabel", "refines")


def is_task_file(path: Path) -> bool:
    """An operator's file is TOML too."""
    if path.suffix.lower() != ".toml" or not path.is_file():
        return False
    return not {"stages", "stage"}.isdisjoint(read_toml(path, "TOML file"))


def read_task(path: Path) -> Plan:
    document = read_toml(path, "task")
    try:
        return _Reader(path.parent, document).plan
    except ArgumentError as error:
        raise ArgumentError(f"in the task {path}, {error}") from None


class _Reader:
    def __init__(self, folder: Path, document: dict[str, Any]) -> None:
        check_keys("the file", document, ("stages", "labels", "modality"))
        self._folder, self._modalities = folder, read_modalities(document.get("modality", []))
        self._sources: dict[str, Source] = {}
        stages = [self._stage(number, table) for number, table in enumerate(_tables("stages", document), 1)]
        self.plan = Plan(Task(tuple(stages), read_labels(document.get("labels", {}))), self._sources)

    def _stage(self, number: int, table: dict[str, Any]) -> Stage:
        check_keys(f"stage {number}", table, (*_STAGE_KEYS, "models"))
        given: dict[str, Any] = {"name": f"stage {number}"} | {key: table[key] for key in _STAGE_KEYS if key in table}
        given["keep_largest"] = read_keep_largest(table.get("keep_largest", []))
        if isinstance(spacing := table.get("spacing"), int | float):
            given["spacing"] = [spacing] * 3
        return Stage(parts=tuple(map(self._part, _tables("models", table))), **given)

    def _part(self, table: dict[str, Any]) -> Part:
        check_keys("a model", table, _MODEL_KEYS)
        path = self._path("a model's path", table.get("path"))
        changes: dict[str, Any] = {key: table[key] for key in ("overlap", "mirror") if key in table}
        if self._modalities:
            changes["modalities"] = self._modalities
        recipe = self._path("recipe", table["recipe"]) if "recipe" in table else None
        name = _name_of(path)
        if name in self._sources:
            name += f" {len(self._sources) + 1}"
        self._sources[name] = Source(
            path, table.get("folds"), table.get("checkpoint"), recipe, table.get("input_shapes"), changes
        )
        return Part(name, _pairs(table["relabel"]) if "relabel" in table else None, table.get("refines"))

    def _path(self, what: str, given: object) -> Path:
        """It is relative to the task's file."""
        path = self._folder / user_path(text(what, given))
        if not os.path.exists(path):
            raise ArgumentError(f"there is no {path}; a path starts from the folder of the task's file")
        return path


def _tables(key: str, outer: dict[str, Any]) -> list[dict[str, Any]]:
    given = outer.get(key, [])
    tables = [given] if isinstance(given, dict) else list(items(key, given))
    if not all(isinstance(table, dict) for table in tables):
        raise ArgumentError(f"each of {key} must be a table, under [[{'stages.' * (key != 'stages')}{key}]]")
    return tables


def _pairs(table: object) -> tuple[tuple[int, int], ...]:
    if not isinstance(table, dict) or not table or not all(key.isdecimal() and len(key) < 9 for key in table):
        raise ArgumentError("relabel must pair the model's labels with the stage's, as in {1 = 25, 2 = 26}")
    return tuple((int(old), new) for old, new in table.items())


def _name_of(path: Path) -> str:
    """The folder that nnU-Net names after its trainer is the same in every data set."""
    if "__" in path.name:
        return f"{path.absolute().parent.name} {path.name.rpartition('__')[2]}"
    return path.stem
