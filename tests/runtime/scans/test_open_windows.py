"""Sliding windows and whole volumes, with modules whose sizes are open."""

import functools
import math

import nibabel
import numpy as np
import pytest
from c_kernels import kernel, module_of, port, step
from command_line import failure, voxc
from scan_files import VOXELS, save_nifti
from window_modules import noise, scorer, with_recipe

from voxc.frontend.scores import scores_shape
from voxc.ir.graph import Graph, Tensor
from voxc.ir.sizes import OpenSizes, Requirement, named
from voxc_runtime import ArgumentError, segment, sliding_window
from voxc_runtime._toolchain import Recipe

VOLUME = noise(0, (2, 1, 9, 14, 5))


@functools.cache
def ramp(shape=("N", 1, "D", "H", "W"), multiple=4, refuses=True):
    """Its scores are the voxel, its place in the window, and the voxel before. It refuses a size, or crops it."""
    names = {name: named(name, 2 if name == "N" else 12) for name in shape if isinstance(name, str)}
    batch, _, *window = shape = [names.get(size, size) for size in shape]
    cropped = [size // multiple * multiple for size in window]
    requirements = [Requirement(size % multiple, "zero", "it is halved") for size in window if refuses]
    x, y = port("x", shape), port("y", (batch, 3, *cropped))
    voxels = math.prod(cropped)
    body = """for (int64_t v = 0; v < voxels; v++) {
        float *in = x + task * voxels, *out = y + 3 * task * voxels + v;
        out[0] = in[v], out[voxels] = v % 7 - 3, out[2 * voxels] = in[v - (v > 0)]; }"""
    if names:
        code = kernel("float *x, float *y, int64_t voxels", (batch, body), sizes=(voxels,))
    else:
        code = kernel("float *x, float *y", (batch, f"int64_t voxels = {voxels}; {body}"))
    return module_of([x], [y], [step(code, [x.buffer], [y.buffer])], sizes=OpenSizes(names, tuple(requirements)))


@pytest.mark.parametrize("options", [{}, {"convention": "nnunet", "mirror": "0,2"}])
def test_a_window_gives_what_a_fixed_module_does(options):
    expected = sliding_window(ramp((1, 1, 4, 8, 8)), VOLUME, **options)
    np.testing.assert_array_equal(sliding_window(ramp(), VOLUME, window=(4, 8, 8), **options), expected)


@pytest.mark.parametrize("refuses", [True, False])
def test_a_whole_volume_is_padded_and_cropped_back(refuses):
    padded = np.pad(VOLUME, [(0, 0), (0, 0), (1, 2), (1, 1), (1, 2)], "reflect")
    scores = sliding_window(ramp(refuses=refuses), VOLUME, blend="gaussian", pad_mode="reflect")
    np.testing.assert_array_equal(scores, ramp()(padded)[:, :, 1:-2, 1:-1, 1:-2])
    np.testing.assert_array_equal(scores[:, :1], VOLUME)


def test_an_ensemble_agrees_on_one_size_and_fixed_axes_slide():
    fixed = ramp((1, 1, 12, 24, 12))
    np.testing.assert_array_equal(sliding_window([ramp(), ramp(multiple=3)], VOLUME), sliding_window(fixed, VOLUME))
    partly, fixed = ramp((1, 1, "D", 8, 8)), ramp((1, 1, 12, 8, 8))
    np.testing.assert_array_equal(sliding_window(partly, VOLUME), sliding_window(fixed, VOLUME))


def test_a_window_that_cannot_be_is_refused():
    with pytest.raises(ArgumentError, match="is 6, and the nearest sizes that work are 4 and 8"):
        sliding_window(ramp(), VOLUME, window="6x8x8")
    with pytest.raises(ArgumentError, match="scores of another size; use 8x8x8"):
        sliding_window(ramp(refuses=False), VOLUME, window="6x8x8")
    with pytest.raises(ArgumentError, match="window of D,8,8, not 4x4x8"):
        sliding_window(ramp((1, 1, "D", 8, 8)), VOLUME, window=(4, 4, 8))
    with pytest.raises(ArgumentError, match="only a module with open sizes takes a volume whole"):
        sliding_window(scorer(), VOLUME, window="whole")


@pytest.mark.parametrize(
    ("shape", "recipe", "option", "window"),
    [
        (("N", 1, "D", "H", "W"), {}, None, (12, 20, 12)),
        (("N", 1, "D", "H", "W"), {"window": (8, 8, 4)}, None, (8, 8, 4)),
        (("N", 1, "D", "H", "W"), {"window": (8, 8, 4)}, "4x8x8", (4, 8, 8)),
        (("N", 1, "D", "H", "W"), {"window": (8, 8, 4)}, "whole", (12, 20, 12)),
        (("N", 1, "H", "W"), {}, None, (20, 12)),
    ],
)
def test_segment_takes_the_option_then_the_recipe_then_the_scan(shape, recipe, option, window, tmp_path):
    save_nifti(tmp_path / "scan.nii")
    segment(
        with_recipe(ramp(shape), Recipe(**recipe)),
        tmp_path / "scan.nii",
        tmp_path / "a.npy",
        scores=True,
        window=option,
    )
    segment(with_recipe(ramp((1, 1, *window)), Recipe()), tmp_path / "scan.nii", tmp_path / "b.npy", scores=True)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), np.load(tmp_path / "b.npy"))


def test_the_command_labels_scans_of_different_sizes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ramp().save("m.voxc")
    scans = {"a.nii": VOXELS, "b.nii": VOXELS[:5, :8]}
    for name, voxels in scans.items():
        save_nifti(f"scans/{name}", voxels)
    voxc("segment", "m.voxc", "-i", "scans", "-o", "labels")
    for (_, voxels), path in zip(scans.items(), sorted(tmp_path.glob("labels/*.nii*")), strict=True):
        np.testing.assert_array_equal(nibabel.load(path).dataobj, sliding_window(ramp(), voxels)[0].argmax(0))
    assert "work are 8 and 12" in failure("segment", "m.voxc", "-i", "scans", "-o", "other", "--window", "9x8x8")


def test_a_recipe_suits_a_model_whose_scores_match_its_input_at_some_sizes():
    size = named("D", 8)
    x, y = Tensor((1, 1, size, 4, 4), "float32"), Tensor((1, 3, size // 2 * 2, 4, 4), "float32")
    graph = Graph({"x": x}, {"y": y}, [])
    Recipe(window=(6, 4, 4)).check_fits(*scores_shape(graph))
    with pytest.raises(ArgumentError, match="compiled for D x 4 x 4"):
        Recipe(window=(6, 4, 8)).check_fits(*scores_shape(graph))
