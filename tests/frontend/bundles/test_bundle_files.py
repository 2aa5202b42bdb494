"""What is read of a bundle's configuration, and what is refused."""

import json
import os

import bundles
import monai
import pytest
import torch
import yaml
from bundles import ARGMAX, LOAD, RAS, SOFTMAX, configuration, invert, on_image, on_pred

import voxc
from voxc.frontend.bundles.bundle import Bundle
from voxc.frontend.bundles.config import Config
from voxc.frontend.bundles.network import read_network
from voxc.frontend.bundles.preparation import with_preprocessing
from voxc_runtime import VoxcError


def config_of(folder, settings):
    return Config(bundles.write_bundle(folder, settings) / "configs/inference.json", folder)


def refusal(folder):
    with pytest.raises(VoxcError) as caught:
        voxc.compile(folder)
    return str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        *("@sizes#1", "@table::inner::0", "%table#inner", "%sizes", "$@sizes[::-1][:2] + [len(@sizes)] * 2"),
        *("$@table#copy * 2 // 3", '$f"model_{@sizes::0}.pt"', "$0 or @table#flag and 'yes'", "$list(range(1, 4))"),
        "$-1.5 if not @table::flag else max(@sizes) / 2",
    ],
)
def test_references_macros_and_expressions_are_as_monai_has_them(text, tmp_path):
    settings = {"sizes": [8, 16, 24], "table": {"inner": [5, "@##flag"], "flag": True, "copy": "@#inner#0"}, "x": text}
    assert config_of(tmp_path, settings).get("x") == monai.bundle.ConfigParser(settings).get_parsed_content("x")


def test_yaml_with_a_macro_from_another_file_and_a_disabled_transform(tmp_path):
    config_of(tmp_path, {})
    (tmp_path / "configs/train.json").write_text(json.dumps({"steps": [*LOAD, RAS]}))
    disabled = on_image("RandFlipd", _disabled_="$not @flips")
    spacing = {"_target_": "monai.transforms.Spacingd", "keys": ["label", "image"], "pixdim": [1, 2, 3]}
    more = [disabled, spacing | {"mode": ["bilinear", "nearest"]}]
    settings = {"flips": False, "first": "%configs/train.json#steps", "more": more, "chain": "$@first + @more"}
    (file := tmp_path / "configs/inference.yaml").write_text(yaml.safe_dump(settings))
    recipe = with_preprocessing(Config(file, tmp_path).get("chain"))
    assert (recipe.orientation, recipe.spacing, recipe.image_resampling.order) == ("RAS", (1, 2, 3), 0)
    assert "inference.json and inference.yaml" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("$open(MARK, 'w').close() or [1, 1, 1]", "open.*nothing in it was run"),
        ("$__import__('os').mkdir(MARK)", "nothing in it was run"),
        ("$[os.mkdir(MARK) for _ in 'a']", "nothing in it was run"),
        ("$@device", "'torch.device'"),
        ("$[1] * 10000000000", "too large"),
        ("@absent", "refers to absent"),
        ("@pixdim", "refers to itself"),
        ("%../outside.json#a", "not in the bundle"),
    ],
)
def test_an_expression_that_is_not_data_is_refused(value, words, tmp_path):
    (tmp_path / "outside.json").write_text('{"a": [1, 1, 1]}')
    pixdim = value.replace("MARK", repr(str(mark := tmp_path / "mark")))
    config = configuration([*LOAD, on_image("Spacingd", pixdim="@pixdim")], [ARGMAX], pixdim=pixdim)
    with pytest.raises(VoxcError, match=words):
        voxc.compile(bundles.write_bundle(tmp_path / "b", config))
    assert not mark.exists()


def test_yaml_and_pickles_that_name_a_function_are_refused(tmp_path):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "mark"),)

    folder = bundles.write_bundle(tmp_path / "b", configuration(LOAD, [ARGMAX]))
    assert "neither models/model.pt nor models/model.ts" in refusal(folder)
    torch.save({"model": Marks()}, folder / "models/model.pt")
    assert "mkdir" in refusal(folder) and "nothing in it was run" in refusal(folder)
    (folder / "configs/inference.json").unlink()
    (folder / "configs/inference.yaml").write_text(f"a: !!python/object/apply:os.mkdir ['{tmp_path / 'mark'}']")
    assert "not plain YAML" in refusal(folder)
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ([on_image("GaussianSmoothd")], [], "GaussianSmoothd (at preprocessing::transforms::2)"),
        ([on_image("scripts.Orientationd", axcodes="RAS")], [], "scripts.Orientationd"),
        ([on_image("Spacingd", pixdim=[1, 1, 1], align_corners=True)], [], "Spacingd with align_corners"),
        ([on_image("CastToTyped", dtype="uint8")], [], "CastToTyped with a dtype"),
        ([on_image("Spacingd", pixdim=[1, 0, 1])], [], "(Spacingd) cannot be used"),
        ([], [ARGMAX, on_pred("FillHolesd")], "FillHolesd"),
        ([], [ARGMAX | {"to_onehot": 3}, invert(False)], "interpolates masks"),
        ([], [SOFTMAX, on_pred("AsDiscreted", threshold=0.3)], "the threshold 0.3"),
        (
            [],
            [on_pred("AsDiscreted", threshold=0.5), on_pred("Lambdad", func="$lambda x: x * 2")],
            "Lambdad with a func",
        ),
    ],
)
def test_a_transform_that_voxc_lacks_is_refused_by_name(before, after, words, tmp_path):
    assert words in refusal(bundles.write_bundle(tmp_path, configuration(LOAD + before, after)))


@pytest.mark.filterwarnings("ignore")
def test_a_swin_unetr_of_an_earlier_monai_is_made_with_its_weights(tmp_path):
    arguments = {"in_channels": 1, "out_channels": 2, "feature_size": 12, "depths": [1] * 4, "use_checkpoint": False}
    config = configuration(LOAD, [ARGMAX], {"_target_": "SwinUNETR", "img_size": 96, **arguments})
    folder, trained = bundles.write_bundle(tmp_path, config), monai.networks.nets.SwinUNETR(**arguments)
    torch.save({"model": trained.state_dict(), "epoch": 3}, folder / "models/model.pt")
    bundle = Bundle(folder)
    torch.testing.assert_close(
        read_network(folder, bundle._config, bundle._definition).state_dict(), trained.state_dict()
    )
