"""A recipe and its options, and what is written beside the labels."""

import csv
import os
import runpy
from pathlib import Path

import nibabel
import numpy as np
import pytest
from command_line import failure, voxc
from PIL import Image
from scan_files import OBLIQUE, STRAIGHT, VOXELS, read_back, save_nifti, with_recipe
from window_modules import scorer

from voxc_runtime import VoxcError, segment
from voxc_runtime._formats.nifti import read_nifti
from voxc_runtime._scans.recipe import Resampling
from voxc_runtime._segment.job import Job
from voxc_runtime._segment.legend import colour
from voxc_runtime._segment.preview import write_preview
from voxc_runtime._segment.report import Volumes, write_report


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_nifti("x.nii", affine=OBLIQUE)
    with_recipe().save("m.voxc")


def labels(module, scan="x.nii", **options):
    segment(module, scan, "y.nii", **options)
    return np.array(read_back("y.nii")[0])


def rows(name="v.csv"):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("setting", "option", "undone"),
    [
        ({"mirror": (0, 2)}, {"mirror": "0,2"}, {"mirror": "None"}),
        ({"overlap": 0.1}, {"overlap": 0.1}, {"overlap": 0.5}),
        ({"blend": "constant"}, {"blend": "constant"}, {"blend": "gaussian"}),
        ({"axes": "xyz"}, {"axes": "xyz"}, {"axes": "zyx"}),
    ],
)
def test_a_recipe_supplies_the_defaults_and_an_option_overrides_it(setting, option, undone):
    plain, changed = labels(with_recipe()), labels(with_recipe(**setting))
    assert (plain != changed).any()
    np.testing.assert_array_equal(labels(with_recipe(), **option), changed)
    np.testing.assert_array_equal(labels(with_recipe(**setting), **undone), plain)


def test_the_command_is_the_function():
    with_recipe(mirror=(0,)).save("mirrored.voxc")
    assert not voxc("segment", "mirrored.voxc", "-i", "x.nii", "-o", "z.nii", "--mirror=none", "--window=6x5x7").err
    np.testing.assert_array_equal(read_back("z.nii")[0], labels("m.voxc", Path("x.nii"), window=(6, 5, 7)))


def test_each_option_of_the_command_and_of_the_function_arrives_under_its_name(monkeypatch):
    given = {"convention": "nnunet", "overlap": 0.4, "blend": "gaussian", "pad_mode": "reflect", "mirror": "0"}
    given |= {"axes": "zyx", "orient": "RAS", "regions": "1,2", "window": "whole", "threads": 3, "modality": "CT"}
    given |= {"spacing": "1,1,2.5", "scores_are": "logits", "ensemble": "adaptive"}
    arrived = []
    monkeypatch.setattr(Job, "run", lambda job, *_: arrived.append(vars(job.options)))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    voxc("segment", "m.voxc", "-i", "x.nii", "-o", "y.nii", *flags, "--scores", "--no-postprocessing")
    segment("m.voxc", "x.nii", "y.nii", **given, scores=True, postprocessing=False)
    assert (
        arrived
        == [given | {"scores": True, "postprocessing": False, "probabilities": False, "only": None, "format": None}] * 2
    )


def test_with_no_recipe_nnunets_convention_says_that_the_scan_must_be_prepared():
    scorer().save("plain.voxc")
    assert "prepared already" in voxc("segment", "plain.voxc", "-i", "x.nii", "-o", "y.nii", "--convention=nnunet").err
    assert not voxc("segment", "plain.voxc", "-i", "x.nii", "-o", "y.nii", "--mirror=none").err
    assert not voxc("segment", "m.voxc", "-i", "x.nii", "-o", "y.nii", "--convention=nnunet").err


def test_a_scan_in_metres_is_measured_in_millimetres():
    image = nibabel.Nifti1Image(VOXELS, np.diag([1e-3, 1e-3, 1e-3, 1]) @ STRAIGHT)
    image.header.set_xyzt_units("meter")
    nibabel.save(image, "metres.nii")
    module = with_recipe(spacing=(2.1, 1.3, 1.3), image_resampling=Resampling(1, 0, True))
    np.testing.assert_array_equal(labels(module, "metres.nii", report="m.csv"), labels(module, report="v.csv"))
    np.testing.assert_allclose(*([float(row["volume_ml"]) for row in rows(name)] for name in ("m.csv", "v.csv")), 1e-6)


def test_two_spacings_in_one_header_get_a_warning():
    image = nibabel.Nifti1Image(VOXELS, None)
    image.header.set_sform(np.diag([2, 2, 2, 1]), 1)
    image.header.set_zooms((1, 0.75, 3))
    nibabel.save(image, "two.nii")
    with pytest.warns(UserWarning, match="pixdim is taken"):
        np.testing.assert_array_equal(labels("m.voxc", "two.nii"), labels("m.voxc"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.voxc -i x.nii -o y.nii --window 96x96x96", "compiled for a window of 6x5x7"),
        ("m.voxc -i x.nii -o y.nii --window big", "as in 96x96x96"),
        ("m.voxc -i x.nii -o y.nii --folds 0", "give them to `voxc compile`"),
        ("m.voxc plain.voxc -i x.nii -o y.nii", "the same recipe"),
        ("m.voxc -i x.nii -o y.nii --scores --report v.csv", "are of labels"),
        ("m.voxc -i x.nii -o y.nii --scores --regions 1,2,3", "ask for one of them"),
        ("m.voxc -i x.nii -o y.nii --report x.nii", "ends in .csv"),
        ("m.voxc -i x.nii -o y.nii --report none/v.csv", "cannot write none/v.csv"),
        ("m.voxc -i x.nii -o y.nii --preview x.nii", "ends in .png"),
        ("m.voxc -i x.nii -o y.nii --preview=", "empty"),
        ("m.voxc -i x.nii -o y.nii --scheduler=", "must be an address"),
        ("m.voxc -i . -o out --preview p.png", "give --preview a folder"),
        ("m.voxc -i x.npy -o y.npy", "spacing"),
        ("plain.voxc -i x.npy -o y.npy --report v.csv", "no volume"),
        ("plain.voxc -i x.npy -o y.nrrd", "an array does not"),
    ],
)
def test_wrong_options_are_explained_and_write_nothing(arguments, message):
    scorer().save("plain.voxc"), np.save("x.npy", VOXELS)
    before = sorted(os.listdir())
    assert message in failure("segment", *arguments.split())
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize("arguments", [([], "x.nii"), (None, "x.nii"), ("m.voxc", VOXELS), ("m.voxc", [])])
def test_wrong_arguments_from_python(arguments):
    with pytest.raises(VoxcError):
        segment(*arguments, "y.nii")


