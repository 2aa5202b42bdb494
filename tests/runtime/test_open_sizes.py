"""Calls of modules with open sizes, whose kernels are written in C."""

import gc
import pickle
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from c_kernels import kernel, module_of, open_network, port, step, whole_numbers

from voxc.export import join_folds
from voxc.export.memory import plan_variants
from voxc.ir.program import Buffer, KernelCode, Program
from voxc.ir.sizes import Named, OpenSizes, Requirement, evaluate, larger, named, of_atom, smaller
from voxc.ir.view import View
from voxc_runtime import ArgumentError, load
from voxc_runtime._interface import DLTensor, host_tensor
from voxc_runtime._system import memory

SHAPES = [(1, 2, 8, 12, 5), (1, 2, 4, 4, 1), (3, 2, 16, 8, 7), (2, 2, 4, 20, 3)]
A, B = named("A", 6), named("B", 4)


@pytest.fixture(scope="module")
def module():
    return open_network()[0]


def check(module, shape, factor=3):
    x = whole_numbers(sum(shape), shape)
    y, half = module(x)
    np.testing.assert_array_equal(y, factor**2 * (x + np.flip(x)), strict=True)
    np.testing.assert_array_equal(half, factor**2 * np.flip(x)[:, :, ::2], strict=True)


def reporter(sizes, requirements=(), b=B):
    """Takes a vector for each name, and gives the values that its kernel got for `sizes`."""
    names = {"A": A, "B": b}
    inputs = [port(name.lower(), (size,), "uint8") for name, size in names.items()]
    y, numbers = port("y", (len(sizes),), "int64"), range(len(sizes))
    body = "; ".join(f"y[{each}] = size{each}" for each in numbers)
    code = kernel("int64_t *y" + "".join(f", int64_t size{each}" for each in numbers), (1, body), sizes=tuple(sizes))
    return module_of(inputs, [y], [step(code, [], [y.buffer])], sizes=OpenSizes(names, tuple(requirements)))


def vectors(*lengths):
    return [np.zeros(length, np.uint8) for length in lengths]


def test_one_saved_module_runs_every_size(module, tmp_path):
    module.save(tmp_path / "m.voxc")
    for copy in (load(tmp_path / "m.voxc"), pickle.loads(pickle.dumps(module))):
        for shape in SHAPES:
            check(copy, shape)
    assert module.inputs[0].shape == module.outputs[0].shape == ("N", 2, "D", "H", "W")
    assert module.outputs[1].shape == ("N", 2, "2*(D//4)", "H", "W")
    assert "'x': float32[N, 2, D, H, W]" in repr(module)


def test_the_library_computes_what_python_does():
    sizes = [
        A * B - 7,
        (A - 9) // 4,
        (A - 3 * B) % 5,
        A // B,
        smaller(A, 2 * B),
        larger(A - 5, B) * A,
        (-A) // 3,
        A * A,
    ]
    module = reporter(sizes)
    for a, b in np.random.default_rng(0).integers(1, 30, (60, 2)).tolist():
        assert module(*vectors(a, b)).tolist() == [evaluate(size, {"A": a, "B": b}) for size in sizes]


def test_arrays_are_converted_and_written_in_place(module):
    x, (_, formula) = whole_numbers(0, SHAPES[2]), open_network()
    out = {"y": np.empty_like(x), "half": np.empty((3, 2, 8, 8, 7), np.float32, order="F")}
    results = module.run({"x": np.asfortranarray(x, np.float64)}, out)
    for name, expected in zip(out, formula(x)):
        assert results[name] is out[name]
        np.testing.assert_array_equal(out[name], expected)
    np.testing.assert_array_equal(module(x[0])[0], formula(x[:1])[0], strict=True)
    with pytest.raises(ArgumentError, match=re.escape("with shape (3, 2, 16, 8, 7)")):
        module.run({"x": x}, {"y": np.empty(SHAPES[0], np.float32)})


