"""Reads a PyTorch checkpoint: a zip of a pickle and raw storages. Nothing that the pickle names is imported or run."""

import contextlib
import copy
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from voxc_runtime import VoxcError
from voxc_runtime._toolchain import Array, check_unpacked_size

from .pickles import BAD_PICKLE, read_pickle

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
    *(f"numpy.{core}.numeric._frombuffer" for core in ("core", "_core")),
    *("numpy.dtype", "numpy.ndarray", "_codecs.encode"),
    *(f"{module}.{kind}" for module in ("builtins", "__builtin__") for kind in ("bytes", "set", "frozenset")),
}
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, OSError, *BAD_PICKLE)


class _Layout(NamedTuple):
    """A tensor's storage, and its place there in elements."""

    dtype: np.dtype[Any]
    key: str
    length: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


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
            if order in archive.namelist() and _read(archive, order) != b"little":
                raise VoxcError(f"{path} is not little-endian; load it with PyTorch, and save it again")
            self.entries = read_pickle(_read(archive, pickles[0].filename), self._stand_in)

    def shape(self, tensor: Any, name: str) -> tuple[int, ...]:
        with self._reading():
            return self._layout(tensor, name).shape

    def array(self, tensor: Any, name: str) -> Array:
        """As float32."""
        with self._reading():
            dtype, key, count, offset, shape, strides = self._layout(tensor, name)
            data = self._storage(key)
            last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            if len(data) != count * dtype.itemsize or last >= count:
                raise ValueError(f"{name} does not fit its storage")
            storage = np.frombuffer(data, dtype, count)
            view = np.lib.stride_tricks.as_strided(storage[offset:], shape, [dtype.itemsize * s for s in strides])
            with np.errstate(over="ignore", invalid="ignore"):
                return np.array(view, np.float32, order="C")

    def are_equal(self, first: Any, second: Any, name: str) -> bool:
        with self._reading():
            ours, theirs = self._layout(first, name), self._layout(second, name)
        return ours == theirs or (
            ours.shape == theirs.shape and np.array_equal(self.array(first, name), self.array(second, name))
        )

    def _storage(self, key: str) -> bytes:
        with zipfile.ZipFile(self.path) as archive:
            return _read(archive, f"{self._root}data/{key}")

    def _stand_in(self, name: str) -> _Record:
        if name not in _ALLOWED:
            raise VoxcError(
                f"{self.path} names {name[:100]!r}, which is no part of nnU-Net's checkpoints, so it is refused, and "
                "nothing in it was run; if you trust it, load it with PyTorch and save it without that object"
            )
        return _Record(name)

    def _layout(self, tensor: Any, name: str) -> _Layout:
        is_tensor = isinstance(tensor, _Record) and tensor.name == _TENSOR
        # A mark, after the sixth argument, would negate the values.
        if not is_tensor or tensor.arguments[0][1].name not in _FLOATS or any(tensor.arguments[6:]):
            raise VoxcError(
                f"{self.path} does not have {name} as a plain tensor of floating-point numbers; load it with PyTorch, "
                "and save its weights as float32"
            )
        (_, kind, key, _, count), offset, shape, strides, *_ = tensor.arguments
        if not isinstance(key, str) or not all(type(n) is int and n >= 0 for n in (count, offset, *shape, *strides)):
            raise ValueError(f"{name} has no valid shape")
        return _Layout(np.dtype(_FLOATS[kind.name]), key, count, offset, tuple(shape), tuple(strides))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except VoxcError:
            raise
        except _DAMAGE as error:
            detail = str(error)[:200] or type(error).__name__
            raise VoxcError(f"{self.path} is damaged or incomplete ({detail}); copy it again") from error


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    """After `set_crc32_options(False)`, PyTorch writes 0 in place of every checksum."""
    member = archive.getinfo(name)
    if member.CRC == 0:
        member = copy.copy(member)
        del member.CRC  # zipfile then checks none
    return archive.read(member)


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
