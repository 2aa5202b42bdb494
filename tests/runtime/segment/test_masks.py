"""A file for each label, and each label's mean intensity."""

import csv
import functools
import gzip
import io
import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
import scan_files
from scan_files import OBLIQUE, VOXELS, refusal, save_dicom, save_nifti

from voxc_runtime import VoxcError, segment
from voxc_runtime._formats import packing
from voxc_runtime._segment.writers import file_stems

with_recipe = functools.partial(scan_files.with_recipe, mirror=(0, 1, 2))  # so that it takes DICOM as it lies


@pytest.fixture(autouse=True)
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_nifti("in/a.nii.gz", affine=OBLIQUE)


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def rows(path="v.csv"):
    return list(csv.DictReader(io.StringIO(Path(path).read_text("utf-8-sig"))))


def stamps(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).rglob("*.nii.gz")}


def test_each_mask_is_one_label_on_the_scans_grid():
    segment(with_recipe(), "in/a.nii.gz", "masks", format="masks")
    labels = segment(with_recipe(), "in/a.nii.gz").labels
    for label, name in {1: "liver", 2: "vésicule"}.items():
        np.testing.assert_array_equal(voxels(f"masks/{name}.nii.gz"), labels == label)
        np.testing.assert_allclose(nibabel.load(f"masks/{name}.nii.gz").affine, OBLIQUE, atol=1e-4)
    assert "give -o a folder" in refusal("in/a.nii.gz", output="y.nii.gz", format="masks")


def test_a_labels_name_is_no_path():
    names = ["../up", "a/b", "a:b", "", "Lung", "lung", "lung_6", "NUL", "-rf", "x" * 300, "tab\t.", "left kidney"]
    assert list(file_stems(dict(enumerate(names, 1))).values()) == [
        *("_._up", "a_b_2", "a_b_3", "label_4", "Lung_5", "lung_6_6", "lung_6_7", "_NUL", "_rf", "x" * 120),
        *("tab__", "left kidney"),
    ]


def test_a_cohort_of_masks_goes_on_and_keeps_what_is_not_its_own():
    save_dicom("in/b")
    segment(with_recipe(), "in", "out", format="masks")
    first = stamps("out")
    assert sorted(map(str, first)) == [f"out/{scan}/{name}.nii.gz" for scan in "ab" for name in ("liver", "vésicule")]
    segment(with_recipe(), "in", "out", format="masks", report="v.csv")
    assert stamps("out") == first and [row["scan"] for row in rows()] == list("aabb")

    os.remove("out/a/vésicule.nii.gz")
    save_nifti("out/b/liver.nii.gz", np.ones(VOXELS.shape, np.uint8))
    with pytest.warns(UserWarning, match="has changed since voxc wrote it"), pytest.raises(VoxcError, match="1 of 2"):
        segment(with_recipe(), "in", "out", format="masks")
    assert voxels("out/a/vésicule.nii.gz").any() and voxels("out/b/liver.nii.gz").all()
    with pytest.raises(VoxcError, match="another scan"):
        segment(with_recipe(), "in/b", "out/a", format="masks")
    with pytest.warns(UserWarning, match="kept out/a/vésicule.nii.gz from another model or other options"):
        segment(with_recipe(), "in/a.nii.gz", "out/a", format="masks", only="liver")


def test_the_report_has_the_mean_of_each_channel_also_after_a_skip():
    channels = np.stack([VOXELS, VOXELS[::-1] / 7], axis=-1).astype(np.float32)
    channels[0, 0] = np.nan
    save_nifti("in/a.nii.gz", channels)
    module = with_recipe(2, reader="SimpleITKIO")
    for report in ("v.csv", "again.csv"):
        segment(module, "in", "out", report=report)
    segment(module, "in", "later")
    segment(module, "in", "later", report="later.csv")
    assert rows() == rows("again.csv") == rows("later.csv") and len(rows()) == 2
    for row in rows():
        means = np.nanmean(channels[voxels("out/a.nii.gz") == int(row["label"])], axis=0, dtype=float)
        np.testing.assert_allclose([float(row[f"mean_intensity_{channel}"]) for channel in "01"], means, 1e-6)


def test_a_result_that_another_gzip_packed_is_still_this_runs():
    segment(with_recipe(), "in/a.nii.gz", "a.nii")
    os.mkdir("out")
    Path("out/a.nii.gz").write_bytes(gzip.compress(Path("a.nii").read_bytes()))
    segment(with_recipe(), "in", "out")
    np.testing.assert_array_equal(voxels("out/a.nii.gz"), voxels("a.nii"))


def test_threads_pack_the_same_bytes(monkeypatch):
    monkeypatch.setattr(packing, "_LEAST_BYTES_FOR_THREADS", 0)
    content = np.random.default_rng(0).integers(0, 9, 3_500_000, np.uint8).tobytes()
    files = [io.BytesIO() for _ in range(3)]
    for threads, file in enumerate(files, 1):
        with packing.packing(file, len(content), threads) as stream:
            stream.write(content)
    assert len({file.getvalue() for file in files}) == 1 and gzip.decompress(files[0].getvalue()) == content
    segment(with_recipe(), "in/a.nii.gz", "y.nii.gz", scores=True)
    expected = segment(with_recipe(), "in/a.nii.gz", scores=True).scores
    np.testing.assert_array_equal(voxels("y.nii.gz"), np.moveaxis(expected, 0, -1))
