"""What a task is. A module holds it as JSON, and docs/tasks.md has its keys."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from .._errors import ArgumentError
from .._scans.orientation import checked_orientation
from .._scans.recipe_file import check_keys
from .._scans.recipe_parts import HIGHEST_LABEL, KeepLargest
from .._scans.settings import choice, flag, items, real, reals, settle, shown, text, whole, wholes

Record = TypeVar("Record")

_VERSION = 1  # of the JSON


@dataclass(frozen=True)
class Crop:
    """To the box around these labels of an earlier stage, and a margin in millimetres."""

    stage: str
    labels: tuple[int | str, ...]
    margin: float = 0

    def __post_init__(self) -> None:
        text("the stage of a crop", self.stage)
        labels = [_label_or_name(each) for each in items("the labels of a crop", self.labels)]
        settle(self, labels=tuple(labels), margin=real("the margin of a crop", self.margin))
        if self.margin < 0:
            raise ArgumentError(f"the margin of a crop must not be negative, and is {self.margin:g}")


@dataclass(frozen=True)
class Refines:
    """Each of these labels of an earlier stage is a further channel, of ones and zeros."""

    stage: str
    labels: tuple[int, ...]

    def __post_init__(self) -> None:
        text("the stage that a model refines", self.stage)
        settle(self, labels=wholes("the labels that a model refines", self.labels, 0, HIGHEST_LABEL))


@dataclass(frozen=True)
class Islands:
    """The pieces of a label, whose voxels share faces, are dropped up to this volume. With none, the largest stays."""

    label: int
    up_to_ml: float | None = None

    def __post_init__(self) -> None:
        whole("the label of islands", self.label, 1, HIGHEST_LABEL)
        if self.up_to_ml is not None:
            real("up_to_ml", self.up_to_ml)


@dataclass(frozen=True)
class Part:
    """One model of a stage. `relabel` pairs each of its labels that is kept with the stage's; None keeps them all."""

    model: str
    relabel: tuple[tuple[int, int], ...] | None = None
    refines: Refines | None = None

    def __post_init__(self) -> None:
        text("a model's name", self.model)
        if self.relabel is not None:
            pairs = (items("a pair of labels", pair, (2,)) for pair in items("relabel", self.relabel))
            settle(self, relabel=tuple(wholes("relabel", pair, 1, HIGHEST_LABEL) for pair in pairs))
        if self.refines is not None:
            settle(self, refines=_record(Refines, self.refines))


@dataclass(frozen=True)
class Stage:
    """It labels the scan's own grid. Its steps come in the order of the fields, and the first three are then undone.

    Attributes:
        spacing: In millimetres, along the turned axes. The first and the last voxel of each axis keep their places.
        whole_numbers: Drops the fractions of the intensities after a crop, and after resampling.
        combine: "merge" paints each part's labels over the earlier ones. "average" takes the mean probabilities.
    """

    name: str
    parts: tuple[Part, ...]
    crop: Crop | None = None
    orient: str | None = None
    spacing: tuple[float, ...] | None = None
    whole_numbers: bool = False
    combine: str = "merge"
    keep_largest: tuple[KeepLargest, ...] = ()
    drop_islands: tuple[Islands, ...] = ()

    def __post_init__(self) -> None:
        text("a stage's name", self.name)
        flag("whole_numbers", self.whole_numbers)
        choice("combine", self.combine, ("merge", "average"))
        for name, kind in (("parts", Part), ("keep_largest", KeepLargest), ("drop_islands", Islands)):
            settle(self, **{name: tuple(_record(kind, each) for each in items(name, getattr(self, name)))})
        if self.crop is not None:
            settle(self, crop=_record(Crop, self.crop))
        if self.orient is not None:
            settle(self, orient=checked_orientation(self.orient))
        if self.spacing is not None:
            settle(self, spacing=reals("spacing", self.spacing, (3,)))
            if min(self.spacing) <= 0:
                raise ArgumentError(f"spacing must be positive millimetres, not {list(self.spacing)}")
        tables = [part.relabel is not None for part in self.parts]
        if not tables:
            raise ArgumentError(f"the stage {self.name!r} has no model; give it at least one")
        if self.combine == "average" and any(tables):
            raise ArgumentError(f"the stage {self.name!r} averages, so its models keep their labels; remove relabel")
        if self.combine == "merge" and len(tables) > 1 and not all(tables):
            raise ArgumentError(
                f'the stage {self.name!r} merges several models; give each a relabel, or write combine = "average"'
            )

    @property
    def earlier(self) -> set[str]:
        """The stages whose labels it needs."""
        return {step.stage for step in (self.crop, *(part.refines for part in self.parts)) if step}

    def describe(self, cropped_to: Sequence[str]) -> list[tuple[str, str]]:
        """A name and a text for each step. `cropped_to` names the labels of its crop."""
        lines = []
        if crop := self.crop:
            lines.append(("crop", f"to {', '.join(cropped_to)} of {crop.stage}, and {crop.margin:g} mm more"))
        if self.orient:
            lines.append(("axes", f"turned to {self.orient}"))
        if self.spacing:
            sizes = " x ".join(f"{size:g}" for size in self.spacing)
            lines.append(("spacing", f"{sizes} mm, linear" + ", in whole numbers" * self.whole_numbers))
        for part in self.parts:
            table = f", for {len(part.relabel)} label(s)" if part.relabel is not None else ""
            lines.append(("model", part.model + table + (f", refining {part.refines.stage}" if part.refines else "")))
        if len(self.parts) > 1:
            lines.append(("combine", self.combine))
        lines += [("postprocessing", f"keeps the largest part of {step.describe()}") for step in self.keep_largest]
        for step in self.drop_islands:
            which = "all but the largest island" if step.up_to_ml is None else f"islands up to {step.up_to_ml:g} mL"
            lines.append(("postprocessing", f"drops {which} of {step.label}"))
        return lines


