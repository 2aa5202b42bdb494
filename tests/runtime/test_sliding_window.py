"""Sliding windows, against MONAI and against nnU-Net's recipe written out."""

import functools
import itertools
import math
import os
import tracemalloc

import nibabel
import numpy as np
import pytest
import torch
from c_kernels import copy_module, module_of
from models import assert_close
from monai.inferers import sliding_window_inference
from scipy.ndimage import gaussian_filter
from window_modules import WINDOW, noise, scorer

from voxc_runtime import ArgumentError, VoxcError, sliding_window

SEEDS = int(os.environ.get("VOXC_TEST_SEEDS", 40))
VOLUME = noise(0, (1, 1, 11, 17, 9))


def random_case(seed):
    random = np.random.default_rng(seed)
    window = [WINDOW, (8, 8, 8), (5, 1, 4)][seed % 3]
    shape = [random.integers(size // 2 + 1, 3 * size + 2) for size in window]
    return random, window, noise(seed, (random.integers(1, 3), 2, *shape))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_monai(seed):
    random, window, volume = random_case(seed)
    overlap, blend = random.choice([0, 0.1, 0.25, 0.5, 0.7]), random.choice(["constant", "gaussian"])
    pad_mode = random.choice(["constant", "reflect", "replicate", "circular"])
    single = scorer(window, channels=2)
    expected = sliding_window_inference(
        torch.from_numpy(volume), window, 1, lambda x: torch.from_numpy(single(x)), overlap, blend, 0.125, pad_mode
    )
    module = scorer(window, channels=2, batch=1 + 2 * (seed % 2))
    options = {"overlap": overlap, "blend": blend, "pad_mode": pad_mode}
    scores = sliding_window(module, volume, **options)
    assert_close(scores, expected.numpy(), 1e-5)
    labels = sliding_window(module, volume, scores=False, **options)
    np.testing.assert_array_equal(labels, scores.argmax(1).astype(np.uint8), strict=True)


def nnunet(predict, volume, window, step=0.5):
    missing = [max(size - length, 0) for size, length in zip(window, volume.shape[2:])]
    padded = np.pad(volume, [(0, 0), (0, 0), *((gap // 2, gap - gap // 2) for gap in missing)])
    impulse = np.zeros(window)
    impulse[tuple(size // 2 for size in window)] = 1
    weights = gaussian_filter(impulse, [size / 8 for size in window], mode="constant")
    starts = [
        np.round(np.arange(count) * ((length - size) / max(count - 1, 1))).astype(int)
        for length, size in zip(padded.shape[2:], window)
        for count in [math.ceil((length - size) / (size * step)) + 1]
    ]
    total, weight = np.zeros((1, 3, *padded.shape[2:])), np.zeros(padded.shape[2:])
    for corner in itertools.product(*starts):
        place = (..., *(slice(start, start + size) for start, size in zip(corner, window)))
        total[place] += predict(padded[place]) * weights
        weight[place] += weights
    return (total / weight)[(..., *(slice(gap // 2, gap // 2 + n) for gap, n in zip(missing, volume.shape[2:])))]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_nnunet_with_folds_and_mirroring(seed):
    random, window, volume = random_case(seed)
    folds = [scorer(window, channels=2, seed=fold) for fold in range(random.integers(1, 3))]
    mirror = [axis for axis in range(3) if random.integers(2)]
    flips = [tuple(2 + axis for axis in axes) for count in range(4) for axes in itertools.combinations(mirror, count)]

    def predict(x):
        return np.mean([np.flip(fold(np.flip(x, axes)), axes) for fold in folds for axes in flips], 0)

    scores = sliding_window(folds, volume[:1], "nnunet", mirror=mirror)
    assert_close(scores, nnunet(predict, volume[:1], window), 1e-5)


@pytest.mark.parametrize("scores", [True, False])
def test_the_bits_are_the_same_at_any_thread_count(scores):
    first, *others = (sliding_window(scorer(), VOLUME, "nnunet", scores=scores, threads=count) for count in (1, 2, 5))
    np.testing.assert_array_equal(others, [first, first])


def test_the_defaults_are_monais():
    module = scorer()
    expected = sliding_window_inference(torch.from_numpy(VOLUME), WINDOW, 1, lambda x: torch.from_numpy(module(x)))
    assert_close(sliding_window(module, VOLUME), expected.numpy(), 1e-6)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize(("code", "convention"), [("RAS", "monai"), ("pli", "nnunet")])
def test_every_stored_orientation_shows_the_model_the_same_scan(order, code, convention):
    oblique = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3, -0.2, 0.25) * [0.7, 1, 5], [9, 8, 7])
    image = nibabel.Nifti1Image(VOLUME[0, 0], oblique)
    to_code = nibabel.orientations.axcodes2ornt(code.upper())
    seen = image.as_reoriented(nibabel.orientations.ornt_transform(nibabel.io_orientation(oblique), to_code))
    zyx = np.transpose if convention == "nnunet" else np.asarray
    labels = zyx(sliding_window(scorer(), zyx(seen.get_fdata()), convention, scores=False)[0])
    expected = nibabel.as_closest_canonical(nibabel.Nifti1Image(labels, seen.affine))
    for flips in itertools.product([1, -1], repeat=3):
        stored = image.as_reoriented(np.array([order, flips]).T)
        result = sliding_window(scorer(), stored.dataobj, convention, orient=code, affine=stored.affine, scores=False)
        upright = nibabel.as_closest_canonical(nibabel.Nifti1Image(result[0], stored.affine))
        np.testing.assert_array_equal(upright.dataobj, expected.dataobj)


def test_mirror_names_the_scans_axes_or_the_windows():
    run = functools.partial(sliding_window, scorer(), VOLUME, axes="zyx")
    np.testing.assert_array_equal(run(mirror="X"), run(mirror=2))
    np.testing.assert_array_equal(run(mirror="z, y"), run(mirror="(0,1)"))
    assert not np.allclose(run(mirror="x"), run(mirror="0"))


@pytest.mark.parametrize("logits", [False, True])
def test_regions_are_painted_in_order(logits):
    probabilities = np.random.default_rng(0).choice([0.1, 0.55, 0.9], (1, 3, 11, 17, 9))
    probabilities[..., :9, :] = 0.55  # logits that could be probabilities, in all of the first slabs
    volume = np.log(probabilities / (1 - probabilities)) if logits else probabilities
    expected = np.select(list(probabilities[0, ::-1] > 0.5), [2, 300, 7]).astype(np.uint16)
    kind = "logits" if logits else "probabilities"
    labels = sliding_window(copy_module((1, 3, *WINDOW)), volume, regions=[7, 300, 2], scores_are=kind)
    np.testing.assert_array_equal(labels[0], expected, strict=True)
    single = sliding_window(copy_module((1, 1, *WINDOW)), volume[:, :1], scores=False, scores_are=kind)
    np.testing.assert_array_equal(single, probabilities[:, 0] > 0.5)


def test_the_first_of_equal_classes_wins_and_labels_do_not_wrap():
    volume = np.zeros((300, 3, 2, 2))
    volume[[280, 290], 0] = 1
    labels = sliding_window(copy_module((1, 300, 2, 2, 2)), volume, scores=False)
    assert labels[0, :, 0, 0].tolist() == [280, 0, 0]


@pytest.mark.parametrize("options", [{"scores": False}, {"regions": "1,2,3"}])
def test_a_nan_stays_in_the_scores_and_gets_no_label(options):
    volume = VOLUME.copy()
    volume[..., -1, -1, -1] = np.nan
    assert np.isnan(sliding_window(scorer(), volume)).sum() == 3
    with pytest.raises(VoxcError, match="NaN"):
        sliding_window(scorer(), volume, **options)


def test_float16_scores_are_summed_in_float32():
    module = copy_module((1, 1, *WINDOW), "float16")
    scores = sliding_window([module] * 2, np.full(VOLUME.shape, 60000), mirror="xyz")
    np.testing.assert_array_equal(scores, np.full(VOLUME.shape, 60000, np.float32), strict=True)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x[0],
        lambda x: x[0, 0],
        lambda x: np.asfortranarray(x, ">f8"),
        lambda x: torch.tensor(x).requires_grad_(),
    ],
)
def test_a_volume_in_any_form_gives_the_clean_result(form):
    np.testing.assert_array_equal(sliding_window(scorer(), form(VOLUME)), sliding_window(scorer(), VOLUME))


def test_progress_counts_windows_and_nothing_of_the_callers_changes():
    module, volume, calls = scorer(batch=3), VOLUME.copy(), []
    threads = module.threads
    sliding_window(module, volume, overlap=0, threads=7, progress=lambda *counts: calls.append(counts))
    assert calls == [(done, 16) for done in (0, 3, 6, 9, 12, 15, 16)]
    assert module.threads == threads
    np.testing.assert_array_equal(volume, VOLUME)


@pytest.mark.parametrize("shape", [(400, 40, 24), (24, 40, 400)])
def test_labels_take_no_memory_for_all_the_scores(shape):
    module, volume = scorer((16, 16, 16), classes=40), noise(0, shape)
    tracemalloc.start()
    try:
        sliding_window(module, volume, scores=False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 40 * volume.nbytes / 10


def test_scores_too_large_for_memory_give_their_size():
    with pytest.raises(VoxcError, match=f"out of memory: {12 * 10**15:,} bytes"):
        sliding_window(scorer(), np.broadcast_to(np.float32(0), [10**5] * 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"convention": "itk"}, "monai, nnunet"),
        *(({"overlap": value}, "fraction") for value in (1, -0.1, 25, math.nan, "0.5")),
        ({"blend": "linear"}, "gaussian, constant"),
        ({"pad_mode": "edge"}, "replicate"),
        *(({"mirror": value}, "mirror must") for value in ([2, 3, 4], [-1], "x1", True, [12])),
        ({"axes": "yxz"}, "xyz, zyx"),
        ({"orient": "RLS"}, "one each"),
        ({"orient": "RAS"}, "give its affine"),
        ({"orient": "RAS", "affine": np.eye(3)}, "4x4"),
        ({"orient": "RAS", "affine": np.diag([1, 1, 0, 1])}, "direction"),
        ({"regions": [1, 2]}, "2 label.*3 channel"),
        *(({"regions": value}, "whole numbers") for value in ("1,2,-3", [1, 2, 3.5], [1, 2, 70000])),
        ({"regions": [1, 2, 3], "scores": True}, "one of them"),
        ({"threads": 0}, "threads"),
        *(({"volume": np.zeros(shape)}, "has shape") for shape in [(9, 9), (9, 9, 9, 1), (2, 9, 9, 9), (9, 0, 9)]),
        ({"volume": VOLUME * 1j}, "real numbers"),
        ({"volume": "scan.nii.gz"}, "array of numbers"),
        ({"module": "model.voxc"}, "voxc_runtime.load"),
        ({"module": []}, "voxc_runtime.load"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ArgumentError, match=message):
        sliding_window(**{"module": scorer(), "volume": VOLUME} | options)


def test_an_unsuitable_module_is_named():
    for module, message in [
        ([scorer(), scorer(classes=2)], "one set of classes"),
        (copy_module((1, 1, 4, 4)), "one input of shape"),
        (module_of([], [], []), "one input of shape"),
        (copy_module((1, 1, *WINDOW), "int64"), "before any argmax"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            sliding_window(module, VOLUME)
