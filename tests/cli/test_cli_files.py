"""The files that `voxc run` reads and writes."""

import errno
import io
import os
import resource
import tracemalloc
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from c_kernels import SHAPE, copy_module, kernel, module_of, port, step, whole_numbers
from command_line import failure, voxc

import voxc_runtime

A, B = whole_numbers(0), whole_numbers(1)


@pytest.fixture(scope="module")
def modules():
    a, b, total, difference = (port(name) for name in ("a", "b=c", "file", "net/out:0"))
    code = kernel(
        "float *a, float *b, float *x, float *y", (A.size, "x[task] = a[task] + b[task]; y[task] = a[task] - b[task]")
    )
    pair = module_of([a, b], [total, difference], [step(code, [a.buffer, b.buffer], [total.buffer, difference.buffer])])
    return {"copy.voxc": copy_module(), "pair.voxc": pair}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, modules):
    monkeypatch.chdir(tmp_path)
    for name, module in modules.items():
        module.save(name)
    np.save("a.npy", A)
    np.save("b.npy", B)


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def zipped(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


def snapshot():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


GOOD_INPUTS = {
    "SCAN.NPY": saved(np.save, A),
    "lr=0.1.npy": saved(np.save, A),
    "double.npy": saved(np.save, A.astype(np.float64)),
    "nifti.npy": saved(np.save, np.asfortranarray(A, ">i2")),
    "unnamed.npz": saved(np.savez, A),
    "other name.NPZ": saved(np.savez_compressed, image=A),
    "extras.npz": saved(np.savez, label=B, x=A, header=np.array({"spacing": 1})),
}


@pytest.mark.parametrize("name", GOOD_INPUTS)
def test_an_input_as_people_save_it(name):
    Path(name).write_bytes(GOOD_INPUTS[name])
    voxc("run", "copy.voxc", "-i", name, "-o", "OUT.NPY", "--threads", 3)
    np.testing.assert_array_equal(np.load("OUT.NPY"), A, strict=True)


@pytest.mark.parametrize(
    "inputs",
    [["a.npy", "b.npy"], ["b=c=b.npy", "a=a.npy"], ["b.npy", "a=a.npy"], ["named.npz"], ["ordered.npz"]],
    ids=" ".join,
)
def test_several_inputs_by_name_or_in_order(inputs):
    np.savez("named.npz", **{"b=c": B, "a": A})
    np.savez("ordered.npz", A, B)
    voxc("run", "pair.voxc", *(f"--input={text}" for text in inputs), "-o", "OUT.NPZ")
    with np.load("OUT.NPZ") as outputs:
        assert outputs.files == ["file", "net/out:0"]
        np.testing.assert_array_equal(outputs["file"], A + B)
        np.testing.assert_array_equal(outputs["net/out:0"], A - B)


@pytest.mark.parametrize(
    "outputs", [["sum.npy", "d.npy"], ["net/out:0=d.npy"], ["d.npy", "file=sum.npy"]], ids=" ".join
)
def test_several_outputs_by_name_or_in_order(outputs):
    voxc("run", "pair.voxc", "-i", "a.npy", "-i", "b.npy", *(f"--output={text}" for text in outputs))
    np.testing.assert_array_equal(np.load("d.npy"), A - B)
    assert Path("sum.npy").exists() == (len(outputs) == 2)


def claiming(shape, dtype="<f4"):
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header) + A.tobytes()


BAD_INPUTS = {
    "header gives float32 of shape (100000, 100000, 100000)": claiming((100_000,) * 3),
    "header gives float32 of shape (1099511627776,)": zipped("x.npy", claiming((1 << 40,))),
    "header gives float32 of shape (4294967296, 4294967296)": claiming((1 << 32,) * 2),
    "header gives float32 of shape (-1,)": claiming((-1,)),
    "header gives |V0": claiming((1 << 60,), "V0"),
    "is empty": b"",
    "not a .npy or .npz": b"1 2 3\n",
    "damaged or incomplete": saved(np.save, A)[:-4],
    "damaged": saved(np.savez, x=A)[:-40],
    "pickled objects": saved(np.save, np.array([{}])),
    "not of arrays": zipped("notes.txt", "hello"),
    "holds 'image', 'label'": saved(np.savez, image=A, label=B),
    "holds nothing": saved(np.savez),
    f"compiled for {SHAPE}": saved(np.save, A[0]),
    "real numbers": saved(np.save, A.astype(np.complex64)),
}


