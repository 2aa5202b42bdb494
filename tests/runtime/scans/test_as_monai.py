"""A TOML recipe beside the same chain of MONAI's transforms."""

import dataclasses
import functools
import json

import monai
import numpy as np
import pytest
import torch
from monai import transforms as T
from scipy.spatial.transform import Rotation
from window_modules import copier, scorer

import voxc
from voxc_runtime import VoxcError
from voxc_runtime._scans.predict import Predictor
from voxc_runtime._scans.recipe import Recipe
from voxc_runtime._scans.recipe_file import read_recipe
from voxc_runtime._scans.recipe_parts import Resampling

pytestmark = pytest.mark.filterwarnings("ignore:::monai.*")

WINDOW = (12, 10, 14)
STEPS = {
    "RAS": ('[orientation]\nto = "RAS"', lambda: T.Orientation("RAS")),
    "SPL": ('[orientation]\nto = "SPL"', lambda: T.Orientation("SPL")),
    "linear": ("[spacing]\nmm = [1.5, 1.5, 2.0]", lambda: T.Spacing((1.5, 1.5, 2.0), mode="bilinear")),
    "nearest": (
        '[spacing]\nmm = [1.13, 0.93, 1.7]\nmode = "nearest"',
        lambda: T.Spacing((1.13, 0.93, 1.7), mode="nearest"),
    ),
    "range": ("[intensity]\nrange = [-175, 250]", lambda: T.ScaleIntensityRange(-175, 250, 0, 1, clip=True)),
    "unclipped": (
        "[intensity]\nrange = [-57, 164]\nto = [-1, 1]\nclip = false",
        lambda: T.ScaleIntensityRange(-57, 164, -1, 1),
    ),
    "zscore": ("[intensity]\nzscore = true", lambda: T.NormalizeIntensity(channel_wise=True)),
    "nonzero": (
        "[intensity]\nzscore = true\nnonzero = true",
        lambda: T.NormalizeIntensity(nonzero=True, channel_wise=True),
    ),
    "joint": ("[intensity2]\nzscore = true\nchannel_wise = false", lambda: T.NormalizeIntensity()),
    "rescale": ("[intensity]\nrescale = true\nto = [-1, 1]\nchannel_wise = false", lambda: T.ScaleIntensity(-1, 1)),
    "percentiles": (
        "[intensity3]\npercentiles = [55, 99.5]",
        lambda: T.ScaleIntensityRangePercentiles(55, 99.5, 0, 1, clip=True, channel_wise=True),
    ),
    "area": ('[resize]\nsize = [19, 17, -1]\nmode = "area"', lambda: T.Resize((19, 17, -1))),
    "corners": (
        "[resize]\nsize = [19, 50, 15]\nalign_corners = true",
        lambda: T.Resize((19, 50, 15), mode="trilinear", align_corners=True),
    ),
    "coarse": ('[resize]\nsize = [19, 50, 15]\nmode = "nearest"', lambda: T.Resize((19, 50, 15), mode="nearest")),
    "crop": ("[crop]", lambda: T.CropForeground()),
    "margin": ("[crop]\nmargin = 5", lambda: T.CropForeground(margin=5)),
}


def affine_of(spacing=(0.83, 0.83, 2.61), axes=(0, 1, 2), signs=(-1, -1, 1), degrees=(0, 0, 0)):
    """In float32, as NIfTI stores it."""
    affine = np.eye(4)
    turned = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() @ np.eye(3)[:, axes]
    affine[:3] = np.c_[turned * np.multiply(spacing, signs), [91.3, -120.7, 33.1]]
    return affine.astype(np.float32).astype(np.float64)


def body(channels=1, outside=-1000, shape=(46, 39, 22), mean=60):
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij", sparse=True)
    waves = [150 * np.sin(7 * x + each) * np.cos(5 * y) + 90 * np.sin(6 * z + 3 * x) + mean for each in range(channels)]
    is_inside = ((x - 0.1) / 0.8) ** 2 + (y / 0.7) ** 2 + ((z + 0.3) / 0.9) ** 2 < 1
    return np.asfortranarray(np.where(is_inside, waves, outside).astype(np.int16))


def recipe_of(folder, names, more=""):
    tables = [STEPS[name][0] for name in names]
    steps = [table[1 : table.index("]")] for table in tables]
    (folder / "recipe.toml").write_text("\n".join([f"steps = {json.dumps(steps)}", *tables, more]))
    return read_recipe(folder / "recipe.toml")


