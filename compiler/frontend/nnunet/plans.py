"""From plans.json and dataset.json to one configuration, and to its recipe."""

import dataclasses
from collections.abc import Sequence

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import NNUNET_STEPS, Channel, KeepLargest, Recipe

from .resamplers import check_label_resampler, read_resamplers
from .values import Value

# The orientation that each reader turns a scan to. All of them give its axes as z, y, x.
_READERS = {
    **dict.fromkeys(("SimpleITKIO", "NibabelIO", "Tiff3DIO", "NaturalImage2DIO")),
    **dict.fromkeys(("SimpleITKIOWithReorient", "NibabelIOWithReorient"), "RAS"),
}
_SCHEMES = {
    "CTNormalization": "ct",
    "ZScoreNormalization": "zscore",
    "NoNormalization": "none",
    "RescaleTo01Normalization": "rescale",
    "RGBTo01Normalization": "rgb",
}
_INTENSITIES, _OLDER_INTENSITIES = (f"foreground_intensity_properties_{end}" for end in ("per_channel", "by_modality"))


def find_configuration(plans: Value, name: str) -> Value:
    """With what it inherits. A key of its own replaces the whole of its parent's."""
    configurations, seen = plans.get("configurations"), {name}
    found = own = configurations.get(name)
    merged = {key: member.raw for key, member in own.members().items()}
    while "inherits_from" in own:
        if (parent := own.get("inherits_from").text()) in seen:
            raise VoxcError(f"{plans.file}: the configuration {parent!r} inherits from itself; mend inherits_from")
        seen.add(parent)
        own = configurations.get(parent)
        merged = {key: member.raw for key, member in own.members().items()} | merged
    return Value(merged, found.file, found.place)


def refined_labels(configuration: Value, dataset: Value) -> tuple[int, ...]:
    """Those of the stage before, which a cascade's second stage takes as further channels."""
    if configuration.get("previous_stage", None).raw is None:
        return ()
    check_label_resampler(configuration)
    members = dataset.get("labels").members()
    return tuple(
        sorted({label for name in members if name != "ignore" for label in _label_values(members[name])} - {0})
    )


def read_patch(configuration: Value) -> tuple[int, ...]:
    patch = configuration.get("patch_size")
    if len(sizes := patch.elements()) not in (2, 3):
        raise patch.error("a list of 2 or 3")
    return tuple(size.whole() for size in sizes)


def plans_recipe(
    plans: Value,
    configuration: Value,
    dataset: Value,
    window: Sequence[int],
    mirror: Value,
    postprocessing: tuple[KeepLargest, ...],
) -> Recipe:
    configuration.get("preprocessor_name").supported("preprocessor", "DefaultPreprocessor")
    plans.get("label_manager", "LabelManager").supported("label manager", "LabelManager")
    reader = plans.get("image_reader_writer").supported("reader", *_READERS)
    forward, backward = (plans.get(f"transpose_{way}") for way in ("forward", "backward"))
    transpose = tuple(axis.whole(0, 2) for axis in forward.elements(3))
    if sorted(transpose) != [0, 1, 2]:
        raise forward.error("an order of 0, 1 and 2")
    if [transpose[axis.whole(0, 2)] for axis in backward.elements(3)] != [0, 1, 2]:
        raise backward.error("the inverse of transpose_forward")
    labels, regions = _labels(dataset)
    spacing = tuple(each.number(positive=True) for each in configuration.get("spacing").elements(len(window)))
    try:
        recipe = Recipe(
            convention="nnunet",
            steps=NNUNET_STEPS,
            orientation=_READERS[reader],
            axes="zyx",
            transpose=transpose,
            crop="nonzero",
            channels=_channels(plans, configuration, dataset),
            window=tuple(window),
            mirror=() if mirror.raw is None else tuple(axis.whole(0, len(window) - 1) for axis in mirror.elements()),
            labels=tuple(sorted(labels.items())),
            regions=regions,
            file_ending=dataset.get("file_ending").text() if "file_ending" in dataset else None,
            reader=reader,
            postprocessing=postprocessing,
        )
    except ArgumentError as error:
        raise VoxcError(f"{plans.file} cannot be used: {error}") from None
    if not (resamplers := read_resamplers(configuration)):
        return recipe
    return dataclasses.replace(recipe, spacing=spacing, image_resampling=resamplers[0], score_resampling=resamplers[1])


def _channels(plans: Value, configuration: Value, dataset: Value) -> tuple[Channel, ...]:
    listed = dataset.get("modality" if "modality" in dataset else "channel_names")
    if not (names := listed.members()):
        raise listed.error("one name or more")
    schemes, masks = (configuration.get(key).elements() for key in ("normalization_schemes", "use_mask_for_norm"))
    if min(len(schemes), len(masks)) < len(names):
        raise VoxcError(
            f"{dataset.file} has {len(names)} channels, and {plans.file} normalises fewer; "
            "use the two files that the model was trained with"
        )
    channels = []
    for number, (in_order, scheme, mask) in enumerate(zip(names.values(), schemes, masks)):
        name = names.get(str(number), in_order).text()
        if (kind := _SCHEMES[scheme.supported("normalisation", *_SCHEMES)]) == "ct":
            is_older = _INTENSITIES not in plans and _OLDER_INTENSITIES in plans
            facts = plans.get(_OLDER_INTENSITIES if is_older else _INTENSITIES).get(str(number))
            low, high, mean, std = (
                facts.get(k).number() for k in ("percentile_00_5", "percentile_99_5", "mean", "std")
            )
            channels.append(Channel(name, kind, (low, high), mean, std))
        else:
            channels.append(Channel(name, kind, masked=kind == "zscore" and mask.flag()))
    return (*channels, *(Channel(f"label {label}") for label in refined_labels(configuration, dataset)))


def _labels(dataset: Value) -> tuple[dict[int, str], tuple[int, ...]]:
    """The name of each label, and the label that each region paints."""
    listed = dataset.get("labels")
    if _label_values(background := listed.get("background")) != [0]:
        raise background.error("0")
    values = {name: _label_values(member) for name, member in listed.members().items() if name != "ignore"}
    if all(len(each) == 1 for each in values.values()):
        names = {each[0]: name for name, each in reversed(values.items())}
        if max(names) >= len(names):  # the network's channels would be numbered otherwise
            raise listed.error("numbered from 0 without a gap")
        return names, ()
    regions = [name for name, each in values.items() if any(each)]
    order = tuple(_label(each) for each in dataset.get("regions_class_order").elements(len(regions)))
    return dict(zip(order, regions)) | {0: "background"}, order


def _label_values(value: Value) -> list[int]:
    return [_label(each) for each in (value.elements() if isinstance(value.raw, list) and value.raw else [value])]


def _label(value: Value) -> int:
    """Data sets that were converted from nnU-Net's first version have them as text."""
    is_digits = isinstance(value.raw, str) and value.raw.strip().isdecimal() and len(value.raw) < 10
    return Value(int(value.raw) if is_digits else value.raw, value.file, value.place).whole(0)
