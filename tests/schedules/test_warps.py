"""`cuda_warp.h` and dynamic shared memory: their results on the emulator, what it catches and counts, and nvcc."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from cuda_cases import GPU, emulated, needs_nvcc, run_emulated
from cuda_counts import count_module, run_counted
from tvm import tirx

from benchmarks.graphs import build_module
from voxc.codegen.cuda import DYNAMIC_SHARED, compile_function
from voxc.codegen.stages import AS_ALLOCATED
from voxc.ir.program import Buffer, KernelCode, Pointer, Port, Program, Stage, Step, Summary
from voxc.ir.view import View
from voxc_runtime import VoxcError

HALVES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
COUNTING_UP = np.arange(4096, dtype="float32")


def program_of(code, x, count):
    """One step from the floats of x to `count` others."""
    given, made = (
        Port(name, View((size,), (1,), "float32"), Buffer(4 * size)) for name, size in [("x", x.size), ("y", count)]
    )
    step = Step(code, (Pointer(given.buffer),), (Pointer(made.buffer),), Summary("test", "test", (count,), "", {}, 0))
    return Program((given,), (made,), (), (step,))


def written(body, x=COUNTING_UP, count=64, threads=32, blocks=1, shared_bytes=8192, launch=None):
    """The program of a kernel with this body, in which s is the dynamic shared memory and t is the thread."""
    launch = launch or f"launch(context, test_kernel, {blocks}, {threads}, {shared_bytes}, x, y)"
    source = f"""
        static __global__ void test_kernel(const float *x, float *y) {{
            extern __shared__ __align__(16) float s[];
            const int t = threadIdx.x, g = t / 4;
            uint32_t a[4] = {{}}, b[2] = {{}};
            float d[4] = {{}};
            {body}
        }}
        extern "C" int32_t test(int64_t, void *x, void *y, const VoxcContext *context) {{
            void *arguments[] = {{&x, &y}};
            return {launch};
        }}"""
    return program_of(KernelCode(source.encode(), (Stage("test", 1, ()),), (), takes_context=True), x, count)


def run(body, x=COUNTING_UP, **settings):
    return run_emulated(written(body, x, **settings), [x])[0]


def tiled_product(kind, unused_bytes):
    """y = A B^T for A of 32x16 and B of 8x16, as TIR. Each of two warps has 16 rows, and one of them copies B."""
    x, y = tirx.decl_buffer([(32 + 8) * 8], "float32", "x"), tirx.decl_buffer([32 * 8], "float32", "y")
    left = tirx.decl_buffer([unused_bytes // 2 + 32 * 16], "uint16", "left", scope=DYNAMIC_SHARED)
    right = tirx.decl_buffer([8 * 8], "uint32", "right", scope=DYNAMIC_SHARED)
    a, b, d = (
        tirx.decl_buffer([size], dtype, name, scope="local")
        for name, size, dtype in [("a", 4, "uint32"), ("b", 2, "uint32"), ("d", 4, "float32")]
    )
    thread = tirx.Var("thread", "int32")
    warp, lane = thread // 32, thread % 32

    def at(buffer, index=0):
        return tirx.address_of(tirx.BufferLoad(buffer, [index]))

    def call(name, *arguments):
        return tirx.Evaluate(tirx.call_extern("void", f"voxc_{name}", *arguments))

    def place(i):
        return (16 * warp + lane // 4 + 8 * (i // 2)) * 8 + lane % 4 * 2 + i % 2

    body = tirx.stmt_seq(
        *map(tirx.AllocBuffer, (left, right, a, b, d)),
        call("copy_async", at(left, 8 * thread), at(x, 4 * thread), True),
        tirx.IfThenElse(thread < 16, call("copy_async", at(right, 4 * thread), at(x, 256 + 4 * thread), True), None),
        call("commit_copies"),
        call("wait_copies", 0),
        tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")),
        call("ldmatrix_x4", at(a), at(left, (16 * warp + lane % 16) * 16 + lane // 16 * 8)),
        call("ldmatrix_x2", at(b), at(right, lane % 8 * 8 + lane // 8 % 2 * 4)),
        *(tirx.BufferStore(d, tirx.const(0, "float32"), [i]) for i in range(4)),
        call(f"mma_{kind}", at(d), at(a), at(b)),
        *(tirx.BufferStore(y, tirx.BufferLoad(d, [i]), [place(i)]) for i in range(4)),
    )
    axis = tirx.IterVar(None, tirx.Var("threadIdx.x", "int32"), tirx.IterVar.ThreadIndex, "threadIdx.x")
    function = tirx.PrimFunc([x, y], tirx.For(thread, 0, 64, tirx.ForKind.THREAD_BINDING, body, axis))
    rows = np.random.default_rng(0).integers(-9, 10, (32 + 8, 16))
    given = rows.astype(HALVES[kind]).view("float32").ravel()
    code = compile_function(function.with_attr(AS_ALLOCATED, True), GPU, "product")
    return program_of(code, given, 32 * 8), given, rows[:32] @ rows[32:].T


@pytest.mark.parametrize("kind", HALVES)
def test_a_product_in_tir_with_more_than_48_kb_of_shared_memory(kind):
    program, given, expected = tiled_product(kind, unused_bytes=100_002)
    (actual,), counts = run_counted(program, [given])
    assert np.array_equal(actual.reshape(32, 8), expected)
    found = counts["product_0"]
    assert (found.mmas, found.ldmatrices, found.copies) == (2, 4, 3)
    assert found.conflicts == found.ldmatrix_conflicts == 2 * (4 + 2)  # rows of 32 bytes: each matrix takes two turns
    assert (found.sectors_read, found.sectors_written) == (40, 2 * 4 * 8)


def test_shared_memory_has_the_limits_of_the_card():
    program, given, _ = tiled_product("f16", unused_bytes=227 << 10)
    with pytest.raises(VoxcError, match=r"CUDA error 1\)"):
        run_emulated(program, [given])
    unasked = "cudaLaunchKernel((const void *)test_kernel, 1, 32, arguments, {}, nullptr)"
    assert run("y[0] = 5;", launch=unasked.format(48 << 10))[0] == 5
    with pytest.raises(VoxcError, match=r"CUDA error 1\)"):
        run("y[0] = 5;", launch=unasked.format((48 << 10) + 16))


def multiply(kind, left, right, sums):
    """Each lane takes its elements by the PTX manual's formulas."""
    body = f"""
        for (int i = 0; i < 8; i += 2) {{
            const float *pair = x + (i < 2 || (4 <= i && i < 6) ? g : g + 8) * 16 + t % 4 * 2 + (i >= 4 ? 8 : 0);
            a[i / 2] = voxc_pack_{kind}(pair[0], pair[1]);
        }}
        for (int i = 0; i < 4; i += 2) {{
            const float *pair = x + 256 + (t % 4 * 2 + (i >= 2 ? 8 : 0)) * 8 + g;
            b[i / 2] = voxc_pack_{kind}(pair[0], pair[8]);
        }}
        for (int i = 0; i < 4; i++) d[i] = x[384 + (i < 2 ? g : g + 8) * 8 + t % 4 * 2 + (i & 1)];
        voxc_mma_{kind}(d, a, b);
        for (int i = 0; i < 4; i++) y[(i < 2 ? g : g + 8) * 8 + t % 4 * 2 + (i & 1)] = d[i];"""
    x = np.concatenate([left.ravel(), right.ravel(), sums.ravel()], dtype="float32")
    return run(body, x, count=128).reshape(16, 8)


