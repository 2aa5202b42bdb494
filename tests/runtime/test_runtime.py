"""Calling a module: its arrays, its threads and its memory."""

import ctypes
import dataclasses
import gc
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from c_kernels import SHAPE, copy_module, kernel, module_of, network, port, step, whole_numbers

import voxc_runtime
from voxc.ir.program import Buffer
from voxc.ir.view import View
from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._interface import DTYPES
from voxc_runtime._system import host as _host
from voxc_runtime._system.memory import Area

X = whole_numbers(0)


def misaligned(array):
    result = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    result[...] = array
    return result


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def sum_and_difference():
    a, b, total, difference = (port(name) for name in ("a", "b", "sum", "difference"))
    body = "s[task] = a[task] + b[task]; d[task] = a[task] - b[task]"
    both = kernel("float *a, float *b, float *s, float *d", (X.size, body))
    return module_of([a, b], [total, difference], [step(both, [a.buffer, b.buffer], [total.buffer, difference.buffer])])


def test_the_result_is_the_same_at_any_thread_count():
    module, formula = network()
    for threads in (1, 2, 5, 33, 3):
        module.threads = threads
        x = whole_numbers(threads)
        np.testing.assert_array_equal(module(x), formula(x))


def test_several_inputs_and_outputs():
    module, b = sum_and_difference(), whole_numbers(1)
    assert [dataclasses.astuple(spec) for spec in module.inputs] == [("a", SHAPE, "float32"), ("b", SHAPE, "float32")]
    np.testing.assert_array_equal(module(X, b), (X + b, X - b))
    by_name = module.run({"b": b, "a": X})
    assert list(by_name) == [spec.name for spec in module.outputs] == ["sum", "difference"]
    np.testing.assert_array_equal(by_name["difference"], X - b)


@pytest.mark.parametrize("layout", [View.planar, View.channels_last])
@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        np.asfortranarray,
        channels_last,
        misaligned,
        np.ma.array,
        np.ndarray.tolist,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.int16),
        lambda x: x.astype(">f4"),
        lambda x: np.repeat(x, 2, -1)[..., ::2],
        lambda x: np.flip(np.flip(x).copy()),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    ],
)
def test_an_input_in_any_form_gives_the_clean_result(form, layout):
    y = copy_module(layout=layout)(form(X))
    np.testing.assert_array_equal(y, X, strict=True)
    assert y.strides == tuple(4 * stride for stride in layout(SHAPE, "float32").strides)
    assert y.ctypes.data % 64 == 0


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    x = np.array([1, 0, 1, 1]).astype(dtype)
    module = copy_module(x.shape, dtype)
    np.testing.assert_array_equal(module(x), x, strict=True)
    np.testing.assert_array_equal(module(x.astype(np.float64)), x, strict=True)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_scalars_and_empty_arrays(shape):
    x = np.full(shape, 7, np.float32)
    np.testing.assert_array_equal(copy_module(shape)(x), x, strict=True)


def test_conversion_keeps_nan_and_infinity():
    x = np.array([np.nan, np.inf, -np.inf, 0.1])
    np.testing.assert_array_equal(copy_module((4,))(x), x.astype(np.float32))


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("float32", np.zeros(3), r"shape \(3,\).*compiled for \(2,\)"),
        ("float32", np.array([1e39, np.inf]), "cannot hold"),
        ("float16", np.array([70000, 0]), "cannot hold"),
        ("int32", np.array([0.5, 1]), "cannot hold"),
        ("int32", np.array([np.nan, 1]), "cannot hold"),
        ("uint8", np.array([-1, 1]), "cannot hold"),
        ("bool", np.array([2, 1]), "cannot hold"),
        ("float32", np.array([1j, 1]), "complex128"),
        ("float32", np.array(["1", "2"]), "numbers"),
        ("float32", np.ma.array([1, 2], mask=[0, 1]), "masked"),
        ("float32", "scan.npy", "str"),
        ("float32", None, "NoneType"),
        ("float32", [[1], [1, 2]], "cannot be read"),
        ("float32", {"x": [1, 2]}, r"run\(\)"),
    ],
)
def test_an_input_that_cannot_be_converted_is_named(dtype, value, message):
    with pytest.raises(ArgumentError, match=f"'x'.*{message}"):
        copy_module((2,), dtype)(value)


def test_wrong_names_and_counts():
    module = sum_and_difference()
    with pytest.raises(ArgumentError, match="'a', 'b'.*got 1"):
        module(X)
    with pytest.raises(ArgumentError, match="given for 'b'"):
        module.run({"a": X})
    with pytest.raises(ArgumentError, match="no input named 'c'.*'a', 'b'"):
        module.run({"a": X, "b": X, "c": X})
    with pytest.raises(ArgumentError, match="dict"):
        module.run(X)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True, 10**6])
