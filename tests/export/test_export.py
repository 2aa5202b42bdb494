"""The memory plan, linking, and the C interface."""

import ctypes
import itertools
import re
import subprocess
import zipfile

import numpy as np
import pytest
from c_kernels import TARGET, constant, copy_module, kernel, module_of, network, port, step, whole_numbers

from voxc.export.link import link_library, support_source
from voxc.export.memory import plan_variants
from voxc.export.tools import find_compiler
from voxc.ir.program import Buffer, KernelCode, Pointer, Program
from voxc_runtime import VoxcError
from voxc_runtime._system.library import Library

NO_CODE = KernelCode(b"", (), ())
X = whole_numbers(0)


def plan_of(run, prepare=(), inputs=(), outputs=()):
    return plan_variants([Program(tuple(inputs), tuple(outputs), tuple(prepare), tuple(run))])[0]


def chain(buffers, code=NO_CODE):
    return [step(code, [before], [after]) for before, after in itertools.pairwise(buffers)]


def test_a_chain_needs_two_buffers():
    x, size = port("x"), 5 * 256**3 * 4
    assert plan_of(chain([x.buffer, *(Buffer(size) for _ in range(9))]), inputs=[x]).arena_bytes == 2 * size


@pytest.mark.parametrize("seed", range(20))
def test_live_buffers_never_overlap(seed):
    random, buffers, steps = np.random.default_rng(seed), [], []
    for _ in range(30):
        reads = list(random.choice(buffers[-6:], 2)) if buffers else []
        if not buffers or buffers[-1] in reads or random.random() < 0.8:  # or else another part of the last buffer
            buffers.append(Buffer(int(random.integers(0, 5000))))
        workspaces = tuple(random.integers(0, 3000, random.integers(3)).tolist())
        steps.append(step(KernelCode(b"", (), workspaces), reads, [buffers[-1]]))
    plan = plan_of(steps)
    owners = np.full(plan.arena_bytes, -1)
    for each, addresses in zip(steps, plan.run, strict=True):
        used = [pointer.buffer for pointer in each.reads + each.writes] + [Buffer(n) for n in each.code.workspaces]
        assert all(address.offset % 64 == 0 for address in addresses)
        regions = [owners[at.offset : at.offset + buffer.size] for buffer, at in zip(used, addresses, strict=True)]
        for buffer, region in list(zip(used, regions))[len(each.reads) :]:
            region[:] = id(buffer)
        for buffer, region in zip(used, regions):
            assert np.count_nonzero(region == id(buffer)) == buffer.size


def test_only_what_run_reads_stays_packed():
    raw, bias = constant(np.zeros(6400, np.uint8)), constant(np.zeros(3, np.uint8))
    temporary, packed = Buffer(640), Buffer(128)
    plan = plan_of([step(NO_CODE, [packed, bias], [Buffer(1)])], chain([raw, temporary, packed]))
    assert (plan.weights_bytes, plan.packed_bytes, plan.prepare_bytes) == (64 + 6400, 64 + 128, 64 + 128 + 640)


def test_a_program_that_would_give_garbage_is_refused():
    x, y, weight, packed = port("x"), port("y"), constant(X), Buffer(4)
    for run, message in [
        (chain([Buffer(4), y.buffer]), "nothing has written"),
        (chain([weight, x.buffer, y.buffer]), "read-only"),
        (chain([x.buffer, weight, y.buffer]), "read-only"),
        (chain([x.buffer, packed, y.buffer]), "read-only"),
        ([], "no step writes"),
    ]:
        with pytest.raises(AssertionError, match=message):
            plan_of(run, chain([weight, packed]), [x], [y])