def test_a_channels_last_port_has_the_strides_of_its_size():
    x, y = port("x", (1, 3, A, B), layout=View.channels_last), port("y", (1, 3, A, B), layout=View.channels_last)
    copy = kernel("float *x, float *y", (3 * A * B, "y[task] = x[task]"))
    module = module_of([x], [y], [step(copy, [x.buffer], [y.buffer])], sizes=OpenSizes({"A": A, "B": B}))
    for shape in ((1, 3, 5, 7), (1, 3, 1, 1)):
        np.testing.assert_array_equal(module(values := whole_numbers(0, shape)), values)
    assert module(whole_numbers(0, (1, 3, 5, 7))).strides[1:] == (4, 84, 12)


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        (
            (1, 2, 8, 14, 5),
            "input 'x' has shape (1, 2, 8, 14, 5), which the network cannot take, since its skip connection would "
            "not match; H, axis 3 of input 'x', is 14, and the nearest sizes that work are 12 and 16",
        ),
        (
            (1, 2, 3, 9, 5),
            "D, axis 2 of input 'x', is 3, and the nearest size that works is 4; "
            "H, axis 3 of input 'x', is 9, and the nearest sizes that work are 8 and 12",
        ),
        ((0, 2, 8, 8, 5), "N must be at least 1; N, axis 0 of input 'x', is 0, and the nearest size that works is 1"),
        ((1, 3, 8, 8, 5), "compiled for (N, 2, D, H, W)"),
        ((3, 8, 8, 5), "has shape (3, 8, 8, 5), and the module was compiled for (N, 2, D, H, W)"),
        ((1 << 20, 2, 1 << 8, 1 << 8, 1), "the limit of 68,719,476,736 elements"),
    ],
)
def test_a_refusal_says_what_would_work(module, shape, words):
    with pytest.raises(ArgumentError, match=re.escape(words)):
        module(np.broadcast_to(np.float32(0), shape))


def test_refusals_of_sizes_that_depend_on_each_other():
    tied = reporter([A], [Requirement(2 * A - 3 * B, "zero", "they are added")])
    with pytest.raises(ArgumentError, match="B, axis 0 of input 'b', is 7, and the nearest size that works is 6$"):
        tied(*vectors(9, 7))
    bounded = reporter([A], b=of_atom(Named("B", 4, 2, 9)))
    for length, words in ((1, "at least 2.* is 2$"), (30, "at most 9.* is 9$"), (20000, "typical 6 and 4 works")):
        with pytest.raises(ArgumentError, match=words):
            bounded(*vectors(1, length))
    with pytest.raises(ArgumentError, match="A is one size, and it is 3 on axis 0 of input 'a' but 5 on .* input 'b'"):
        reporter([A], b=A)(*vectors(3, 5))


def test_a_size_that_overflows_is_refused():
    module = reporter([A * A * A * A - B * B * B * B])
    assert module(*vectors(1 << 15, 1)) == (1 << 60) - 1
    with pytest.raises(ArgumentError, match="limit"):
        module(*vectors(1 << 16, 1))


def test_sizes_are_rounded_up(module):
    probe = module._load().probe()
    assert probe.rounded_up(((2, 2, 1, 13, 3),)) == ((2, 2, 4, 16, 3),)
    assert probe.rounded_up(((1, 2, 8, 13, 3),)) == ((1, 2, 8, 16, 3),)
    assert probe.rounded_up((SHAPES[2],)) == (SHAPES[2],)


def test_threads_call_at_different_sizes(module):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: check(module, (1 + index % 3, 2, 4, 8, 1 + index % 37)), range(300)))


def test_folds_are_averaged_at_any_size():
    module = join_folds((str(factor), open_network(factor)[0]) for factor in (1, 7))
    for shape in SHAPES:
        check(module, shape, factor=5)
    fixed = pickle.loads(pickle.dumps(module._at([SHAPES[2]])))
    assert fixed.outputs[1].shape == (3, 2, 8, 8, 7)
    check(fixed, SHAPES[2], factor=5)
    check(fixed._folds()[1], SHAPES[2], factor=7)


def test_memory_stays_flat():
    module, peaks = reporter([A]), []
    tracemalloc.start()
    try:
        for first in (1, 601):
            tracemalloc.reset_peak()
            for length in range(first, first + 600):
                assert module(*vectors(length, 1)) == length
            gc.collect()
            peaks.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.parametrize("seed", range(4))