@pytest.mark.parametrize("kind", HALVES)
def test_an_mma_has_the_manuals_layouts(kind):
    left, right, sums = (
        np.random.default_rng(shape).integers(-99, 99, shape) for shape in [(16, 16), (16, 8), (16, 8)]
    )
    assert np.array_equal(multiply(kind, left, right, sums), left @ right + sums)


def test_an_mma_truncates_and_keeps_what_is_not_finite():
    step = 2.0**-23  # between the floats above 1
    left, sums = np.zeros((16, 16)), np.ones((16, 8))
    left[0, 0] = 1.75 * step
    left[1, 0], sums[1] = -1.75 * step, -1
    left[2] = step / 8  # two steps in all, but each term is cut to nothing
    left[3, 0], left[4, :2], left[5, 7], sums[6] = np.inf, (np.inf, -np.inf), np.nan, 0
    expected = [1 + step, -1 - step, 1, np.inf, np.nan, np.nan, 0]
    np.testing.assert_array_equal(multiply("bf16", left, np.ones((16, 8)), sums)[:7, 0], expected)


@pytest.mark.parametrize("name", ["x4", "x4_trans", "x2", "x2_trans"])
def test_ldmatrix_has_the_manuals_layouts(name):
    count, rows = int(name[1]), np.arange(256, dtype="uint16").reshape(32, 8)
    body = f"""
        *(float4 *)(s + 4 * t) = *(const float4 *)(x + 4 * t);
        voxc_sync_warp();
        voxc_ldmatrix_{name}(a, s + 4 * (t * 5 % 32));
        for (int i = 0; i < {count}; i++) ((uint32_t *)y)[32 * i + t] = a[i];"""
    matrices = rows[np.arange(32) * 5 % 32].reshape(4, 8, 8)[:count]
    actual = run(body, rows.view("float32").ravel(), count=32 * count).view("uint16").reshape(count, 8, 8)
    assert np.array_equal(actual, matrices.transpose(0, 2, 1) if "trans" in name else matrices)


