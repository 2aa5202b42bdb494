"""`voxc segment` with no recipe, and NIfTI files."""

import gzip
import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
from c_kernels import copy_module
from command_line import failure, voxc
from models import Net
from window_modules import WINDOW, noise, scorer

from voxc import compile as compile_model
from voxc_runtime import sliding_window

A, B = (np.round(20 * noise(seed, (11, 17, 9))) for seed in (0, 1))
AFFINE = np.array([[0, -0.75, 0, 90], [1.5, 0, 0, -120], [0, 0, 3, 7], [0, 0, 0, 1]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scorer().save("one.voxc")
    scorer(channels=2).save("two.voxc")
    save("a.nii.gz", A)
    save("b.nii.gz", B)


def nifti(array, affine=AFFINE, kind=nibabel.Nifti1Image, endianness="<", **fields):
    header = kind(array, affine, dtype=array.dtype).header.as_byteswapped(endianness)
    header["vox_offset"] = offset = len(header.binaryblock) + 4
    for name, value in fields.items():
        header[name] = value
    return header.binaryblock.ljust(offset, b"\0") + array.astype(header.get_data_dtype()).tobytes("F")


def save(name, *arguments, **options):
    content = nifti(*arguments, **options)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(gzip.compress(content) if name.lower().endswith(".gz") else content)


def voxels(name):
    return np.asarray(nibabel.load(name).dataobj)


def labels(*channels, **options):
    return sliding_window(scorer(channels=len(channels)), np.stack(channels), scores=False, **options)[0]


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


GOOD_SCANS = {
    "plain.nii": nifti(A),
    "tête 1.NII.GZ": gzip.compress(nifti(A)),
    "unpacked by a browser.nii.gz": nifti(A),
    "scaled.nii": nifti((2 * A + 200).astype(np.uint16), scl_slope=0.5, scl_inter=-100, cal_max=99, intent_code=3),
    "big-endian.nii": nifti(A.astype(np.int16), endianness=">"),
    "4D.nii": nifti(A[..., None].astype(np.float64)),
    "version 2.nii": nifti(A, kind=nibabel.Nifti2Image),
    "qform only.nii": nifti(A, sform_code=0, qform_code=1, srow_x=0),
}


@pytest.mark.parametrize("name", GOOD_SCANS)
def test_a_scan_as_people_save_it(name):
    Path(name).write_bytes(GOOD_SCANS[name])
    voxc("segment", "one.voxc", "-i", name, "-o", "ÉTIQUETTES 1.NII.GZ")
    result = nibabel.load("ÉTIQUETTES 1.NII.GZ")
    np.testing.assert_array_equal(np.asarray(result.dataobj), labels(A), strict=True)
    np.testing.assert_allclose(result.affine, AFFINE, atol=1e-6)
    assert result.header.get_zooms() == (1.5, 0.75, 3)
    assert (result.header["cal_max"], result.header["intent_code"]) == (0, 0)


def test_every_option_reaches_the_windows():
    scorer(seed=1).save("fold.voxc")
    options = {"overlap": 0.3, "blend": "constant", "pad_mode": "reflect", "mirror": "0,2", "orient": "LPS"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    save("thin.nii", A[:4])
    command = ["segment", "one.voxc", "fold.voxc", "-i", "thin.nii", "--convention", "nnUNet", "--threads", 3, *flags]
    options |= {"module": [scorer(), scorer(seed=1)], "volume": A[:4], "convention": "nnunet", "affine": AFFINE}
    voxc(*command, "--scores", "-o", "y.nii")
    np.testing.assert_array_equal(voxels("y.nii"), np.moveaxis(sliding_window(**options, axes="zyx")[0], 0, -1))
    voxc(*command, "--regions", "4,2,9", "--axes", "xyz", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), sliding_window(**options, axes="xyz", regions=[4, 2, 9])[0])


def test_a_scan_stored_in_another_orientation_gives_the_same_labels():
    turn = np.array([[2, -1], [0, 1], [1, -1]])
    nibabel.save(nibabel.load("a.nii.gz").as_reoriented(turn), "turned.nii")
    for flags, same in [(["--orient", "RAS"], True), ([], False)]:
        for name in ("a.nii.gz", "turned.nii"):
            voxc("segment", "one.voxc", "-i", name, "-o", "out/", *flags)
        expected = nibabel.load("out/a.nii.gz").as_reoriented(turn)
        np.testing.assert_allclose(nibabel.load("out/turned.nii").affine, expected.affine)
        assert np.array_equal(voxels("out/turned.nii"), expected.dataobj) == same


@pytest.mark.parametrize("inputs", ["a.nii.gz b.nii.gz", "4D.nii", "vector.nii", "a.npy b.npz", "both.npy"])
def test_channels(inputs):
    save("4D.nii", np.stack([A, B], -1))
    save("vector.nii", np.stack([A, B], -1)[..., None, :])
    np.save("a.npy", A), np.savez("b.npz", B), np.save("both.npy", [A, B])
    voxc("segment", "two.voxc", *(f"--input={name}" for name in inputs.split()), "-o", "y.nii")
    np.testing.assert_array_equal(voxels("y.nii"), labels(A, B))


def with_a_flipped_bit(content):
    packed = bytearray(gzip.compress(content, 0))
    packed[1000] ^= 1
    return bytes(packed)


BAD_SCANS = {
    "is empty": b"",
    "not a NIfTI file": b"DICM" * 200,
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "fewer voxels": nifti(A)[:-1],
    "fewer voxels than": nifti(A, dim=[3, 30000, 30000, 30000, 1, 1, 1, 1]),
    "damaged or incomplete": gzip.compress(nifti(A))[:-9],
    "CRC": with_a_flipped_bit(nifti(A)),
    "has 2 channel(s), and the module takes 1": nifti(np.stack([A, B], -1)),
    "channels last": nifti(np.zeros((3, 3, 3, 2, 2))),
    "real numbers": nifti(A.astype(np.complex64)),
    "NaN": nifti(np.where(A > 30, np.nan, A)),
    "does not say how it lies": nifti(A, None),
}


@pytest.mark.parametrize("message", BAD_SCANS)
def test_a_bad_scan_is_explained_and_changes_nothing(message):
    Path("bad.nii.gz").write_bytes(BAD_SCANS[message])
    before = snapshot()
    assert message in failure("segment", "one.voxc", "-i", "bad.nii.gz", "-o", "b.nii.gz", "--orient", "RAS")
    assert snapshot() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("two.voxc -i a.nii.gz -i moved.nii -o y.nii", "affines differ by 1"),
        ("two.voxc -i a.nii.gz -i scans/small.nii -o y.nii", "11x17x9 and 4x17x9"),
        ("two.voxc -i a.nii.gz -i a.npy -o y.nii", "one format"),
        ("two.voxc -i scans -i a.nii.gz -o out", "only files or only folders"),
        ("one.voxc -i none.nii -o y.nii", "No such file"),
        ("one.voxc -i a.nii.gz -o y.png", "ends in .nii.gz"),
        ("one.voxc -i a.nii.gz -o .", "would overwrite a.nii.gz"),
        ("one.voxc -i a.npy -o y.npy --orient RAS", "use a NIfTI file"),
        ("one.voxc -i scans -o scans/../scans", "would overwrite the scans"),
        ("one.voxc -i scans -o y.nii.gz", "give -o a folder"),
        ("one.voxc -i scans --output=", "empty"),
        ("one.voxc -i empty -o out", "holds no .nii"),
        ("one.voxc -i scans -o out --overlap 50", "fraction"),
    ],
)
def test_wrong_arguments_are_explained_and_change_nothing(arguments, message):
    save("moved.nii", B, AFFINE + np.eye(4, k=3))
    save("scans/small.nii", B[:4])
    np.save("a.npy", A)
    os.mkdir("empty")
    before = snapshot()
    assert message in failure("segment", *arguments.split())
    assert snapshot() == before


