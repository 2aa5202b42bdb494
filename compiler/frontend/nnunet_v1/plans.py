"""From the plans and postprocessing.json to a recipe."""

from collections.abc import Sequence
from pathlib import Path

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import Channel, KeepLargest, Recipe, Resampling

from ..nnunet.values import Value
from .records import numbered

# The order of each preprocessor's splines, for a network of each rank.
_PREPROCESSORS = {3: {"GenericPreprocessor": 3, "GenericPreprocessor_linearResampling": 1}, 2: {"PreprocessorFor2D": 3}}


def plans_recipe(plans: Value, stage: Value, window: Sequence[int], mirrors: bool, folder: Path) -> Recipe:
    orders = _PREPROCESSORS[rank := len(window)]
    preprocessor = plans.get("preprocessor_name", None)
    order = 3 if preprocessor.raw is None else orders[preprocessor.supported("preprocessor", *orders)]
    forward = plans.get("transpose_forward", None)
    export = plans.get("segmentation_export_params", {})
    try:
        return Recipe(
            convention="nnunet",
            steps=("orientation", "crop", "spacing", "intensity"),
            axes="zyx",
            transpose=(0, 1, 2) if forward.raw is None else tuple(axis.whole(0, 2) for axis in forward.elements(3)),
            crop="nonzero",
            spacing=tuple(each.number(positive=True) for each in stage.get("current_spacing").elements(3)[-rank:]),
            image_resampling=Resampling(order),
            score_resampling=Resampling(
                export.get("interpolation_order", 1).raw,
                export.get("interpolation_order_z", 0).raw,
                export.get("force_separate_z", None).raw,
                as_v1=True,
            ),
            channels=tuple(_channel(plans, number) for number in range(plans.get("num_modalities").whole())),
            window=tuple(window),
            mirror=tuple(range(rank * mirrors)),
            file_ending=".nii.gz",
            reader="SimpleITKIO",
            scores_are="probabilities",
            postprocessing=_postprocessing(folder / "postprocessing.json"),
        )
    except ArgumentError as error:
        raise VoxcError(f"{plans.file} cannot be used: {error}") from None


def _channel(plans: Value, number: int) -> Channel:
    name = numbered(plans.get("modalities"), number).text()
    scheme = numbered(plans.get("normalization_schemes"), number).supported("normalisation", "CT", "nonCT", "noNorm")
    masked = bool(numbered(plans.get("use_mask_for_norm"), number).raw)
    if scheme != "CT":
        return Channel(name, "zscore", masked=masked) if scheme == "nonCT" else Channel(name)
    facts = numbered(plans.get("dataset_properties").get("intensityproperties"), number)
    low, high, mean, std = (facts.get(key).number() for key in ("percentile_00_5", "percentile_99_5", "mean", "sd"))
    return Channel(name, "ct", (low, high), mean, std, masked=masked)


def _postprocessing(path: Path) -> tuple[KeepLargest, ...]:
    """Only voxels that share a face are connected."""
    if not path.exists():
        return ()
    document = Value.read(path)
    if (sizes := document.get("min_valid_object_sizes", None)).raw not in (None, "None", "{}"):
        raise VoxcError(
            f"{path} has {sizes.place}, by which smaller parts stay too, and voxc keeps only the largest; "
            "move the file out of the folder to compile without postprocessing"
        )
    groups = [
        each.elements() if isinstance(each.raw, list) else [each]
        for each in document.get("for_which_classes").elements()
    ]
    return tuple(KeepLargest(tuple(label.whole() for label in group), connectivity=1) for group in groups)
