"""Reading a folder's plans and checkpoints: every form that they take, and damaged ones."""

import json
import os
import pickle
import random
import re
import shutil
import warnings
import zipfile
from pathlib import Path

import nnunetv2
import numpy as np
import pytest
import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

import voxc
from benchmarks.nnunet_folders import write_model
from voxc.frontend.models import import_model
from voxc.frontend.nnunet.folder import TrainedFolder
from voxc.ir.text import graph_text
from voxc.ir.verify import verify
from voxc_runtime import VoxcError

SEEDS = range(int(os.environ.get("VOXC_TEST_SEEDS", 1)))
CHECKPOINT = "fold_0/checkpoint_final.pth"
SMALL = {"patch": (4, 4, 4), "features": (2, 3), "schemes": ("CTNormalization", "ZScoreNormalization")}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("nnunet") / "model", **SMALL, transpose=(2, 0, 1), mirror=(0, 2))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def read(folder, **options):
    """All that a compile takes from it."""
    trained = TrainedFolder(folder, **options)
    verify(graph := trained.graph(trained.folds[0]), "import")
    weights = [tensor.data.tobytes() for node in graph.nodes for tensor in node.inputs if tensor.data is not None]
    return trained.recipe, graph_text(graph), weights


def refusal(folder, **options):
    with pytest.raises(VoxcError) as raised:
        voxc.compile(folder, **options)
    return str(raised.value)


def change_json(folder, change):
    plans, dataset = (json.loads((folder / name).read_text()) for name in ("plans.json", "dataset.json"))
    change(plans, plans["configurations"]["3d_fullres"], dataset)
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(dataset))


def change_checkpoint(folder, change, **options):
    checkpoint = torch.load(folder / CHECKPOINT, weights_only=False)
    change(checkpoint)
    torch.save(checkpoint, folder / CHECKPOINT, **options)