def test_a_bad_thread_count(threads):
    with pytest.raises(ArgumentError, match="threads"):
        copy_module().threads = threads


@pytest.mark.parametrize("form", [np.asarray, channels_last, misaligned])
def test_out_takes_the_result(form):
    out = form(np.zeros_like(X))
    results = sum_and_difference().run({"a": 3 * X, "b": X}, out={"sum": out})
    assert results["sum"] is out
    np.testing.assert_array_equal((out, results["difference"]), (4 * X, 2 * X))


def test_a_bad_out_is_refused_and_left_as_it_was():
    module, a, spare = sum_and_difference(), X.copy(), np.zeros_like(X)
    for out, message in [
        ({"sum": a}, "shares memory with input 'a'"),
        ({"sum": a[::-1]}, "shares memory with input 'a'"),
        ({"sum": spare, "difference": spare}, "shares memory with out"),
        ({"sum": spare[0]}, "shape"),
        ({"sum": spare.astype(np.float64)}, "float64"),
        ({"sum": np.broadcast_to(spare, SHAPE)}, "read-only"),
        ({"sum": []}, "list"),
        ({"total": spare}, "no output named 'total'"),
        (spare, "dict"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            module.run({"a": a, "b": X}, out=out)
    np.testing.assert_array_equal(a, X)
    assert not spare.any()


def test_concurrent_calls_do_not_disturb_each_other():
    module, formula = network()
    module.threads = 3

    def calls(seed):
        x = whole_numbers(seed)
        return all(np.array_equal(module(x), formula(x)) for _ in range(100))

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(calls, range(6)))


def meeting_module(threads):
    """Each task says whether all the others were in progress at the same time. It waits some seconds for them."""
    arrived, met = Buffer(4), port("met", (threads,), "bool")
    clear = kernel("int *arrived", (1, "*arrived = 0"))
    body = f"""__atomic_add_fetch(arrived, 1, __ATOMIC_SEQ_CST);
        for (int wait = 0; wait < 20000 && *arrived < {threads}; wait++) usleep(500);
        met[task] = *arrived == {threads}"""
    meet = kernel("volatile int *arrived, char *met", (threads, body))
    module = module_of([], [met], [step(clear, [], [arrived]), step(meet, [], [arrived, met.buffer])])
    module.threads = threads
    return module


def test_every_thread_works_and_modules_share_them():
    assert meeting_module(7)().all()
    before = set(os.listdir("/proc/self/task"))
    assert meeting_module(6)().all()
    assert set(os.listdir("/proc/self/task")) <= before


def run_python(script, *arguments):
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


def test_a_forked_child_gets_threads_of_its_own(tmp_path):
    meeting_module(4).save(tmp_path / "m.voxc")
    script = """
import os, sys, voxc_runtime
module = voxc_runtime.load(sys.argv[1], threads=4)
assert module().all()
if os.fork() == 0:
    os._exit(0 if module().all() and voxc_runtime.load(sys.argv[1], threads=4)().all() else 1)
assert os.wait()[1] == 0 and module().all()
"""
    run_python(script, tmp_path / "m.voxc")


def test_the_runtime_imports_only_numpy_and_the_standard_library(tmp_path):
    copy_module((2,)).save(tmp_path / "m.voxc")
    script = """
import sys, numpy
before = set(sys.modules)
import voxc_runtime
assert voxc_runtime.load(sys.argv[1])([1, 2]).tolist() == [1, 2]
imported = {name.partition(".")[0] for name in set(sys.modules) - before}
assert imported - sys.stdlib_module_names <= {"numpy", "voxc_runtime"}, imported
"""
    run_python(script, tmp_path / "m.voxc")


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="hardware: sets an x86 rounding mode")
def test_workers_round_as_the_caller_does():
    x, y = port("x", (64,)), port("y", (64,))
    third = kernel("float *x, float *y", (64, "usleep(200); y[task] = x[task] / 3"))
    module = module_of([x], [y], [step(third, [x.buffer], [y.buffer])])
    module.threads = 4
    ones = np.ones(64, np.float32)
    nearest = module(ones)
    set_rounding, to_nearest, downward = ctypes.CDLL("libm.so.6").fesetround, 0, 0x400
    set_rounding(downward)
    try:
        lower = module(ones)
    finally:
        set_rounding(to_nearest)
    np.testing.assert_array_equal(lower, np.nextafter(nearest, 0))
    np.testing.assert_array_equal(module(ones), nearest)


