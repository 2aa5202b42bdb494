import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from window_modules import WINDOW, noise, scorer

from voxc_runtime import VoxcError
from voxc_runtime._scans.predict import Predictor
from voxc_runtime._scans.recipe import Recipe
from voxc_runtime._scans.recipe_file import read_recipe
from voxc_runtime._scans.recipe_parts import Channel, KeepLargest, Resampling

TEXT = """\
steps = ["orientation", "spacing", "intensity", "crop"]

[orientation]
to = "RAS"

[spacing]
mm = [1.5, 1.5, 2.0]
mode = "bilinear"

[intensity]
range = [-175, 250]
to = [0, 1]
clip = true

[crop]
margin = 1

[windows]
axes = "zyx"
size = [6, 5, 7]
overlap = 0.5
blend = "gaussian"
mirror = [0]

[scores]
activation = "softmax"
mode = "nearest"

[labels]
"rein, côté gauche" = 2
spleen = 1
"""
RECIPE = Recipe(
    orientation="RAS",
    transpose=(2, 1, 0),
    spacing=(1.5, 1.5, 2),
    score_resampling=Resampling(0),
    crop="positive",
    margin=1,
    channels=(Channel(scheme="range", bounds=(-175, 250)),),
    window=WINDOW,
    overlap=0.5,
    blend="gaussian",
    mirror=(0,),
    activation="softmax",
    labels=((1, "spleen"), (2, "rein, côté gauche")),
)
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    3,
    2**70,
    10**400,
    0.5,
    1e-30,
    1e30,
    float("nan"),
    "",
    "x",
    [],
    [0],
    [[]],
    {},
    {"a": 1},
]


def read(folder, text):
    (folder / "recipe.toml").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_recipe(folder / "recipe.toml")


def use(recipe):
    assert Recipe.from_json(json.loads(json.dumps(recipe.to_json()))) == recipe
    assert all(name and text for name, text in recipe.describe())
    predictor = Predictor([scorer()], recipe)
    assert predictor.labels(predictor.prepare(200 * noise(0, (1, 7, 6, 8)), np.eye(4))).shape == (7, 6, 8)


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("RAS", "ras"),
        TEXT.replace("[intensity]", "[[intensity]]"),
    ],
    ids=["plain", "BOM", "CRLF", "lower case", "a list of one"],
)
def test_a_file_is_read_as_people_save_it(tmp_path, text):
    assert read(tmp_path, text) == RECIPE


def test_each_channel_may_have_its_own_table(tmp_path):
    recipe = read(tmp_path, '[[intensity]]\nname = "CT"\nrange = [0, 80]\n[[intensity]]\nzscore = true\nnonzero = true')
    assert recipe.channels == (Channel("CT", "range", (0, 80)), Channel("", "zscore", masked=True))


def test_a_file_with_the_steps_of_a_bundle(tmp_path):
    recipe = read(
        tmp_path,
        """steps = ["intensity2", "resize", "intensity"]
        intensity = {percentiles = [1, 99]}
        intensity2 = {rescale = true, to = [-1, 1]}
        resize = {size = [9, -1, 9], mode = "trilinear"}
        windows = {pad = "replicate"}
        scores = {regions = [1, 2, 4], paint_order = [1, 0, 2], labels_first = true, mode = "nearest"}
        postprocessing = {keep_largest = [4], connectivity = 1, count = 2}""",
    )
    assert [rules[0].scheme for rules in recipe.intensities] == ["rescale", "percentiles"]
    assert recipe.steps[:3] == ("intensity", "spacing", "intensity") and recipe.resize.size == (9, -1, 9)
    assert (recipe.pad_mode, recipe.paint_order, recipe.labels_first) == ("replicate", (1, 0, 2), True)
    assert recipe.postprocessing == (KeepLargest((4,), connectivity=1, count=2),)
    use(recipe)


