"""Headers as scanners and converters write them give the clean file's result, or a message with the cause."""

import gzip
import os
import struct
from math import inf, nan
from pathlib import Path

import nibabel
import numpy as np
import pytest
from c_kernels import copy_module
from command_line import failure, voxc
from test_segment import labels, nifti, voxels
from window_modules import noise, scorer

V = np.round(20 * noise(0, (11, 17, 9))).astype(np.int16)
# A half turn, so that the quaternion's first part is 0, and left-handed, so that qfac is -1.
AFFINE = np.array([[0, 0.75, 0, 90], [1.5, 0, 0, -120], [0, 0, 3, 7], [0, 0, 0, 1]])
QFORM = {"sform_code": 0, "qform_code": 1}
TWO = {"kind": nibabel.Nifti2Image}
EXTENSION = b"\1\0\0\0" + struct.pack("<2i", 32, 4).ljust(32, b"x")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scorer().save("one.voxc")


def scan(array=V, extension=None, **fields):
    content = nifti(array, AFFINE, **fields)
    return content if extension is None else content[:348] + extension + content[352:]


READABLE = {
    "offset 0": scan(vox_offset=0),
    "offset 348": scan(vox_offset=348),
    "offset below 0": scan(vox_offset=-1),
    "offset NaN": scan(vox_offset=nan),
    "offset 0 in version 2": scan(vox_offset=0, **TWO),
    "offset 352 in version 2": scan(vox_offset=352, **TWO),
    "offset 0, big-endian": scan(vox_offset=0, endianness=">"),
    "odd offset": scan(vox_offset=355.5, extension=bytes(7)),
    "big-endian version 2": scan(endianness=">", **TWO),
    "a pair's magic": scan(magic=b"ni1", vox_offset=0),
    "no line ends": scan(eol_check=0, **TWO),
    "an extension": scan(vox_offset=384, extension=EXTENSION),
    "an extension past the offset": scan(vox_offset=368, extension=EXTENSION[:20]),
    "an extension of no size": scan(vox_offset=384, extension=b"\1" + bytes(35)),
    "a flag with no extension": scan(extension=b"\1\0\0\0"),
    "bytes after the voxels": scan() + bytes(512),
    "rounded quaternion": scan(**QFORM, quatern_b=0.707107, quatern_c=0.707107),
    "coarse quaternion": scan(**QFORM, quatern_b=0.71, quatern_c=0.71),
    "float32 quaternion in version 2": scan(**QFORM, **TWO, quatern_b=0.70710677, quatern_c=0.70710677),
    "bad quaternion beside an sform": scan(qform_code=1, quatern_b=1, quatern_d=nan),
    "qfac of another size": scan(**QFORM, pixdim=[-1.5, 1.5, 0.75, 3, 0, 0, 0, 0]),
    "qfac 0": scan(pixdim=[0, 1.5, 0.75, 3, 0, 0, 0, 0]),
    "negative pixdim": scan(**QFORM, pixdim=[-1, -1.5, 0.75, 3, nan, 0, 0, 0]),
    "no pixdim": scan(pixdim=[0, 0, nan, 0, 0, 0, 0, 0]),
    "empty sform beside a qform": scan(qform_code=1, srow_x=0, srow_y=0, srow_z=0),
    "NaN sform beside a qform": scan(qform_code=1, srow_x=nan),
    "unlisted code": scan(sform_code=9),
    "negative code": scan(qform_code=1, sform_code=-1, srow_x=1),
    "unlisted units": scan(xyzt_units=255),
    "slope 0": scan(scl_slope=0, scl_inter=5),
    "slope NaN": scan(scl_slope=nan, scl_inter=nan),
    "slope infinite": scan(scl_slope=inf, scl_inter=1),
    "intercept NaN": scan(2 * V, scl_slope=0.5, scl_inter=nan),
    "scaled floats": scan(-V.astype(np.float32) / 4 + 1, scl_slope=-4, scl_inter=4),
    "unused dims": scan(dim=[3, *V.shape, 0, 77, -1, 0]),
    "seven dims": scan(dim=[7, *V.shape, 1, 1, 1, 1]),
    "a fourth dim of 0": scan(dim=[4, *V.shape, 0, 0, 0, 0]),
    "bitpix 0": scan(bitpix=0),
    "wrong bitpix": scan(bitpix=32),
}


def assert_clean_result(name):
    assert not voxc("segment", "one.voxc", "-i", name, "-o", "y.nii", "--orient", "RAS").err
    np.testing.assert_array_equal(voxels("y.nii"), labels(V, orient="RAS", affine=AFFINE))
    np.testing.assert_allclose(nibabel.load("y.nii").affine, AFFINE, atol=1e-6)
    assert nibabel.load("y.nii").header.get_zooms() == (1.5, 0.75, 3)


@pytest.mark.parametrize("kind", READABLE)
def test_a_header_gives_the_clean_result(kind):
    Path("x.nii").write_bytes(READABLE[kind])
    assert_clean_result("x.nii")


