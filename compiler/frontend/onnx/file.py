"""Reads an ONNX file, and says what is wrong with one that cannot be used."""

import math
import os
import zipfile
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import external_data_helper, inliner

from voxc_runtime import ArgumentError, VoxcError

from ..pytorch.file import is_torchscript
from .graph import all_graphs as all_graphs
from .graph import in_order, stored_tensors
from .refusals import Limitation, Unsupported

_EXPORT = "export the model with torch.onnx.export, or save it with torch.jit.save"
# What people mistake for an ONNX file, by its first bytes.
_OR_FOLDER = "or for an nnU-Net give the folder that has plans.json"
_LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model itself; fetch the model with `git lfs pull`",
    b"PK\x03\x04": f"is a zip archive, such as a PyTorch checkpoint, not an ONNX model; {_EXPORT}, {_OR_FOLDER}",
    b"\x80\x02": f"is a pickle, such as a PyTorch checkpoint, not an ONNX model; {_EXPORT}",
    b"\x80\x04": f"is a pickle, such as a PyTorch checkpoint, not an ONNX model; {_EXPORT}",
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    b"\x93NUMPY": "is a NumPy array, not an ONNX model; give the model's .onnx file",
    b"<": "is a web page, not an ONNX model; download the raw file",
}


def read_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """The model in a file, with any external weights loaded."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(
            f"the model must be a path, an onnx.ModelProto or a torch.nn.Module, not {type(path).__name__}"
        )
    path = Path(os.path.expanduser(path))
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise VoxcError(f"{path} does not exist; check the path of the model") from None
    except IsADirectoryError:
        raise VoxcError(f"{path} is a folder; give the path of the .onnx file") from None
    except OSError as error:
        raise VoxcError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None
    if not content:
        raise VoxcError(f"{path} is empty; export or download the model again")
    if content.startswith(b"PK\x03\x04") and not zipfile.is_zipfile(path):
        raise VoxcError(f"{path} is a zip archive, as PyTorch saves them, that is cut short; copy or download it again")
    if is_torchscript(path):
        raise VoxcError(f"{path} is TorchScript, and this needs an ONNX model; export it with torch.onnx.export")
    for start, problem in _LOOKALIKES.items():
        if content.startswith(start):
            raise VoxcError(f"{path} {problem}")
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        raise VoxcError(f"{path} is damaged or is not an ONNX model; export or download it again") from None
    for tensor in stored_tensors(model):
        if external_data_helper.uses_external_data(tensor):
            _load_weights(tensor, path)
    return checked_model(model, str(path))


def checked_model(model: onnx.ModelProto, label: str = "the model") -> onnx.ModelProto:
    """The model if it is whole, or a copy in which its own functions are inlined and its nodes are in order."""
    if not model.graph.output or not model.opset_import:
        missing = "operator set" if model.graph.output else "outputs"
        raise VoxcError(f"{label} is damaged or is not an ONNX model: it has no {missing}; export or download it again")
    if any(external_data_helper.uses_external_data(tensor) for tensor in stored_tensors(model)):
        raise VoxcError(f"the external weights of {label} are not loaded; pass the path of its file instead")
    try:
        model = inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise VoxcError(f"cannot inline the functions of {label}: {error}; export it without functions") from None
    return in_order(model)


def _load_weights(tensor: onnx.TensorProto, path: Path) -> None:
    """Unlike onnx's loader this follows a symbolic link, which is how download caches store their files."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries.get("location", ""))
    if location.anchor or ".." in location.parts:
        raise Unsupported(
            f"{path} keeps weights outside its folder, in {location}; save it with its weights beside it",
            Limitation.OUTSIDE_WEIGHTS,
        )
    file = path.parent / location
    try:
        whole = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", whole))
        with file.open("rb") as weights:
            if weights.read(23) == b"version https://git-lfs":
                raise VoxcError(f"{file} is a Git LFS pointer, not the weights; fetch them with `git lfs pull`")
            if offset + length > os.fstat(weights.fileno()).st_size:
                raise VoxcError(f"{file} is too short to hold the weights of {path}; copy or download it again")
            weights.seek(offset)
            tensor.raw_data = weights.read(length)
    except FileNotFoundError:
        raise VoxcError(f"{path} keeps its weights in {file}, which is missing; put that file beside it") from None
    except OSError as error:
        raise VoxcError(f"cannot read the weights of {path} from {file}: {error.strerror}; check that file") from None
    except (KeyError, ValueError):
        raise VoxcError(f"{path} is damaged at the weights '{tensor.name}'; export or download it again") from None
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
