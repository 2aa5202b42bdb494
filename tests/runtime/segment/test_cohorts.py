"""A folder of scans, on this machine and on a Dask cluster."""

import concurrent.futures
import contextlib
import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import dask
import distributed
import numpy as np
import pytest
from command_line import voxc
from PIL import Image
from scan_files import VOXELS, read_back, save_dicom, save_enhanced, save_mha, save_nifti, save_nrrd, with_recipe

from voxc_runtime import VoxcError, segment
from voxc_runtime._segment.ledger import LEDGER
from voxc_runtime._segment.segmenter import Segmenter
from voxc_runtime._segment.sources import single_scan


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with_recipe(orientation="LPS").save("m.voxc")


def scan(number):
    return np.roll(VOXELS, number, 1)


def assert_labels(name, number):
    save_nifti("alone.nii", scan(number))
    segment("m.voxc", "alone.nii", "expected.nii")
    np.testing.assert_array_equal(read_back(name)[0], read_back("expected.nii")[0])


def cohort(count):
    for number in range(count):
        save_nifti(f"scans/{number}.nii", scan(number))


def shown(folder):
    return sorted(set(os.listdir(folder)) - {LEDGER})


def versions():
    return {path: path.stat().st_ino for folder in ("out", "png") for path in Path(folder).glob("[!.]*")}


def test_a_folder_of_every_format_and_a_second_run():
    save_nifti("scans/a_0000.nii.gz", scan(0)), save_nrrd("scans/b.nrrd", scan(1)), save_mha("scans/c.mhd", scan(2))
    save_dicom("scans/d", scan(3))
    save_dicom("scans/e", scan(4))[4].rename("lost")
    command = ["segment", "m.voxc", "-i", "scans", "-o", "out", "--report", "v.csv", "--preview", "png"]
    missing, failed = voxc(*command, status=1).err.splitlines()
    assert "missing from scans/e" in missing and "1 of 5 scans failed (e)" in failed
    first, kept = Path("v.csv").read_text().splitlines(), versions()
    picture = Path("png/b.nrrd.png").read_bytes()

    os.rename("lost", "scans/e/found"), os.rename("png/b.nrrd.png", "old.png"), kept.pop(Path("png/b.nrrd.png"))
    assert voxc(*command).out.count("Skipped") == 4
    assert kept.items() <= versions().items()
    assert Path("png/b.nrrd.png").read_bytes() == picture
    second = Path("v.csv").read_text().splitlines()
    assert (second[:9], len(second)) == (first, 11)
    names = ["a.nii.gz", "b.nrrd", "c.mha", "d.nii.gz", "e.nii.gz"]
    assert (shown("out"), shown("png")) == (names, [f"{name}.png" for name in names])
    for number, name in enumerate(names):
        assert_labels(f"out/{name}", number)


def test_a_series_gives_way_to_what_it_was_converted_to():
    save_dicom("scans"), save_dicom("scans/a"), save_nifti("scans/a.nii.gz", scan(1))
    assert "left out scans/IM0" in voxc("segment", "m.voxc", "-i", "scans", "-o", "out").err
    assert shown("out") == ["a.nii.gz"]
    assert_labels("out/a.nii.gz", 1)
    voxc("segment", "m.voxc", "-i", "scans", "-o", "series.nii")
    assert_labels("series.nii", 0)


def test_too_many_channels_for_an_nnunet_are_not_taken_for_scans():
    save_nifti("scans/a_0000.nii"), save_nifti("scans/a_0001.nii")
    assert (
        "has 2 channel(s), and the module takes 1"
        in voxc("segment", "m.voxc", "-i", "scans", "-o", "out", status=1).err
    )


def test_a_series_inside_a_series_folder_is_labelled_or_else_named():
    save_dicom("study", scan(0)), save_dicom("study/second", scan(1)), save_dicom("study/second/old/third", scan(2))
    assert "left out study/second/old/third/" in voxc("segment", "m.voxc", "-i", "study", "-o", "out/").err
    assert shown("out") == ["second.nii.gz", "study.nii.gz"]
    assert_labels("out/study.nii.gz", 0), assert_labels("out/second.nii.gz", 1)
    assert "left out study/second/, " in voxc("segment", "m.voxc", "-i", "study", "-o", "first.nii").err
    assert_labels("first.nii", 0)


