"""Finds a trained folder's files, and gives its recipe and each fold's graph."""

import math
import os
import re
from pathlib import Path

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import user_path

from ...ir.graph import Graph
from ..nnunet.folder import Folds, checkpoint_files, given_shape, warn_of_trainer
from ..nnunet.network import INPUT
from ..nnunet.plans import read_patch
from ..nnunet.values import Value, unsupported
from ..sizes.shapes import InputShapes, TypicalShapes, given_sizes, with_sizes
from .checkpoint import read_checkpoint
from .plans import plans_recipe
from .records import numbered, read_record

_FINAL = "model_final_checkpoint"
# nnU-Net's own trainers that differ only in augmentation, loss, optimiser and length.
_STOCK_TRAINER = re.compile(
    r"nnUNetTrainer(CE|NoDA)?|nnUNetTrainerV2(_(Loss|SegLoss|Adam|SGD|Ranger|momentum|cycleAtEnd|\d+epochs|copy)\w*"
    r"|_(DDP|DP|fp16|fp32|DA[235]|insaneDA|noMirroring|noDataAugmentation|independentScalePerAxis|Force[BS]D|warmup"
    r"|fullEvals|graduallyTransitionFromCEToDice|reduceMomentumDuringTraining|(no|soft)DeepSupervision))?"
)
# These have another activation, norm or network, or other labels or resampling.
_OTHER_TRAINER = re.compile(r"ReLU|GeLU|Mish|_[BG]N|FRN|NoNormalization|Resenc|3ConvPer|allConv|Regions|MMS|resample33")
_UNMIRRORED = re.compile("noMirror|noDataAugmentation|NoDA", re.IGNORECASE)


def is_first_version(folder: Path) -> bool:
    return os.path.exists(folder / "plans.pkl") and not os.path.lexists(folder / "plans.json")


class FirstVersionFolder:
    """As a `TrainedFolder` is. Like nnU-Net, it takes the plans from the pickle beside the first checkpoint."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        input_shapes: InputShapes | None = None,
        folds: Folds | None = None,
        checkpoint: str | None = None,
        typical_shapes: TypicalShapes | None = None,
    ) -> None:
        folder, name = user_path(path), _FINAL if checkpoint is None else checkpoint
        self._files = checkpoint_files(folder, folds, f"{str(name).removesuffix('.model')}.model", ".model")
        self.folds = list(self._files)
        first, *others = (read_record(Path(f"{file}.pkl")) for file in self._files.values())
        self._trainer = first.get("name").text()
        for other in others:
            if other.get("name").text() != self._trainer:
                raise VoxcError(
                    f"{other.file} and {first.file} are from two trainers; choose folds of one with --folds"
                )
        if "Cascade" in self._trainer:
            raise VoxcError(
                f"{folder} is the second stage of a cascade ({self._trainer}), which voxc runs only for nnU-Net v2; "
                "use the task's 3d_fullres or 3d_lowres model"
            )
        if _OTHER_TRAINER.search(self._trainer):
            raise unsupported(f"{first.file} is from the trainer {self._trainer!r}")
        self._plans = first.get("plans")
        self._stage = _stage(self._plans, first.get("init"))
        patch = read_patch(self._stage)
        self._shape = given_shape(input_shapes, len(patch)) or (1, self._plans.get("num_modalities").whole(), *patch)
        sizes = {name: size for name, size in zip(self._shape, (1, 1, *patch)) if isinstance(name, str)}
        typical = with_sizes(self._shape, sizes | given_sizes({INPUT: self._shape}, typical_shapes))
        self._typical = {INPUT: typical} if sizes else None
        mirrors = not _UNMIRRORED.search(self._trainer)
        self.recipe = plans_recipe(self._plans, self._stage, typical[2:], mirrors, folder)
        try:
            self.recipe.check_fits(typical, self._plans.get("num_classes").whole() + 1)
        except ArgumentError as error:
            raise VoxcError(f"in {folder}, {error}; use the files of one training") from None

    def check_trainer(self) -> None:
        if not _STOCK_TRAINER.fullmatch(self._trainer):
            warn_of_trainer(self._trainer, "initialize_network")

    def graph(self, fold: str) -> Graph:
        from ..models import import_onnx
        from .network import Layout, build_model

        layout = Layout(self._plans, self._stage, len(self._shape) - 2)
        multiples, window = tuple(map(math.prod, zip(*layout.strides))), self.recipe.window or ()
        if any(size % multiple for size, multiple in zip(window, multiples)):
            raise VoxcError(f"the network's strides need a window in multiples of {multiples}, and {window} is not")
        checkpoint = read_checkpoint(self._files[fold])
        tensors = Value(checkpoint.entries, checkpoint.path).get("state_dict")
        if not isinstance(tensors.raw, dict) or not all(isinstance(key, str) for key in tensors.raw):
            raise tensors.error("a state dict")
        model = build_model(layout, checkpoint, tensors.raw, self._trainer)
        return import_onnx(model, {INPUT: self._shape}, None, self._typical)


def _stage(plans: Value, arguments: Value) -> Value:
    """A data set with a low resolution has two stages in one plan, and the trainer's sixth argument says which."""
    stages = plans.get("plans_per_stage")
    if len(given := arguments.elements()) < 6 or (given[5].raw is None and len(stages.members()) != 1):
        raise arguments.error("a trainer's arguments, with its stage as the sixth")
    return next(iter(stages.members().values())) if given[5].raw is None else numbered(stages, given[5].whole(0))