def by_monai(names, voxels, affine, network, before=lambda scores: scores, nearest=False, window=WINDOW, **windows):
    """The prepared input, and the scores on the scan's grid."""
    chain = T.Compose([STEPS[name][1]() for name in names])
    image = chain(monai.data.MetaTensor(voxels.astype(np.float32), affine=torch.as_tensor(affine)))
    scores = before(monai.inferers.sliding_window_inference(image.as_tensor()[None], window, 1, network, **windows)[0])
    scores = monai.data.MetaTensor(scores, affine=image.affine)
    scores.applied_operations = image.applied_operations
    for step in reversed(chain.transforms):
        if "Intensity" in type(step).__name__:
            if isinstance(step, T.InvertibleTransform):
                scores.pop_applied_operation()
            continue
        if isinstance(step, T.Spacing):
            scores.applied_operations[-1]["extra_info"]["mode"] = "nearest" if nearest else "bilinear"
        scores = step.inverse(scores)
    return image.numpy(), scores.numpy()


def through(module):
    return lambda windows: torch.from_numpy(module(windows.numpy()))


def assert_same_labels(labels, expected):
    assert labels.shape == expected.shape
    assert np.bincount(expected.ravel()).max() < 0.95 * expected.size
    assert np.mean(labels == expected) >= 0.999


@pytest.mark.parametrize(
    ("names", "affine", "scan"),
    [
        ("RAS linear range crop", {}, {}),
        ("range crop RAS linear", {}, {}),
        ("linear SPL unclipped", {"axes": (2, 0, 1), "signs": (1, -1, -1)}, {}),
        ("crop nonzero SPL linear", {}, {"channels": 2, "outside": 0}),
        ("RAS nearest zscore margin", {"axes": (1, 0, 2)}, {"channels": 2}),
        ("range margin linear", {}, {}),
        ("rescale RAS linear joint percentiles", {}, {"channels": 2}),
        ("SPL area range", {}, {}),
        ("range crop corners RAS", {}, {}),
        ("coarse range crop", {}, {}),
        ("RAS linear range crop", {"degrees": (0, 0, 17)}, {}),
        ("RAS linear range", {"spacing": (0.75, 0.75, 1.0)}, {"shape": (46, 40, 22)}),  # sizes that end in a half
        ("RAS linear range", {"spacing": (1.5004, 1.5, 2.0)}, {}),
        ("RAS linear nonzero", {"spacing": (1, 1, 1)}, {"outside": 0, "mean": 300}),  # new voxels that fall on old ones
        ("linear crop nonzero", {"spacing": (0.5, 0.75, 3)}, {"outside": 0, "mean": 300, "channels": 2}),
    ],
)
def test_a_chain_gives_monais_input_scores_and_labels(tmp_path, names, affine, scan):
    voxels, affine = body(**scan), affine_of(**affine)
    module = scorer(WINDOW, len(voxels), 5, bias=0.01)
    image, scores = by_monai(names.split(), voxels, affine, through(module))
    predictor = Predictor([module], recipe_of(tmp_path, names.split()))
    prepared = predictor.prepare(voxels, affine)
    np.testing.assert_allclose(prepared.volume, image, rtol=0, atol=1e-4)
    np.testing.assert_allclose(predictor.scores(prepared), scores, rtol=0, atol=1e-4 * np.abs(scores).max())
    assert_same_labels(predictor.labels(prepared), scores.argmax(0))


@pytest.mark.parametrize("seed", range(16))
def test_where_voxels_coincide_or_lie_halfway_monais_rounding_decides(seed):
    rng = np.random.default_rng(seed)
    spacing, mm = rng.choice([0.5, 0.75, 0.8, 0.9375, 1, 1, 1.25, 2, 3], 3), rng.choice([0.5, 1, 1.2, 1.5, 2, 2.5], 3)
    affine = affine_of(spacing, rng.permutation(3), rng.choice([-1, 1], 3))
    voxels, order = body(outside=0, shape=rng.integers(9, 24, 3), mean=300), seed % 2
    chain = T.Compose([T.Orientation("RAS"), T.Spacing(mm, mode=["nearest", "bilinear"][order]), T.CropForeground()])
    image = chain(monai.data.MetaTensor(voxels.astype(np.float32), affine=torch.as_tensor(affine)))
    recipe = Recipe(orientation="RAS", spacing=mm.tolist(), image_resampling=Resampling(order), crop="positive")
    predictor = Predictor([copier()], dataclasses.replace(recipe, score_resampling=Resampling(order)), scores=True)
    prepared = predictor.prepare(voxels, affine)
    np.testing.assert_array_equal(prepared.volume != 0, image.numpy() != 0)
    np.testing.assert_allclose(prepared.volume, image, rtol=0, atol=1e-4)
    np.testing.assert_allclose(predictor.scores(prepared), chain.inverse(image), rtol=0, atol=1e-3)