def test_steps_write_parts_of_one_buffer_and_call_libm():
    x, y, joined, squares = port("x", (2,)), port("y", (4,)), Buffer(16), np.array([0, 16, 25], np.float32)
    root = kernel("float *x, float *y", (2, "y[task] = sqrtf(x[task])"))
    run = [
        step(root, [x.buffer], [Pointer(joined, 8)]),
        step(root, [Pointer(constant(squares), 4)], [joined]),
        step(kernel("float *x, float *y", (4, "y[task] = x[task]")), [joined], [y.buffer]),
    ]
    module = module_of([x], [y], run)
    squares[:] = 0  # the module has its own copy
    assert module([4, 9]).tolist() == [4, 5, 2, 3]


def test_hundreds_of_steps_of_one_kernel():
    x, y = port("x"), port("y")
    increment = kernel("float *x, float *y", (X.size, "y[task] = x[task] + 1"))
    buffers = [x.buffer, *(Buffer(X.nbytes) for _ in range(499)), y.buffer]
    np.testing.assert_array_equal(module_of([x], [y], chain(buffers, increment))(X), X + 500)


def test_an_empty_program():
    assert module_of([], [], [])() == ()
    assert module_of([port("x")], [port("y", (0, 3))], [])(X).shape == (0, 3)


def test_names_stay_out_of_the_c(tmp_path):
    name = '*/ "x\\\n#error é'
    module = copy_module(names=(name, "y/../z"), dump=tmp_path / "dump")
    np.testing.assert_array_equal(module.run({name: X})["y/../z"], X)
    assert "#error" not in (tmp_path / "dump/entry.c").read_text()
    assert repr(name) in (tmp_path / "dump/memory-plan.txt").read_text(encoding="utf-8")


@pytest.fixture
def unpacked(tmp_path):
    network()[0].save(tmp_path / "m.voxc")
    with zipfile.ZipFile(tmp_path / "m.voxc") as archive:
        archive.extractall(tmp_path)
    return tmp_path


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def test_a_library_shows_only_its_interface_and_needs_only_libc(unpacked):
    shown = output_of("nm", "-D", "--defined-only", unpacked / "model.so", text=True).split()[2::3]
    assert set(shown) == {"voxc_description", "voxc_interface_version", "voxc_prepare", "voxc_run"}
    needed = re.findall(r"NEEDED.*\[(.*)\]", output_of("readelf", "-d", unpacked / "model.so", text=True))
    assert set(needed) <= {"libc.so.6", "libm.so.6"}


C_PROGRAM = r"""
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include "voxc.h"

static DLTensor bytes(uint64_t size) {
    int64_t *shape = malloc(sizeof *shape);
    *shape = (int64_t)size;
    return (DLTensor){aligned_alloc(VOXC_ALIGNMENT, size), {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, shape, NULL, 0};
}

#define REFUSED(status, object, change)                                             \
    do {                                                                            \
        __typeof__(object) before = object;                                         \
        object.change;                                                              \
        assert(voxc_run(&context, &packed, &arena, &input, &output) == status);     \
        object = before;                                                            \
    } while (0)

int main(int count, char **arguments) {
    const VoxcDescription *module = &voxc_description;
    assert(count == 2 && voxc_interface_version == VOXC_INTERFACE_VERSION);
    VoxcContext context = {.size = sizeof context, .threads = atoi(arguments[1])};
    context.launch = context.threads > 1 ? voxc_pool_launch : NULL;
    context.scratch_bytes = module->scratch_bytes;
    context.scratch = aligned_alloc(VOXC_ALIGNMENT, context.threads * context.scratch_bytes);
    DLTensor weights = bytes(module->weights_bytes), packed = bytes(module->prepare_bytes);
    DLTensor arena = bytes(module->arena_bytes), input = module->inputs[0], output = module->outputs[0];
    assert(fread(weights.data, module->weights_bytes, 1, fopen("weights.bin", "rb")));
    assert(voxc_prepare(NULL, &weights, &packed) == VOXC_BAD_CONTEXT);
    assert(voxc_prepare(&context, NULL, &packed) == VOXC_BAD_MEMORY);
    assert(voxc_prepare(&context, &weights, &packed) == VOXC_OK);
    free(weights.data);
    packed.shape[0] = (int64_t)module->packed_bytes;

    static float x[1 + 720], y[720];
    assert(fread(x + 1, sizeof y, 1, stdin));
    input.data = x, input.byte_offset = sizeof *x, input.strides = NULL, output.data = y;
    REFUSED(VOXC_BAD_CONTEXT, context, size = 8);
    REFUSED(VOXC_BAD_CONTEXT, context, scratch_bytes = 64);
    REFUSED(VOXC_BAD_MEMORY, arena, shape = (int64_t[]){64});
    REFUSED(VOXC_BAD_MEMORY, packed, byte_offset = 4);
    REFUSED(VOXC_BAD_INPUT, input, dtype.code = kDLInt);
    REFUSED(VOXC_BAD_INPUT, input, ndim = 4);
    REFUSED(VOXC_BAD_INPUT, input, shape = ((int64_t[]){2, 3, 4, 6, 5}));
    REFUSED(VOXC_BAD_INPUT, input, strides = ((int64_t[]){360, 1, 90, 18, 3}));
    REFUSED(VOXC_BAD_INPUT, input, device.device_type = kDLCUDA);
    REFUSED(VOXC_BAD_INPUT, input, byte_offset = 1);
    REFUSED(VOXC_BAD_OUTPUT, output, data = NULL);
    assert(voxc_run(&context, &packed, &arena, &input, &output) == VOXC_OK);
    fwrite(y, sizeof y, 1, stdout);
}
"""