def test_a_profile_has_a_time_for_each_kernel():
    y = port("y", (1,))
    nothing, pause = kernel("float *y", (0, "")), kernel("float *y", (1, "usleep(2000); *y = 0"))
    module = module_of([], [y], [step(code, [], [y.buffer]) for code in (nothing, pause, nothing)])
    before, during, after = module._profile({})
    assert min(before, after) >= 0
    assert during >= 0.002


def test_a_kernel_that_fails_is_reported():
    y = port("y")
    failing = kernel("float *y", (9, "if (task == 8) return -1"))
    with pytest.raises(VoxcError, match="a kernel failed"):
        module_of([], [y], [step(failing, [], [y.buffer])])()


def test_a_warm_call_allocates_only_its_output(monkeypatch):
    x = np.ones(1 << 18, np.float32)
    module = copy_module(x.shape)
    module(x)
    monkeypatch.delattr("mmap.mmap")
    tracemalloc.start()
    try:
        module(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert x.nbytes <= peak < 1.1 * x.nbytes


def test_a_collected_module_leaves_no_code_memory_or_file(tmp_path):
    def held():
        libraries = Path("/proc/self/maps").read_text().count("memfd:voxc")
        return libraries, len(os.listdir("/proc/self/fd")), sum(type(each) is Area for each in gc.get_objects())

    network()[0].save(tmp_path / "m.voxc")
    voxc_runtime.load(tmp_path / "m.voxc")(X)
    gc.collect()
    before = held()
    module = voxc_runtime.load(tmp_path / "m.voxc")
    y = module(X)
    assert all(np.greater(held(), before))
    del module
    assert held() == before
    np.testing.assert_array_equal(y, network()[1](X))


def test_modules_share_a_workspace_that_goes_with_the_largest():
    def large_areas():
        return sorted(each.size >> 20 for each in gc.get_objects() if type(each) is Area and each.size >> 30)

    y = port("y", (1,))
    codes = [kernel("float *y, char *room", (1, "*y = *room = 7"), workspaces=(mib << 20,)) for mib in (1024, 1030)]
    small, large = (module_of([], [y], [step(code, [], [y.buffer])]) for code in codes)
    assert [small(), large(), small()] == [7, 7, 7]
    assert large_areas() == [1030]
    del large
    assert large_areas() == []
    assert small() == 7
    assert large_areas() == [1024]


def test_modules_loaded_together_each_run_their_own_code():
    y = port("y", (1,))
    modules = [module_of([], [y], [step(kernel("float *y", (1, f"*y = {n}")), [], [y.buffer])]) for n in range(3)]
    assert [module().item() for module in modules] == [0, 1, 2]


def test_running_out_of_memory_gives_the_size():
    y, huge = port("y", (1,)), 1 << 60
    greedy = kernel("float *y, char *workspace", (1, "*y = 0"), workspaces=(huge,))
    with pytest.raises(VoxcError, match=f"out of memory: {huge:,} bytes"):
        module_of([], [y], [step(greedy, [], [y.buffer])])()
    y = port("y", (huge,), "uint8")
    with pytest.raises(VoxcError, match=f"out of memory: {huge:,} bytes.*'y'"):
        module_of([], [y], [step(kernel("float *y", (1, "*y = 0")), [], [y.buffer])])()


@pytest.mark.parametrize(("size", "kept"), [(5 << 20, (2 << 20) + 1), (5 << 20, 100), (50_000, 4097), (50_000, 0)])
def test_an_area_is_aligned_and_keeps_what_it_is_told_to(size, kept):
    area = Area(size, "a test")
    assert area.address % (2 << 20 if size > 1 << 20 else 64) == 0
    np.asarray(area.bytes)[:] = 1
    area.keep_only(kept)
    assert np.asarray(area.bytes)[:kept].all()
    assert area.bytes[-1] == 0


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/host/app", {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 4),
        ("3:cpuacct,cpu:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": "300", "cpu,cpuacct/a/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu,cpuacct:/", {"cpuacct,cpu/cpu.cfs_quota_us": "200", "cpuacct,cpu/cpu.cfs_period_us": "100"}, 2),
        ("3:cpuacct,cpu,cpuset:/", {"cpu/cpu.cfs_quota_us": "500", "cpu/cpu.cfs_period_us": "100"}, 5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_default_threads_respect_affinity_and_quotas(membership, files, expected, tmp_path, monkeypatch):
    for name, text in {"own": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and text + "\n")
    monkeypatch.setattr(_host, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(_host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert _host.default_threads() == expected