@pytest.mark.parametrize("degrees", [(11, -7, 23), (-4, 19, 8), (0, 0, 45), (0, 1e-5, 0)])
@pytest.mark.parametrize("spacing", [(0.75, 0.75, 3), (0.703125, 0.8, 1)])
def test_an_oblique_scan_is_resampled_as_a_straight_one_however_its_header_is_rounded(tmp_path, degrees, spacing):
    names, voxels, module = ["linear", "crop", "nonzero"], body(outside=0, mean=300), scorer(WINDOW, 1, 5, bias=0.01)
    image, _ = by_monai(names, voxels, np.diag(np.float32([*spacing, 1])).astype(float), through(module))
    exact = np.eye(4)
    exact[:3] = np.c_[Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * spacing, [91.3, -120.7, 33.1]]
    predictor, turning = (Predictor([module], recipe_of(tmp_path, first + names)) for first in ([], ["RAS"]))
    for affine in (exact, exact.astype(np.float32), exact.round(7), exact * (1 + 2e-6 * np.eye(4))):
        np.testing.assert_allclose(predictor.prepare(voxels, affine).volume, image, rtol=0, atol=1e-4)
        np.testing.assert_array_equal(turning.prepare(voxels, affine).volume, turning.prepare(voxels, exact).volume)


CHAIN = ["RAS", "linear", "range", "crop"]


def test_softmax_and_gaussian_windows(tmp_path):
    module, softmax = scorer(WINDOW, 1, 5, bias=0.01), functools.partial(torch.softmax, dim=0)
    _, scores = by_monai(CHAIN, body(), affine_of(), through(module), softmax, overlap=0.5, mode="gaussian")
    more = '[windows]\noverlap = 0.5\nblend = "gaussian"\n[scores]\nactivation = "softmax"'
    predictor = Predictor([module], recipe_of(tmp_path, CHAIN, more))
    assert_same_labels(predictor.labels(predictor.prepare(body(), affine_of())), scores.argmax(0))


def test_labels_that_are_taken_first_and_resampled_to_the_nearest(tmp_path):
    module = scorer(WINDOW, 1, 5, bias=0.01)
    _, labels = by_monai(CHAIN, body(), affine_of(), through(module), T.AsDiscrete(argmax=True), nearest=True)
    predictor = Predictor([module], recipe_of(tmp_path, CHAIN, '[scores]\nmode = "nearest"'))
    assert_same_labels(predictor.labels(predictor.prepare(body(), affine_of())), labels[0].astype(int))


@pytest.mark.parametrize(("classes", "regions"), [(3, [2, 1, 4]), (1, [])])
def test_regions_of_a_sigmoid(tmp_path, classes, regions):
    module = scorer(WINDOW, 1, classes, bias=0.01)
    _, scores = by_monai(CHAIN, body(), affine_of(), through(module), torch.sigmoid)
    expected = np.zeros(scores.shape[1:], int)
    for label, channel in zip(regions or [1], scores):
        expected[channel > 0.5] = label
    predictor = Predictor(
        [module], recipe_of(tmp_path, CHAIN, f'[scores]\nactivation = "sigmoid"\nregions = {regions}')
    )
    assert_same_labels(predictor.labels(predictor.prepare(body(), affine_of())), expected)


def test_the_spacing_is_along_the_scans_axes_whatever_the_models(tmp_path):
    module = scorer((14, 12, 10), 1, 5, bias=0.01)

    def network(windows):
        return through(module)(windows.permute(0, 1, 4, 2, 3)).permute(0, 1, 3, 4, 2)

    _, scores = by_monai(CHAIN, body(), affine_of(), network)
    predictor = Predictor([module], recipe_of(tmp_path, CHAIN, '[windows]\naxes = "zxy"'))
    assert_same_labels(predictor.labels(predictor.prepare(body(), affine_of())), scores.argmax(0))


def test_a_sheared_scan_is_refused(tmp_path):
    affine = affine_of()
    affine[1, 2] = 0.5
    with pytest.raises(VoxcError, match="tilted gantry"):
        Predictor([scorer()], recipe_of(tmp_path, CHAIN)).prepare(body(), affine)


def test_a_2d_model_takes_slices(tmp_path):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3, padding=1, bias=False)).eval().requires_grad_(False)
    module = voxc.compile(network, example_inputs=(torch.zeros(2, 1, *WINDOW[:2]),))
    names = ["RAS", "linear", "unclipped"]

    def mirrored(windows):
        slices = windows[..., 0]
        return (network(slices) + network(slices.flip(3)).flip(3))[..., None] / 2

    _, scores = by_monai(names, body(), affine_of(), mirrored, window=(*WINDOW[:2], 1))
    recipe = recipe_of(tmp_path, names, '[windows]\naxes = "zxy"\nmirror = [1]')
    for mirror in (None, "yz"):
        predictor = Predictor([module], recipe, mirror=mirror)
        assert_same_labels(predictor.labels(predictor.prepare(body(), affine_of())), scores.argmax(0))
    with pytest.raises(VoxcError, match="cannot mirror axis 2"):
        Predictor([module], recipe, mirror="0,1,2")
