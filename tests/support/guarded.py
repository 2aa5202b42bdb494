"""Runs a program's kernels one task at a time, with a protected page after every buffer, or before it."""

import ctypes
import mmap
import tempfile
from pathlib import Path

import numpy as np

from voxc.export.link import link_library
from voxc.ir.sizes import at_sizes

_libc = ctypes.CDLL(None, use_errno=True)


def fenced(size, at_start=False):
    """Bytes that end, or start, at a page that cannot be touched. They read as NaN until they are written."""
    pages = -(-size // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for page in (0, pages + 1):
        assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE if at_start else (pages + 1) * mmap.PAGESIZE - size
    return memory[start : start + size]


def run_guarded(program, target, inputs, at_start=False, sizes=None):
    """`sizes` gives the open ones by name, where they are not typical."""

    def sized(value):
        return at_sizes(value, sizes or {})

    steps = program.prepare + program.run
    objects = list(dict.fromkeys(step.code.object_code for step in steps))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.so").write_bytes(link_library(objects, "", target))
        library = ctypes.CDLL(str(Path(folder, "kernels.so")))
    memory = {}

    def bytes_of(buffer):
        if buffer not in memory:
            memory[buffer] = fenced(sized(buffer.size), at_start)
            if buffer.data is not None:
                memory[buffer][:] = buffer.data.reshape(-1).view(np.uint8)
        return memory[buffer]

    def array(port):
        flat, view = bytes_of(port.buffer).view(port.view.dtype), sized(port.view)
        return np.lib.stride_tricks.as_strided(flat, view.shape, [s * flat.itemsize for s in view.strides])

    def aligned(counts):
        return [fenced(-(-size // 64) * 64, at_start) for size in sized(counts)]

    for port, values in zip(program.inputs, inputs, strict=True):
        array(port)[...] = values
    given = [*inputs, *(p.buffer.data for step in steps for p in step.reads if p.buffer.data is not None)]
    for step in steps:
        shared = [bytes_of(p.buffer)[sized(p.offset) :] for p in step.reads + step.writes]
        shared += aligned(step.code.workspaces)
        alarm = False
        for stage in (stage for stage in step.code.stages if stage.role != "mends" or alarm):
            buffers = shared + aligned(stage.scratch)
            pointers = [ctypes.c_void_p(buffer.ctypes.data) for buffer in buffers]
            for task in reversed(range(sized(stage.tasks))):
                library[stage.symbol](ctypes.c_int64(task), *pointers, *map(ctypes.c_int64, sized(step.code.sizes)))
            if stage.role == "watches":
                alarm = shared[len(step.reads + step.writes)][: sized(stage.tasks)].any()
        # What a kernel reads before it is written is a NaN here, and elsewhere would change the bits by chance.
        assert not alarm or not all((np.abs(np.float64(values)) < 1e9).all() for values in given)
    return [array(port).copy() for port in program.outputs]