def test_what_a_file_says_of_the_scans_the_scores_and_the_labels(tmp_path):
    text = 'modality = ["ct", "PET"]\n[scores]\nare = "probabilities"\n[postprocessing]\nkeep_largest = [[1, 2], 2]'
    recipe = read(tmp_path, text)
    assert [recipe.modality(0), recipe.modality(1), recipe.scores_are] == ["CT", "PT", "probabilities"]
    assert recipe.postprocessing == (KeepLargest((1, 2)), KeepLargest((2,)))
    assert ("postprocessing", "keeps the largest part of 1+2, then of 2") in recipe.describe()
    assert Recipe.from_json(json.loads(json.dumps(recipe.to_json()))) == recipe


@pytest.mark.parametrize(
    ("name", "scheme", "modality"),
    [
        ("CT", "ct", "CT"),
        ("arterial", "ct", "CT"),
        ("ADC", "ct", "MR"),
        ("T2_FLAIR", "zscore", "MR"),
        ("cbct", "zscore", "CT"),
        ("PET/CT", "zscore", None),
        ("structure", "zscore", None),
    ],
)
def test_a_channel_may_tell_its_modality(name, scheme, modality):
    assert Recipe(channels=[Channel(name, scheme, (0, 1))]).modality(0) == modality


def test_a_description_is_in_the_order_of_the_work():
    recipe = dataclasses.replace(RECIPE, steps=("intensity", "crop", "orientation", "spacing"))
    assert recipe.describe() == [
        ("convention", "monai"),
        ("channel 0", "-175 .. 250 onto 0 .. 1, clipped"),
        ("crop", "to the positive voxels, with a margin of 1"),
        ("axes", "turned to RAS, shown to the model as zyx"),
        ("spacing", "1.5 x 1.5 x 2 mm, linear"),
        ("windows", "6 x 5 x 7, overlap 0.5, gaussian"),
        ("mirror", "0"),
        ("scores", "softmax, then resampled (nearest), then the highest wins"),
        ("labels", "1 spleen, 2 rein, côté gauche"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TEXT, "# nothing", "no setting"),
        ("steps =", "# steps =", r'steps = \["orientation", "spacing", "intensity", "crop"\]'),
        (', "crop"]', "]", "each step that has a table"),
        ("[crop]\nmargin = 1", "", "each step that has a table"),
        ("[spacing]", "[Spacing]", "did you mean spacing"),
        ("overlap", "overlaps", "did you mean overlap"),
        ("[1.5, 1.5, 2.0]", "[1,5, 1,5, 2]", "a list of 3"),
        ("[1.5, 1.5, 2.0]", "[1.5, 0, 2]", "positive"),
        ("[1.5, 1.5, 2.0]", "[1.5, nan, 2]", "finite"),
        ("[1.5, 1.5, 2.0]", "(1.5, 1.5, 2)", "not valid TOML.*line 7"),
        ("[-175, 250]", "[250, -175]", "from low to high"),
        ("clip = true", 'clip = "false"', "true or false"),
        ("clip = true", "zscore = true", "with zscore"),
        ("RAS", "RAR", "one each of"),
        ("overlap = 0.5", "overlap = 50", "fraction"),
        ("spleen = 1", "spleen = 2", "only one name"),
        ("spleen = 1", '1 = "spleen"', "spleen = 1"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(VoxcError, match=message) as caught:
        read(tmp_path, TEXT.replace(old, new))
    assert "recipe.toml" in str(caught.value)


def test_a_file_that_is_no_recipe(tmp_path):
    with pytest.raises(VoxcError, match="UTF-8"):
        read(tmp_path, TEXT.encode("utf-16"))
    with pytest.raises(VoxcError, match="cannot read"):
        read_recipe(tmp_path / "absent.toml")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"channels": [Channel()] * 2}, "2 channels, and the model takes 1"),
        ({"window": (6, 5, 8)}, "compiled for 6 x 5 x 7"),
        ({"regions": (1, 2), "activation": None}, r"2 region\(s\), and the model gives 3"),
        ({"postprocessing": [KeepLargest((7,))]}, "largest part of 7"),
        ({"modalities": ["CT", "PT"]}, "2 modalities"),
        ({"labels": [(3, "liver")]}, r"3 \(liver\)"),
    ],
)
def test_a_recipe_must_fit_its_model(change, message):
    with pytest.raises(VoxcError, match=message):
        Predictor([scorer()], dataclasses.replace(RECIPE, **change))