def test_a_c_program_runs_a_module(unpacked):
    (unpacked / "voxc.h").write_text(support_source("voxc.h"))
    (unpacked / "main.c").write_text(C_PROGRAM)
    output_of(
        "cc",
        "-Wall",
        "-Wextra",
        "-Werror",
        "main.c",
        "model.so",
        "pool.so",
        "-Wl,-rpath,$ORIGIN",
        "-o",
        "main",
        cwd=unpacked,
    )
    for threads in ("1", "3"):
        result = output_of("./main", threads, input=X.tobytes(), cwd=unpacked)
        np.testing.assert_array_equal(np.frombuffer(result, np.float32), network()[1](X).ravel())


def test_stages_can_be_linked_to_call_directly():
    code = kernel("int64_t *y", (1, "*y = task"))
    library, y = Library(link_library([code.object_code], "", TARGET), "a test"), ctypes.c_int64()
    library.symbols[code.stages[0].symbol](ctypes.c_int64(7), ctypes.byref(y))
    assert y.value == 7


def test_a_repeated_module_runs_no_compiler(tmp_path, monkeypatch):
    wrapper, log = tmp_path / "my cc", tmp_path / "log"
    wrapper.write_text(f'#!/bin/sh\necho run >> "{log}"\nexec cc "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        np.testing.assert_array_equal(copy_module(cc="./my cc")(X), X)
        assert log.read_text().split() == ["run", "run"]  # the model and the pool


def test_no_c_compiler_and_no_usable_cache_is_needed(tmp_path, monkeypatch):
    y, code = port("y", (1,)), kernel("float *y", (1, "*y = 7"))
    (tmp_path / "file").touch()
    monkeypatch.setenv("VOXC_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert module_of([], [y], [step(code, [], [y.buffer])])() == 7


def test_a_missing_or_broken_compiler(tmp_path, monkeypatch):
    with pytest.raises(VoxcError, match="false did not link"):
        copy_module(cc="false")
    with pytest.raises(VoxcError, match="absent_function"):
        link_library([], "void absent_function(void); void f(void) { absent_function(); }", TARGET)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", "gcc-0 -m64")
    with pytest.raises(VoxcError, match=r"'gcc-0 -m64', named by \$CC"):
        find_compiler(None, TARGET)
    with pytest.raises(VoxcError, match="'other', named by --cc"):
        find_compiler("other", TARGET)
    monkeypatch.delenv("CC")
    with pytest.raises(VoxcError, match="no C compiler.*install"):
        find_compiler(None, TARGET)
