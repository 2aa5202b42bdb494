"""How a model wants a scan prepared, and what its scores mean. A module holds it as JSON."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy.typing as npt

from .._arrays import fits
from .._errors import ArgumentError
from .._module import Module
from .modalities import MODALITIES, modality_named
from .orientation import checked_orientation, turn_to
from .recipe_parts import HIGHEST_LABEL as HIGHEST_LABEL
from .recipe_parts import Channel, KeepLargest, Resampling, Resize
from .score_kinds import SCORE_KINDS, score_kind
from .settings import choice, flag, items, real, reals, settle, shown, text, whole, wholes
from .windows import CONVENTIONS, PAD_MODES

STEPS = ("orientation", "spacing", "intensity", "crop")
NNUNET_STEPS = ("orientation", "crop", "intensity", "spacing")
_VERSION = 3  # of the JSON
_RESAMPLINGS = ("image_resampling", "score_resampling")
# The fields that each version added to the recipe and to its parts, with the values that earlier versions meant.
_ADDED: dict[int, tuple[dict[str, Any], dict[str, dict[str, Any]]]] = {
    2: (
        {"reader": None, "modalities": [], "scores_are": None, "postprocessing": []},
        {name: {"torch_modes": None} for name in _RESAMPLINGS},
    ),
    3: (
        {"later_channels": [], "resize": None, "pad_mode": "constant", "paint_order": [], "labels_first": False},
        {name: {"as_v1": False} for name in _RESAMPLINGS}
        | {"channels": {"joint": False}, "postprocessing": {"connectivity": 3, "count": 1}},
    ),
}
_SIDE = re.compile("((?<![a-z])(left|right)|Left|Right|(?<![A-Z])(LEFT|RIGHT))(?![a-z])")


@dataclass(frozen=True)
class Recipe:
    """Checks itself, and takes lists for tuples. The defaults leave a scan as it is.

    Attributes:
        convention: Whose arithmetic the steps and the windows follow, "nnunet" or "monai".
        steps: The order of the steps. A step with no setting does nothing. "intensity" comes again for each of
            `later_channels`.
        orientation: The step "orientation" turns the scan to these letters, as "RAS".
        axes, transpose: "zyx" reverses the axes, and `transpose` then permutes them, into the model's. nnU-Net does
            that with the orientation, and MONAI's convention after all the steps. None is the order of the convention
            that places the windows.
        spacing: In millimetres, along the axes as they are at that step. Two numbers keep the first axis as it is.
        resize: In place of a spacing, at that step.
        crop: To the box of the "nonzero" or the "positive" voxels of any channel, and `margin` voxels more.
        channels: One for each of the model's, or one for all.
        later_channels: The same for each further step "intensity".
        window: None leaves it to the module. With two sizes, the model takes slices across the first axis.
        overlap, blend: None is the convention's.
        pad_mode: For an axis that is shorter than the window.
        mirror: Axes of the window.
        scores_are: "logits" or "probabilities", in place of what the model's graph says.
        activation: "softmax" or "sigmoid" is applied to blended logits before they are resampled.
        labels: The value and the name of each label.
        regions: The label that each channel paints, in order, where its probability is over 0.5. Without any, the
            highest score wins.
        paint_order: The channels in the order in which they paint, where that is not their own.
        postprocessing: Applied in order to the labels, on the scan's grid.
        labels_first: The labels are taken and postprocessed on the model's grid. They are then resampled in place of
            the scores, as numbers, and rounded.
        file_ending: Of the files that the model was trained on.
        reader: The class that read those files, as an nnU-Net's plans or a bundle name it.
        modalities: DICOM's code for each channel, or one for all. Without any, the channels' names may tell.
    """

    convention: str = "monai"
    steps: tuple[str, ...] = STEPS
    orientation: str | None = None
    axes: str | None = "xyz"
    transpose: tuple[int, ...] = (0, 1, 2)
    spacing: tuple[float, ...] | None = None
    image_resampling: Resampling = dataclasses.field(default_factory=lambda: Resampling())
    score_resampling: Resampling = dataclasses.field(default_factory=lambda: Resampling())
    crop: str | None = None
    margin: int = 0
    channels: tuple[Channel, ...] = ()
    window: tuple[int, ...] | None = None
    overlap: float | None = None
    blend: str | None = None
    mirror: tuple[int, ...] = ()
    activation: str | None = None
    labels: tuple[tuple[int, str], ...] = ()
    regions: tuple[int, ...] = ()
    file_ending: str | None = None
    reader: str | None = None
    modalities: tuple[str, ...] = ()
    scores_are: str | None = None
    postprocessing: tuple[KeepLargest, ...] = ()
    later_channels: tuple[tuple[Channel, ...], ...] = ()
    resize: Resize | None = None
    pad_mode: str = "constant"
    paint_order: tuple[int, ...] = ()
    labels_first: bool = False

    def __post_init__(self) -> None:
        self._check_preparation()
        self._check_windows()
        self._check_labels()

    def _check_preparation(self) -> None:
        choice("convention", self.convention, CONVENTIONS)
        if self.axes is not None:
            choice("axes", self.axes, ("xyz", "zyx"))
        settle(
            self,
            steps=tuple(choice("a step", step, STEPS) for step in items("steps", self.steps)),
            transpose=wholes("transpose", self.transpose, 0, 2),
            margin=whole("margin", self.margin, 0, 1000),
            channels=items("channels", self.channels),
            later_channels=tuple(items("channels", each) for each in items("later_channels", self.later_channels)),
            modalities=tuple(choice("modality", each, MODALITIES) for each in items("modality", self.modalities)),
        )
        if sorted(self.steps) != sorted(wanted := STEPS + ("intensity",) * len(self.later_channels)):
            raise ArgumentError(f"steps must name each of {', '.join(wanted)} once, not {list(self.steps)}")
        if self.resize and self.spacing is not None:
            raise ArgumentError("a scan is resampled only once, to a spacing or to a size; leave one of them out")
        if sorted(self.transpose) != [0, 1, 2]:
            raise ArgumentError(f"transpose must name each of the axes 0, 1 and 2 once, not {list(self.transpose)}")
        if self.orientation is not None:
            settle(self, orientation=checked_orientation(self.orientation))
        if self.spacing is not None:
            settle(self, spacing=reals("spacing", self.spacing, (2, 3)))
            if min(self.spacing) <= 0:
                raise ArgumentError(f"spacing must be positive millimetres, not {list(self.spacing)}")
        if self.crop is not None:
            choice("crop", self.crop, ("nonzero", "positive"))
        if max(self.score_resampling.order, self.score_resampling.order_z) > 1:
            raise ArgumentError("scores can be resampled with order 0 or 1 (nearest or linear), and no higher")
        if self.file_ending is not None:
            text("file_ending", self.file_ending)
        if self.reader is not None:
            text("reader", self.reader)

    def _check_windows(self) -> None:
        if self.window is not None:
            settle(self, window=wholes("window", self.window, 1, 1 << 16))
            if len(self.window) not in (2, 3):
                raise ArgumentError(f"window must have 2 or 3 sizes, not {list(self.window)}")
        if self.overlap is not None:
            settle(self, overlap=real("overlap", self.overlap))
            if not 0 <= self.overlap < 1:
                raise ArgumentError(f"overlap must be a fraction from 0 to below 1, such as 0.25, not {self.overlap}")
        if self.blend is not None:
            choice("blend", self.blend, ("gaussian", "constant"))
        choice("the padding's mode", self.pad_mode, PAD_MODES)
        settle(self, mirror=wholes("mirror", self.mirror, 0, len(self.window or "xyz") - 1))
        if len(set(self.mirror)) < len(self.mirror):
            raise ArgumentError(f"mirror must name an axis only once, not {list(self.mirror)}")

    def _check_labels(self) -> None:
        pairs = [items("a label's value and name", pair, (2,)) for pair in items("labels", self.labels)]
        labels = [(whole("a label", value, 0, HIGHEST_LABEL), text("a label's name", name)) for value, name in pairs]
        settle(self, labels=tuple(labels), regions=wholes("regions", self.regions, 0, HIGHEST_LABEL))
        settle(self, postprocessing=items("postprocessing", self.postprocessing))
        settle(self, paint_order=wholes("paint_order", self.paint_order, 0, HIGHEST_LABEL))
        if self.paint_order and sorted(self.paint_order) != list(range(len(self.regions))):
            raise ArgumentError(f"the order of painting must name each region's channel once, not {self.paint_order}")
        flag("labels_first", self.labels_first)
        if self.scores_are is not None:
            choice("what the scores are", self.scores_are, SCORE_KINDS)
        if len(dict(labels)) < len(labels):
            raise ArgumentError("labels must give each value only one name")
        if self.activation is not None:
            choice("activation", self.activation, ("softmax", "sigmoid"))
        if self.activation == "softmax" and self.regions:
            raise ArgumentError("regions are a sigmoid model's, and cannot go with the activation softmax")

    @property
    def intensities(self) -> tuple[tuple[Channel, ...], ...]:
        """The channels' rules at each step "intensity"."""
        return self.channels, *self.later_channels

    @property
    def model_axes(self) -> str:
        """The oriented scan's axes in the model's order, as "zxy"."""
        axes = self.axes or CONVENTIONS[self.convention].axes
        return "".join(axes[axis] for axis in self.transpose)

    @property
    def needs_orientation(self) -> bool:
        """Whether a flip changes the labels, and only the training files know which way the axes should point.

        An nnU-Net says which axes it may be mirrored on. Of another model, only a label that names a side tells.
        """
        if self.orientation or len(self.mirror) == len(self.window or "xyz"):
            return False
        return self.convention == "nnunet" or any(_SIDE.search(name) for _, name in self.labels)

    @property
    def reads_nan_as_zero(self) -> bool:
        """ITK does. A recipe that does not name its reader had nnU-Net's default one, unless that turned the scans."""
        if self.reader:
            return self.reader.startswith(("SimpleITK", "ITK"))
        return not self.orientation and (self.file_ending or "").lower().startswith((".nii", ".nrrd", ".mha"))

    def needs_orientation_for(self, affine: npt.ArrayLike) -> bool:
        """Whether the recipe leaves open how to show the model a series, which has no stored order of its own.

        No mirroring makes up for another order of the axes. Converters agree on the order of an axial series, but
        some keep that of a sagittal or a coronal one, and others do not.
        """
        minds_order = self.convention == "nnunet" and not self.orientation
        return self.needs_orientation or (minds_order and turn_to("RAS", affine).sources != (0, 1, 2))

    def modality(self, channel: int) -> str | None:
        """DICOM's code for what the model takes in a channel, as "CT", or None where the recipe does not say."""
        if self.modalities:
            return self.modalities[channel % len(self.modalities)]
        rule = self.channels[channel % len(self.channels)] if self.channels else Channel()
        return modality_named(rule.name) or ("CT" if rule.scheme == "ct" else None)

    def score_kind(self, modules: Sequence[Module]) -> str | None:
        """Whether the modules give "logits" or "probabilities". Where their graphs are unclear, an activation tells."""
        implied = "logits" if self.convention == "nnunet" or self.activation else None
        return self.scores_are or score_kind(modules) or implied

    def trained_in(self, orient: object) -> "Recipe":
        """The recipe that first turns a scan to the training files' orientation."""
        letters = checked_orientation(orient)
        if self.orientation not in (None, letters):
            turner = (
                f"the plans' reader, {self.reader}," if self.reader and self.convention == "nnunet" else "the recipe"
            )
            raise ArgumentError(
                f"{turner} turns every scan to {self.orientation}, so the model never saw {letters}; leave orient out"
            )
        if self.orientation:
            return self
        steps = ("orientation", *(step for step in self.steps if step != "orientation"))
        return dataclasses.replace(self, orientation=letters, steps=steps)

    def check_fits(self, input_shape: Sequence[int], classes: int) -> None:
        """Raises unless a model of this input, (N, C, ...), and this many channels of scores can follow the recipe."""
        _, channels, *window = input_shape
        for rules in self.intensities:
            if len(rules) not in (0, 1, channels):
                raise ArgumentError(f"the recipe has {len(rules)} channels, and the model takes {channels}")
        if len(self.modalities) not in (0, 1, channels):
            raise ArgumentError(f"the recipe has {len(self.modalities)} modalities, and the model takes {channels}")
        if self.window and not fits(self.window, [size if isinstance(size, int) else str(size) for size in window]):
            compiled = " x ".join(map(str, window))
            raise ArgumentError(
                f"the recipe's window is {_sizes(self.window or ())}, and the model is compiled for {compiled}"
            )
        if max(self.mirror, default=0) >= len(window):
            raise ArgumentError(f"the recipe mirrors axis {max(self.mirror)}, and a 2D model has the axes 0 and 1")
        if self.regions and len(self.regions) != classes:
            raise ArgumentError(
                f"the recipe has {len(self.regions)} region(s), and the model gives {classes} channel(s)"
            )
        if self.activation == "softmax" and classes == 1:
            raise ArgumentError("the softmax of a model's one channel is always 1; use the activation sigmoid")
        given = {0, *(self.regions or range(max(classes, 2)))}
        for value, name in self.labels:
            if value not in given:
                raise ArgumentError(f"the recipe names the label {value} ({name}), which the model never gives")
        for step in self.postprocessing:
            if not given.intersection(step.labels) or step.background not in given:
                raise ArgumentError(
                    f"the postprocessing keeps the largest part of {step.describe()}, and the model gives only the "
                    f"labels {_listed(sorted(given))}"
                )

    def to_json(self) -> dict[str, Any]:
        plain: dict[str, Any] = _with_lists(dataclasses.asdict(self))
        return {"version": _VERSION, **plain}

    @classmethod
    def from_json(cls, entries: Mapping[str, Any]) -> "Recipe":
        try:
            given = _fields(cls, _migrated(entries))
            for name in _RESAMPLINGS:
                given[name] = Resampling(**_fields(Resampling, given[name]))
            for name, kind in (("channels", Channel), ("postprocessing", KeepLargest)):
                given[name] = _records(kind, name, given[name])
            later = items("later_channels", given["later_channels"])
            given["later_channels"] = [_records(Channel, "channels", each) for each in later]
            given["resize"] = None if given["resize"] is None else Resize(**_fields(Resize, given["resize"]))
            return cls(**given)
        except ArgumentError as error:
            raise ArgumentError(f"the module's recipe cannot be used: {error}; compile the model again") from None

    def describe(self) -> list[tuple[str, str]]:
        """A name and a text for each line, in the order of the work."""
        axes = [f"turned to {self.orientation}"] if self.orientation else []
        intensities = (
            [
                (f"channel {index}", f"{each.name}: " * bool(each.name) + each.describe())
                for index, each in enumerate(rules)
            ]
            for rules in self.intensities
        )
        steps = {
            "orientation": [("axes", ", ".join([*axes, f"shown to the model as {self.model_axes}"]))],
            "crop": [("crop", f"to the {self.crop} voxels" + f", with a margin of {self.margin}" * bool(self.margin))]
            * bool(self.crop),
            "spacing": [("spacing", f"{_sizes(self.spacing or ())} mm, {self.image_resampling.describe()}")]
            * bool(self.spacing),
        }
        if self.resize:
            steps["spacing"] = [("resize", self.resize.describe())]
        convention = CONVENTIONS[self.convention]
        overlap = convention.overlap if self.overlap is None else self.overlap
        windows = [_sizes(self.window)] if self.window else []
        padding = [f"padded by {self.pad_mode}"] * (self.pad_mode != "constant")
        scores = [each for each in (self.scores_are, self.activation) if each]
        resampled = [f"resampled ({self.score_resampling.describe()})"] if self.spacing or self.resize else []
        scores += resampled * (not self.labels_first)
        scores += [f"painted as the regions {_listed(self.regions)}" if self.regions else "the highest wins"]
        scores[-1] += f", by the channels {_listed(self.paint_order)} in turn" * bool(self.paint_order)
        largest = ", then of ".join(step.describe() for step in self.postprocessing)
        return [
            ("convention", self.convention),
            *[("reader", self.reader or "")] * bool(self.reader),
            *[("modality", ", ".join(self.modalities))] * bool(self.modalities),
            *(line for step in self.steps for line in (steps[step] if step in steps else next(intensities))),
            ("windows", ", ".join([*windows, f"overlap {overlap:g}", self.blend or convention.blend, *padding])),
            ("mirror", _listed(self.mirror) or "none"),
            ("scores", ", then ".join(scores)),
            *[("postprocessing", f"keeps the largest part of {largest}")] * bool(largest),
            *[("result", f"labelled on the model's grid, then {each}") for each in resampled] * self.labels_first,
            *[("labels", ", ".join(f"{value} {name}" for value, name in self.labels))] * bool(self.labels),
        ]