@pytest.mark.parametrize(("scans", "output"), [("scans/a", "y.nii"), ("scans/a", "out/"), ("scans", "out")])
def test_a_series_that_goes_on_in_a_subfolder_is_refused(scans, output):
    for path in save_dicom("scans/a")[6:]:
        os.renames(path, f"scans/a/more/{path.name}")
    assert "slices of the same series" in voxc("segment", "m.voxc", "-i", scans, "-o", output, status=1).err
    assert not list(Path().rglob("*.nii*"))


def test_multi_frame_files_are_scans_and_a_screenshot_is_not():
    os.mkdir("scans")
    for number, name in enumerate(["a.dcm", "IM7"]):
        save_enhanced(f"scans/{name}", save_dicom(f"slices{number}", scan(number)))
    Image.new("L", (9, 9)).save("scans/screenshot.png")
    assert "left out scans/screenshot.png:" in voxc("segment", "m.voxc", "-i", "scans", "-o", "out").err
    assert shown("out") == ["IM7.nii.gz", "a.nii.gz"]
    assert_labels("out/a.nii.gz", 0), assert_labels("out/IM7.nii.gz", 1)
    assert "Skipped" in voxc("segment", "m.voxc", "-i", "scans/a.dcm", "-o", "out").out


@pytest.mark.parametrize(("trained_on", "results"), [(".png", ["a.png", "b.png", "c.nii"]), (".nii.gz", ["c.nii"])])
def test_pictures_beside_other_scans_count_for_a_model_that_was_trained_on_them(trained_on, results):
    module = with_recipe(file_ending=trained_on, spacing=None)
    save_nifti("scans/c.nii")
    for name in ("a_0000.png", "b.JPG"):
        Image.fromarray(VOXELS[..., 0].astype(np.uint8)).save(f"scans/{name}")
    with warnings.catch_warnings(action="ignore"):
        segment(module, "scans", "out")
    assert shown("out") == results
    os.remove("scans/c.nii")
    with pytest.raises(VoxcError, match="take the previews in scans for scans"):
        segment(module, "scans", "out", preview="scans")


def test_no_output_replaces_a_slice_or_a_headers_data():
    os.rename(save_dicom("series")[-1], "series/last.png")
    save_nrrd("scans/b.nhdr", encoding="raw", data_file="b.csv"), os.rename("scans/b.raw", "scans/b.csv")
    os.link("scans/b.csv", "b.npy")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for arguments in (
        "series -o y.nii --preview series/last.png",
        "scans/b.nhdr -o b.npy",
        "scans -o out --report scans/b.csv",
    ):
        assert "would overwrite" in voxc("segment", "m.voxc", "-i", *arguments.split(), status=1).err
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_a_drive_that_numbers_no_file(monkeypatch):
    def without_numbers(*arguments, stat=os.stat, **keywords):
        mode, _, *rest = stat(*arguments, **keywords)
        return os.stat_result((mode, 0, *rest))

    cohort(2), os.mkdir("out")
    monkeypatch.setattr(os, "stat", without_numbers)
    for _ in range(2):
        segment("m.voxc", "scans", "out", report="v.csv")
        assert_labels("out/1.nii", 1)
    for scans, output in [("scans", "out/../scans"), ("scans/0.nii", "./scans/0.nii")]:
        with pytest.raises(VoxcError, match="would overwrite"):
            segment("m.voxc", scans, output)


def test_a_slash_ends_a_folder_on_windows_too(monkeypatch):
    cohort(1)
    with monkeypatch.context() as windows:
        windows.setattr(os, "sep", "\\")
        scan = single_scan([Path("scans/0.nii")], "out/", "png/", None)
        assert [scan.output, scan.preview.path] == [Path("out/0.nii"), Path("png/0.nii.png")]


def test_scans_are_read_and_written_while_another_is_in_the_network(monkeypatch):
    cohort(4)
    meeting, read = threading.Barrier(3, timeout=30), []

    def meet(stage, name):
        original = getattr(Segmenter, stage)

        def waiting(self, work, *arguments):
            read.extend([work] * (stage == "read"))
            if getattr(work, "scan", work).output.name == name:
                meeting.wait()
                assert stage != "read" or len(read) == 3  # and no further ahead
            return original(self, work, *arguments)

        monkeypatch.setattr(Segmenter, stage, waiting)

    meet("write", "0.nii"), meet("predict", "1.nii"), meet("read", "2.nii")
    segment("m.voxc", "scans", "out")
    for number in range(4):
        assert_labels(f"out/{number}.nii", number)


