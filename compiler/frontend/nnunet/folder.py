"""Finds a trained folder's files, and gives its recipe and each fold's graph."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import user_path

from ...ir.graph import Graph
from ...ir.limits import check_shape
from ...ir.sizes import named
from ..sizes.shapes import InputShapes, NamedShape, TypicalShapes, given_sizes, read_shape, with_sizes
from .architecture import read_architecture
from .checkpoint import Checkpoint
from .network import INPUT, Weights, build_graph
from .plans import find_configuration, plans_recipe, read_patch, refined_labels
from .postprocessing import find_postprocessing
from .values import Value, unsupported

Folds = Iterable[int | str] | int | str

_FINAL = "checkpoint_final.pth"
_FOLD = re.compile("fold_([0-9]+|all)|all")  # the last is the first version's
# nnU-Net's own trainers and TotalSegmentator's, which differ in augmentation, loss, optimiser and length.
_STOCK_TRAINER = re.compile(
    r"nnUNet_?Trainer(_|BS8|\d+(epochs?|ep)|BN|DA5|(DA)?Seg[Oo]rd0|ord0|NoDA|noDummy2DDA|NoMirroring|onlyMirror01|warmup"
    r"|CosAnneal|(Vanilla)?Ada[mn](\den\d)?|(Dice)?(CE|Top[kK]10)?Loss(LS01)?|noSmooth|NoDeepSupervision"
    r"|probabilisticOversampling(_0\d\d)?|Benchmark|noDataLoading|SkeletonRecall|MOSAIC_1k|QuarterLR){0,8}"
)


def is_folder(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and os.path.isdir(user_path(model))


class Cascade(NamedTuple):
    previous: Path  # the folder of the stage before
    labels: tuple[int, ...]  # those of its labels that are channels


def read_cascade(folder: Path, checkpoint: str | None) -> Cascade | None:
    """None unless the folder is a cascade's second stage. nnU-Net keeps the first beside it."""
    if not os.path.lexists(folder / "plans.json"):  # it is of the first version
        return None
    plans = Value.read(folder / "plans.json")
    if not any("previous_stage" in each for each in plans.get("configurations").members().values()):
        return None
    if not (files := [path for path in folder.glob("fold_*/*") if path.name == (checkpoint or _FINAL)]):
        return None
    _, name = _training(Value(Checkpoint(file := min(files)).entries, file))
    configuration = find_configuration(plans, name)
    if not (labels := refined_labels(configuration, Value.read(folder / "dataset.json"))):
        return None
    stage, place = configuration.get("previous_stage").text(), folder.absolute()
    previous = place.parent / f"{place.name.rpartition('__')[0] or 'TRAINER__PLANS'}__{stage}"
    found = [previous] if previous.is_dir() else [path for path in place.parent.iterdir() if path.name == stage]
    if not found:
        raise VoxcError(f"{folder} is the second stage of a cascade, and its first is missing; copy that to {previous}")
    return Cascade(found[0], labels)