def test_a_folder_goes_past_a_bad_scan_and_resumes():
    save("scans/1.nii.gz", A), save("scans/3.NII", B)
    for name in ("2.nii", "._1.nii.gz", "notes.txt"):
        Path("scans", name).write_text("no scan")
    assert "1 of 3 scans failed (2.nii)" in voxc("segment", "one.voxc", "-i", "scans", "-o", "new/out", status=1).err
    assert sorted(os.listdir("new/out")) == [".voxc-ledger", "1.nii.gz", "3.NII"]
    np.testing.assert_array_equal(voxels("new/out/3.NII"), labels(B))
    save("scans/1.nii.gz", B), save("scans/2.nii", -A)
    assert voxc("segment", "one.voxc", "-i", "scans", "-o", "new/out").out.count("Skipped") == 1
    np.testing.assert_array_equal(voxels("new/out/1.nii.gz"), labels(B))
    np.testing.assert_array_equal(voxels("new/out/2.nii"), labels(-A))


@pytest.mark.parametrize("files", [("t2/case.nii", "t1/case.nii"), ("all/case_0000.nii", "all/case_0001.nii")])
def test_channels_in_folders(files):
    save(files[0], A), save(files[1], B)
    folders = dict.fromkeys(f"--input={Path(name).parent}" for name in files)
    voxc("segment", "two.voxc", *folders, "-o", "out")
    assert sorted(os.listdir("out")) == [".voxc-ledger", "case.nii"]
    np.testing.assert_array_equal(voxels("out/case.nii"), labels(A, B))


def test_run_and_verify_take_nifti():
    net = Net()
    y = net.conv(net.input((1, 2, *A.shape)), 3, kernel=1)
    model = net.model(y, net.MaxPool(y, kernel_shape=[2] * 3, strides=[2] * 3))
    Path("m.onnx").write_bytes(model.SerializeToString())
    module = compile_model(model)
    module.save("m.voxc")
    inputs = ["-i", "a.nii.gz", "-i", "b.nii.gz"]
    voxc("run", "m.voxc", *inputs, "-o", "y.nii.gz", "-o", "pooled.npy")
    np.testing.assert_array_equal(voxels("y.nii.gz"), np.moveaxis(module([A, B])[0][0], 0, -1))
    np.testing.assert_array_equal(nibabel.load("y.nii.gz").affine, AFFINE)
    assert "does not fit" in failure("run", "m.voxc", *inputs, "-o", "y.npy", "-o", "pooled.nii")
    assert "ok" in voxc("verify", "m.voxc", "m.onnx", *inputs).out


@pytest.mark.parametrize("dtype", ["float16", "bool", "int64"])
def test_an_array_becomes_nifti_with_no_orientation(dtype):
    x = (noise(0, WINDOW) > 0).astype(dtype)
    copy_module((1, 1, *WINDOW), dtype).save("copy.voxc")
    np.save("x.npy", x)
    voxc("run", "copy.voxc", "-i", "x.npy", "-o", "y.nii")
    np.testing.assert_array_equal(voxels("y.nii"), x)
    assert nibabel.load("y.nii").header["sform_code"] == 0
