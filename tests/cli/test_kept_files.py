"""No command replaces a file that it reads, or one under a name that it chose and did not write."""

import os
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from c_kernels import copy_module
from command_line import failure, voxc
from onnx import helper, numpy_helper

RECORD = (Path(__file__).parents[1] / "releases/7b1a355/records.jsonl").read_bytes()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("op.toml").write_text('operator = "relu"\ninput = [8]\n')
    copy_module().save("m.voxc")


def assert_refused(message, arguments):
    def snapshot():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = snapshot()
    assert message in failure(*arguments.split())
    assert snapshot() == before


def save_zip(name, **members):
    with zipfile.ZipFile(name, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)


def save_model(weights, bias=b"\0" * 8):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (2,)) for name in "xy")
    constant = numpy_helper.from_array(np.frombuffer(bias, np.float32), "b")
    graph = helper.make_graph([helper.make_node("Add", ["x", "b"], ["y"])], "model", [x], [y], [constant])
    onnx.save(helper.make_model(graph), "m.onnx", save_as_external_data=True, location=weights, size_threshold=0)


@pytest.mark.parametrize("name", ["best.pth", "best.voxc", "bundle.zip"])
@pytest.mark.parametrize("members", [{"best/data.pkl": b"."}, {"manifest.json": b"{}"}, {"w.npy": b""}], ids=str)
def test_compile_keeps_any_zip_that_is_no_module(name, members):
    save_zip(name, **members)
    assert_refused("not a module", f"compile op.toml -o {name}")


def test_compile_replaces_a_module_by_any_name_and_one_that_is_cut_short():
    Path("cut.voxc").write_bytes(Path("m.voxc").read_bytes()[:999])
    os.rename("m.voxc", "module.bin")
    for name in ("cut.voxc", "module.bin"):
        voxc("compile", "op.toml", "-o", name)
        assert "relu" in voxc("inspect", name).out


@pytest.mark.parametrize("option", ["--recipe", "--records", "--target", "--dpu-library"])
def test_compile_keeps_the_file_of_an_option(option):
    Path("file").write_text("mine"), os.symlink("file", "link.voxc")
    assert_refused("would overwrite file", f"compile op.toml {option} file -o link.voxc")


@pytest.mark.parametrize(
    ("weights", "arguments"),
    [
        ("w.voxc", "compile m.onnx -o w.voxc"),
        ("w.jsonl", "tune m.onnx -o w.jsonl"),
        ("w.png", "tune m.onnx -o new.jsonl --plot w.png"),
    ],
)
def test_external_weights_are_kept(weights, arguments):
    save_model(weights, b" " * 8)  # blank, as an empty file of records may be
    assert_refused(f"would overwrite {weights}", arguments)


def test_the_files_of_an_nnunet_are_kept():
    os.mkdir("trained"), Path("trained/plans.json").write_text("{}"), os.symlink("trained/plans.json", "link.voxc")
    assert_refused("would overwrite trained/plans.json", "compile trained -o link.voxc")


@pytest.mark.filterwarnings("ignore:line")
def test_tune_adds_to_no_other_kind_of_file():
    save_zip("backup.zip", records=b"\n" + RECORD)
    Path("metadata.json").write_text('{"version": "0.5", "name": "spleen"}\n')
    for name in ("backup.zip", "metadata.json"):
        before = Path(name).read_bytes()
        assert "so it is kept" in voxc("tune", "op.toml", "-o", name, status=1).err
        assert Path(name).read_bytes() == before


def test_run_keeps_a_checkpoint_and_replaces_its_own_arrays():
    np.save("x.npy", np.zeros(copy_module().inputs[0].shape))
    save_zip("best.npz", **{"best/data.pkl": b"."})
    assert_refused("such as a checkpoint", "run m.voxc -i x.npy -o best.npz")
    for _ in range(2):
        voxc("run", "m.voxc", "-i", "x.npy", "-o", "y.npz")


def test_a_dump_replaces_only_an_earlier_one():
    Path("entry.c").write_text("int main;")
    assert_refused("not from an earlier dump", "compile op.toml -o new.voxc --dump .")
    for _ in range(2):
        voxc("compile", "op.toml", "-o", "new.voxc", "--dump", "stages")


@pytest.mark.parametrize("name", ["voxc.h", "voxc_model.h", "model.so"])
def test_export_keeps_a_file_of_one_of_its_names(name):
    Path(name).write_text("mine")
    assert_refused(f"{name} is not from an earlier export", "export m.voxc .")


def test_export_keeps_what_an_earlier_export_did_not_write():
    voxc("export", "m.voxc", "out")
    voxc("compile", "op.toml", "-o", "two.voxc", "--target", "x86")
    Path("out/model-x86-avx2.so").write_text("mine")
    assert_refused("not from an earlier export", "export two.voxc out")
    os.replace("m.voxc", "out/weights.bin")
    assert_refused("would overwrite", "export out/weights.bin out")