REFUSED = {
    "vox_offset = 0.0 does not skip it": scan(vox_offset=0, extension=EXTENSION),
    "vox_offset = 352.0 does not skip it": scan(extension=EXTENSION),
    "bitpix = 32, but its datatype is int16": scan(V.astype(np.int32))[:70] + b"\4\0" + scan(V.astype(np.int32))[72:],
    "an axis with no length": scan(dim=[3, 11, 17, 0, 1, 1, 1, 1]),
    "no shape in either byte order": scan(dim=[0, *V.shape, 1, 1, 1, 1]),
    "fewer voxels": scan(vox_offset=inf),
    "datatype = 1,": scan()[:70] + b"\1\0" + scan()[72:],
    "datatype = 99,": scan()[:70] + b"\x63\0" + scan()[72:],
    "binary mode": scan(**TWO).replace(b"\r\n", b"\n"),
    "ANALYZE": scan(magic=b""),
    "quaternion": scan(**QFORM, quatern_b=1, quatern_c=1),
    "does not give each axis a direction": scan(srow_x=0),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_ambiguous_header_is_named(cause):
    Path("x.nii").write_bytes(REFUSED[cause])
    assert cause in failure("segment", "one.voxc", "-i", "x.nii", "-o", "y.nii", "--orient", "RAS")


@pytest.mark.parametrize(("header", "image"), [("x.hdr", "x.img"), ("X.HDR", "X.IMG"), ("x.hdr", "x.img.gz")])
def test_a_pair_by_either_name(header, image):
    Path(header).write_bytes(scan(magic=b"ni1", vox_offset=2)[:348])
    assert image[:5] in failure("segment", "one.voxc", "-i", header, "-o", "y.nii")
    content = b"\x1f\x8b" + V.tobytes("F")  # it starts as gzip does
    Path(image).write_bytes(gzip.compress(content) if image.endswith(".gz") else content)
    assert_clean_result(header)
    assert_clean_result(image)


def test_colours_are_channels_and_are_never_scaled():
    colours = np.random.default_rng(0).integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
    Path("x.nii").write_bytes(scan(colours.view([(name, "u1") for name in "RGB"])[..., 0], scl_slope=2, scl_inter=1))
    copy_module((1, 3, 4, 5, 6)).save("copy.voxc")
    voxc("run", "copy.voxc", "-i", "x.nii", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy")[0], np.moveaxis(colours, -1, 0))


def test_channels_are_compared_in_millimetres():
    scorer(channels=2).save("two.voxc")
    command = ["segment", "two.voxc", "-i", "mm.nii", "-i", "other.nii", "-o", "y.nii"]
    Path("mm.nii").write_bytes(scan(xyzt_units=10))
    for same in (nifti(V, AFFINE * [[1e-3], [1e-3], [1e-3], [1]], xyzt_units=1), scan(xyzt_units=0)):
        Path("other.nii").write_bytes(same)
        voxc(*command)
    Path("other.nii").write_bytes(scan(xyzt_units=3))
    assert "xyzt_units differ" in failure(*command)


def test_two_orientations_are_pointed_out():
    Path("x.nii").write_bytes(scan(qform_code=1, pixdim=[1, 1.5, 0.75, 3, 1, 1, 1, 1]))
    assert "takes the sform" in voxc("segment", "one.voxc", "-i", "x.nii", "-o", "y.nii", "--orient", "RAS").err
    np.testing.assert_array_equal(voxels("y.nii"), labels(V, orient="RAS", affine=AFFINE))


def test_a_folder_names_what_it_leaves_out():
    os.makedirs("scans/patient 7")
    others = ["b.mnc", "c.seg.nrrd", "IM0001", "d.nii.bz2", "lone.img", ".hidden.nii", "a.hdr", "a.img"]
    for name in (*others, "a.json", "._a.nii.gz", ".DS_Store"):
        Path("scans", name).write_text("no scan")
    Path("scans/a.nii.gz").write_bytes(scan())
    nibabel.save(nibabel.Nifti1Pair(V, AFFINE), "scans/pair.img")
    for _ in range(2):  # the second time, the results are among the subfolders
        (warning,) = voxc("segment", "one.voxc", "-i", "scans", "-o", "scans/out").err.splitlines()
        named = warning.removeprefix("warning: left out ").partition(":")[0].split(", ")
        assert sorted(named) == sorted(f"scans/{name}" for name in (*others, "patient 7/"))
    assert sorted(path.name for path in Path("scans/out").glob("[!.]*")) == ["a.nii.gz", "pair.nii.gz"]
    np.testing.assert_array_equal(voxels("scans/out/pair.nii.gz"), labels(V))
    Path("scans/patient 7/1.mnc").touch()
    assert "only scans/patient 7/1.mnc" in failure("segment", "one.voxc", "-i", "scans/patient 7", "-o", "out")
