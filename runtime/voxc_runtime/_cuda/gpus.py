"""The NVIDIA GPUs that this process may use, from the driver alone."""

import ctypes
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

DRIVER = "libcuda.so.1"
# CUdevice_attribute
_MAJOR, _MINOR, _MULTIPROCESSORS, _SHARED, _BLOCK_SHARED, _L2 = 75, 76, 16, 81, 97, 38
_CLOCK, _MEMORY_CLOCK, _BUS_BITS = 13, 36, 37


class Card(NamedTuple):
    """A fact that the driver does not give is 0."""

    name: str
    capability: int  # 90 for 9.0
    multiprocessors: int = 0
    shared_bytes: int = 0  # of one multiprocessor
    block_shared_bytes: int = 0  # the most that one block may ask for
    l2_bytes: int = 0
    memory_bytes_per_cycle: int = 0
    cuda_version: int = 0  # the driver's: 13000 for 13.0


def load_driver() -> ctypes.CDLL | None:
    return _library(DRIVER)


@functools.cache
def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def gpus() -> tuple[Card, ...]:
    """This starts the driver, which a child that is forked afterwards cannot use."""
    count = ctypes.c_int()
    if not (driver := load_driver()) or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    return tuple(_card(driver, number) for number in range(count.value))


def _card(driver: ctypes.CDLL, number: int) -> Card:
    def asked(function: Any, *arguments: int) -> int:
        value = ctypes.c_int()
        return 0 if function(ctypes.byref(value), *arguments) else value.value

    device, name = asked(driver.cuDeviceGet, number), ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    fact = functools.partial(asked, driver.cuDeviceGetAttribute)
    clock, transfers = fact(_CLOCK, device), 2 * fact(_MEMORY_CLOCK, device)  # two in each of the memory's cycles
    return Card(
        name.value.decode(errors="replace"),
        capability=10 * fact(_MAJOR, device) + fact(_MINOR, device),
        multiprocessors=fact(_MULTIPROCESSORS, device),
        shared_bytes=fact(_SHARED, device),
        block_shared_bytes=fact(_BLOCK_SHARED, device),
        l2_bytes=fact(_L2, device),
        memory_bytes_per_cycle=clock and transfers * fact(_BUS_BITS, device) // 8 // clock,
        cuda_version=asked(driver.cuDriverGetVersion),
    )


def current_gpu() -> int:
    """The number of this thread's GPU, which is 0 until it chooses one. Asking makes no context."""
    number, driver = ctypes.c_int(), load_driver()
    return 0 if not driver or driver.cuCtxGetDevice(ctypes.byref(number)) else number.value


def card_of(number: int | None = None) -> Card | None:
    """By default, the current one."""
    found = gpus()
    number = current_gpu() if number is None else number
    return found[number] if number < len(found) else None


def why_card_unfit(variant: Mapping[str, Any], card: Card | None) -> str | None:
    """What keeps a card from running one variant of a module for a GPU, if anything does."""
    if card is None:
        return "needs an NVIDIA GPU, and none was found"
    if card.capability < variant["capability"]:
        return f"needs compute capability {variant['capability'] / 10}, and {card.name} has {card.capability / 10}"
    if 0 < card.block_shared_bytes < (shared := variant.get("shared_bytes", 0)):
        return f"needs {shared:,} bytes of shared memory in a block, and {card.name} has {card.block_shared_bytes:,}"
    # Machine code runs under any driver of its major version, but on a later generation the driver compiles the PTX.
    version = variant.get("cuda_version", 0)
    needed = version - version % 1000 if card.capability // 10 == variant["capability"] // 10 else version
    if 0 < card.cuda_version < needed:
        return f"needs a driver for CUDA {_dotted(needed)}, and this one is for {_dotted(card.cuda_version)}"
    return None


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