@pytest.mark.parametrize("kind", HALVES)
def test_packing_rounds_to_the_nearest_even(kind):
    ties = [1 + odd * 2.0**-bits for bits in (8, 11) for odd in (1, 3)]
    special = [np.nan, np.inf, -np.inf, -0.0, 65519, 65520, 3.4e38, 1e-7, 1e-40, *ties]
    x = np.array([*special, *np.random.default_rng(0).standard_normal(64 - len(special))], "float32")
    x.view("uint32")[-2:] = 0x7F800001, 0xFFFFFFFF  # NaNs that rounding by addition would lose
    body = f"""
        a[0] = voxc_pack_{kind}(x[2 * t], x[2 * t + 1]);
        y[2 * t] = voxc_low_{kind}(a[0]), y[2 * t + 1] = voxc_high_{kind}(a[0]);"""
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run(body, x), x.astype(HALVES[kind]).astype("float32"))


def test_a_shuffle_stays_in_its_warp():
    assert np.array_equal(run("y[t] = voxc_shuffle_xor(x[t], 21);", threads=64, blocks=2), np.arange(64) ^ 21)
    assert np.array_equal(run("y[t] = voxc_shuffle(x[t], 3);", threads=64), np.repeat([3, 35], 32))


THREE_GROUPS = """
    for (int group = 0; group < 3; group++) {
        voxc_copy_async(s + 128 * group + 4 * t, t % 2 ? nullptr : x + 128 * group + 4 * t, t % 2 == 0);
        voxc_commit_copies();
    }"""


@pytest.mark.parametrize("pending", [0, 1, 2])
def test_a_copy_lands_at_the_wait_for_its_group(pending):
    body = f"{THREE_GROUPS} voxc_wait_copies({pending}); y[t] = s[128 * GROUP + 4 * t + 3];"
    expected = np.where(np.arange(32) % 2, 0, 128 * (2 - pending) + 4 * np.arange(32) + 3)
    assert np.array_equal(run(body.replace("GROUP", str(2 - pending)), count=32), expected)
    with pytest.raises(VoxcError, match="has waited for its copy" if pending else "never written"):
        run(body.replace("GROUP", str(3 - pending)))


FILL = "for (int i = t; i < 2048; i += 64) s[i] = 0; __syncthreads();"
COPY = "voxc_copy_async(s + 4 * t, x, true); voxc_commit_copies(); voxc_wait_copies(0);"
RACE = "no barrier between"


