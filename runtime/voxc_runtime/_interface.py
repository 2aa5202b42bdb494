"""The declarations of voxc.h, for ctypes."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p

INTERFACE_VERSION, OPEN_INTERFACE_VERSION = 1, 2
ALIGNMENT = 64

# DLPack's type code, and the bits of an element.
DTYPES = {
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    "bool": (6, 8),
}

FAILURES = {
    1: "it refused the context",
    2: "it refused the memory that it was given",
    3: "it refused an input",
    4: "it refused an output",
    5: "a kernel failed",
}
BAD_SIZE, BAD_INDEX = 6, 8

_CPU = 1


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Context(ctypes.Structure):
    _fields_ = (
        ("size", c_uint64),
        ("launch", c_void_p),
        ("pool", c_void_p),
        ("threads", c_int32),
        ("reserved", c_int32),
        ("scratch", c_void_p),
        ("scratch_bytes", c_uint64),
        ("stream", c_void_p),
        ("profile", c_void_p),
        ("profiler", c_void_p),
        ("bundled", POINTER(c_void_p)),
    )


class Description(ctypes.Structure):
    _fields_ = (
        ("size", c_uint64),
        *((f"{area}_bytes", c_uint64) for area in ("weights", "prepare", "packed", "arena", "scratch")),
        *((f"{what}_count", c_int64) for what in ("kernel", "input", "output")),
        ("inputs", POINTER(DLTensor)),
        ("outputs", POINTER(DLTensor)),
    )


def host_tensor(address: int, shape: Sequence[int], strides: Sequence[int], dtype: str) -> DLTensor:
    vector = c_int64 * len(shape)
    return DLTensor(address, _CPU, 0, len(shape), *DTYPES[dtype], 1, vector(*shape), vector(*strides), 0)
