"""Reads the pickle beside a checkpoint, which has its trainer and its plans. Nothing that it names is run."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from voxc_runtime import VoxcError

from ..nnunet.checkpoint import MAX_PICKLE_BYTES
from ..nnunet.pickles import BAD_PICKLE, read_pickle
from ..nnunet.values import Value


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        self.code, self.order = code, "<"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = ">" if state[1] == ">" else "<"

    def values(self, data: Any, shape: tuple[int, ...], order: str = "C") -> Any:
        """As Python's numbers, in nested lists. No setting is of another type, or an empty array."""
        if not re.fullmatch("b1|[iuf][1248]", self.code) or not math.prod(shape):
            return None if not shape else []
        return np.frombuffer(data, self.order + self.code).reshape(shape, order="F" if order == "F" else "C").tolist()


class _Array(list[Any]):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, dtype, is_fortran, data = state
        self[:] = _Dtype.values(dtype, data, shape or (1,), "F" if is_fortran else "C")


_STAND_INS: dict[str, Any] = {
    "collections.OrderedDict": dict,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": lambda: None,
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _Dtype.values(dtype, data, ()),
    "numpy.core.numeric._frombuffer": lambda data, dtype, shape, order: _Dtype.values(dtype, data, shape, order),
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin-1"),  # how protocol 2 holds bytes
}


def read_record(path: Path) -> Value:
    def stand_in(name: str) -> Any:
        if not (make := _STAND_INS.get(name.replace("numpy._core.", "numpy.core."))):
            raise VoxcError(
                f"{path} names {name[:100]!r}, which is no part of nnU-Net's plans, so it is refused, and nothing in "
                "it was run; use the file that nnU-Net wrote"
            )
        return lambda *arguments: make(*arguments)  # a new object, since a pickle can set attributes

    try:
        if (size := path.stat().st_size) > MAX_PICKLE_BYTES:
            raise VoxcError(f"{path} has {size:,} bytes, and the limit is {MAX_PICKLE_BYTES:,}; check the file")
        data = path.read_bytes()
    except OSError as error:
        raise VoxcError(f"cannot read {path}: {error.strerror}; copy the whole of the trained folder") from error
    try:
        return Value(read_pickle(data, stand_in), path)
    except VoxcError:
        raise
    except BAD_PICKLE as error:
        raise VoxcError(f"{path} is not a whole pickle ({str(error)[:200]}); copy it again") from error


def numbered(table: Value, number: int) -> Value:
    """The plans' tables have numbers for keys."""
    return Value({str(key): each.raw for key, each in table.members().items()}, table.file, table.place).get(
        str(number)
    )