def assert_caught(right, wrong, message, blocks):
    """In blocks of two warps. One module has both bodies, to save a build, and must still work after the failure."""
    with emulated():
        module = build_module(written(f"if (x[0]) {{ {wrong} }} else {{ {right} }}", threads=64, blocks=blocks), GPU)
    with pytest.raises(VoxcError, match=message):
        module(COUNTING_UP + 1)
    module(COUNTING_UP)


@pytest.mark.parametrize(
    ("body", "right", "wrong", "message"),
    [
        ("if (t != {}) voxc_mma_f16(d, a, b);", 64, 40, "reaches mma, and thread 40 reaches the kernel's end"),
        ("if (t < {}) voxc_mma_f16(d, a, b); else voxc_mma_f16(d, a, b);", 32, 16, "reaches another mma"),
        ("if (t < {}) voxc_shuffle_xor(0, 1); __syncthreads();", 32, 31, "thread 31 reaches __syncthreads"),
        ("if (t < {}) __syncthreads();", 64, 32, "reaches __syncthreads, and thread 32"),
        (FILL + "voxc_ldmatrix_x4(a, s + {});", 4, 2, "no multiple of 16"),
        (FILL + "voxc_ldmatrix_x2(a, s + {});", 2044, 2048, "byte 8192 of dynamic shared memory, which has 8192"),
        (FILL + "voxc_ldmatrix_x4(a, {});", "s", "x", "outside shared memory"),
        (FILL + "y[t] = s[t - {}];", 0, 1, "byte -4 of dynamic"),
        ("s[t] = 0; __syncthreads(); voxc_ldmatrix_x4(a, s + {});", 60, 64, "never written"),
        ("if (blockIdx.x >= {}) s[t] = 0; y[t] = s[t];", 0, 1, "in block 0.*never written"),
        ("voxc_copy_async(s + 4 * t + {}, x, true);", 4, 2, "no multiple of 16"),
        ("voxc_copy_async(s + 4 * t, x + {}, true);", 4, 2, "no multiple of 16"),
        ("voxc_copy_async(s + 4 * t, x + {}, true);", 4092, 4096, "outside any allocation"),
        ("voxc_copy_async(s + 32 * t + {}, x, false);", 28, 32, "which has 8192"),
        (COPY.replace("voxc_commit_copies()", "{}") + "y[t] = s[4 * t];", "voxc_commit_copies()", "", "has waited"),
        (COPY + "{}(); voxc_ldmatrix_x4(a, s + 4 * (t ^ 32));", "__syncthreads", "voxc_sync_warp", "never written"),
        (FILL + "s[t] = 1; {}; y[t] = s[t ^ 1];", "voxc_sync_warp()", "voxc_mma_f16(d, a, b)", RACE),
        (FILL + "s[t / 2] = {};", "t / 2", "t", RACE),
        (FILL + "d[0] = s[0]; {}(); if (t == 63) s[0] = 1; y[t] = d[0];", "__syncthreads", "voxc_sync_warp", RACE),
    ],
)  # fmt: skip
def test_the_emulator_catches(body, right, wrong, message):
    assert_caught(body.replace("{}", str(right)), body.replace("{}", str(wrong)), message, blocks=2)


def test_a_warp_that_lacks_lanes_cannot_shuffle():
    with pytest.raises(VoxcError, match="in a warp of 16 lanes"):
        run("voxc_shuffle_xor(0, 1);", threads=48)


@pytest.mark.parametrize("writer", [0, 1])
@pytest.mark.parametrize(
    ("write", "read"),
    [("s[t % 32] = 1;", "y[t] = s[0];"), (COPY.replace("4 * t", "t % 32 * 4"), "voxc_ldmatrix_x2(a, s);")],
)
def test_a_missing_barrier_is_caught_whichever_warp_runs_first(writer, write, read):
    body = f"{FILL} if (t / 32 == {writer}) {{ {write} }} BARRIER if (t / 32 != {writer}) {{ {read} }}"
    assert_caught(body.replace("BARRIER", "__syncthreads();"), body.replace("BARRIER", ""), RACE, blocks=1)