def shared_recipe(modules: Sequence[Module]) -> Recipe | None:
    recipes = {None if module._recipe is None else Recipe.from_json(module._recipe) for module in modules}
    if len(recipes) > 1:
        raise ArgumentError(
            "the modules of an ensemble need the same recipe, or none, and these differ; `voxc inspect` shows each"
        )
    return recipes.pop()


def _migrated(entries: object) -> dict[str, Any]:
    """The fields of today's version. The first version had no number."""
    given = _table(entries)
    if (version := given.pop("version", 1)) not in range(1, _VERSION + 1):
        raise ArgumentError(f"its version, {shown(version)}, is unknown to this version of voxc")
    for since, (of_recipe, of_parts) in _ADDED.items():
        if version < since:
            given = of_recipe | given
            for name in given.keys() & of_parts.keys():
                part, added = given[name], of_parts[name]
                given[name] = (
                    [_table(each) | added for each in part] if isinstance(part, list) else _table(part) | added
                )
    return given


def _records(kind: type[Any], name: str, entries: object) -> list[Any]:
    return [kind(**_fields(kind, each)) for each in items(name, entries)]


def _fields(kind: type[Any], entries: object) -> dict[str, Any]:
    """A field that is left out, or that only a later voxc knows, would change the labels unseen."""
    given, names = _table(entries), {field.name for field in dataclasses.fields(kind)}
    if odd := sorted(map(str, names ^ set(given))):
        raise ArgumentError(f"{odd[0]} is {'missing' if odd[0] in names else 'unknown to this version of voxc'}")
    return given


def _table(entries: object) -> dict[str, Any]:
    if not isinstance(entries, Mapping):
        raise ArgumentError(f"it has {shown(entries)} in place of a table")
    return dict(entries)


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_lists(item) for name, item in value.items()}
    return [_with_lists(item) for item in value] if isinstance(value, tuple) else value


def _sizes(sizes: Collection[float]) -> str:
    return " x ".join(f"{size:g}" for size in sizes)


def _listed(values: Collection[int]) -> str:
    return ", ".join(map(str, values))
