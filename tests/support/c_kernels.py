"""Tiny kernels written in C, and programs of them, for testing everything that comes after lowering."""

import functools
import hashlib
import math
import platform
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.graphs import build_module
from voxc.ir.program import Buffer, KernelCode, Pointer, Port, Program, Stage, Step, Summary
from voxc.ir.sizes import OpenSizes, Requirement, named
from voxc.ir.view import View
from voxc.target import CpuTarget

TARGET = CpuTarget(
    "plain", "", f"{platform.machine()}-linux-gnu", "generic", (), 16, 16, 1 << 15, 1 << 19, 1 << 22, 8, 4
)
SHAPE = (2, 3, 4, 5, 6)


@functools.cache
def compile_c(source):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernel.o")
        subprocess.run(["cc", "-O1", "-fPIC", "-xc", "-c", "-", "-o", output], input=source.encode(), check=True)
        return output.read_bytes()


def kernel(parameters, *stages, workspaces=(), scratch=(), sizes=()):
    """Each stage is a number of tasks and the body of a function of `task` and the parameters."""
    name = "k" + hashlib.sha256(repr((parameters, stages)).encode()).hexdigest()[:12]
    source = "".join(f"#include <{header}.h>\n" for header in ("math", "stdint", "string", "unistd"))
    for index, (_, body) in enumerate(stages):
        source += f"int {name}_{index}(int64_t task, {parameters}) {{ {body}; return 0; }}\n"
    described = tuple(Stage(f"{name}_{index}", tasks, scratch) for index, (tasks, _) in enumerate(stages))
    return KernelCode(compile_c(source), described, workspaces, sizes=sizes)


def step(code, reads, writes, name="step"):
    reads, writes = (tuple(p if isinstance(p, Pointer) else Pointer(p) for p in side) for side in (reads, writes))
    return Step(code, reads, writes, Summary(name, "test", (1,), "c", {"tile": (1, 2)}, 0))


def port(name, shape=SHAPE, dtype="float32", layout=View.planar):
    return Port(name, layout(shape, dtype), Buffer(math.prod(shape) * np.dtype(dtype).itemsize))


def constant(array):
    return Buffer(array.nbytes, array)


def module_of(inputs, outputs, run, prepare=(), target=TARGET, sizes=None, **options):
    program = Program(tuple(inputs), tuple(outputs), tuple(prepare), tuple(run), sizes or OpenSizes())
    return build_module(program, target, **options)


def copy_module(shape=SHAPE, dtype="float32", layout=View.planar, names=("x", "y"), **options):
    x, y = (port(name, shape, dtype, layout) for name in names)
    copy = kernel("char *x, char *y", (x.buffer.size, "y[task] = x[task]"))
    return module_of([x], [y], [step(copy, [x.buffer], [y.buffer], names[0])], **options)


def whole_numbers(seed, shape=SHAPE):
    """Sums and products of these are exact in float32."""
    return np.random.default_rng(seed).integers(-99, 100, shape).astype(np.float32)


def network(**options):
    """A module that uses every kind of memory, and its formula."""
    weight, bias = whole_numbers(1), whole_numbers(2)
    count, size = weight.size, weight.nbytes
    three = "float *a, float *b, float *c"
    add = kernel(three, (count, "c[task] = a[task] + b[task]"))
    multiply = kernel(three, (count, "c[task] = a[task] * b[task]"))
    reverse = kernel(
        "float *x, float *y, float *shared, volatile float *own, volatile float *other",
        (count, "*own = x[task]; *other = 1; for (int i = 0; i < 50; i++) *own += *other; shared[task] = *own - 50"),
        (count, f"y[task] = shared[{count - 1} - task]"),
        workspaces=(size,),
        scratch=(4, 4),
    )
    x, y = port("x"), port("y")
    raw, shift = constant(weight), constant(bias)
    temporary, packed, scaled, flipped = (Buffer(size) for _ in range(4))
    prepare = [step(reverse, [raw], [temporary]), step(add, [temporary, shift], [packed])]
    run = [
        step(multiply, [x.buffer, packed], [scaled], "scale"),
        step(reverse, [scaled], [flipped], "flip"),
        step(add, [flipped, shift], [y.buffer], "shift"),
    ]
    return module_of([x], [y], run, prepare, **options), lambda x: np.flip(x * (np.flip(weight) + bias)) + bias


def open_network(factor=3, names="NDHW", **options):
    """From (N, 2, D, H, W), where 4 divides D and H, to that shape and to half of it. A module, and its formula."""
    n, d, h, w = (named(name, typical) for name, typical in zip(names, (1, 8, 12, 5)))
    requirements = [Requirement(size % 4, "zero", "its skip connection would not match") for size in (d, h)]
    d, h = d // 4 * 4, h // 4 * 4
    x, y, half = port("x", (n, 2, d, h, w)), port("y", (n, 2, d, h, w)), port("half", (n, 2, d // 2, h, w))
    count = math.prod(x.view.shape)
    raw, packed = constant(np.float32([factor])), Buffer(4)
    scaled, flipped = Buffer(4 * count), Buffer(8 * count)
    square = kernel("float *a, float *b", (1, "*b = *a * *a"))
    scale = kernel("float *x, float *by, float *y", (count, "y[task] = x[task] * *by"))
    reverse = kernel(
        "float *x, float *y, float *shared, volatile float *own, int64_t count",
        (count, "*own = x[task]; shared[task] = *own"),
        (count, "y[task] = shared[count - 1 - task]"),
        workspaces=(4 * count,),
        scratch=(4,),
        sizes=(count,),
    )
    add = kernel("float *a, float *b, float *c", (count, "c[task] = a[task] + b[task]"))
    thin = kernel(
        "float *x, float *y, int64_t plane",
        (n * d, "memcpy(y + task * plane, x + 2 * task * plane, 4 * plane)"),
        sizes=(h * w,),
    )
    second_half = Pointer(flipped, 4 * count)
    run = [
        step(scale, [x.buffer, packed], [scaled], "scale"),
        step(reverse, [scaled], [second_half], "flip"),
        step(add, [second_half, scaled], [y.buffer], "add"),
        step(thin, [second_half], [half.buffer], "thin"),
    ]
    sizes = OpenSizes(dict(zip(names, (n, d, h, w))), tuple(requirements))

    def formula(x):
        return factor**2 * (x + np.flip(x)), factor**2 * np.flip(x)[:, :, ::2]

    return module_of([x], [y, half], run, [step(square, [raw], [packed])], sizes=sizes, **options), formula
