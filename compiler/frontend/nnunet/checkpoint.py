"""Reads a PyTorch checkpoint: a zip of a pickle and raw storages. Nothing that the pickle names is imported or run."""

import contextlib
import io
import lzma
import math
import pickle
import pickletools
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from voxc_runtime import VoxcError
from voxc_runtime._toolchain import Array, check_unpacked_size

MAX_PICKLE_BYTES = 128 << 20  # the logs of 8000 epochs with 118 classes take 45 MB

_FLOATS = {
    "torch.FloatStorage": np.float32,
    "torch.DoubleStorage": np.float64,
    "torch.HalfStorage": np.float16,
    "torch.BFloat16Storage": ml_dtypes.bfloat16,
}
_DICT, _TENSOR, _PARAMETER = (
    "collections.OrderedDict",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_parameter",
)
_ALLOWED = {
    *(_DICT, _TENSOR, _PARAMETER, *_FLOATS, "torch.device", "torch.Size"),
    *(f"torch.{kind}Storage" for kind in ("Long", "Int", "Short", "Char", "Byte", "Bool")),
    # The logs hold NumPy's scalars and arrays.
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "_codecs.encode"),
}
# What zipfile, pickle and a record of the wrong form raise, between them, on bytes that have been altered.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, pickle.PickleError, EOFError, OSError, ArithmeticError),
    *(AttributeError, LookupError, RuntimeError, TypeError, ValueError, Warning),
)


class _Record:
    """Stands for an allowed name, or for a call of one."""

    def __init__(self, name: str, arguments: tuple[Any, ...] = ()) -> None:
        self.name, self.arguments = name, arguments

    def __call__(self, *arguments: Any) -> Any:
        if self.name == _DICT:
            return _Dict(*arguments)
        if self.name == _TENSOR:
            return _Record(self.name, arguments)
        return arguments[0] if self.name == _PARAMETER else self  # the logs may hold a million scalars

    def __setstate__(self, state: object) -> None:
        """Otherwise the pickle could set attributes."""


class _Dict(dict[Any, Any]):
    def __setstate__(self, state: object) -> None:
        """A state dict's versions say nothing of its values."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, path: Path) -> None:
        for opcode, argument, _ in pickletools.genops(data):
            # The unpickler would allocate its table up to any index that it is given.
            if opcode.name.endswith("PUT") and argument is not None and argument > len(data):
                raise ValueError("an index in its pickle is out of range")
        super().__init__(io.BytesIO(data))
        self._path = path

    def find_class(self, module: str, name: str) -> _Record:
        if (whole := f"{module}.{name}") not in _ALLOWED:
            raise VoxcError(
                f"{self._path} names {whole[:100]!r}, which is no part of nnU-Net's checkpoints, so it is refused, and "
                "nothing in it was run; if you trust it, load it with PyTorch and save it without that object"
            )
        return _Record(whole)

    def persistent_load(self, identity: Any) -> Any:
        return identity


class Checkpoint:
    """`entries` is the saved dict. Its tensors stay in the file until `array` reads them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        _check_start(path)
        with self._reading(), zipfile.ZipFile(path) as archive:
            check_unpacked_size(sum(member.file_size for member in archive.infolist()), str(path))
            pickles = [each for each in archive.infolist() if each.filename.split("/")[1:] == ["data.pkl"]]
            if len(pickles) != 1:
                raise VoxcError(f"{path} is a zip archive, but not a PyTorch checkpoint; copy it again")
            if (size := pickles[0].file_size) > MAX_PICKLE_BYTES:
                raise VoxcError(
                    f"{path} has a pickle of {size:,} bytes, and the limit is {MAX_PICKLE_BYTES:,}; "
                    "load it with PyTorch, and save it without its 'logging'"
                )
            self._root = pickles[0].filename.removesuffix("data.pkl")
            order = f"{self._root}byteorder"
            if order in archive.namelist() and archive.read(order) != b"little":
                raise VoxcError(f"{path} is not little-endian; load it with PyTorch, and save it again")
            self.entries = _Unpickler(archive.read(pickles[0]), path).load()

    def array(self, tensor: Any, name: str) -> Array:
        """As float32."""
        with self._reading(), zipfile.ZipFile(self.path) as archive:
            dtype, key, count, offset, shape, strides = _layout(tensor, name)
            member = archive.getinfo(f"{self._root}data/{key}")
            last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            if member.file_size != count * dtype.itemsize or last >= count or math.prod(shape) > count:
                raise ValueError(f"{name} does not fit its storage")
            storage = np.frombuffer(archive.read(member), dtype, count)
            view = np.lib.stride_tricks.as_strided(storage[offset:], shape, [dtype.itemsize * s for s in strides])
            with np.errstate(over="ignore", invalid="ignore"):
                return np.array(view, np.float32, order="C")

    def are_equal(self, first: Any, second: Any, name: str) -> bool:
        with self._reading():
            if _layout(first, name) == _layout(second, name):
                return True
        return np.array_equal(self.array(first, name), self.array(second, name))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except VoxcError:
            raise
        except _DAMAGE as error:
            detail = str(error)[:200] or type(error).__name__
            raise VoxcError(f"{self.path} is damaged or incomplete ({detail}); copy it again") from error


def _layout(tensor: Any, name: str) -> tuple[np.dtype[Any], str, int, int, tuple[int, ...], tuple[int, ...]]:
    """The dtype, key and length of its storage, and then its own offset, shape and strides."""
    if not isinstance(tensor, _Record) or tensor.name != _TENSOR:
        raise ValueError(f"{name} is not a tensor")
    (_, kind, key, _, count), offset, shape, strides, _, _, *marks = tensor.arguments
    if kind.name not in _FLOATS or any(marks):  # a mark would negate it
        raise ValueError(f"{name} does not hold plain floating-point numbers")
    numbers = (count, offset, *shape, *strides)
    if not isinstance(key, str) or not all(type(each) is int and each >= 0 for each in numbers) or 0 in shape:
        raise ValueError(f"{name} has no valid shape")
    return np.dtype(_FLOATS[kind.name]), key, count, offset, tuple(shape), tuple(strides)


def _check_start(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise VoxcError(f"cannot read {path}: {error.strerror}") from error
    if start.startswith(b"version https://git-lfs"):
        raise VoxcError(f"{path} is a Git LFS pointer, not the checkpoint itself; fetch that with `git lfs pull`")
    if start.startswith(b"\x80"):
        raise VoxcError(
            f"{path} is a bare pickle, as PyTorch wrote before 1.6; if you trust it, load it and save it again"
        )
    if not start.startswith(b"PK"):
        raise VoxcError(f"{path} is {'not a PyTorch checkpoint' if start else 'empty'}; copy it again")
