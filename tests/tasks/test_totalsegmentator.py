"""TotalSegmentator's tasks, beside its own pipeline, with random weights in its own layout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import command_line
import nibabel
import numpy as np
import pytest
from scan_files import save_dicom
from totalsegmentator.map_tasks_config import TASK_CONFIGS, TASK_ID_WEIGHTS_CONFIGS
from totalsegmentator.map_to_binary import class_map

import voxc
import voxc_runtime
from benchmarks.nnunet_folders import write_scan
from benchmarks.totalsegmentator_weights import write_weights
from voxc.frontend.tasks.totalsegmentator import facts
from voxc_runtime import VoxcError

ROOT = Path(__file__).parents[2]
SMALL = {"patch": (16, 16, 16), "features": (8, 16), "mirror": (0, 1, 2)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("totalsegmentator")
    for task, mode in (("total", "default"), ("total", "fast"), ("body", "fast")):
        write_weights(folder / "weights", task, mode, **SMALL)
    write_weights(folder / "weights", "abdominal_muscles", classes=25, **SMALL)
    scan = write_scan(folder / "scans", shape=(50, 44, 21), spacing=(1.1, 1.2, 2.6)) / "case_0000.nii.gz"
    image = nibabel.load(scan)
    # No model labels the zeros, so a crop leaves some of them out. At 3 mm, a scan needs wider voxels to fill windows.
    voxels, wide = np.pad(image.dataobj, ((0, 41), (0, 0), (0, 0))), image.affine @ np.diag([3, 3, 3, 1])
    nibabel.save(nibabel.Nifti1Image(voxels, image.affine), folder / "padded.nii.gz")
    nibabel.save(nibabel.Nifti1Image(np.asarray(image.dataobj), wide), folder / "wide.nii.gz")
    for name, scan in (("padded", (voxels, image.affine)), ("wide", (np.asarray(image.dataobj), wide))):
        save_dicom(folder / name, *scan, lambda file, z: setattr(file, "InstanceNumber", z))
    program = [sys.executable, ROOT / "tests/support/totalsegmentator_references.py", folder]
    variables = {"PYTHONPATH": str(ROOT), "TOTALSEG_HOME_DIR": str(folder / "home"), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(program, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


def agreement(ours, theirs):
    ours, theirs = (np.asarray(nibabel.as_closest_canonical(nibabel.load(path)).dataobj) for path in (ours, theirs))
    assert len(np.unique(theirs)) > 2
    return np.mean(ours == theirs)


def test_total_and_some_of_its_labels_are_its_pipelines(folder, tmp_path):
    command_line.voxc("compile", "totalsegmentator:total", "--weights", folder / "weights", "-o", tmp_path / "m.voxc")
    scan, labels, report = folder / "scans/case_0000.nii.gz", tmp_path / "y.nii.gz", tmp_path / "volumes.csv"
    voxc_runtime.segment(tmp_path / "m.voxc", scan, labels)
    assert agreement(labels, folder / "total.nii.gz") > 0.997

    voxc_runtime.segment(tmp_path / "m.voxc", scan, labels, only=["Liver", "spleen", "heart"], report=report)
    assert agreement(labels, folder / "only.nii.gz") > 0.997
    assert "heart" in report.read_text() and "aorta" not in report.read_text()

    # The other three parts' weights are not needed.
    for number in (291, 293):
        name = TASK_ID_WEIGHTS_CONFIGS[number]["foldername"]
        shutil.copytree(folder / "weights" / name, tmp_path / "two" / name)
    options = ["-o", tmp_path / "z.nii.gz", "--weights", tmp_path / "two", "--only", "liver,spleen", "--only", "heart"]
    command_line.voxc("segment", "totalsegmentator:total", "-i", scan, *options)
    assert agreement(tmp_path / "z.nii.gz", labels) == 1


def test_the_fast_form_takes_nifti_and_dicom_with_the_weights_where_it_keeps_them(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TOTALSEG_WEIGHTS_PATH", str(folder / "weights"))
    module, labels = voxc.compile("totalsegmentator:total-fast"), tmp_path / "y.nii.gz"
    for scan, reference in (("wide.nii.gz", "total-fast.nii.gz"), ("wide", "dicom.nii.gz")):
        voxc_runtime.segment(module, folder / scan, labels)
        assert agreement(labels, folder / reference) > 0.997
    image = nibabel.load(folder / "wide.nii.gz")
    in_metres = nibabel.Nifti1Image(image.dataobj, np.diag([1e-3, 1e-3, 1e-3, 1]) @ image.affine)
    in_metres.header.set_xyzt_units("meter")
    nibabel.save(in_metres, tmp_path / "metres.nii")
    voxc_runtime.segment(module, tmp_path / "metres.nii", labels)
    assert agreement(labels, folder / "total-fast.nii.gz") > 0.997
    with pytest.raises(VoxcError, match="is given as MR, and the model takes CT"):
        voxc_runtime.segment(module, folder / "wide", labels, modality="MR")
    with pytest.raises(VoxcError, match="turns every scan to RAS"):
        voxc_runtime.segment(module, folder / "wide", labels, orient="LAS")


def test_a_task_that_crops_is_its_pipelines(folder, tmp_path):
    module = voxc.compile("totalsegmentator:abdominal_muscles", weights=folder / "weights")
    for scan in ("padded.nii.gz", "padded"):
        voxc_runtime.segment(module, folder / scan, tmp_path / "y.nii.gz")
        assert agreement(tmp_path / "y.nii.gz", folder / "abdominal_muscles.nii.gz") > 0.997


def test_every_task_is_run_by_its_own_table_or_refused():
    tasks, refused = facts()["tasks"], [name for names in facts()["refused"].values() for name in names]
    assert {name.partition("-")[0] for name in tasks} ^ set(refused) == set(TASK_CONFIGS)
    for name, task in tasks.items():
        base, _, mode = name.partition("-")
        theirs = TASK_CONFIGS[base].get("sub_modes", {"default": TASK_CONFIGS[base]})[mode or "default"]
        assert not theirs.get("commercial")
        assert dict(enumerate(facts()["classes"][base].split(), 1)) == class_map[base]
        assert [int(model[-3:]) for model in task["models"]] == np.ravel(theirs["task_id"]).tolist()
        assert (task["trainer"], task.get("configuration")) == (theirs["trainer"], theirs.get("model"))
        assert np.all(np.equal(task.get("spacing"), theirs.get("resample")))
        assert task.get("crop", {}).get("labels", "").split() == theirs.get("crop", [])
        assert sum(task.get("classes", [len(class_map[base])])) == len(class_map[base])
    for model, (name, release) in facts()["weights"].items():
        assert {"foldername": name, "version": f"{release}-weights"} == TASK_ID_WEIGHTS_CONFIGS[int(model[-3:])]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("totalsegmentator:total", "download/v2.0.0-weights/Dataset295_TotalSegmentator_part5_ribs_1559subj.zip"),
        ("totalsegmentator:teeth", "6mm_1559subj.zip https://github.com/wasserth/TotalSegmentator/releases/download"),
        ("TotalSegmentator:total_mr-fast", "v2.5.0-weights/Dataset852_TotalSegMRI_total_3mm_1088subj.zip"),
        ("totalsegmentator:tissue_types", "tissue_types needs a licence"),
        ("totalsegmentator:lung_vessel", "did you mean lung_vessels?"),
        ("totalsegmentator:total --only kidney", "did you mean kidney_right or kidney_left"),
        ("totalsegmentator:total --folds 1", "folds is for one model"),
    ],
)
def test_what_is_missing_or_not_run_is_named(arguments, words, tmp_path, monkeypatch):
    monkeypatch.delenv("TOTALSEG_WEIGHTS_PATH", raising=False)
    monkeypatch.setenv("TOTALSEG_HOME_DIR", str(tmp_path))
    assert words in command_line.failure("segment", *arguments.split(), "-i", __file__, "-o", tmp_path / "y.nii")
    assert not os.listdir(tmp_path)
