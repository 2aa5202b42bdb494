"""What only macOS does otherwise."""

import ctypes

# Apple's processors have all of these, since the M1.
_FEATURES = "fp asimd fphp asimdhp asimddp asimdrdm atomics crc32 lrcpc"


def cpuinfo(architecture: str) -> dict[str, str]:
    """Under the keys of Linux."""
    name = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(name) - 1)
    ctypes.CDLL(None).sysctlbyname(b"machdep.cpu.brand_string", name, ctypes.byref(size), None, ctypes.c_size_t(0))
    return {"model name": name.value.decode(errors="replace"), "Features": _FEATURES * (architecture == "aarch64")}