@dataclass(frozen=True)
class Task:
    """Its result is the last stage's. `labels` names those, in place of the names that its models give."""

    stages: tuple[Stage, ...]
    labels: tuple[tuple[int, str], ...] = ()

    def __post_init__(self) -> None:
        pairs = (items("a label's value and name", pair, (2,)) for pair in items("labels", self.labels))
        labels = [(whole("a label", value, 0, HIGHEST_LABEL), text("a label's name", name)) for value, name in pairs]
        settle(self, stages=tuple(_record(Stage, each) for each in items("stages", self.stages)), labels=tuple(labels))
        if len(dict(labels)) < len(labels):
            raise ArgumentError("labels must give each value only one name")
        if not self.stages:
            raise ArgumentError("there is no stage; give at least one")
        before: set[str] = set()
        for stage in self.stages:
            if unknown := stage.earlier - before:
                raise ArgumentError(f"the stage {stage.name!r} needs {min(unknown)!r}, which is no stage before it")
            if stage.name in before:
                raise ArgumentError(f"two stages are named {stage.name!r}; give each its own name")
            before.add(stage.name)
        if unused := before.difference([self.stages[-1].name], *(stage.earlier for stage in self.stages)):
            raise ArgumentError(
                f"no later stage uses {min(unused)!r}, and the result is the last stage's; to merge the labels of "
                "several models, put them in one stage"
            )

    def to_json(self) -> dict[str, Any]:
        return {"version": _VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, entries: Mapping[str, Any]) -> "Task":
        given = dict(entries)
        try:
            if (version := given.pop("version", None)) != _VERSION:
                raise ArgumentError(f"its version, {shown(version)}, is unknown to this version of voxc")
            return _record(cls, given)
        except ArgumentError as error:
            raise ArgumentError(f"the module's task cannot be used: {error}; compile it again") from None


def _record(kind: type[Record], entries: object) -> Record:
    """From a table of its fields, or as it is."""
    if isinstance(entries, kind):
        return entries
    what, fields = kind.__name__.lower(), dataclasses.fields(kind)  # type: ignore[arg-type]
    if not isinstance(entries, dict):
        raise ArgumentError(f"{what} must be a table, not {shown(entries)}")
    check_keys(what, entries, [field.name for field in fields])
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in entries:
            raise ArgumentError(f"{what} needs the key {field.name!r}")
    return kind(**entries)


def _label_or_name(label: object) -> int | str:
    return label if isinstance(label, str) else whole("a label", label, 1, HIGHEST_LABEL)