@pytest.mark.parametrize("message", BAD_INPUTS)
def test_a_bad_input_is_explained_and_changes_nothing(message):
    Path("bad.npy").write_bytes(BAD_INPUTS[message])
    before = snapshot()
    assert message in failure("run", "copy.voxc", "-i", "bad.npy", "-o", "b.npy")
    assert snapshot() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("copy.voxc -i none.npy -o y.npy", "No such file"),
        ("copy.voxc -i . -o y.npy", "Is a directory"),
        ("copy.voxc -i z=a.npy -o y.npy", "inputs, which are 'x'"),
        ("copy.voxc -i x=a.npy -i x=b.npy -o y.npy", "given twice"),
        ("copy.voxc -i a.npy -i b.npy -o y.npy", "takes 1 array(s), for 'x', and got 2"),
        ("pair.voxc -i a.npy -o y.npz", "takes 2 array(s)"),
        ("pair.voxc -i a.npy -i b.npy -o y.npy", "gives 2 array(s)"),
        ("pair.voxc -i a.npy -i b.npy -o y.npy -o ./y.npy", "another output"),
        ("pair.voxc -i a.npy -i b.npy -o y.npy -o none/y.npy", "cannot write none/y.npy"),
        ("copy.voxc -i a.npy -o y.txt", "ends in .npy, .npz"),
        ("copy.voxc -i x=a.npy -o ./a.npy", "would overwrite a.npy"),
        ("copy.voxc -i a.npy -o link.npy", "would overwrite a.npy"),
        ("copy.voxc -i a.npy -o module.npz", "would overwrite copy.voxc"),
        ("a.npy -i a.npy -o y.npy", "not a voxc module"),
    ],
)
def test_wrong_files_are_explained_and_change_nothing(arguments, message):
    os.symlink("a.npy", "link.npy")
    os.link("copy.voxc", "module.npz")
    before = snapshot()
    assert message in failure("run", *arguments.split())
    assert snapshot() == before


@pytest.mark.parametrize(("problem", "status"), [(OSError(errno.ENOSPC, "No space"), 1), (KeyboardInterrupt(), 130)])
def test_a_failure_in_the_last_output_leaves_every_file_as_it_was(monkeypatch, problem, status):
    def save(file, array, **_):
        file.write(b"part")
        if np.array_equal(array, A - B):
            raise problem

    for name in ("sum.npy", "d.npy"):
        Path(name).write_bytes(b"old")
    before = snapshot()
    monkeypatch.setattr(np, "save", save)
    outcome = voxc("run", "pair.voxc", "-i", "a.npy", "-i", "b.npy", "-o", "sum.npy", "-o", "d.npy", status=status)
    assert ("cannot write d.npy: No space" in outcome.err) if status == 1 else not outcome.err
    assert snapshot() == before


@pytest.mark.parametrize("name", ["y.npy", "y.npz"])
def test_a_disk_that_fills_in_the_last_bytes_leaves_no_file(name):
    before = snapshot()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    saved_module = voxc_runtime.load("copy.voxc")  # loading writes its libraries, which are larger
    with mock.patch.object(voxc_runtime, "load", return_value=saved_module):
        resource.setrlimit(resource.RLIMIT_FSIZE, (A.nbytes, limits[1]))
        try:
            message = failure("run", "copy.voxc", "-i", "a.npy", "-o", name)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {name}" in message
    assert snapshot() == before


def test_arrays_are_not_copied():
    x = np.arange(1 << 21, dtype=np.float32)
    copy_module(x.shape).save("large.voxc")
    np.save("x.npy", x)
    voxc("--version")  # so that imports do not count
    tracemalloc.start()
    try:
        voxc("run", "large.voxc", "-i", "x.npy", "-o", "y.npy", "--threads", 1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 2 * x.nbytes < peak < 2.5 * x.nbytes
    np.testing.assert_array_equal(np.load("y.npy"), x)
