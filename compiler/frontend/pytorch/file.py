"""Reads a TorchScript file. Importing this module does not import PyTorch."""

import os
import warnings
import zipfile
from pathlib import Path
from typing import Any

from voxc_runtime import VoxcError

from ...failures import cause


def is_torchscript(model: object) -> bool:
    """By its content, since a checkpoint is a zip archive with the same endings."""
    if not isinstance(model, str | os.PathLike) or not os.path.isfile(path := os.path.expanduser(model)):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False  # the reader of ONNX files says what it is instead


def read_torchscript(path: str | os.PathLike[str]) -> Any:
    """The module, on the CPU wherever it was saved from."""
    try:
        import torch
    except ImportError:
        raise VoxcError(
            f"{path} is TorchScript, which voxc reads with PyTorch; install that with `pip install torch`, "
            "or export the model to ONNX"
        ) from None
    try:
        with warnings.catch_warnings(action="ignore"), Path(path).expanduser().open("rb") as file:
            return torch.jit.load(file, map_location="cpu")  # type: ignore[no-untyped-call]
    except Exception as error:  # PyTorch's reader raises every kind
        raise VoxcError(
            f"PyTorch {torch.__version__} cannot load the TorchScript in {path}: {cause(error)}; "
            "save it again with this release and with no operators of other packages, or export it to ONNX"
        ) from None