def test_a_field_of_a_later_version_is_not_ignored():
    with pytest.raises(VoxcError, match="denoise is unknown to this version"):
        Recipe.from_json(RECIPE.to_json() | {"denoise": True})


def test_a_damaged_file_works_or_is_refused(tmp_path):
    """Damage may well give another recipe. It must then be a whole one."""
    refused = 0
    for seed in range(300):
        rng, lines = np.random.default_rng(seed), TEXT.encode().splitlines(keepends=True)
        at = rng.integers(len(lines))
        line, cut = lines[at], rng.integers(len(lines[at]))
        odd = json.dumps(ODD_VALUES[rng.integers(len(ODD_VALUES))]).replace("NaN", "nan").encode()
        lines[at] = [
            b"",
            line[:cut] + rng.bytes(1) + line[cut + 1 :],
            line[:cut] + line[cut + 1 :],
            line.partition(b"=")[0] + b"= " + odd + b"\n",
            lines[rng.integers(len(lines))],
        ][seed % 5]
        try:
            use(read(tmp_path, b"".join(lines)))
        except VoxcError:
            refused += 1
    assert 100 < refused < 280


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*path, key))


@pytest.mark.parametrize("convention", ["monai", "nnunet"])
def test_damaged_json_works_or_is_refused(convention):
    clean, refused = dataclasses.replace(RECIPE, convention=convention, mirror=(), overlap=0), 0
    paths = list(places([clean.to_json()]))[1:]
    for path in paths:
        for odd in ODD_VALUES:
            root = parent = [clean.to_json()]
            for key in path[:-1]:
                parent = parent[key]
            parent[path[-1]] = odd
            try:
                use(Recipe.from_json(root[0]))
            except VoxcError:
                refused += 1
    assert 0.8 < refused / (len(paths) * len(ODD_VALUES)) < 0.95


def test_the_example_in_the_docs(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "recipes.md").read_text()
    recipe = read(tmp_path, page.split("```toml")[1].split("```")[0])
    assert (recipe.crop, recipe.labels) == ("positive", ((1, "spleen"), (2, "right kidney")))
    use(recipe)


def stored_by_the_first_version(name):
    return Recipe.from_json(json.loads((Path(__file__).parent / "first_version" / f"{name}.json").read_text()))


def test_recipes_of_the_first_version_open_whole():
    assert stored_by_the_first_version("monai") == RECIPE
    assert stored_by_the_first_version("nnunet") == Recipe(
        "nnunet",
        ("orientation", "crop", "intensity", "spacing"),
        axes="zyx",
        transpose=(1, 2, 0),
        spacing=(1.5, 1.5, 1.5),
        image_resampling=Resampling(3),
        crop="nonzero",
        channels=(Channel("T1", "zscore", masked=True),),
        mirror=(0, 2),
    )


def test_a_recipe_of_the_second_version_opens_whole():
    recipe = Recipe(channels=(Channel("T1", "zscore"),), postprocessing=(KeepLargest((1, 2), 1),), reader="NibabelIO")
    added = (
        "later_channels",
        "resize",
        "pad_mode",
        "paint_order",
        "labels_first",
        "as_v1",
        "joint",
        "connectivity",
        "count",
    )
    text = json.dumps(recipe.to_json() | {"version": 2})
    stored = json.loads(text, object_hook=lambda table: {key: table[key] for key in table if key not in added})
    assert Recipe.from_json(stored) == recipe


def test_a_later_version_is_refused():
    with pytest.raises(VoxcError, match="version, 4, is unknown"):
        Recipe.from_json(RECIPE.to_json() | {"version": 4})
