"""Under a name that voxc chose, it skips what is current, redoes what is stale, and replaces nothing else."""

import csv
import functools
import itertools
import os
import random
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import pytest
from command_line import failure, voxc
from scan_files import STRAIGHT, VOXELS, read_back, save_dicom, save_mha, save_nifti, save_nrrd
from window_modules import scorer

from voxc_runtime import VoxcError, segment, sliding_window
from voxc_runtime._segment.ledger import LEDGER
from voxc_runtime._segment.segmenter import Segmenter

# Each scan's way of saving, and its result.
SCANS = {
    "a.nii.gz": (save_nifti, "a.nii.gz"),
    "b.nrrd": (save_nrrd, "b.nrrd"),
    "c.mhd": (save_mha, "c.mha"),
    "d": (save_dicom, "d.nii.gz"),
    "e.nii": (save_nifti, "e.nii"),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for model in range(2):
        scorer(seed=model).save(f"{model}.voxc")


def voxels(version):
    return np.roll(VOXELS, version, 1)


def save(name="a.nii.gz", version=0, folder="scans"):
    SCANS[name][0](f"{folder}/{name}", voxels(version))


@functools.cache
def labels(model=0, version=0, overlap=None):
    return sliding_window(scorer(seed=model), voxels(version), overlap=overlap, scores=False)[0]


def assert_holds(path, **made):
    np.testing.assert_array_equal(read_back(path)[0], labels(**made))


def run(*options, model=0, scans="scans", out="out", status=0):
    return voxc("segment", f"{model}.voxc", "-i", scans, "-o", out, *options, status=status)


def snapshot(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def reported():
    with open("v.csv", encoding="utf-8-sig") as file:
        return {(row["scan"], int(row["label"])): int(row["voxels"]) for row in csv.DictReader(file)}


def assert_kept(message, *options, **arguments):
    before = snapshot()
    assert message in run(*options, **arguments, status=1).err
    assert snapshot() == before


@pytest.mark.parametrize("name", SCANS)
def test_a_result_follows_its_model_its_options_and_its_scan(name):
    result = f"out/{SCANS[name][1]}"
    save(name), run("--scores")
    assert "Skipped" not in run("--report", "v.csv").out
    assert_holds(result)
    assert "Skipped" in run("--threads", 3).out
    run(model=1), assert_holds(result, model=1)
    run("--overlap", 0.6, model=1), assert_holds(result, model=1, overlap=0.6)
    dates = {path: path.stat().st_mtime_ns for path in snapshot("scans")}
    save(name, 1)
    for path, date in dates.items():  # as by a copy that keeps dates
        os.utime(path, ns=(date, date))
    run("--overlap", 0.6, model=1), assert_holds(result, model=1, version=1, overlap=0.6)


def test_a_skipped_scan_is_measured_once_and_then_not_read(monkeypatch):
    save(), run()
    assert "Skipped" in run("--report", "v.csv").out
    first = Path("v.csv").read_bytes()
    assert reported() == {("a.nii.gz", label): (labels() == label).sum() for label in (1, 2)}
    os.remove("v.csv")
    monkeypatch.setattr("voxc_runtime._segment.intake.Intake.read", None)
    run("--report", "v.csv")
    assert Path("v.csv").read_bytes() == first


@pytest.mark.parametrize("name", SCANS)
@pytest.mark.parametrize("model", [0, 1])
def test_a_result_that_was_cut_short_is_redone(name, model):
    result = Path("out", SCANS[name][1])
    save(name)
    for share in (0, 0.01, 0.3, 0.9):
        run()
        os.truncate(result, int(share * result.stat().st_size))
        run(model=model), assert_holds(result, model=model)


@pytest.mark.parametrize("model", [0, 1])
def test_a_result_that_was_edited_is_kept_and_not_reported(model):
    save(), save("e.nii"), run()
    image = nibabel.load("out/a.nii.gz")
    edited = np.asarray(image.dataobj).copy()
    edited[..., -2:] = 0  # shorter, and the same for most of its bytes
    nibabel.save(nibabel.Nifti1Image(edited, None, image.header), "out/a.nii.gz")
    assert "out/a.nii.gz has changed since voxc wrote it" in run("--report", "v.csv", model=model, status=1).err
    np.testing.assert_array_equal(read_back("out/a.nii.gz")[0], edited)
    assert {scan for scan, _ in reported()} == {"e.nii"}
    assert_holds("out/e.nii", model=model)
    Path("out/a.nii.gz").write_text("ask the radiologist")
    assert_kept("has changed", model=model)


@pytest.mark.parametrize("scans", ["scans", "scans/a.nii.gz"])
def test_a_raw_scan_and_labels_drawn_by_hand_are_kept(scans, monkeypatch):
    save(), save_nifti("out/a.nii.gz", labels(version=5))
    assert_kept("is not what this run would write", scans=scans)
    save(version=2, folder="out")
    monkeypatch.setattr(Segmenter, "predict", None)  # it is refused before any work
    assert_kept("is not what this run would write", scans=scans)


def test_results_with_no_ledger_are_taken_only_if_they_are_right():
    """As those of an earlier release are, or those that were copied without hidden files."""
    for name in SCANS:
        save(name)
    run("--preview", "png")
    shutil.rmtree(f"out/{LEDGER}"), shutil.rmtree(f"png/{LEDGER}")
    assert_kept("5 of 5 scans failed", "--report", "v.csv", model=1)
    run("--preview", "png")
    assert run().out.count("Skipped") == 5
    run("--preview", "png", model=1), assert_holds("out/b.nrrd", model=1)


@pytest.mark.parametrize("single", ["", "/a.nii.gz"])
def test_another_patients_result_is_kept(single):
    save(folder="site1"), save(version=1, folder="site2")
    run(scans=f"site1{single}", out="out/")
    for model in range(2):
        assert_kept("another scan of that name", scans=f"site2{single}", model=model)


def test_two_patients_on_one_disc_drive_do_not_share_a_result():
    def insert(patient, version):
        save_dicom("disc/DICOM", voxels(version), edit=lambda file, _: setattr(file, "PatientID", patient))

    insert("first", 0), run(scans="disc/DICOM", out="out/")
    insert("first", 1), run(scans="disc/DICOM"), assert_holds("out/DICOM.nii.gz", version=1)
    insert("second", 2), assert_kept("another scan of that name", scans="disc/DICOM")
    assert not any(word in text for text in snapshot("out").values() for word in (b"first", b"disc", b"DICOM"))


@pytest.mark.parametrize("moved", ["study", "study/scans", "study/out"])
@pytest.mark.parametrize("move", [shutil.move, functools.partial(shutil.copytree, copy_function=shutil.copy)])
def test_folders_may_be_moved_or_copied(moved, move):
    save(folder="study/scans"), run(scans="study/scans", out="study/out")
    move(moved, "there")
    places = {part: f"study/{part}".replace(moved, "there") for part in ("scans", "out")}
    if moved == "study/scans":  # until a run has seen it there, a changed scan could be anyone's
        assert "Skipped" in run(**places).out
    save(version=1, folder=places["scans"])
    run(**places), assert_holds(f"{places['out']}/a.nii.gz", version=1)


def test_a_preview_follows_its_result_and_replaces_no_other_picture():
    save(), save("e.nii", 1), run("--preview", "png")
    first = snapshot("png")[Path("png/a.nii.gz.png")]
    run(model=1)
    shutil.copy("png/a.nii.gz.png", "png/e.nii.png")
    said = run("--preview", "png", "--report", "v.csv", model=1, status=1).err
    assert "png/e.nii.png has changed" in said and Path("png/e.nii.png").read_bytes() == first
    assert {scan for scan, _ in reported()} == {"a.nii.gz", "e.nii"}
    run("--preview", "alone.png", model=1, scans="scans/a.nii.gz", out="alone.nii")
    assert first != Path("png/a.nii.gz.png").read_bytes() == Path("alone.png").read_bytes()


def test_results_that_this_run_cannot_redo_are_named():
    save(), save("b.nrrd"), save("e.nii"), run()
    os.remove("scans/b.nrrd"), Path("scans/e.nii").write_text("no scan")
    said = run(model=1, status=1).err
    assert "kept out/b.nrrd from another model" in said and "out/e.nii is from an earlier run" in said
    assert_holds("out/e.nii")


def test_labels_beside_their_series_are_not_taken_for_its_conversion():
    save("d"), run(scans="scans/d", out="scans"), run(scans="scans/d", out="scans/d")
    assert "Skipped" in run(scans="scans/d", out="scans/d").out
    run(), assert_holds("out/d.nii.gz")


def test_a_scan_that_changes_while_it_is_read_gets_no_result(monkeypatch):
    from voxc_runtime._segment.intake import Intake

    save("b.nrrd")
    read = Intake.read
    monkeypatch.setattr(Intake, "read", lambda *given: save_nrrd("scans/b.nrrd", VOXELS[1:]) or read(*given))
    assert "changed while it was read" in failure("segment", "0.voxc", "-i", "scans/b.nrrd", "-o", "out/")


def test_of_two_patients_at_once_one_gets_the_name():
    def succeeds(version, out):
        try:
            segment(scorer(), f"site{version}/a.nii.gz", out)
        except VoxcError:
            return False
        return True

    save(folder="site0"), save(version=1, folder="site1")
    with ThreadPoolExecutor(2) as runs:
        for out in (f"out{number}/" for number in range(20)):
            (winner,) = itertools.compress(range(2), runs.map(succeeds, range(2), [out] * 2))
            assert_holds(f"{out}a.nii.gz", version=winner)


def test_a_run_that_another_overtakes_says_so(monkeypatch):
    save(), save("e.nii")
    write = Segmenter.write

    def write_after_the_other(self, work, stage):
        if work.scan.output.name == "e.nii":
            segment("1.voxc", "scans/a.nii.gz", "out")
        return write(self, work, stage)

    monkeypatch.setattr(Segmenter, "write", write_after_the_other)
    assert "another run has replaced out/a.nii.gz" in run("--report", "v.csv", status=1).err
    assert {scan for scan, _ in reported()} == {"e.nii"}


def is_killed(step, *arguments, **options):
    """Runs in a child, which ends with no cleaning up just before its `step`th change to a file."""
    if child := os.fork():
        return {0: False, 9: True}[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]
    steps, status, fsync = itertools.count(), 1, os.fsync

    def count(event, _=None):
        if event in ("os.rename", "os.link", "os.remove", "os.mkdir", "fcntl.flock", "fsync") and next(steps) == step:
            os._exit(9)

    try:
        sys.addaudithook(count)
        os.fsync = lambda descriptor: count("fsync") or fsync(descriptor)
        with warnings.catch_warnings(action="ignore"):
            segment(*arguments, **options)
        status = 0
    except VoxcError:
        status = 0
    finally:
        os._exit(status)


def test_a_kill_at_each_step_leaves_a_result_that_any_model_redoes():
    save()
    for step in itertools.count():
        run(model=0)
        if not is_killed(step, scorer(seed=1), "scans", "out"):
            break
        segment(scorer(seed=2), "scans", "out"), assert_holds("out/a.nii.gz", model=2)
    assert step >= 6


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(4))
def test_any_history_of_a_folder_ends_with_the_right_results_and_loses_nothing(seed):
    draw, versions, theirs = random.Random(seed), dict.fromkeys(SCANS, 0), {}
    for name in SCANS:
        save(name)
    save(version=9, folder="elsewhere"), save_nifti("out/raw.nii.gz"), Path("out/notes.txt").write_text("mine")
    os.mkdir("png"), Path("png/photo.png").write_text("mine")
    model, overlap, others = 0, None, snapshot("out") | snapshot("png")

    def assert_a_run_is_right():
        scans, arguments = snapshot("scans"), {"overlap": overlap, "report": "v.csv", "preview": "png"}
        if theirs:
            with pytest.raises(VoxcError, match=f"^{len(theirs)} of 5 scans failed"):
                segment(scorer(seed=model), "scans", "out", **arguments)
        else:
            segment(scorer(seed=model), "scans", "out", **arguments)
        right = {SCANS[name][1]: name for name in SCANS if Path("out", SCANS[name][1]) not in theirs}
        counts = {}
        for result, name in right.items():
            assert_holds(f"out/{result}", model=model, version=versions[name], overlap=overlap)
            counts |= {(result, label): (labels(model, versions[name], overlap) == label).sum() for label in (1, 2)}
        assert reported() == counts
        assert snapshot("scans") == scans and (others | theirs).items() <= snapshot().items()
        return right

    odds = {"run": 2, "kill": 5, "model": 2, "scan": 3, "options": 1, "scores": 1, "cut": 2, "delete": 1, "edit": 0.5}
    for action in draw.choices(list(odds), list(odds.values()), k=25):
        name = draw.choice(list(SCANS))
        result = Path("out", SCANS[name][1])
        if action == "run":
            assert_a_run_is_right()
        elif action in ("kill", "scores"):
            options = {"scores": True} if action == "scores" else {"report": "v.csv", "preview": "png"}
            is_killed(draw.randrange(50), scorer(seed=model), "scans", "out", overlap=overlap, **options)
        elif action == "model":
            model = draw.randrange(3)
        elif action == "options":
            overlap = draw.choice([None, 0.5, 0.7])
        elif action == "scan":
            versions[name] = draw.randrange(4)
            save(name, versions[name])
        elif action == "delete":
            result.unlink(missing_ok=True), theirs.pop(result, None)
        elif action == "cut" and result.exists() and result not in theirs:
            os.truncate(result, int(draw.uniform(0, 0.9) * result.stat().st_size))
        elif action == "edit" and ".nii" in result.name:
            nibabel.save(nibabel.Nifti1Image(labels(version=7), STRAIGHT), result)
            theirs[result] = result.read_bytes()

    for result, name in assert_a_run_is_right().items():
        segment(scorer(seed=model), f"scans/{name}", "alone.nii", overlap=overlap, preview="alone.png")
        assert Path(f"png/{result}.png").read_bytes() == Path("alone.png").read_bytes()
    before = snapshot("out")
    with pytest.raises(VoxcError, match="so it is kept"):
        segment(scorer(seed=model), "elsewhere/a.nii.gz", "out")
    assert snapshot("out") == before
    shown = {name for name in os.listdir("out") if not name.startswith(".")}
    assert shown == {"raw.nii.gz", "notes.txt", *(result for _, result in SCANS.values())}
