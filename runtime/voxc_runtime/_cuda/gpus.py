"""The NVIDIA GPUs that this process may use, from the driver alone."""

import ctypes
import functools
from typing import NamedTuple

DRIVER = "libcuda.so.1"
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_...


class Gpu(NamedTuple):
    name: str
    capability: int  # 90 for 9.0


def load_driver() -> ctypes.CDLL | None:
    return _library(DRIVER)


@functools.cache
def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def gpus() -> tuple[Gpu, ...]:
    """This starts the driver, which a child that is forked afterwards cannot use."""
    if not (driver := load_driver()):
        return ()
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    found, name = [], ctypes.create_string_buffer(256)
    for number in range(count.value):
        if (
            driver.cuDeviceGet(ctypes.byref(device), number)
            or driver.cuDeviceGetName(name, len(name), device)
            or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
            or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
        ):
            break
        found.append(Gpu(name.value.decode(errors="replace"), 10 * major.value + minor.value))
    return tuple(found)
