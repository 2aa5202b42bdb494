"""NRRD files are read as the format defines them."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
import SimpleITK
from scan_files import (
    OBLIQUE,
    STRAIGHT,
    VOXELS,
    assert_reads_as_the_scan,
    read,
    read_back,
    refusal,
    save_nifti,
    save_nrrd,
    with_recipe,
)

from voxc_runtime import segment
from voxc_runtime._formats.volumes import files_of


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


NO_SPACE = dict.fromkeys(("space", "space_directions", "space_origin"))
NRRD_FILES = {
    "tête 1.NRRD": {},
    "ras.nrrd": {"space": "right-anterior-superior"},
    "raw.nrrd": {"encoding": "raw", "endian": "big"},
    "windows.nrrd": {"newline": "\r\n"},
    "old Mac.nhdr": {"newline": "\r", "encoding": "raw", "data_file": "old Mac.raw"},
    "detached.nhdr": {"encoding": "raw", "data_file": "detached.raw"},
    "bzip2.nrrd": {"encoding": "bzip2"},
    "hex.nrrd": {"encoding": "hex"},
    "text.nrrd": {"encoding": "ASCII", "endian": None},
    "capitals.nrrd": {"encoding": "GZIP", "type": "Short", "space": "left posterior superior"},
    "tête.nhdr": {"data_file": "tête.raw"},
    "millimetres.nrrd": {"space_units": '"mm" "mm" "mm"'},
}


@pytest.mark.parametrize("name", NRRD_FILES)
def test_nrrd_as_people_save_it(name):
    save_nrrd(name, affine=OBLIQUE, **NRRD_FILES[name])
    assert_reads_as_the_scan(name)


@pytest.mark.parametrize(
    ("units", "sizes"),
    [
        ("microns microns microns", [1e-3] * 3),
        ("µm μm Micrometres", [1e-3] * 3),
        ("millimeters mm MM", [1] * 3),
        ("cm nm meter", [10, 1e-6, 1e3]),
    ],
)
def test_other_units_become_millimetres(units, sizes):
    quoted = " ".join(f'"{unit}"' for unit in units.split())
    save_nrrd("x.nrrd", affine=OBLIQUE / np.array([[*sizes, 1]]).T, space_units=quoted)
    assert_reads_as_the_scan("x.nrrd")
    save_nrrd("x.nrrd", **NO_SPACE, spacings=" ".join(map(str, np.divide((1, 0.75, 3), sizes))), units=quoted)
    assert read("x.nrrd")[1].spacing.tolist() == [1, 0.75, 3]


def test_an_unknown_unit_is_no_spacing():
    save_nrrd("x.nrrd", space_units='"pixel" "pixel" "pixel"')
    assert "has the space units pixel" in refusal("x.nrrd") and "--spacing" in refusal("x.nrrd")


def test_a_nrrd_with_no_patient_is_not_turned():
    save_nrrd("x.nrrd", **NO_SPACE, spacings="1 0.75 3"), save_nifti("x.nii")
    assert "does not say how it lies" in refusal("x.nrrd", with_recipe(orientation="RAS"))
    segment(with_recipe(), "x.nrrd", "a.nii"), segment(with_recipe(), "x.nii", "b.nii")
    np.testing.assert_array_equal(read_back("a.nii")[0], read_back("b.nii")[0])


@pytest.mark.parametrize(
    "fields",
    [
        {"space": None, "space_dimension": 3},
        {"space": "scanner-xyz"},
        {"space": "3D-right-handed"},
        {**NO_SPACE, "spacings": "1 -0.75 3"},
        {**NO_SPACE, "spacings": "1 0.75 3", "axis_mins": "10 20 30", "centers": "node cell ???"},
    ],
)
def test_a_result_lies_on_a_scan_in_no_patient_as_itk_sees_them(fields):
    save_nrrd("x.nrrd", affine=OBLIQUE, **fields)
    Path("x.nrrd").write_bytes(
        Path("x.nrrd")
        .read_bytes()
        .replace(b"space dimension: 3\n", b"")
        .replace(b"sizes:", b"space dimension: 3\n" * ("space_dimension" in fields) + b"sizes:")
    )  # ITK needs it early
    assert "does not say how it lies" in refusal("x.nrrd", orient="RAS")
    for output in ("y.nii.gz", "y.nrrd", "y.mha"):
        segment(with_recipe(), "x.nrrd", output)
        corners = [SimpleITK.ReadImage(name).TransformIndexToPhysicalPoint((10, 16, 8)) for name in ("x.nrrd", output)]
        np.testing.assert_allclose(*corners, atol=1e-3)


def test_the_ends_of_the_axes_give_a_spacing():
    save_nrrd("x.nrrd", **NO_SPACE, axis_mins="0 0 0", axis_maxs="11 12 27", centers="cell node cell")
    assert read("x.nrrd")[1].spacing.tolist() == [1, 0.75, 3]


BOTH = np.stack([VOXELS, VOXELS[::-1]])
STEPS = ["(-1, 0, 0{})", "(0,-0.75,0{})", "(0,0,3{})"]


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("space", ["RAS", "RAST", "right-anterior-superior-time"])
def test_channels_or_times_along_any_axis(place, space):
    time = ",0" * (space != "RAS")
    steps = [step.format(time) for step in STEPS]
    steps.insert(place, "(0,0,0,2.5)" if time else "none")
    fields = {"space_directions": " ".join(steps), "space_origin": f"(91.5,-120.25,-707{time})", "kinds": None}
    units = '"mm" "mm" "mm"' + ' "s"' * bool(time)
    save_nrrd("x.nrrd", np.moveaxis(BOTH, 0, place), space=space, space_units=units, **fields)
    assert_reads_as_the_scan("x.nrrd", BOTH, STRAIGHT)


@pytest.mark.parametrize(
    ("place", "kinds", "spacings"),
    [
        (0, None, "nan 1 0.75 3"),
        (3, None, "1 0.75 3 1"),
        (0, "time space space space", "2 1 0.75 3"),
        (2, "domain domain 2-vector domain", "1 0.75 nan 3"),
    ],
)
def test_channels_in_a_file_with_no_space(place, kinds, spacings):
    save_nrrd("x.nrrd", np.moveaxis(BOTH, 0, place), **NO_SPACE, kinds=kinds, spacings=spacings)
    voxels, grid = read("x.nrrd")
    np.testing.assert_array_equal(voxels, BOTH)
    assert grid.spacing.tolist() == [1, 0.75, 3]


def test_voxels_in_many_files_after_lines_and_bytes_to_skip():
    names = [f"s{index:02}.gz" for index in range(9)]
    for index, name in enumerate(names):
        Path(name).write_bytes(b"title\n" + gzip.compress(b"abc") + gzip.compress(VOXELS[..., index].tobytes("F")))
    for files in ("s%02d.gz 0 8 1", "LIST\n" + "\n".join(names)):
        save_nrrd("x.nhdr", affine=OBLIQUE, lineskip=1, byte_skip=3, data_file=files)
        assert_reads_as_the_scan("x.nhdr")
        assert files_of(Path("x.nhdr")) == list(map(Path, ["x.nhdr", *names]))
    os.remove(names[4])
    assert "cannot read s04.gz" in refusal("x.nhdr")


def test_what_follows_the_voxels_and_what_users_noted_are_passed_over():
    save_nrrd("x.nrrd", affine=OBLIQUE)
    notes = "# sizes: 1\nspace:=outer\nnote:=é\nnote:=again\nsizes:".encode("latin-1")
    Path("x.nrrd").write_bytes(Path("x.nrrd").read_bytes().replace(b"sizes:", notes) + b"\n")
    assert_reads_as_the_scan("x.nrrd")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sizes": "11 17"}, "3 axes, and 2 sizes"),
        ({"sizes": "11 17 99999999999"}, "fewer voxels"),
        ({"type": None}, "no type"),
        ({"type": "half"}, "half"),
        ({"encoding": "zrl"}, "which voxc cannot read"),
        ({"space_directions": "(1,0,0) (0,0,0) (0,0,1)"}, "does not give each axis a direction"),
    ],
)
def test_a_bad_header_is_explained(fields, message):
    save_nrrd("x.nrrd", **fields)
    assert message in refusal("x.nrrd")