def change_pickle(path, change):
    """With its checksum made good, so that the reader meets the change."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name.endswith("data.pkl") else data)


def test_the_recipe_has_the_plans(original):
    recipe = read(original)[0]
    ct, mr = recipe.channels
    assert (ct.scheme, ct.bounds, ct.mean, ct.std, mr.scheme, mr.masked) == ("ct", (-900, 700), 60, 250, "zscore", True)
    assert (recipe.transpose, recipe.mirror, recipe.window, recipe.orientation) == ((2, 0, 1), (0, 2), (4, 4, 4), None)
    assert (recipe.image_resampling.order, recipe.score_resampling.order) == (3, 1)
    assert recipe.labels == ((0, "background"), (1, "organ 1"), (2, "organ 2"), (3, "organ 3"))


def test_tuning_gets_the_first_fold(original):
    assert graph_text(import_model(original)) == read(original)[1]


@pytest.mark.parametrize(
    "dataset",
    [
        {"labels": {"b": 2, "background": 0, "a": "1", "ignore": 3}},
        {"labels": {"background": 0, "a": [1], "also a": 1}},
        {
            "labels": {"background": 0, "a": [1, 2, 3], "b": [2, 3], "c": 3, "ignore": 4},
            "regions_class_order": [1, 3, 2],
        },
        {"labels": {"background": 0, "a": 1, "b": 2}, "regions_class_order": [2, 1]},
    ],
)
def test_labels_are_counted_as_nnunet_counts_them(folder, dataset):
    change_json(folder, lambda plans, configuration, own: own.update(dataset))
    theirs = PlansManager(str(folder / "plans.json")).get_label_manager(dataset)
    recipe = TrainedFolder(folder).recipe
    assert len(recipe.regions or recipe.labels) == theirs.num_segmentation_heads
    assert list(recipe.regions) == (theirs.regions_class_order if theirs.has_regions else [])
    assert dict(recipe.labels)[1] == "a"


@pytest.mark.filterwarnings("ignore:Detected old nnU-Net plans")
@pytest.mark.parametrize("residual", [False, True])
def test_the_older_layout(tmp_path, residual):
    def older(plans, configuration, dataset):
        given = configuration.pop("architecture")["arch_kwargs"]
        configuration |= {
            "UNet_class_name": "ResidualEncoderUNet" if residual else "PlainConvUNet",
            "UNet_base_num_features": 2,
            "unet_max_num_features": 5,
            "n_conv_per_stage_encoder": [2, 2, 2],
            "n_conv_per_stage_decoder": given["n_conv_per_stage_decoder"],
            "num_pool_per_axis": [2, 2, 2],
            "pool_op_kernel_sizes": given["strides"],
            "conv_kernel_sizes": given["kernel_sizes"],
        }
        assert PlansManager(plans).get_configuration("3d_fullres").network_arch_init_kwargs == given
        plans["foreground_intensity_properties_by_modality"] = plans.pop("foreground_intensity_properties_per_channel")
        dataset["modality"] = dataset.pop("channel_names")

    folder = write_model(tmp_path / "model", patch=(8, 8, 8), features=(2, 4, 5), residual=residual)
    expected = read(folder)
    change_json(folder, older)
    assert read(folder) == expected


def test_inheritance(folder, original):
    def inherit(plans, configuration, dataset):
        plans["configurations"] = {
            "base": configuration | {"spacing": [9, 9, 9], "patch_size": [8, 8, 8], "next_stage": "cascade"},
            "middle": {"inherits_from": "base", "spacing": [7, 7, 7], "patch_size": configuration["patch_size"]},
            "3d_fullres": {"inherits_from": "middle", "spacing": configuration["spacing"]},
            "cascade": {"inherits_from": "3d_fullres", "previous_stage": "base"},
        }

    change_json(folder, inherit)
    assert read(folder) == read(original)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, original, encoding):
    for name in ("plans.json", "dataset.json"):
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    assert read(folder) == read(original)


def arguments(**given):
    return lambda plans, configuration, dataset: configuration["architecture"]["arch_kwargs"].update(given)


def configured(**given):
    return lambda plans, configuration, dataset: configuration.update(given)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (configured(architecture={"network_class_name": "mine.PlainConvUNet"}), "mine.PlainConvUNet"),
        (
            configured(architecture={"network_class_name": "dynamic_network_architectures.a.ResidualUNet"}),
            "ResidualUNet",
        ),
        (configured(preprocessor_name="Mine"), "preprocessor 'Mine'"),
        (configured(normalization_schemes=["CTNormalization", "Mine"]), "normalisation 'Mine'"),
        (configured(resampling_fn_data="my_resampler"), "my_resampler"),
        (configured(resampling_fn_probabilities="no_resampling_hack"), "no_resampling_hack"),
        (configured(resampling_fn_data="resample_torch_fornnunet", resampling_fn_data_kwargs={"mode": "area"}), "area"),
        (configured(resampling_fn_probabilities_kwargs={}), "order 3"),
        (arguments(nonlin="torch.nn.GELU"), "GELU"),
        (arguments(norm_op="torch.nn.GroupNorm"), "GroupNorm"),
        (arguments(nonlin_first=True), "nonlin_first"),
        (arguments(n_conv_per_stage=[2, 3]), "no weight 'encoder.stages.1.0.convs.2.conv.weight'"),
        (arguments(n_conv_per_stage=[2, 1]), "further weight 'encoder.stages.1.0.convs.1.conv.weight'"),
        (lambda plans, configuration, dataset: plans.update(image_reader_writer="Mine"), "reader 'Mine'"),
        (lambda plans, configuration, dataset: dataset["labels"].update(more=4), "seg_layers"),
    ],
)
def test_anything_else_is_refused_by_name_with_the_way_round(folder, change, words):
    change_json(folder, change)
    message = refusal(folder)
    assert words in message and "ONNX" in message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (configured(inherits_from="3d_fullres"), "inherits from itself"),
        (configured(patch_size=[4, 5, 4]), "multiples of (2, 2, 2)"),
        (configured(patch_size=[60000] * 3), "the limit is"),
        (configured(spacing=[1, 0, 1]), "spacing[1] must be a positive number"),
        (configured(normalization_schemes=["CTNormalization"]), "has 2 channels"),
        (lambda plans, configuration, dataset: plans.update(transpose_backward=[2, 0, 1]), "inverse"),
        (lambda plans, configuration, dataset: dataset["labels"].update({"organ 3": 7}), "without a gap"),
    ],
)
def test_plans_that_cannot_be_right(folder, change, words):
    change_json(folder, change)
    assert words in refusal(folder)


def test_choosing_folds(folder):
    for name in ("10", "2", "all"):
        shutil.copytree(folder / "fold_0", folder / f"fold_{name}")
    assert TrainedFolder(folder).folds == ["0", "2", "10"]
    for folds, names in [("2, 0", ["2", "0"]), (0, ["0"]), ("all", ["all"]), (np.array([10, 2]), ["10", "2"])]:
        assert TrainedFolder(folder, folds=folds).folds == names
    assert "among the folds 0, 2, 10, all" in refusal(folder, folds=[1])
    assert all("each fold once" in refusal(folder, folds=folds) for folds in ([0, 0], [], "0-4", 0.5))
    assert "among checkpoint_final.pth" in refusal(folder, checkpoint="checkpoint_best.pth")
    change_checkpoint(folder, lambda own: own["init_args"].update(configuration="2d"))
    assert "folds of one training" in refusal(folder)
    (folder / CHECKPOINT).unlink()
    with pytest.warns(UserWarning, match="left out fold 0"):
        assert TrainedFolder(folder).folds == ["2", "10"]
    for name in ("0", "2", "10"):
        shutil.rmtree(folder / f"fold_{name}")
    assert TrainedFolder(folder).folds == ["all"]


def test_the_wrong_path_leads_to_the_right_one(folder):
    assert all(refusal(path).endswith(f"give {folder}") for path in (folder.parent, folder / "fold_0"))
    assert "folder that has plans.json" in refusal(folder / CHECKPOINT)
    assert "recipe in its plans" in refusal(folder, recipe="recipe.toml")
    (folder / "plans.json").rename(folder / "plans.pkl")
    assert "no model_final_checkpoint.model" in refusal(folder)


def test_every_trainer_of_nnunet_is_known(folder):
    sources = (Path(nnunetv2.__file__).parent / "training" / "nnUNetTrainer").rglob("*.py")
    names = [name for file in sources for name in re.findall(r"^class (\w*Trainer\w*)", file.read_text(), re.MULTILINE)]
    assert len(names) > 60
    for name in names:
        change_checkpoint(folder, lambda checkpoint, name=name: checkpoint.update(trainer_name=name))
        if "Primus" in name:
            assert "transformer" in refusal(folder)
        else:
            with warnings.catch_warnings(action="error"):
                TrainedFolder(folder).check_trainer()


def test_another_trainer_is_named_and_gets_the_plans_network(folder, original):
    change_checkpoint(folder, lambda checkpoint: checkpoint.update(trainer_name="nnUNetTrainerMish"))
    with pytest.warns(UserWarning, match="nnUNetTrainerMish.*build_network_architecture"):
        module = voxc.compile(folder)
    window = np.random.default_rng(0).standard_normal((1, 2, 4, 4, 4), np.float32)
    np.testing.assert_array_equal(module(window), voxc.compile(original)(window))


def test_a_checkpoint_with_no_checksums(folder, original):
    torch.serialization.set_crc32_options(False)
    try:
        change_checkpoint(folder, lambda checkpoint: None)
    finally:
        torch.serialization.set_crc32_options(True)
    assert read(folder) == read(original)


def test_weights_that_share_their_elements(folder):
    def filled(make):
        def change(checkpoint):
            weights = checkpoint["network_weights"]
            weights.update({key: make(torch.tensor(0.25).expand(values.shape)) for key, values in weights.items()})

        change_checkpoint(folder, change)
        return read(folder)

    assert filled(lambda expanded: expanded) == filled(torch.Tensor.contiguous)


@pytest.mark.parametrize("weight", [torch.ones(2, dtype=torch.int64), np.ones(2), None, torch.ones(0)])
def test_a_whole_checkpoint_with_an_odd_weight_is_not_called_damaged(folder, weight):
    name = "encoder.stages.0.0.convs.0.conv.bias"
    change_checkpoint(folder, lambda checkpoint: checkpoint["network_weights"].update({name: weight}))
    assert name in (message := refusal(folder)) and "is damaged" not in message


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_what_else_training_leaves_in_a_checkpoint(folder, original, protocol):
    def trained(checkpoint):
        weights = checkpoint["network_weights"]
        optimizer = torch.optim.Adam(parameters := [torch.nn.Parameter(torch.ones(2))])
        parameters[0].sum().backward()
        optimizer.step()
        checkpoint |= {
            "optimizer_state": optimizer.state_dict(),
            "logging": {"dice": [[np.float64("nan")], np.ones(3), np.ones(0)], "seen": {1, 2}},
        }
        for key, values in weights.items():  # other strides, and an offset into a larger storage
            weights[key] = torch.nn.Parameter(torch.stack([-values, values], -1).double()[..., 1])

    change_checkpoint(folder, trained, pickle_protocol=protocol)
    assert read(folder) == read(original)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights(folder, dtype):
    def converted(to):
        return lambda own: own["network_weights"].update({key: x.to(to) for key, x in own["network_weights"].items()})

    change_checkpoint(folder, converted(dtype))
    halves = read(folder)
    change_checkpoint(folder, converted(torch.float32))
    assert read(folder) == halves


def test_weights_that_cannot_be_right(folder):
    name = "encoder.stages.0.0.convs.0.conv.bias"
    change_checkpoint(folder, lambda own: own["network_weights"].update({name: torch.ones(2)}))
    assert "different values" in refusal(folder)
    change_checkpoint(folder, lambda own: own["network_weights"][name].fill_(torch.nan))
    assert "NaN" in refusal(folder)


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_checkpoint_that_names_another_function_is_refused_and_nothing_runs(folder, original, protocol):
    mark = folder / "mark"
    calls = [Call(os.mkdir, str(mark)), Call(eval, f"open({str(mark)!r}, 'w')"), Call(np.save, str(mark), 1)]
    for call in calls:
        shutil.copy(original / CHECKPOINT, folder / CHECKPOINT)
        change_checkpoint(folder, lambda own, call=call: own["logging"].update(more=call), pickle_protocol=protocol)
        message = refusal(folder)
        assert call.reduced[0].__name__ in message and "nothing in it was run" in message
    assert not list(folder.glob("mark*"))


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "empty"), (b"version https://git-lfs.github.com/spec/v1", "Git LFS"), (pickle.dumps({}), "bare pickle")],
)
def test_files_that_are_no_checkpoint(folder, content, words):
    (folder / CHECKPOINT).write_bytes(content)
    assert words in refusal(folder)


def test_a_huge_index_in_a_pickle_allocates_nothing(folder):
    change_pickle(folder / CHECKPOINT, lambda data: b"\x80\x02}r\xff\xff\xff\x0f.")
    assert "out of range" in refusal(folder)


def damaged(data, chance):
    at, noise = chance.randrange(len(data)), chance.randbytes(chance.choice([1, 1, 1, 4, 40]))
    return chance.choice([data[:at], data[:at] + noise + data[at:], *[data[:at] + noise + data[at + len(noise) :]] * 6])


def outcome(folder):
    try:
        return read(folder)
    except VoxcError:
        return None


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_checkpoint_gives_the_clean_result_or_a_message(folder, original, seed):
    chance, data, clean = random.Random(seed), (original / CHECKPOINT).read_bytes(), read(original)
    for _ in range(100):
        (folder / CHECKPOINT).write_bytes(damaged(data, chance))
        assert outcome(folder) in (clean, None)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_pickle_with_a_good_checksum_gives_the_same_network_or_a_message(folder, original, seed):
    """Such a change may make another valid checkpoint, with other mirroring or values."""
    chance, clean = random.Random(seed), read(original)
    for _ in range(100):
        shutil.copy(original / CHECKPOINT, folder / CHECKPOINT)
        change_pickle(folder / CHECKPOINT, lambda data: damaged(data, chance))
        assert (outcome(folder) or clean)[1] == clean[1]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_plans_give_the_clean_result_or_a_message(folder, original, seed):
    """A value becomes one that is valid nowhere, or the file is cut short."""
    chance, clean = random.Random(seed), read(original)
    nonsense = [float("nan"), float("inf"), 10**400, [[None]], {"?": []}, [float("nan")] * 3]
    for _ in range(200):
        path = folder / chance.choice(["plans.json"] * 3 + ["dataset.json"])
        text = path.read_text()
        container, key = chance.choice(list(places(whole := json.loads(text))))
        container[key] = chance.choice(nonsense)
        path.write_text(json.dumps(whole) if chance.random() < 0.9 else text[: chance.randrange(len(text))])
        assert outcome(folder) in (clean, None), (key, container[key])
        path.write_text(text)