FILL_WARP = "for (int i = t; i < 2048; i += 32) s[i] = 0; __syncthreads();"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("d[0] = s[t] + s[7] + s[33 * t] + ((half *)s)[t];", {"shared_loads": 4, "conflicts": 0}),
        ("d[0] = s[2 * t] + s[32 * t];", {"load_conflicts": 1 + 31}),
        ("((float2 *)s)[t] = make_float2(0, 0); ((float4 *)s)[32 + t] = make_float4(0, 0, 0, 0);",
         {"shared_stores": 64 + 2, "conflicts": 0}),
        ("*(float2 *)(s + 4 * t) = make_float2(0, 0);", {"store_conflicts": 2}),
        ("*(float4 *)d = *(float4 *)(s + 8 * t);", {"shared_loads": 1, "load_conflicts": 4}),
        ("voxc_ldmatrix_x4(a, s + 36 * t); voxc_ldmatrix_x2(a, s + 32 * t);", {"ldmatrix_conflicts": 2 * 7}),
        ("voxc_copy_async(s + 8 * t, x + 4 * t, t < 16);", {"copy_conflicts": 4, "sectors_read": 8}),
        ("y[t] = x[t + 1] + x[8 * t] + x[0];", {"global_loads": 3, "sectors_read": 5 + 32 + 1, "sectors_written": 4}),
        # Lanes that skip a turn of a loop are still together with the others in the next.
        ("for (int i = 0; i < 4; i++) if (t >= 8 || i) d[0] += s[32 * i + t % 8] + x[32 * i + t % 8];",
         {"shared_loads": 4, "conflicts": 0, "sectors_read": 4}),
        ("for (int i = 0; i < 3; i++) d[0] = s[2 * t], voxc_mma_f16(d, a, b); d[0] = s[4 * t];",
         {"mmas": 3, "conflicts": 3 + 3, "conflicts_between_mmas": 2}),
    ],
)  # fmt: skip
def test_the_emulator_counts(body, expected):
    counts = run_counted(written(FILL_WARP + body, blocks=2), [COUNTING_UP])[1]["test"]
    assert {name: getattr(counts, name) for name in expected} == {name: 2 * count for name, count in expected.items()}


def test_a_module_that_cannot_count_is_refused():
    with emulated():
        module = build_module(written(""), GPU)
    with pytest.raises(AssertionError, match="counting"):
        count_module(module, [COUNTING_UP])


@needs_nvcc
def test_nvcc_builds_every_function_of_the_header():
    body = """
        voxc_ldmatrix_x4_trans(a, s + 4 * t), voxc_ldmatrix_x2_trans(b, s + 4 * t), voxc_mma_bf16(d, a, b);
        voxc_wait_copies(1), voxc_wait_copies(2), voxc_sync_warp();
        a[0] = voxc_pack_f16(d[0], d[1]), a[1] = voxc_pack_bf16(d[2], voxc_shuffle_xor(d[3], 4));
        a[0] = voxc_maximum_f16(a[0], voxc_multiply_f16(a[0], voxc_pack_finite_bf16(d[0], voxc_shuffle(d[1], 3))));
        a[1] = voxc_maximum_bf16(a[1], voxc_multiply_bf16(a[0], a[1]));
        y[t] = voxc_low_f16(a[0]) + voxc_high_f16(a[0]) + voxc_low_bf16(a[1]) + voxc_high_bf16(a[1]);"""
    program = tiled_product("f16", unused_bytes=100_002)[0]
    (step,) = program.run
    both = replace(program, run=(step, replace(step, code=written(body).run[0].code)))
    assert b"-arch sm_80 " in build_module(both, replace(GPU, capability=80))._contents.read("model.so")


@needs_nvcc
def test_a_kernel_that_uses_none_of_the_header_builds_for_turing():
    module = build_module(written("s[t] = x[t]; __syncthreads(); y[t] = s[31 - t];"), replace(GPU, capability=75))
    assert b"-arch sm_75 " in module._contents.read("model.so")
