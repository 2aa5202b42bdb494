"""The files that make up a model, which no output may replace."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from voxc_runtime._toolchain import user_path

_OF_OTHER_FOLDERS = ("*/*.model", "configs/*", "models/*.pt", "models/*.ts")  # nnU-Net v1's, and a bundle's


def files_of_model(model: object) -> Iterator[Path]:
    """None for a model in memory. What cannot be read is left for the importer to explain."""
    if not isinstance(model, str | os.PathLike):
        return
    yield (path := user_path(model))
    if path.is_dir():
        for pattern in ("*.json", "*.pkl", "*/*.pkl", "fold_*/*.pth", "fold_*/validation/*.pkl", *_OF_OTHER_FOLDERS):
            yield from path.glob(pattern)
    elif path.is_file():
        import onnx
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

        from .onnx.graph import stored_tensors

        with contextlib.suppress(OSError, DecodeError):
            tensors = stored_tensors(onnx.load_model_from_string(path.read_bytes()))
            places = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
            yield from (path.parent / place for place in places if "\0" not in place)