def test_live_buffers_never_overlap_at_any_size(seed):
    """Each step checks the stamp in what it reads, and stamps what it writes."""
    random, y = np.random.default_rng(seed), port("y", (25,), "int32")
    forms, buffers, steps = (A, B, A * B, (A + 3) // 4, 9), [], []
    code = "for (int64_t i = 0; i < n; i++) made[i] = stamp; for (int64_t i = 0; i < m; i++) y[stamp] += old[i] != was"
    signature = "char *old, char *made, int *y, int64_t n, int64_t m, int64_t stamp, int64_t was"
    x, z = port("a", (A,), "uint8"), port("b", (B,), "uint8")
    for stamp in range(25):
        was = int(random.integers(max(0, stamp - 6), stamp)) if stamp else 0
        buffers.append(Buffer(int(random.integers(1, 99)) * forms[random.integers(len(forms))]))
        old = buffers[was] if stamp else x.buffer
        own = kernel(signature, (1, f"y[stamp] = 0; {code}"), sizes=(buffers[-1].size, old.size, stamp, was))
        steps.append(step(own, [old], [buffers[-1], y.buffer]))
    module = module_of([x, z], [y], steps, sizes=OpenSizes({"A": A, "B": B}))
    for lengths in ((6, 4), (1, 1), (200, 1), (1, 200), (50, 70)):
        assert not module(*vectors(*lengths)).any()


def test_the_arena_is_as_small_as_a_fixed_modules():
    def program(a):
        x, nothing = port("x", (a,)), KernelCode(b"", (), ())
        down = [Buffer(a * (4096 >> level)) for level in (0, 0, 1, 2)]
        steps = [step(nothing, [old], [new]) for old, new in zip([x.buffer, *down], down)]
        below = down[-1]
        for skip in down[-2:0:-1]:
            steps.append(step(nothing, [below, skip], [below := Buffer(skip.size)]))
        return x, steps

    x, steps = program(A)
    native = module_of([x], [], steps, sizes=OpenSizes({"A": A}))._load()
    for a in (2, 6, 18):
        x, steps = program(a)
        (fixed,) = plan_variants([Program((x,), (), (), tuple(steps))])
        described = native.at(((a,),))._manifest
        assert described["arena_bytes"] - described["description_bytes"] == fixed.arena_bytes


def test_the_library_checks_for_itself(module):
    """A caller in C may skip voxc_describe."""
    native, x = module._load(), np.zeros((3, 2, 16, 8, 7), np.float32)
    small, large = native.at((SHAPES[1],))._manifest, native.at((x.shape,))._manifest
    outputs = [np.full_like(x, 7), np.full_like(x, 7)]

    def status(inputs=large, results=large, arena=large["arena_bytes"]):
        context, area = native._context(), memory.Area(arena, "the arena")
        scratch = memory.Area(context.scratch_bytes, "scratch")
        context.threads, context.scratch = 1, scratch.address
        given, wanted = (
            (DLTensor * 2)(*(host_tensor(a.ctypes.data, p["shape"], p["strides"], "float32") for a, p in zip(*side)))
            for side in (([x], inputs["inputs"]), (outputs, results["outputs"]))
        )
        return native._run(context, native._packed.tensor, area.tensor, given, wanted)

    odd = {"inputs": [large["inputs"][0] | {"shape": (3, 2, 15, 8, 7)}]}
    assert (status(arena=large["arena_bytes"] - 1), status(arena=8), status(results=small), status(odd)) == (2, 2, 4, 6)
    assert (outputs[0] == 7).all()
    assert status() == 0 and not outputs[0].any()


def test_a_workspace_grows_in_place_and_goes_with_its_largest_user(monkeypatch):
    monkeypatch.setattr(memory, "_untouched_pages_are_free", lambda: True)
    workspace, first, second = memory.Workspace(), Buffer(0), Buffer(0)
    workspace.area(1 << 20, first, may_grow=True).bytes[5] = 77
    assert workspace.area(9 << 20, second, may_grow=True).bytes[5] == 77
    del first
    assert workspace.area(1, second).bytes[5] == 77
    del second
    assert workspace.area(1 << 20, workspace).size == 1 << 20