def test_ctrl_c_keeps_what_was_labelled(monkeypatch):
    cohort(3)
    original = Segmenter.predict

    def predict(self, work, stage):
        if work.scan.output.name == "1.nii":
            raise KeyboardInterrupt
        return original(self, work, stage)

    monkeypatch.setattr(Segmenter, "predict", predict)
    voxc("segment", "m.voxc", "-i", "scans", "-o", "out", status=130)
    assert shown("out") == ["0.nii"]


@contextlib.contextmanager
def local_cluster(**options):
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    addresses = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "scheduler_kwargs": quiet}
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),  # or it ends a nanny that is slow to restart
        distributed.LocalCluster(silence_logs=50, **addresses, **{"threads_per_worker": 1} | options) as made,
    ):
        yield made


def test_a_killed_worker_loses_no_scan():
    """The only worker, with the only copy of the model, dies while it reads a scan. Its nanny starts another."""
    cohort(4)
    Path("scans/3.nii").write_text("no scan")
    os.rename("scans/1.nii", "held.nii"), os.mkfifo("scans/1.nii")
    command = ["segment", "m.voxc", "-i", "scans", "-o", "out", "--report", "v.csv", "--scheduler"]

    def kill_the_reader(worker):
        deadline = time.monotonic() + 60
        while True:
            try:
                pipe = os.open("scans/1.nii", os.O_WRONLY | os.O_NONBLOCK)  # fails until it has a reader
                break
            except OSError:
                assert time.monotonic() < deadline
                time.sleep(0.05)
        os.replace("held.nii", "scans/1.nii")
        os.kill(worker, signal.SIGKILL)
        os.close(pipe)

    with local_cluster(n_workers=1) as cluster, concurrent.futures.ThreadPoolExecutor() as pool:
        killing = pool.submit(kill_the_reader, cluster.workers[0].pid)
        assert "1 of 4 scans failed (3.nii)" in voxc(*command, cluster.scheduler_address, status=1).err
        killing.result()
        save_nifti("scans/3.nii", scan(3))
        assert voxc(*command, cluster.scheduler_address).out.count("Skipped") == 3
    for number in range(4):
        assert_labels(f"out/{number}.nii", number)
    voxc("segment", "m.voxc", "-i", "scans", "-o", "here", "--report", "here.csv")
    assert Path("v.csv").read_bytes() == Path("here.csv").read_bytes()


def test_a_scan_that_kills_its_workers_takes_no_other_with_it():
    def die_when_two_scans_are_open():
        """The healthy scan waits for the other, which is therefore sure to kill it. Alone, it waits in vain."""
        opened = threading.Event()

        def hook(event, arguments):
            if event == "open" and str(arguments[0]).endswith("scans/0.nii"):
                opened.wait(1)
                os._exit(1)
            if event == "open" and str(arguments[0]).endswith("scans/1.nii") and not opened.is_set():
                opened.set()
                time.sleep(1)

        sys.addaudithook(hook)

    cohort(3)
    with (
        local_cluster(n_workers=1, threads_per_worker=2) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        client.register_worker_callbacks(die_when_two_scans_are_open)
        said = voxc("segment", "m.voxc", "-i", "scans", "-o", "out", "--scheduler", cluster.scheduler_address, status=1)
    assert "each worker that took it died" in said.err and "1 of 3 scans failed (0.nii)" in said.err
    assert shown("out") == ["1.nii", "2.nii"]
    assert_labels("out/1.nii", 1)


def test_every_worker_gets_scans_and_a_lost_scheduler_is_explained(monkeypatch):
    cohort(4)
    original, workers = Segmenter.predict, []

    def predict(self, work, stage):
        workers.append(distributed.get_worker().address)
        return original(self, work, stage)

    with local_cluster(n_workers=2, processes=False) as cluster:
        monkeypatch.setattr(Segmenter, "predict", predict)
        segment("m.voxc", "scans", "out", scheduler=cluster.scheduler_address)
        assert (len(workers), len(set(workers))) == (4, 2)
    with (
        local_cluster(n_workers=0) as cluster,
        dask.config.set({"distributed.comm.timeouts.connect": "1s"}),
    ):
        command = ["segment", "m.voxc", "-i", "scans", "-o", "other", "--scheduler", cluster.scheduler_address]
        (closing := threading.Timer(1, cluster.close)).start()
        assert "scheduler at tcp://127.0.0.1" in voxc(*command, status=1).err
        closing.join()