class TrainedFolder:
    """`recipe` is for `input_shapes` where that gives the window, and otherwise for the plans' patch.

    An open axis has its typical size in the window, and that is the patch's unless it is given.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        input_shapes: InputShapes | None = None,
        folds: Folds | None = None,
        checkpoint: str | None = None,
        typical_shapes: TypicalShapes | None = None,
    ) -> None:
        _check_is_trained(folder := user_path(path))
        plans, dataset = Value.read(folder / "plans.json"), Value.read(folder / "dataset.json")
        files = checkpoint_files(folder, folds, _FINAL if checkpoint is None else checkpoint)
        self._checkpoints = {fold: Checkpoint(file) for fold, file in files.items()}
        self.folds = list(files)

        first, *others = map(self._entries, self.folds)
        for other in others:
            if _training(other) != _training(first):
                raise VoxcError(
                    f"{other.file} is from the trainer and configuration {_training(other)}, and {first.file} from "
                    f"{_training(first)}; choose folds of one training with --folds"
                )
        self._trainer, name = _training(first)
        if "Primus" in self._trainer:
            raise unsupported(f"{first.file} is from {self._trainer}, whose network is a transformer")
        configuration = find_configuration(plans, name)
        patch = read_patch(configuration)
        self._architecture = read_architecture(configuration, len(patch), self._trainer)
        given = given_shape(input_shapes, len(patch))
        sizes = {name: size for name, size in zip(given, (1, 1, *patch)) if isinstance(name, str)}
        sizes |= given_sizes({INPUT: given}, typical_shapes)
        self._names = {name: named(name, size) for name, size in sizes.items()}
        mirror = first.get("inference_allowed_mirroring_axes", None)
        window = with_sizes(given, sizes)[2:] or patch
        steps = find_postprocessing(folder, self.folds)
        self.recipe = plans_recipe(plans, configuration, dataset, window, mirror, steps)
        self._shape = given or (1, len(self.recipe.channels), *patch)
        if self._shape[1] != len(self.recipe.channels):
            raise ArgumentError(f"the model takes {len(self.recipe.channels)} channel(s), and not the shape {given}")
        check_shape(with_sizes(self._shape, sizes), "the window")
        self._heads = len(self.recipe.regions or self.recipe.labels)
        try:
            self.recipe.check_fits(with_sizes(self._shape, sizes), self._heads)
        except ArgumentError as error:
            raise VoxcError(f"in {folder}, {error}; use the files of one training") from None

    def check_trainer(self) -> None:
        """A trainer can change the network, as by another activation, and keep the names of its weights."""
        if not _STOCK_TRAINER.fullmatch(self._trainer):
            warn_of_trainer(self._trainer, "build_network_architecture")

    def graph(self, fold: str) -> Graph:
        tensors = self._entries(fold).get("network_weights")
        if not isinstance(tensors.raw, dict) or not all(isinstance(key, str) for key in tensors.raw):
            raise tensors.error("a state dict")
        weights = Weights(self._checkpoints[fold], tensors.raw, self._trainer)
        return build_graph(self._architecture, weights, self._shape, self._names, self._heads)

    def _entries(self, fold: str) -> Value:
        return Value(self._checkpoints[fold].entries, self._checkpoints[fold].path)


def warn_of_trainer(trainer: str, method: str) -> None:
    warnings.warn(
        f"{trainer!r} is not one of nnU-Net's trainers. voxc builds the network of the plans; if that "
        f"trainer overrides {method}, export its network to ONNX and compile that",
        stacklevel=3,
    )


def _training(entries: Value) -> tuple[str, str]:
    return entries.get("trainer_name").text(), entries.get("init_args").get("configuration").text()


def _check_is_trained(folder: Path) -> None:
    if os.path.lexists(folder / "plans.json"):
        return
    near = [folder.absolute().parent / "plans.json", *sorted(folder.glob("*/plans.json"))]
    near += [folder.absolute().parent / "plans.pkl", *sorted(folder.glob("*/plans.pkl"))]
    found = [str(path.parent) for path in near if os.path.exists(path)]
    remedy = (
        " or ".join(found[:8]) or "an ONNX file, a MONAI bundle, or the folder with plans.json, dataset.json and fold_0"
    )
    raise VoxcError(f"{folder} is a folder with no plans.json, so it is not a trained nnU-Net; give {remedy}")


def checkpoint_files(folder: Path, folds: Folds | None, name: str, ending: str = ".pth") -> dict[str, Path]:
    if not isinstance(name, str) or not name or os.path.basename(name) != name:
        raise ArgumentError(f"checkpoint must be a file's name in each fold, such as checkpoint_best.pth, not {name!r}")
    places = [path for path in (*folder.glob("all"), *folder.glob("fold_*")) if _FOLD.fullmatch(path.name)]
    files = {path.name.removeprefix("fold_"): path / name for path in places}
    present = sorted(files, key=lambda fold: (fold == "all", len(fold), fold))
    if not present:
        raise VoxcError(f"{folder} has no fold_0 or other fold; copy the whole of the trained folder")
    if folds is None:  # as in nnU-Net, the fold that saw all the data joins no ensemble
        complete = [fold for fold in present if os.path.isfile(files[fold])]
        chosen = [fold for fold in complete if fold != "all"] or complete or present[:1]
        if complete and (unfinished := [fold for fold in present if fold not in (*complete, "all")]):
            warnings.warn(f"left out fold {', '.join(unfinished)} of {folder}, for want of a {name}", stacklevel=2)
    else:
        chosen = _fold_names(folds)
    for fold in chosen:
        if fold not in files:
            raise VoxcError(f"{folder} has no fold_{fold}; choose among the folds {', '.join(present)}")
        if not os.path.isfile(files[fold]):
            others = ", ".join(sorted(path.name for path in files[fold].parent.glob(f"*{ending}")))
            remedy = f"choose among {others} with --checkpoint" if others else "copy the whole of the trained folder"
            raise VoxcError(f"{files[fold].parent} has no {name}; {remedy}")
    return {fold: files[fold] for fold in chosen}


def _fold_names(folds: Folds) -> list[str]:
    listed = re.findall(r"[^\s,;()\[\]]+", folds) if isinstance(folds, str) else folds
    given = list(listed) if isinstance(listed, Iterable) else [listed]
    names = [str(fold).lower().removeprefix("fold_") for fold in given]
    if not names or len(set(names)) < len(names) or not all(re.fullmatch("[0-9]+|all", name) for name in names):
        raise ArgumentError(f"folds must name each fold once, as in 0,1 or all, not {folds!r}")
    return names


def given_shape(input_shapes: InputShapes | None, rank: int) -> NamedShape:
    if not input_shapes:
        return ()
    shape = input_shapes.get(INPUT) if isinstance(input_shapes, Mapping) and len(input_shapes) == 1 else None
    with contextlib.suppress(ArgumentError):
        if len(sizes := read_shape(INPUT, shape)) == rank + 2:
            return sizes
    axes = ", ".join("NC" + "DHW"[-rank:])
    raise ArgumentError(f"the model has one input, {INPUT!r}, whose shape is ({axes}); it got {input_shapes!r}")