def test_the_report_has_each_labels_volume():
    found = labels("m.voxc", report="v.csv")
    assert Path("v.csv").read_bytes().startswith(b"\xef\xbb\xbfscan,label,name,mean_intensity,voxels,volume_ml\r\n")
    assert [list(row.values())[:3] for row in rows()] == [["y.nii", "1", "liver"], ["y.nii", "2", "vésicule"]]
    for label, row in enumerate(rows(), 1):
        assert int(row["voxels"]) == (found == label).sum() > 0
        assert float(row["volume_ml"]) == pytest.approx((found == label).sum() * 1 * 0.75 * 3 / 1000, rel=1e-6)


def test_a_region_that_others_paint_over_does_not_pass_for_whole():
    module = with_recipe(regions=(2, 1, 4), labels=[(2, "whole"), (1, "core"), (4, "enhancing")])
    labels(module, report="v.csv")
    names = ["core (less later regions)", "whole (less later regions)", "enhancing"]
    assert [(row["label"], row["name"]) for row in rows()] == list(zip("124", names))
    labels(module, report="v.csv", regions="6,5,7")
    assert [(row["label"], row["name"]) for row in rows()] == list(zip("567", names))


def test_names_stay_text_in_a_spreadsheet():
    values = ["=1+1", "+A1", "-x", "@SUM(A1)", " =1", "007", "1-2", "3e5", "50%", "SEPT2", "1 March", "TRUE", "#N/A"]
    texts = ['rib, "left"', "12th rib", "T12", "L5-S1", "marrow", "肝", "two\nlines"]
    names = dict(enumerate([*values, *texts, "a;=1"], 1))
    write_report(Path("v.csv"), [("=cmd.nii", Volumes({}, 1, [{}]))], names)
    assert [row["name"] for row in rows()] == [*(f"'{name}" for name in values), *texts, "a;'=1"]
    assert {row["scan"] for row in rows()} == {"'=cmd.nii"}


def test_a_seg_nrrd_names_its_segments():
    segment(with_recipe(labels=[(2, "vésicule: left\nsizes: 1")]), "x.nii", "y.seg.nrrd")
    fields = read_back("y.seg.nrrd")[2]
    segments = [[fields[f"Segment{index}_{key}"] for key in ("LabelValue", "Name", "Extent")] for index in (0, 1)]
    assert segments == [["1", "label 1", "0 10 0 16 0 8"], ["2", r"vésicule: left\\nsizes: 1", "0 10 0 16 0 8"]]
    assert fields["Segmentation_SourceRepresentation"] == "Binary labelmap"


def test_the_preview_shows_a_label_where_it_is_in_the_patient():
    """In the patient's right, front and top, of a body that is a cube in millimetres."""
    marks = np.zeros((40, 20, 10), np.uint8)
    marks[30:, 15:, 7:] = 1
    image = nibabel.Nifti1Image(marks, np.diag([1, 2, 4, 1]))
    for name, turn in [("a", [[0, 1], [1, 1], [2, 1]]), ("b", [[2, -1], [0, 1], [1, -1]])]:
        nibabel.save(image.as_reoriented(np.array(turn)), "marks.nii")
        (stored,), grid = read_nifti([Path("marks.nii")])
        with open(f"{name}.png", "wb") as file:
            write_preview(file, stored * 0.0, stored, grid, {1: "spot"})
    picture = np.asarray(Image.open("a.png"))
    np.testing.assert_array_equal(picture, Image.open("b.png"))
    outline = (picture == np.round(255 * np.array(colour(1)))).all(-1)
    for left, height in [(20, 80), (360, 96), (700, 96)]:  # so in the top left corner of each view
        down, across = np.nonzero(outline[20:340, left : left + 320])
        assert (down.max() + 1, across.max() + 1) == (height, 80)


def test_a_preview_of_an_array():
    np.save("x.npy", VOXELS)
    segment(scorer(), "x.npy", "y.npy", preview="pictures/")
    assert np.ptp(Image.open("pictures/y.npy.png"), axis=-1).mean() > 5  # it has colour


def test_the_example_finds_its_phantoms_organs():
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/synthetic_scan.py"))
    example["main"](Path("out"))
    found, truth = read_back("out/labels.nii.gz")[0], example["phantom"]()[1]
    for label, row in enumerate(rows("out/volumes.csv"), 1):
        assert (found[truth == label] == label).mean() > 0.9, row
        assert float(row["volume_ml"]) == pytest.approx((truth == label).sum() * 0.012, rel=0.1)
    assert label == 6 and Image.open("out/preview.png").width > 900
