"""Opens a trained nnU-Net of either version."""

import os

from voxc_runtime._toolchain import user_path

from .nnunet.folder import Folds, TrainedFolder
from .nnunet_v1.folder import FirstVersionFolder, is_first_version
from .sizes.shapes import InputShapes, TypicalShapes


def trained_folder(
    path: str | os.PathLike[str],
    input_shapes: InputShapes | None,
    folds: Folds | None,
    checkpoint: str | None,
    typical_shapes: TypicalShapes | None,
) -> TrainedFolder | FirstVersionFolder:
    kind = FirstVersionFolder if is_first_version(user_path(path)) else TrainedFolder
    return kind(path, input_shapes, folds, checkpoint, typical_shapes)
